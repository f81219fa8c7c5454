"""All the engines of one optimizer, as they were built for its groups."""

import weakref
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from . import _native
from ._capturable import refusal
from ._clip import Clip, Logits
from ._devices import Settings, is_capturing
from ._edited import changes_the_bits
from ._function import FunctionHolder
from ._links import connect_group
from ._offloaded import ENTRY_TYPES
from ._options import Group
from ._partition import Partition
from ._ranks import Sharding
from ._router import Member, Router
from ._state import STEP, Entry, Published
from ._tensors import is_trained, local, require_weight

State = MutableMapping[Tensor, Entry]
# The first arguments of a `Partition`.
_Layout = tuple[torch.device, Sharding, list[tuple[Member, Sharding]], list[int]]


@dataclass(frozen=True)
class EngineConfig:
    """The optimizer's arguments that belong to no group."""

    router: Router
    settings: Settings
    clip_config: Mapping[str, Any] | None
    process_group: ProcessGroup | None
    guard_group: ProcessGroup | None
    time_limit: float | None
    own_communicator: bool = False
    function: FunctionHolder | None = None


# Its name in optimizers that version 0.1 pickled.
Recipe = EngineConfig


class Engines:
    """Takes over whatever `state` holds. Building is collective.

    Parameters get state if they train, have some already, or are named in `promised`. With
    `defers_state` that waits for `allocate_state`, which a rank may call alone.
    """

    def __init__(
        self,
        config: EngineConfig,
        groups: Sequence[Group],
        state: State,
        promised: Container[str],
        defers_state: bool = False,
    ) -> None:
        self.members = list(config.router.members(groups))
        self._parameters = [list(group["params"]) for group in groups]
        self.clip_config, self.offload = config.clip_config, config.settings.offload
        self.frozen: list[Tensor] = []
        plain, names = Sharding.over(config.process_group), set()
        by_ranks: dict[tuple[torch.device, frozenset[int]], list[tuple[Member, Sharding]]] = {}
        for member in self.members:
            name, weight = member.name, member.parameter
            if name in names:
                raise ValueError(f"two parameters are named {name}")
            names.add(name)
            if not (is_trained(weight) or state.get(weight) or name in promised):
                self.frozen.append(weight)
                continue
            require_weight(name, weight)
            sharding = Sharding.of(name, weight) if isinstance(weight, DTensor) else plain
            ranks = frozenset(sharding.ranks if len(sharding.ranks) > 1 else ())
            by_ranks.setdefault((local(weight).device, ranks), []).append((member, sharding))

        layouts: list[_Layout] = [(on, own[0][1], own, []) for (on, _), own in by_ranks.items()]
        if config.guard_group is not None and self.members:
            device = self.members[0].parameter.device
            # A stage that trains nothing of a group still has its part in the others' global norm.
            busy = {member.group for own in by_ranks.values() for member, _ in own}
            if idle := [index for index in range(len(groups)) if index not in busy]:
                layouts.append((device, Sharding.over(None), [], idle))
            layouts.append((device, Sharding.over(config.guard_group), [], []))
            if not config.own_communicator:
                # All stages are here, so this is the chance to ready a group that one uses alone.
                connect_group(config.guard_group, device, config.time_limit)
        settings = config.settings
        if settings.capturable and len(layouts) > 1:
            first, other = (own[0][0].name for _, _, own, _ in layouts[:2])
            raise ValueError(
                "option capturable: all parameters must be on one device and shared by the same "
                f"ranks, but {first} and {other} are not"
            )
        if any(changes_the_bits(device, groups, settings) for device, *_ in layouts):
            settings = replace(settings, inexact=True)
            for group in groups:
                group["inexact"] = True
        layouts = [
            (device, peers.with_carrier(device, config.own_communicator), own, idle)
            for device, peers, own, idle in layouts
        ]
        common = self.members, groups, settings, config.clip_config, config.time_limit
        self.partitions = [
            Partition(device, peers, own, idle, *common, config.function, defers_state)
            for device, peers, own, idle in layouts
        ]
        self.is_shared = any(len(it.peers.ranks) > 1 for it in self.partitions)
        self.states = [it for partition in self.partitions for it in partition.states]
        self.has_state = False
        self._published: Published | None = None
        self.time_limit = config.time_limit
        # What was last reported of capturable steps: the verdict, and how many were skipped.
        self._reported: tuple[str | None, int] | None = None
        self.has_stepped = self.is_in_a_graph = False
        if not defers_state:
            self.allocate_state(state)
        # NCCL must close while the interpreter and the driver are still whole.
        self.close = weakref.finalize(self, _close, self.partitions, self.states)

    @property
    def capturable(self) -> Partition | None:
        """The only partition, if steps are capturable."""
        first = self.partitions[0] if self.partitions else None
        return None if first is None or first.numbers is None else first

    def allocate_state(self, state: State) -> None:
        if self.has_state:
            return
        for partition in self.partitions:
            partition.allocate_state()
        existing = [it for it in self.states if state.get(it.parameter)]
        self.write([it.prepare(state[it.parameter]) for it in existing], state)
        self.has_state = True

    def has_parameters(self, groups: Sequence[Group]) -> bool:
        return _native.hold_the_same([group["params"] for group in groups], self._parameters)

    def fits(self, groups: Sequence[Group]) -> bool:
        """False if the caller has changed the parameters in a way that needs other engines."""
        return (
            self.close.alive
            and self.has_parameters(groups)
            and not any(map(is_trained, self.frozen))
            and all(partition.locate_weights() for partition in self.partitions)
        )

    def catch_up(self, state: State) -> None:
        """Takes in the weights that `fits` found moved, and the entries that were replaced."""
        self.allocate_state(state)
        for partition in self.partitions:
            partition.rebind_weights()
        if self._published is not None and self._published.is_intact(state):
            return
        if replaced := [it for it in self.states if not it.is_published(state.get(it.parameter))]:
            # The entries are written to the engine with their counts, so those must be current.
            self._read_counts(state)
            self.write([it.prepare(state.get(it.parameter, {})) for it in replaced], state)

    def write(self, writes: Sequence[Callable[[], None]], state: State) -> None:
        """Carries out what `ParameterState.prepare` returned, and shows the result in `state`."""
        if writes:
            self.synchronize()
        for write in writes:
            write()
        self.publish(state)

    def publish(self, state: State) -> None:
        for own in self.states:
            if not own.is_published(state.get(own.parameter)):
                # `update` takes each view as it is, wherever the engine keeps that buffer.
                entry = state[own.parameter] = ENTRY_TYPES[self.offload]()
                entry.update(own.entry)
        self._published = Published(self.states, state)

    def synchronize(self) -> None:
        """Afterwards the host has the only copy of offloaded state, so it may be written there."""
        if self.is_ahead_of_the_host:
            self.write_back()
        for partition in self.partitions:
            partition.engine.synchronize()

    @property
    def is_ahead_of_the_host(self) -> bool:
        """Whether `state` may be out of date, even once the device is idle."""
        return self.capturable is not None or self.fetched_bytes() > 0

    def fetched_bytes(self) -> int:
        return sum(partition.engine.fetched_bytes() for partition in self.partitions)

    def write_back(self) -> None:
        with self._in_order():
            for partition in self.partitions:
                partition.engine.finish_write_back()

    def read_back(self, state: State) -> tuple[str | None, int] | None:
        """Waits for capturable steps, and shows their counts in `state`.

        Returns the last verdict and how many steps were skipped since the last call, or None if
        neither has changed.
        """
        found, before = self._read_counts(state), self._reported
        if found is None or found == before:
            return None
        self._reported = found
        return found[0], found[1] - (before[1] if before else 0)

    def _read_counts(self, state: State) -> tuple[str | None, int] | None:
        """Copies the device's counts to `state`. Returns the last verdict and the skips in all."""
        if self.capturable is None or not self.has_stepped:
            return None
        with self._in_order():
            found = self.capturable.engine.read_back()
        for own in self.states:
            entry = state.get(own.parameter, {})
            # A count that the caller has written is left for the next step to take in.
            if STEP in own.entry and entry.get(STEP) is own.entry[STEP]:
                entry[STEP] = own.read_steps()
        return found

    def refresh_masters(self) -> None:
        with self._in_order():
            for partition in self.partitions:
                partition.engine.refresh_masters()
        self.synchronize()

    def step(self, groups: Sequence[Group], state: State, logits: Logits | None) -> str | None:
        """Returns the name of the tensor that made the guard skip the step, if one did."""
        errors = self._prepare_step(groups, state, logits)
        arguments = [
            (it.engine, it.gradients(errors), it.logits(logits, errors)) for it in self.partitions
        ]
        with self._in_order():
            if errors:
                _native.refuse([it.engine for it in self.partitions], str(errors[0]))
                raise _only_the_first(errors)
            skipped = _native.step(arguments)
        if skipped is None:
            for partition, (_, gradients, _) in zip(self.partitions, arguments, strict=True):
                partition.note_change(gradients)
            for own in self.states:
                if STEP in own.entry:
                    state[own.parameter][STEP] = own.read_steps()
        return skipped

    def queue_step(self, groups: Sequence[Group], state: State, logits: Logits | None) -> None:
        """The same for a capturable step, whose verdict and counts are left for `read_back`."""
        partition = self.capturable
        assert partition is not None
        if is_captured := is_capturing(partition.context.device):
            self._require_capturable(partition, groups)
        errors = self._prepare_step(groups, state, logits)
        partition.queue_step(groups, logits, errors)
        if errors:
            raise _only_the_first(errors)
        self.has_stepped = True
        self.is_in_a_graph |= is_captured

    def _require_capturable(self, partition: Partition, groups: Sequence[Group]) -> None:
        assert partition.numbers is not None
        if not self.has_stepped:
            raise refusal("an optimizer's first step", "take one outside the graph")
        if self.is_shared and partition.peers.carrier is None:
            raise refusal("own_communicator", "let the exchanges go over an NCCL process group")
        if self.is_shared and self.time_limit is not None:
            raise refusal("time_limit", "nothing would watch the replays, so leave it out")
        for index in partition.options:
            partition.numbers.require_replayable(index, groups[index])

    def _prepare_step(
        self, groups: Sequence[Group], state: State, logits: Logits | None
    ) -> list[Exception]:
        """A rank that finds bad input goes on to the same collectives as the others, or they would
        wait for it. So errors are collected, and raised once all ranks know.
        """
        try:
            self.catch_up(state)
            self._require_clip(logits)
            for partition in self.partitions:
                partition.follow_options(groups, state)
        except Exception as error:
            return [error]
        return []

    def grad_norm(self) -> Tensor | None:
        if self.capturable is not None and self.capturable.numbers is not None:
            clips = any("max_grad_norm" in it["rules"] for it in self.capturable.options.values())
            return self.capturable.numbers.grad_norm.clone() if clips and self.has_stepped else None
        # Every engine has the norm of them all.
        norm = self.partitions[0].engine.grad_norm() if self.partitions else None
        if norm is None:
            return None
        device = self.partitions[0].context.device
        return torch.full((), norm, dtype=torch.float64, device=device).float()

    def _require_clip(self, logits: Logits | None) -> None:
        if logits is None or not len(logits) or any(it.clip for it in self.partitions):
            return
        if self.clip_config:
            # Says why, if fused weights are there but cannot be clipped.
            Clip.find_fused(self.clip_config, [it.member for it in self.states], self.members)
        raise ValueError(
            "qk_logits need a clip_config, and parameters named as layers.0.wq.weight, "
            "layers.0.q_proj.weight or layers.0.qkv_proj.weight is"
        )

    def set_offload(self, mode: str, state: State) -> None:
        try:
            with self._in_order():
                for partition in self.partitions:
                    partition.engine.set_offload(mode)
            self.offload = mode
        finally:
            if self.has_state:
                for own in self.states:
                    own.take_views()
                self.publish(state)

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        with ExitStack() as stack:
            for partition in self.partitions:
                stack.enter_context(partition.context.in_order())
            yield


def _only_the_first(errors: list[Exception]) -> Exception:
    """A list that still held it would tie the gradients to the traceback in a cycle."""
    del errors[1:]
    return errors.pop()


def _close(partitions: list[Partition], states: list[Any]) -> None:
    for partition in partitions:
        # Others may still hold the partition itself.
        vars(partition).clear()
    partitions.clear()
    states.clear()
