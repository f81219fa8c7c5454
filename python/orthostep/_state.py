"""One parameter's state: PyTorch's views of the engine's memory."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _native, _tensors
from ._ranks import Sharding
from ._router import Member
from ._tensors import local, unwrapped

Entry = dict[str, Any]

MOMENTUM, MASTER, STEP = "momentum_buffer", "master_weight", "step"
# PyTorch's key for each of the engine's buffers that has a value for each element. The others have
# a value for each line of a matrix, and keep the engine's names, which start alike.
PER_LINE = "variance_"
_MUON_KEYS = {"momentum": MOMENTUM, "master": MASTER}
_ADAMW_KEYS = {"momentum": "exp_avg", "variance": "exp_avg_sq", "master": MASTER}
_MOTIF_KEYS = {"moment1": "exp_avg", "moment2": "exp_avg_sq"}


class ParameterState:
    """`entry` is what the optimizer's `state` shows, unless the caller has changed that."""

    def __init__(self, member: Member, sharding: Sharding, engine: _native.Engine) -> None:
        self.name, self.parameter, self.member = member.name, member.parameter, member
        self.sharding, self.engine = sharding, engine
        self.entry: Entry = {STEP: 0} if member.route == "adamw" else {}
        # The entry has no tensors until the engine has state and `take_views` is called.
        self.blocks: list[Tensor] = []
        self.addresses = _native.Addresses([])

    def take_views(self) -> None:
        keys = _MUON_KEYS if self.member.uses_muon else _ADAMW_KEYS
        buffers = self.engine.state(self.name)
        for name in filter(buffers.__contains__, keys):
            self.entry[keys[name]] = _tensors.adopt(buffers.pop(name), self.parameter)
        for name, buffer in buffers.items():
            self.entry[name] = _tensors.adopt(buffer, self.parameter, per_line=True)
        self.blocks = [local(it) for key, it in self.entry.items() if key != STEP]
        self.addresses = _native.Addresses(self.blocks)

    def count_steps(self) -> None:
        """Starts a count in the entry, unless it has one."""
        if STEP not in self.entry:
            self.entry[STEP] = 0
            # No earlier count was saved, so a resumed run would start from zero too.
            if self.blocks:
                self.engine.set_steps(self.name, 0)

    def read_steps(self) -> int:
        """The engine owns the count, and the entry only shows it."""
        steps = self.entry[STEP] = self.engine.steps(self.name)
        return steps

    def is_published(self, entry: Mapping[str, Any] | None) -> bool:
        return (
            entry is not None
            and all(map(operator.is_, map(entry.get, self.entry), self.entry.values()))
            and self.addresses.are_unchanged()
        )

    def prepare(self, entry: Mapping[str, Any], momentum_gain: float = 1.0) -> Callable[[], None]:
        """Checks an entry from elsewhere, and returns what writes it. An empty one is a reset."""
        given = {_MOTIF_KEYS.get(key, key): value for key, value in entry.items()}
        optional = {MASTER, STEP} if self.member.uses_muon else {MASTER}
        optional |= {key for key in self.entry if key.startswith(PER_LINE)}
        for key in (self.entry.keys() - optional) - given.keys() if given else ():
            raise ValueError(f"the state of {self.name} has {list(given)}, but needs {key}")
        if MASTER in given and MASTER not in self.entry:
            raise ValueError(
                f"the state of {self.name} has a {MASTER}, which needs a bfloat16 weight and "
                "master_weights=True; delete that key to go on without it"
            )
        for key in given.keys() - self.entry.keys():
            if str(key).startswith(PER_LINE):
                raise ValueError(
                    f"the state of {self.name} has {key}, which the optimizer's options do not "
                    "keep; give it those that the state was saved with, or delete that key"
                )
        keys, counts = self.entry.keys() - {STEP}, STEP in self.entry or STEP in given
        sources = {key: self._block_of(key, given[key]) for key in keys & given.keys()}
        steps = float(given.get(STEP, 0))
        if not (steps.is_integer() and 0 <= steps < 2**53):
            raise ValueError(f"the state of {self.name} cannot be at step {steps}")

        def write() -> None:
            if not self.addresses.are_unchanged():
                self.take_views()
            for key in (it for it in keys if local(self.entry[it]).numel()):
                target, source = local(self.entry[key]), sources.get(key)
                if source is None:
                    target.copy_(unwrapped(self.parameter)) if key == MASTER else target.zero_()
                elif key == MOMENTUM and momentum_gain != 1.0:
                    target.copy_(source.double() * momentum_gain)
                else:
                    target.copy_(source)
            if counts:
                self.engine.set_steps(self.name, int(steps))
                self.read_steps()

        return write

    def _block_of(self, key: str, value: object) -> Tensor:
        what, shape, sharding = f"{key} of {self.name}", self.entry[key].shape, self.sharding
        if key.startswith(PER_LINE):
            sharding = sharding.of_leading(len(shape) - 1)
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.is_meta:
            raise TypeError(f"{what} must be a tensor of floating-point values")
        _tensors.require_dense(what, local(value))
        if value.shape != shape:
            raise ValueError(f"{what} has shape {tuple(value.shape)}, not {tuple(shape)}")
        if not isinstance(value, DTensor):
            return value[sharding.block(shape)]
        if Sharding.of(self.name, value).block(shape) != sharding.block(shape):
            raise ValueError(
                f"{what} is sharded otherwise than its parameter; "
                "torch.distributed.checkpoint can reshard it"
            )
        return local(value)


class Published:
    """The entries that the engines have put in `optimizer.state`, to check for edits at once."""

    def __init__(self, states: Sequence[ParameterState], state: Mapping[Tensor, Entry]) -> None:
        own = {it.parameter: it.entry for it in states}
        # In the order of `state`. They are not copies, so they follow the engine's counts.
        self._entries = {parameter: own[parameter] for parameter in state if parameter in own}
        self._addresses = _native.Addresses.joined([it.addresses for it in states])

    def is_intact(self, state: Mapping[Tensor, Entry]) -> bool:
        """True if nothing was edited. It is also false after a harmless edit, such as a new key."""
        return self._addresses.are_unchanged() and _native.hold_the_same(state, self._entries)
