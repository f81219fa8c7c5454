"""Each parameter's route: the library's rules, and what the caller or a saved state says."""

import enum
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from . import _native
from ._kinds import Kind
from ._options import Group

EXPERT_KEYS = ("experts",)


class Source(enum.Enum):
    """Who chose a route."""

    RULE = enum.auto()
    GUESS = enum.auto()
    OVERRIDE = enum.auto()
    GROUP = enum.auto()
    SAVED = enum.auto()


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter, and where it goes. `reason` is only for people to read."""

    name: str
    parameter: Tensor
    group: int
    route: str
    reason: str
    source: Source

    @property
    def uses_muon(self) -> bool:
        return self.route != "adamw"


@dataclass(frozen=True)
class Router:
    """`strict` takes groups without use_muon as torch.optim.Muon does."""

    overrides: Sequence[tuple[str, str]] = ()
    strict: bool = False
    # Both by name, which outlasts sharding. `saved` has the routes that a loaded state brought.
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    saved: Mapping[str, str] = field(default_factory=dict)

    def member(self, name: str, parameter: Tensor, group: Group, index: int = 0) -> Member:
        return Member(name, parameter, index, *self._choose(name, parameter, group))

    def _choose(self, name: str, parameter: Tensor, group: Group) -> tuple[str, str, Source]:
        shape, use_muon = parameter.shape, group.get("use_muon")
        rule = _native.route(name, shape, self.kinds.get(name), expert_keys(group), self.overrides)

        def fits_group(route: str) -> bool:
            return use_muon is None or bool(use_muon) == (route != "adamw")

        if rule.is_override:
            if not fits_group(rule.route):
                raise ValueError(
                    f"routes send {name} to {rule.route}, but its group has {use_muon=}"
                )
            return rule.route, rule.reason, Source.OVERRIDE
        if name in self.saved and fits_group(self.saved[name]):
            return self.saved[name], "as in the loaded state", Source.SAVED
        if use_muon is None and self.strict:
            if parameter.ndim != 2:
                raise ValueError(
                    f"parameter {name} has shape {tuple(shape)}, but the torch preset "
                    "takes only matrices; put it in a group with use_muon"
                )
            return "matrix", "two axes", Source.RULE
        if fits_group(rule.route):
            return rule.route, rule.reason, Source.GUESS if rule.is_guess else Source.RULE
        if not use_muon:
            return "adamw", "its group", Source.GROUP
        is_stack = parameter.ndim > 2 and self._is_among_experts(name, group)
        return "stack" if is_stack else "matrix", "its group", Source.GROUP

    def _is_among_experts(self, name: str, group: Group) -> bool:
        keys = [(key, "stack") for key in expert_keys(group)]
        is_under_key = _native.route(name, (), None, (), keys).is_override
        return is_under_key or self.kinds.get(name) in ("stack", "transposed stack")

    def is_gain_or_bias(self, name: str, parameter: Tensor, group: Group) -> bool:
        kind = self.kinds.get(name)
        return _native.route(name, parameter.shape, kind, expert_keys(group), ()).is_gain_or_bias

    def members(self, groups: Sequence[Group], first_index: int = 0) -> Iterator[Member]:
        for index, group in enumerate(groups, first_index):
            names, parameters = group["param_names"], group["params"]
            if len(names) != len(parameters):
                raise ValueError(
                    f"group {index} has {len(parameters)} params, but {len(names)} names"
                )
            for name, parameter in zip(names, parameters, strict=True):
                yield self.member(name, parameter, group, index)

    def warn_of_unused(self, members: Sequence[Member]) -> None:
        """Not an error, since a pipeline stage has only some of the model."""
        for override in self.overrides:
            rules = (_native.route(it.name, (), None, (), [override]) for it in members)
            if not any(rule.is_override for rule in rules):
                warnings.warn(f"routes: {override[0]!r} matches no parameter", stacklevel=3)


def expert_keys(group: Mapping[str, Any]) -> Sequence[str]:
    keys = group.get("expert_keys")
    if isinstance(keys, str):
        raise TypeError(f"option expert_keys: must be a list, such as [{keys!r}]")
    return EXPERT_KEYS if keys is None else keys


def name_parts(name: str) -> list[str]:
    """Without those that PyTorch's compiler and activation checkpointing add."""
    return [it for it in name.split(".") if it not in ("_orig_mod", "_checkpoint_wrapped_module")]
