"""All the engines of one optimizer, as they were built for its groups."""

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from . import _native
from ._clip import Logits
from ._devices import Settings
from ._options import Group
from ._partition import Partition
from ._ranks import Sharding
from ._router import Member, Router
from ._state import MASTER, STEP, Entry, ParameterState
from ._tensors import local, require_weight

State = MutableMapping[Tensor, Entry]


@dataclass(frozen=True)
class Recipe:
    """The optimizer's arguments that belong to no group."""

    router: Router
    settings: Settings
    clip_config: Mapping[str, Any] | None
    process_group: ProcessGroup | None
    guard_group: ProcessGroup | None
    time_limit: float | None


class Engines:
    """Takes over whatever `state` holds. Building is collective."""

    def __init__(self, recipe: Recipe, groups: Sequence[Group], state: State) -> None:
        self.members = list(recipe.router.members(groups))
        self.sizes = [len(group["params"]) for group in groups]
        self.frozen: list[Tensor] = []
        plain, names = Sharding.over(recipe.process_group), set()
        shares: dict[tuple[torch.device, frozenset[int]], list[tuple[Member, Sharding]]] = {}
        for member in self.members:
            name, weight = member.name, member.parameter
            if name in names:
                raise ValueError(f"two parameters are named {name}")
            names.add(name)
            if not (_trains(weight) or state.get(weight)):
                self.frozen.append(weight)
                continue
            require_weight(name, weight)
            sharding = Sharding.of(name, weight) if isinstance(weight, DTensor) else plain
            others = frozenset(sharding.ranks if len(sharding.ranks) > 1 else ())
            shares.setdefault((local(weight).device, others), []).append((member, sharding))

        teams = [(device, own[0][1], own) for (device, _), own in shares.items()]
        if recipe.guard_group is not None and self.members:
            teams.append((self.members[0].parameter.device, Sharding.over(recipe.guard_group), []))
        common = groups, recipe.settings, recipe.clip_config, recipe.time_limit
        self.partitions = [Partition(device, team, own, *common) for device, team, own in teams]
        self.held = [held for part in self.partitions for held in part.held]
        self.mastered = [held for held in self.held if MASTER in held.entry]
        self.write(
            [it.prepare(state[it.parameter]) for it in self.held if state.get(it.parameter)], state
        )
        # NCCL must close while the interpreter and the driver are still whole.
        self.close = weakref.finalize(self, _clear, self.partitions, self.held, self.mastered)

    def follow(self, groups: Sequence[Group], state: State) -> bool:
        """Catches up with what the caller has changed. False if that needs other engines."""
        parameters = (parameter for group in groups for parameter in group["params"])
        if not (
            self.close.alive
            and self.sizes == [len(group["params"]) for group in groups]
            and all(map(operator.is_, parameters, (member.parameter for member in self.members)))
            and not any(map(_trains, self.frozen))
            and all(part.follow_weights() for part in self.partitions)
        ):
            return False
        if replaced := [it for it in self.held if not it.is_published(state.get(it.parameter))]:
            self.write([it.prepare(state.get(it.parameter, {})) for it in replaced], state)
        return True

    def write(self, writes: Sequence[Callable[[], None]], state: State) -> None:
        """Carries out what `ParameterState.prepare` returned, and shows the result in `state`."""
        if writes:
            self.synchronize()
        for write in writes:
            write()
        self.publish(state)

    def publish(self, state: State) -> None:
        for held in self.held:
            if not held.is_published(state.get(held.parameter)):
                state[held.parameter] = dict(held.entry)

    def synchronize(self) -> None:
        for part in self.partitions:
            part.engine.synchronize()

    def follow_masters(self, stale: Sequence[ParameterState]) -> None:
        if stale:
            self.synchronize()
        for held in stale:
            held.follow_weight()

    def step(self, groups: Sequence[Group], state: State, logits: Logits | None) -> str | None:
        """Returns the name of the tensor that made the guard skip the step, if one did."""
        self.follow_masters([it for it in self.mastered if it.version != it.weight_version()])
        for part in self.partitions:
            part.follow_options(groups)
        arguments = [
            (part.engine, part.gradients(), part.logits(logits)) for part in self.partitions
        ]
        with self._in_order():
            skipped = _native.step(arguments)
        if skipped is None:
            stepped = [held for held in self.held if held.parameter.grad is not None]
            # Autograd must know that a graph from before the step is stale.
            torch.autograd.graph.increment_version([held.parameter for held in stepped])
            for held in stepped:
                if STEP in held.entry:
                    state[held.parameter][STEP] = held.entry[STEP] = held.entry[STEP] + 1
                if MASTER in held.entry:
                    held.version = held.weight_version()
        return skipped

    def set_offload(self, mode: str, state: State) -> None:
        try:
            with self._in_order():
                for part in self.partitions:
                    part.engine.set_offload(mode)
        finally:
            for held in self.held:
                held.take_views()
            self.publish(state)

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self.partitions:
                stack.enter_context(part.context.in_order())
            yield


def _trains(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _clear(*lists: list[Any]) -> None:
    for items in lists:
        items.clear()
