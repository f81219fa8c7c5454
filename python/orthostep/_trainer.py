"""Keeps an offloaded optimizer's saved state on the host while Hugging Face's `Trainer` reads it.

With several ranks, `Trainer` calls `torch.load` with its GPU as `map_location`. It has no option
for that, and calls nothing of the optimizer's first. But `torch.load` asks registered functions
where to put each storage. Ours answers for that one call alone, and leaves all others to PyTorch.
"""

import inspect
from types import FrameType
from typing import TypeVar

import torch

from ._muon import Muon

Storage = TypeVar("Storage")

_LOAD = "torch.serialization", "load"
_RESUME = "transformers.trainer", "_load_optimizer_and_scheduler"
# PyTorch asks in this order: the CPU's function has 10, and CUDA's 20. No two may be equal.
_PRIORITY = 17


def register_with_torch_load() -> None:
    torch.serialization.register_package(_PRIORITY, lambda _: None, _kept_on_host)


def _kept_on_host(storage: Storage, location: str) -> Storage | None:
    """`storage` has just been read into host memory. None passes it on."""
    load = _nearest(_LOAD, inspect.currentframe())
    resume = _nearest(_RESUME, load)
    # The same method reads the scheduler's state, with no `map_location`.
    if load is None or resume is None or load.f_locals.get("map_location") is None:
        return None
    optimizer = resume.f_locals["self"].optimizer
    # accelerate has wrapped it.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    return storage if isinstance(optimizer, Muon) and optimizer.offload != "none" else None


def _nearest(function: tuple[str, str], frame: FrameType | None) -> FrameType | None:
    """The call of a module's function that led to this frame, if there is one."""
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != function:
        frame = frame.f_back
    return frame
