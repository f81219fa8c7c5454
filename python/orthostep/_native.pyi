from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

from ._clip import Layer
from ._devices import Settings
from ._ranks import Axis, Message
from ._tensors import View

_ParameterSpec: TypeAlias = tuple[str, View, str, Sequence[int], Sequence[Axis], Sequence[int]]
_StepArguments: TypeAlias = tuple[Engine, Sequence[View | None], Sequence[Sequence[float]] | None]

VERSION: str

@final
class Device:
    @staticmethod
    def cpu() -> Device: ...
    @staticmethod
    def cuda(
        ordinal: int, stream: int, allocate: Callable[[int], tuple[int, object]]
    ) -> Device: ...

@final
class StateBuffer:
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def pinned(self) -> bool: ...

@final
class Decision:
    route: str
    reason: str
    is_override: bool
    is_guess: bool
    is_gain_or_bias: bool

@final
class Transport:
    @staticmethod
    def nccl(
        device: Device,
        rank: int,
        world_size: int,
        seconds: float,
        broadcast: Callable[[bytes], bytes],
    ) -> Transport: ...
    @staticmethod
    def blocking(
        rank: int, world_size: int, exchange: Callable[[list[Message], list[Message]], None]
    ) -> Transport: ...

@final
class Engine:
    def __new__(
        cls,
        device: Device,
        groups: Sequence[tuple[Mapping[str, Any], Sequence[_ParameterSpec]]],
        settings: Settings,
        clip: tuple[float, Sequence[Layer]] | None,
        transport: Transport | None,
    ) -> Engine: ...
    def set_options(self, group: int, options: Mapping[str, Any]) -> None: ...
    def set_offload(self, mode: str) -> None: ...
    def move_weights(self, views: Sequence[View]) -> None: ...
    def state(self, name: str) -> dict[str, StateBuffer]: ...
    def steps(self, name: str) -> int: ...
    def set_steps(self, name: str, steps: int) -> None: ...
    def refresh_masters(self) -> None: ...
    def synchronize(self) -> None: ...
    def kernels(self) -> list[str]: ...
    def ledger(self) -> tuple[int, int, int]: ...

@final
class Orthogonalizer:
    def __new__(cls, device: Device, options: Mapping[str, Any]) -> Orthogonalizer: ...
    def run(self, input: View, output: View) -> None: ...

def step(parts: Sequence[_StepArguments]) -> str | None: ...
def refuse(engines: Sequence[Engine], reason: str) -> None: ...
def check_route(name: str, shape: Sequence[int], route: str) -> None: ...
def check_clip(
    threshold: float, layers: Sequence[Layer], shapes: Sequence[tuple[str, Sequence[int]]]
) -> None: ...
def check_options(options: Mapping[str, Any]) -> None: ...
def preset(name: str) -> dict[str, Any]: ...
def route(
    name: str,
    shape: Sequence[int],
    kind: str | int | None,
    expert_keys: Sequence[str],
    overrides: Sequence[tuple[str, str]],
) -> Decision: ...
def world_size(layout: str) -> int: ...
def lay_out(
    layout: str, tensors: Sequence[tuple[str, Sequence[int], str]]
) -> list[tuple[int, list[Axis]]]: ...
def block(shape: Sequence[int], axes: Sequence[Axis], position: int) -> list[tuple[int, int]]: ...
