"""From what the caller passes as parameters to groups."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ._kinds import Kind, kinds_by_name, kinds_of, refuse_sparse
from ._options import Group, operand_name, steps_of, type_name
from ._router import Member, Router, Source

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
Named = list[tuple[str, Tensor]]

# Carries what a model showed of its parameters to the optimizer, which takes it out of the group.
KINDS_KEY = "param_kinds"


@dataclass(frozen=True)
class Grouping:
    """The optimizer's arguments that divide a group, or fill in its options."""

    # The lr and weight_decay that AdamW has for itself.
    adamw: Mapping[str, float]
    decay_norms_and_biases: bool = True
    # As the caller gave it, since a group's own table may call for another number.
    ns_steps: int | None = None

    def normalized(self, given: Group) -> Group:
        """The group with its dtypes as names, and with `ns_steps` if its own table implies that."""
        group = dict(given)
        if "momentum_dtype" in group:
            group["momentum_dtype"] = type_name(group["momentum_dtype"])
        if "ns_operand" in group:
            group["ns_operand"] = operand_name(group["ns_operand"])
        if "ns_coefficients" in group and self.ns_steps is None:
            group.setdefault("ns_steps", steps_of(group["ns_coefficients"]))
        return group

    def divide(self, group: Group, router: Router, defaults: Group) -> list[Group]:
        """A group for each rate and decay, so that schedulers reach them all."""
        use_muon, whole = group.get("use_muon"), defaults | group
        divides = use_muon is None and bool(self.adamw)
        shares: dict[tuple[bool, bool], Named] = {}
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            apart = divides and not router.member(name, parameter, whole).uses_muon
            exempt = not self.decay_norms_and_biases
            exempt = exempt and router.is_gain_or_bias(name, parameter, whole)
            shares.setdefault((apart, exempt), []).append((name, parameter))
        made = []
        for (apart, exempt), named in sorted(shares.items()) or [((False, False), [])]:
            own = with_parameters(group, named)
            if apart:
                exempt = exempt or group.get("weight_decay") == 0
                own |= {"use_muon": False, **self.adamw, **self._kept_rate(own)}
            elif use_muon is not None and not use_muon:
                own = {**self.adamw, **own}
            made.append(own | {"weight_decay": 0.0} if exempt else own)
        return made

    def _kept_rate(self, share: Group) -> Group:
        """`adamw_lr` outranks the rate of a group that it divides, unless that is 0."""
        if "lr" not in share or "lr" not in self.adamw or share["lr"] == self.adamw["lr"]:
            return {}
        if share["lr"] == 0:
            return {"lr": share["lr"]}
        warnings.warn(
            f"{share['param_names'][0]} and the rest of its group that goes to AdamW take "
            f"adamw_lr={self.adamw['lr']}, not the group's lr={share['lr']}; to give them a rate "
            "of their own, put them in a group with use_muon=False",
            stacklevel=2,
        )
        return {}


def give_own_lr(group: Group, is_first: bool, default_lr: float | Tensor, capturable: bool) -> None:
    """Gives the group its own `lr` tensor where it needs one.

    Of the groups that `Grouping.divide` made from one, only the first may keep the caller's tensor.
    """
    rate = group.get("lr", default_lr)
    is_adamw = group.get("use_muon") is False and "lr" not in group
    if isinstance(rate, Tensor) and (not is_first or is_adamw):
        # Schedulers write to a tensor in place, once for each group.
        group["lr"] = rate.clone()
    if capturable and isinstance(default_lr, Tensor) and not isinstance(rate, Tensor):
        # Replays could not follow a schedule for this group otherwise.
        group["lr"] = torch.tensor(rate, dtype=torch.float64, device=default_lr.device)


def with_parameters(group: Group, named: Named) -> Group:
    made = group | {"params": [it for _, it in named], "param_names": [it for it, _ in named]}
    return made | {"names": list(made["param_names"])} if "names" in group else made


def as_groups(
    params: Params, router: Router, defaults: Group, grouping: Grouping
) -> tuple[list[Group], Router]:
    """Parameters become a group for Muon and one for AdamW, if each has any."""
    if isinstance(params, Tensor):
        raise TypeError("params must be a model, its parameters or groups, not one tensor")
    if isinstance(params, nn.Module):
        if not router.strict:
            refuse_sparse(params)
            router = replace(router, kinds=kinds_of(params))
        params = params.named_parameters()
    items: list[Any] = list(params)
    if not items or isinstance(items[0], dict):
        if len(items) == 1 and grouping.adamw and "weight_decay" not in items[0]:
            items = [_one_rate(items[0], router, defaults)]
        return items, router
    if router.strict:
        return [{"params": items}], router
    named, by_shape = name_all({"params": items}, 0, router, defaults)
    router = replace(router, kinds={**kinds_by_name(named), **router.kinds, **by_shape})
    halves: dict[bool, Named] = {True: [], False: []}
    for name, parameter in named:
        member = router.member(name, parameter, defaults)
        if name in by_shape and member.source is Source.GUESS and member.route == "stack":
            raise ValueError(
                f"parameter {name} has shape {tuple(parameter.shape)}, which may be a stack of "
                "experts or a convolution; pass the model or model.named_parameters(), "
                f'or routes={{"{name}": "stack"}} for experts and "matrix" for a convolution'
            )
        halves[member.uses_muon].append((name, parameter))
    return [{"params": named, "use_muon": muon} for muon, named in halves.items() if named], router


def name_all(
    group: Group, index: int, router: Router, defaults: Group
) -> tuple[Named, dict[str, Kind]]:
    """A group's parameters, with the names that it gives or else made-up ones.

    Also a kind for each of those that have only their shape to be routed by.
    """
    params = group["params"]
    if isinstance(params, set):
        raise TypeError("a group's params must be in a list: a set has no fixed order")
    items: list[Any] = [params] if isinstance(params, Tensor) else list(params)
    names = group.get("names", group.get("param_names"))
    if names is not None and len(names) != len(items):
        raise ValueError(f"group {index} has {len(items)} params, but {len(names)} names")
    named = []
    by_shape: dict[str, Kind] = {}
    for position, item in enumerate(items):
        if not (_is_named(item) or isinstance(item, Tensor)):
            raise TypeError(f"group {index} has a {type(item).__name__} among its params")
        if isinstance(item, Tensor):
            item = (names[position] if names else f"group{index}[{position}]", item)
            if names is None and group.get("use_muon") is None and not router.strict:
                by_shape[item[0]] = "bare"
        named.append(item)
    return _distinct(named, router, defaults | group), by_shape


def get_default_muon_param_groups(
    model: nn.Module,
    is_muon_func: Callable[[str, Tensor], bool] | None = None,
    expert_keys: Sequence[str] | None = None,
) -> list[Group]:
    """Two groups of the model's trainable parameters: Muon's, with `names`, and AdamW's.

    `is_muon_func(name, parameter)` replaces the built-in rules. Under `expert_keys`, tensors of
    three or more axes are stacks of matrices.
    """
    refuse_sparse(model)
    kinds, keys = kinds_of(model), {"expert_keys": expert_keys}
    router = Router(kinds=kinds)
    halves: dict[bool, Named] = {True: [], False: []}
    for name, parameter in model.named_parameters():
        usual = router.member(name, parameter, keys).uses_muon
        if parameter.requires_grad:
            muon = is_muon_func(name, parameter) if is_muon_func else usual
            halves[bool(muon)].append((name, parameter))
    return [
        {
            "params": [parameter for _, parameter in named],
            "names" if muon else "param_names": [name for name, _ in named],
            "use_muon": muon,
            KINDS_KEY: {name: kinds[name] for name, _ in named if name in kinds},
            **({} if expert_keys is None else keys),
        }
        for muon, named in halves.items()
    ]


def _distinct(named: Named, router: Router, group: Group) -> Named:
    """Keeps a tied weight once, under its first name."""

    def sure_route(member: Member) -> str:
        return "matrix" if member.source is Source.GUESS else member.route

    def words(member: Member) -> str:
        return member.route + (" by a guess" if member.source is Source.GUESS else "")

    firsts: dict[Tensor, Member] = {}
    for name, parameter in named:
        member = router.member(name, parameter, group)
        first = firsts.setdefault(parameter, member)
        if sure_route(member) != sure_route(first):
            raise ValueError(
                f"parameter {name} is tied to {first.name}, but goes to {words(member)} while "
                f"that goes to {words(first)}; give both one route"
            )
    return [(it.name, parameter) for parameter, it in firsts.items()]


def _one_rate(group: Group, router: Router, defaults: Group) -> Group:
    """A lone group of named parameters asks for one rate, which AdamW's own would contradict."""
    if group.get("use_muon") is not None:
        return group
    if not isinstance(group["params"], Tensor | set):
        group = group | {"params": list(group["params"])}
    named, by_shape = name_all(group, 0, router, defaults)
    for name, parameter in () if by_shape else named:
        member = router.member(name, parameter, defaults | group)
        if not member.uses_muon and member.source is not Source.GUESS:
            raise ValueError(
                f"parameter {name} goes to AdamW, but shares its group's lr and weight_decay "
                "with Muon; pass the parameters without a group, or use one with use_muon=False"
            )
    return group


def _is_named(item: object) -> bool:
    return (
        isinstance(item, tuple)
        and len(item) == 2
        and isinstance(item[0], str)
        and isinstance(item[1], Tensor)
    )
