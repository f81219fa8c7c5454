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
from ._slabs import Allocation, Slabs

Function = TypeVar("Function", bound=Callable[..., object])


def outside_graphs(function: Function) -> Function:
    """Keeps torch.compile from tracing into the engine."""
    return cast(Function, torch.compiler.disable(function))


@dataclass(frozen=True)
class Settings:
    """The library's settings of the same names."""

    workspace_bytes: int | None = None
    guard: bool = True
    mode: str = "pipeline"
    chunk_size: int | None = None
    warmup_step: int | None = None
    offload: str = "none"
    staging_bytes: int | None = None
    tuning: str | os.PathLike[str] | None = None
    kernel_dir: str | os.PathLike[str] | None = None
    inexact: bool = False
    capturable: bool = False

    def __post_init__(self) -> None:
        for name in ("workspace_bytes", "chunk_size", "warmup_step", "staging_bytes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and 0 <= value < 2**63):
                raise ValueError(f"option {name}: must be a whole number from 0, not {value!r}")


class DeviceContext:
    """A device, with the stream that was current there when this was made.

    A CUDA graph cannot take in the default stream, so a `capturable` engine runs on a stream of its
    own. Its memory still belongs to that `home` stream, which it shares with the activations.
    """

    def __init__(self, device: torch.device, capturable: bool = False) -> None:
        _require_own_process()
        require_no_capture(device)
        self.device, self.is_capturable = device, capturable
        self.stream = self.home = None
        if device.type == "cuda":
            _load_nvrtc()
            self.home = torch.cuda.current_stream(device)
            self.stream = torch.cuda.Stream(device) if capturable else self.home
            self._allocator = allocator = _Allocator(self.home)
            self.native = _native.Device.cuda(device.index, self.stream.cuda_stream, allocator)
        else:
            self.native = _native.Device.cpu()

    @contextmanager
    def packing_into(self, slabs: Slabs) -> Iterator[None]:
        """Meanwhile, what the engine allocates on its GPU comes from these."""
        self._allocator.slabs = slabs
        try:
            yield
        finally:
            self._allocator.slabs = None

    def on_stream(self) -> AbstractContextManager[object]:
        """Puts PyTorch's work on the engine's stream."""
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    @contextmanager
    def in_order(self, is_step: bool = False) -> Iterator[None]:
        """Puts the engine's work in order with the current stream, whichever that now is."""
        _require_own_process()
        if self.stream is None or self.home is None:
            yield
            return
        index, own = self.device.index, self.stream.cuda_stream
        # `torch.cuda.current_stream` would make an object, and takes several times as long.
        others = {torch._C._cuda_getCurrentRawStream(index)}
        if not is_capturing(self.device):
            others.add(self.home.cuda_stream)
        elif not (is_step and self.is_capturable):
            require_no_capture(self.device)
        others.discard(own)
        for other in others:
            _native.order_streams(index, other, own)
        try:
            yield
        finally:
            for other in others:
                _native.order_streams(index, own, other)


_first_process = functools.cache(os.getpid)


def _require_own_process() -> None:
    """A fork leaves the engine's threads behind, and it would wait for them for ever."""
    if _first_process() != os.getpid():
        raise RuntimeError("orthostep has run before this process was forked; use spawn instead")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def require_no_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            "this call of orthostep cannot be captured in a CUDA graph; call it outside. Only a "
            "step can, with capturable=True, and after one step outside"
        )


@dataclass
class _Allocator:
    """Gives an engine memory from PyTorch's cache for this stream."""

    stream: torch.cuda.Stream
    slabs: Slabs | None = None

    def __call__(self, size: int) -> Allocation:
        return self.slabs.allocate(size, self._from_cache) if self.slabs else self._from_cache(size)

    def _from_cache(self, size: int) -> Allocation:
        with torch.cuda.stream(self.stream):
            tensor = torch.empty(size, dtype=torch.uint8, device=self.stream.device)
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
