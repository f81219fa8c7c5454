"""The engine of the parameters that share a device and a set of ranks."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._capturable import DeviceNumbers
from ._clip import Clip, Logits
from ._devices import DeviceContext, Settings
from ._function import FunctionHolder, call_in_step
from ._options import Group, has_immutable_options, options_of
from ._ranks import Sharding
from ._router import Member
from ._state import STEP, Entry, ParameterState
from ._views import gradient_views, local_blocks

_kind = attrgetter("device", "dtype", "shape")


class Partition:
    """Ranks are numbered as in `peers`. With no members, it only takes part in agreements.

    It has the options of its members' groups, and of the `idle` groups, of which this pipeline
    stage trains no parameter.
    """

    def __init__(
        self,
        device: torch.device,
        peers: Sharding,
        members: Sequence[tuple[Member, Sharding]],
        idle: Sequence[int],
        everyone: Sequence[Member],
        groups: Sequence[Group],
        settings: Settings,
        clip_config: Mapping[str, Any] | None,
        time_limit: float | None,
        function: FunctionHolder | None,
        defers_state: bool,
    ) -> None:
        self.context, self.peers = DeviceContext(device, settings.capturable), peers
        indices = dict.fromkeys([*(member.group for member, _ in members), *idle])
        self.options = {index: options_of(groups[index]) for index in indices}
        # Copies of the groups as they were last read, unless an option could change in place.
        self._read: dict[int, Group] = {}
        own = [member for member, _ in members]
        self.names, self.weights = [it.name for it in own], [it.parameter for it in own]
        blocks = local_blocks(self.weights)
        # Where the engine has the weights, and where they were last seen.
        self.bound = self.located = _native.Views(blocks)
        self._kinds = list(map(_kind, blocks))
        clip = Clip.find(clip_config, own, everyone) if clip_config else None
        self.clip = clip if clip and clip.layers else None

        numbers = {rank: number for number, rank in enumerate(peers.ranks)}
        specs: dict[int, list[Any]] = {index: [] for index in self.options}
        for member, sharding in members:
            ranks = [numbers[rank] for rank in sharding.ranks] if len(sharding.ranks) > 1 else [0]
            whole = member.parameter.shape, sharding.axes, ranks
            specs[member.group].append((member.name, member.route, *whole))
        callback = None
        if function is not None:
            reference = weakref.ref(function)
            callback = functools.partial(call_in_step, reference, self.context, settings.guard)
        with self.context.in_order():
            self.engine = _native.Engine(
                self.context.native,
                [(options, specs[index]) for index, options in self.options.items()],
                self.bound,
                settings,
                (self.clip.threshold, self.clip.layers) if self.clip else None,
                peers.connect(self.context, time_limit),
                defers_state,
                callback,
            )
        self.numbers = DeviceNumbers(self.engine, device) if settings.capturable else None
        self.states = [ParameterState(*member, self.engine) for member in members]
        self._count_steps(groups)

    def allocate_state(self) -> None:
        """Other ranks take no part. The master copies are filled from where the weights now are."""
        if not self.locate_weights():
            # This engine is about to be replaced, so it reads the old storages, which it still has.
            self.located = self.bound.relocated()
        self.rebind_weights()
        with self.context.in_order():
            self.engine.allocate_state()
        for own in self.states:
            own.take_views()

    def locate_weights(self) -> bool:
        """Weights may move, as FSDP2's do. False if one has another device, type or shape."""
        blocks = local_blocks(self.weights)
        if self.bound.still_describe(blocks):
            self.located = self.bound
        elif list(map(_kind, blocks)) == self._kinds:
            self.located = _native.Views(blocks)
        else:
            return False
        return True

    def rebind_weights(self) -> None:
        if self.located is not self.bound:
            self.engine.move_weights(self.located)
            self.bound = self.located

    def follow_options(self, groups: Sequence[Group], state: Mapping[Tensor, Entry]) -> None:
        has_new_rules = False
        for number, (index, old) in enumerate(self.options.items()):
            group = groups[index]
            if self.numbers is not None and self.numbers.has_rate_of(group):
                # Reading it would make the host wait.
                group = group | {"lr": 0.0}
            if _native.hold_the_same(group, self._read.get(index)):
                continue
            if (new := options_of(group)) != old:
                self.engine.set_options(number, new)
                self.options[index] = new
                has_new_rules |= new["rules"] != old["rules"]
            self._read[index] = dict(group) if has_immutable_options(group) else {}
        if has_new_rules:
            self._count_steps(groups)
            # Without the new count, the next step would take the entry for one that the caller has
            # edited, and set the count back to zero.
            for own in (it for it in self.states if STEP in it.entry):
                state[own.parameter].setdefault(STEP, own.entry[STEP])

    def _count_steps(self, groups: Sequence[Group]) -> None:
        """Stochastic rounding draws by the step's number, so Muon's state must then show it too."""
        for own in self.states:
            if groups[own.member.group].get("stochastic_rounding"):
                own.count_steps()

    def gradients(self, errors: list[Exception]) -> _native.Views:
        return gradient_views(self.names, self.weights, self.bound, errors)

    def note_change(self, gradients: _native.Views) -> None:
        """Autograd must know that a graph from before the step is stale."""
        torch.autograd.graph.increment_version(gradients.where_present(self.weights))

    def logits(self, given: Logits | None, errors: list[Exception]) -> list[list[float]] | None:
        largest = self._largest_logits(given, errors)
        return None if largest is None or self.clip is None else self.clip.split(largest)

    def queue_step(
        self, groups: Sequence[Group], logits: Logits | None, errors: list[Exception]
    ) -> None:
        """A capturable step. With `errors` it takes none, but tells the other ranks."""
        assert self.numbers is not None
        gradients, largest = self.gradients(errors), self._largest_logits(logits, errors)
        if largest is not None and self.clip is not None:
            self.numbers.logits.copy_(self.clip.split_on_device(largest))
        rates = [] if errors else self.numbers.take_rates([groups[it] for it in self.options])
        with self.context.in_order(is_step=True):
            if errors:
                self.engine.refuse_queued(str(errors[0]))
            else:
                self.engine.queue_step(gradients, rates, largest is not None)
                self.note_change(gradients)

    def _largest_logits(self, given: Logits | None, errors: list[Exception]) -> Tensor | None:
        """Ranks see different batches, so each head takes its largest logit on any of them."""
        if given is None or self.clip is None:
            return None
        try:
            own = self.clip.pick(given, self.context.device)
        except Exception as error:
            errors.append(error)
            own = self.clip.pick({}, self.context.device)
        return self.peers.all_reduce_max(own)
