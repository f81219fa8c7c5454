"""Refuses bad arguments when they are given, although the engines are built only later."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch.distributed.tensor import DTensor

from . import _native
from ._clip import Clip
from ._devices import DeviceContext, Settings
from ._engines import EngineConfig
from ._options import Group
from ._ranks import Sharding
from ._router import Member
from ._tensors import is_trained, require_dense, require_weight


def check_settings(settings: Settings) -> None:
    """An engine with no parameters has no state, but reads the settings and their files."""
    # Edited kernels need a GPU, and the parameters may not be on theirs yet.
    settings = replace(settings, kernel_dir=None)
    on_cpu = DeviceContext(torch.device("cpu")).native
    _native.Engine(on_cpu, [], _native.Views([]), settings, None, None, False)


def check_added(config: EngineConfig, added: Sequence[Member], groups: Sequence[Group]) -> None:
    """`groups` are all of the optimizer's, but the work is in proportion to `added`."""
    trained = [it for it in added if is_trained(it.parameter)]
    first = next(
        (
            (name, parameter)
            for group in groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
            if is_trained(parameter)
        ),
        None,
    )
    for member in trained:
        name, weight = member.name, member.parameter
        if first and weight.is_meta != first[1].is_meta:
            raise ValueError(
                f"parameter {name} is on {weight.device}, but {first[0]} is on {first[1].device}; "
                "either all are on meta, or none"
            )
        require_weight(name, weight, may_be_meta=True)
        if weight.grad is not None:
            require_dense(f"the gradient of {name}", weight.grad)
        if isinstance(weight, DTensor):
            Sharding.of(name, weight)
        _native.check_route(name, weight.shape, member.route)
    if config.clip_config:
        with suppress(ValueError):
            return _check_clip(config, trained)
        # A query's key may be in an earlier group.
        _check_clip(
            config, [it for it in config.router.members(groups) if is_trained(it.parameter)]
        )


def _check_clip(config: EngineConfig, members: Sequence[Member]) -> None:
    clip = Clip.find(config.clip_config or {}, members, members)
    if clip.layers:
        shapes = [(it.name, it.parameter.shape) for it in members]
        _native.check_clip(clip.threshold, clip.layers, shapes)


class Taken:
    """The parameters and names that the groups have, so that a new group need not search them."""

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._read(groups)

    def _read(self, groups: Sequence[Group]) -> None:
        # Not the parameters themselves, which must be freed when a framework swaps them out.
        self.ids = {id(it) for group in groups for it in group["params"]}
        self.names = {it for group in groups for it in group["param_names"]}

    def add(self, added: Sequence[Member], earlier: Iterable[Group]) -> None:
        if any(id(it.parameter) in self.ids or it.name in self.names for it in added):
            # The caller may have edited the groups since, so look again before refusing.
            self._read(list(earlier))
        for member in added:
            if id(member.parameter) in self.ids:
                raise ValueError(
                    f"some parameters appear in more than one parameter group: {member.name}"
                )
            if member.name in self.names:
                raise ValueError(f"two parameters are named {member.name}")
            self.ids.add(id(member.parameter))
            self.names.add(member.name)
