"""From what the caller passes as parameters to groups, and from groups to routes."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from . import _native
from ._options import Group

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
Named = list[tuple[str, Tensor]]

EXPERT_KEYS = ("experts",)


@dataclass(frozen=True, eq=False)
class Member:
    """A parameter, and where it goes."""

    name: str
    parameter: Tensor
    group: int
    route: str
    reason: str


@dataclass(frozen=True)
class Router:
    """`strict` takes groups without use_muon as torch.optim.Muon does."""

    overrides: Sequence[tuple[str, str]] = ()
    strict: bool = False

    def route(self, name: str, parameter: Tensor, group: Mapping[str, Any]) -> tuple[str, str]:
        keys, use_muon = group.get("expert_keys"), group.get("use_muon")
        if isinstance(keys, str):
            raise TypeError(f"option expert_keys: must be a list, such as [{keys!r}]")
        keys = EXPERT_KEYS if keys is None else keys
        route, reason = _native.route(name, parameter.shape, keys, self.overrides)
        if use_muon is None and self.strict and reason != "override":
            if parameter.ndim != 2:
                raise ValueError(
                    f"parameter {name} has shape {tuple(parameter.shape)}, but the torch preset "
                    "takes only matrices; put it in a group with use_muon"
                )
            return "matrix", "two axes"
        if use_muon is None or bool(use_muon) == (route != "adamw"):
            return route, reason
        if reason == "override":
            raise ValueError(f"routes send {name} to {route}, but its group has {use_muon=}")
        return "matrix" if use_muon else "adamw", "its group"

    def members(self, groups: Sequence[Group]) -> Iterator[Member]:
        for index, group in enumerate(groups):
            names, parameters = group["param_names"], group["params"]
            if len(names) != len(parameters):
                raise ValueError(
                    f"group {index} has {len(parameters)} params, but {len(names)} names"
                )
            for name, parameter in zip(names, parameters, strict=True):
                yield Member(name, parameter, index, *self.route(name, parameter, group))

    def warn_of_unused(self, members: Sequence[Member]) -> None:
        """Not an error, since a pipeline stage has only some of the model."""
        for override in self.overrides:
            reasons = (_native.route(it.name, (), (), [override])[1] for it in members)
            if "override" not in reasons:
                warnings.warn(f"routes: {override[0]!r} matches no parameter", stacklevel=3)

    def distinct(self, named: Named, group: Mapping[str, Any]) -> Named:
        """Keeps a tied weight once, under its first name."""
        firsts: dict[Tensor, tuple[str, str]] = {}
        for name, parameter in named:
            route = self.route(name, parameter, group)[0]
            first, its_route = firsts.setdefault(parameter, (name, route))
            if route != its_route:
                raise ValueError(
                    f"parameter {name} is tied to {first}, but goes to {route} while that goes "
                    f"to {its_route}; give both one route"
                )
        return [(name, parameter) for parameter, (name, _) in firsts.items()]

    def as_groups(self, params: Params, defaults: Group) -> list[Group]:
        """Named parameters become a group for Muon and one for AdamW, if each has any."""
        if isinstance(params, Tensor):
            raise TypeError("params must be a model, named parameters or groups, not one tensor")
        items: list[Any] = list(
            params.named_parameters() if isinstance(params, nn.Module) else params
        )
        if not items or isinstance(items[0], dict):
            return items
        if self.strict or not all(map(_is_named, items)):
            return [{"params": items}]
        tables = _embedding_tables(params) if isinstance(params, nn.Module) else set()
        halves: dict[bool, Named] = {True: [], False: []}
        for name, parameter in self.distinct(items, defaults):
            route, reason = self.route(name, parameter, defaults)
            is_table = parameter in tables and reason != "override"
            halves[route != "adamw" and not is_table].append((name, parameter))
        return [{"params": named, "use_muon": muon} for muon, named in halves.items() if named]

    def name_all(self, group: Group, index: int, defaults: Group) -> Named:
        """A group's parameters, with the names that it gives or else made-up ones."""
        params = group["params"]
        if isinstance(params, set):
            raise TypeError("a group's params must be in a list: a set has no fixed order")
        items: list[Any] = [params] if isinstance(params, Tensor) else list(params)
        names = group.get("names", group.get("param_names"))
        if names is not None and len(names) != len(items):
            raise ValueError(f"group {index} has {len(items)} params, but {len(names)} names")
        named = []
        for position, item in enumerate(items):
            if not (_is_named(item) or isinstance(item, Tensor)):
                raise TypeError(f"group {index} has a {type(item).__name__} among its params")
            if isinstance(item, Tensor):
                if names is None and group.get("use_muon") is None and not self.strict:
                    raise ValueError(
                        "parameters without names cannot be routed; pass the model, "
                        'model.named_parameters(), groups with use_muon, or preset="torch"'
                    )
                item = (names[position] if names else f"group{index}[{position}]", item)
            named.append(item)
        return self.distinct(named, defaults | group)


def get_default_muon_param_groups(
    model: nn.Module,
    is_muon_func: Callable[[str, Tensor], bool] | None = None,
    expert_keys: Sequence[str] | None = None,
) -> list[Group]:
    """Two groups of the model's trainable parameters: Muon's, with `names`, and AdamW's.

    `is_muon_func(name, parameter)` replaces the built-in rules. Under `expert_keys`, tensors of
    three or more axes are stacks of matrices.
    """
    tables, keys = _embedding_tables(model), {"expert_keys": expert_keys}
    halves: dict[bool, Named] = {True: [], False: []}
    for name, parameter in model.named_parameters():
        usual = Router().route(name, parameter, keys)[0] != "adamw" and parameter not in tables
        if parameter.requires_grad:
            muon = is_muon_func(name, parameter) if is_muon_func else usual
            halves[bool(muon)].append((name, parameter))
    return [
        {
            "params": [parameter for _, parameter in named],
            "names" if muon else "param_names": [name for name, _ in named],
            "use_muon": muon,
            **({} if expert_keys is None else keys),
        }
        for muon, named in halves.items()
    ]


def _is_named(item: object) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) == 2
        and isinstance(item[0], str)
        and isinstance(item[1], Tensor)
    )


def _embedding_tables(model: nn.Module) -> set[Tensor]:
    tables = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            if module.sparse and module.weight.requires_grad:
                weight = f"{name}.weight".lstrip(".")
                raise TypeError(f"parameter {weight} gets sparse gradients; set sparse=False")
            tables.add(module.weight)
    return tables
