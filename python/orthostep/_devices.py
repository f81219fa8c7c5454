"""Where an engine runs, and how."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

import torch

from . import _native

Function = TypeVar("Function", bound=Callable[..., object])


def outside_graphs(function: Function) -> Function:
    """Keeps torch.compile from tracing into the engine."""
    return cast(Function, torch.compiler.disable(function))


@dataclass(frozen=True)
class Settings:
    """The library's settings of the same names."""

    workspace_bytes: int | None
    guard: bool
    mode: str
    chunk_size: int | None
    warmup_step: int | None
    offload: str
    staging_bytes: int | None
    tuning: str | os.PathLike[str] | None
    kernel_dir: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        for name in ("workspace_bytes", "chunk_size", "warmup_step", "staging_bytes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 0 <= value < 2**63):
                raise ValueError(f"option {name}: must be a whole number from 0, not {value!r}")


class DeviceContext:
    """A device, with the stream that was current there when this was made."""

    def __init__(self, device: torch.device) -> None:
        _require_own_process()
        _require_no_capture(device)
        self.device = device
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self.stream is None:
            self.native = _native.Device.cpu()
        else:
            _load_nvrtc()
            allocate = functools.partial(_allocate, self.stream)
            self.native = _native.Device.cuda(device.index, self.stream.cuda_stream, allocate)

    def on_stream(self) -> AbstractContextManager[object]:
        """Puts PyTorch's work on the engine's stream."""
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Puts the engine's work in order with the current stream, whichever that now is."""
        _require_own_process()
        if self.stream is None:
            yield
            return
        _require_no_capture(self.device)
        current = torch.cuda.current_stream(self.device)
        if current != self.stream:
            self.stream.wait_stream(current)
        try:
            yield
        finally:
            if current != self.stream:
                current.wait_stream(self.stream)


_first_process = functools.cache(os.getpid)


def _require_own_process() -> None:
    """A fork leaves the engine's threads behind, and it would wait for them for ever."""
    if _first_process() != os.getpid():
        raise RuntimeError("orthostep has run before this process was forked; use spawn instead")


def _require_no_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("orthostep cannot be captured in a CUDA graph; call it outside")


def _allocate(stream: torch.cuda.Stream, size: int) -> tuple[int, object]:
    with torch.cuda.stream(stream):
        tensor = torch.empty(size, dtype=torch.uint8, device=stream.device)
    return tensor.data_ptr(), tensor


@functools.cache
def _load_nvrtc() -> None:
    """Loads the NVRTC that came with PyTorch. The library prefers one that is loaded already."""
    major, home = str(torch.version.cuda).split(".")[0], Path(torch.__file__).parent
    wheels = home.parent / "nvidia"
    for folder in (wheels / f"cu{major}/lib", wheels / "cuda_nvrtc/lib", home / "lib"):
        if (folder / f"libnvrtc.so.{major}").is_file():
            # NVRTC asks for its builtins by name alone.
            for file in (*folder.glob("libnvrtc-builtins.so.*"), folder / f"libnvrtc.so.{major}"):
                ctypes.CDLL(str(file))
            return
