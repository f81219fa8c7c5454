"""The engine of the parameters that share a device and a set of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _native
from ._clip import Clip, Logits
from ._devices import DeviceContext, Settings
from ._options import Group, options_of
from ._ranks import Sharding
from ._router import Member
from ._state import ParameterState
from ._tensors import View, gradient_view, local, view


class Partition:
    """Ranks are numbered as in `team`. With no members, it only shares the guard's verdict."""

    def __init__(
        self,
        device: torch.device,
        team: Sharding,
        members: Sequence[tuple[Member, Sharding]],
        groups: Sequence[Group],
        settings: Settings,
        clip_config: Mapping[str, Any] | None,
        time_limit: float | None,
    ) -> None:
        self.context, self.team = DeviceContext(device), team
        self.options = {member.group: options_of(groups[member.group]) for member, _ in members}
        self.weights = [view(local(member.parameter)) for member, _ in members]
        clip = Clip.find(clip_config, [member for member, _ in members]) if clip_config else None
        self.clip = clip if clip and clip.layers else None

        numbers = {rank: number for number, rank in enumerate(team.ranks)}
        given: dict[int, list[Any]] = {index: [] for index in self.options}
        for (member, sharding), weight in zip(members, self.weights, strict=True):
            ranks = [numbers[rank] for rank in sharding.ranks] if len(sharding.ranks) > 1 else [0]
            whole = member.parameter.shape, sharding.axes, ranks
            given[member.group].append((member.name, weight, member.route, *whole))
        with self.context.in_order():
            self.engine = _native.Engine(
                self.context.native,
                [(options, given[index]) for index, options in self.options.items()],
                settings,
                (self.clip.threshold, self.clip.layers) if self.clip else None,
                team.connect(self.context, time_limit),
            )
        self.held = [ParameterState(member, sharding, self.engine) for member, sharding in members]

    def follow_weights(self) -> bool:
        """Rebinds weights that have moved, as FSDP2's do. False if one has changed in more."""
        now = [view(local(held.parameter)) for held in self.held]
        if now == self.weights:
            return True
        for held, new, old in zip(self.held, now, self.weights, strict=True):
            if (local(held.parameter).device, new[3], new[5]) != (
                self.context.device,
                old[3],
                old[5],
            ):
                return False
            held.version = None
        self.engine.move_weights(now)
        self.weights = now
        return True

    def follow_options(self, groups: Sequence[Group]) -> None:
        for number, (index, old) in enumerate(self.options.items()):
            if (new := options_of(groups[index])) != old:
                self.engine.set_options(number, new)
                self.options[index] = new

    def gradients(self) -> list[View | None]:
        return [gradient_view(it.name, it.parameter, local(it.parameter)) for it in self.held]

    def logits(self, given: Logits | None) -> list[list[float]] | None:
        """Ranks see different batches, so each head takes its largest logit on any of them."""
        if given is None or self.clip is None:
            return None
        return self.clip.split(self.team.all_reduce_max(self.clip.pick(given, self.context.device)))
