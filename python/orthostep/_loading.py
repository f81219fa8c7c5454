"""Reads state that this optimizer, or another Muon, has written."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._engines import Engines, State
from ._options import OF_THE_STATE, OPTIONAL, Group, options_of
from ._router import name_parts
from ._saved_routes import FORMAT_KEY, recorded, recorded_rules
from ._state import MOMENTUM, PER_LINE, STEP
from ._tensors import local

# These describe the model or this run's memory, so a load leaves them as they are.
_OWN_KEYS = {"params", "names", "param_names", "use_muon", "expert_keys", "none_grad"}
_OWN_KEYS |= {*OF_THE_STATE, FORMAT_KEY}
# These add a key to each Muon parameter's state, which starts so.
_RULES_WITH_STATE = {"normuon": PER_LINE, "stochastic_rounding": STEP}
_MOMENTS = (MOMENTUM, "exp_avg")


def saved_groups(saved: Mapping[str, Any]) -> Sequence[Group]:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("this is not an optimizer's state: it needs state and param_groups")
    return list(saved["param_groups"])


def load(saved: Mapping[str, Any], engines: Engines, groups: list[Group], state: State) -> None:
    """Checks everything before it changes anything."""
    theirs = saved_groups(saved)
    _warn_of_unread(theirs, saved["state"])
    changes, gains, entries = option_changes(theirs, groups), [], {}
    for own, other, change in zip(groups, theirs, changes, strict=True):
        gains.append(_gain(_form_of(other), own | change))
        for parameter, key in zip(own["params"], _keys_for(own, other), strict=True):
            entries[parameter] = _entry_at(saved["state"], key)
        _require_rules_state(own, other, [entries[it] for it in own["params"]])
    writes = [it.prepare(entries[it.parameter], gains[it.member.group]) for it in engines.states]

    engines.write(writes, state)
    for member in engines.members:
        # A frozen parameter's state waits until it trains.
        if member.parameter not in state and (entry := copy.deepcopy(entries[member.parameter])):
            if MOMENTUM in entry:
                entry[MOMENTUM] *= gains[member.group]
            state[member.parameter] = entry
    change_options(groups, changes, keeps_rates=engines.capturable is not None)
    pairs = zip(groups, theirs, strict=True)
    if any(entries.values()) and any(
        it.get("normuon") and not was.get("normuon") for it, was in pairs
    ):
        warnings.warn("the state is from before normuon, whose sizes start at zero", stacklevel=2)


def change_options(groups: Sequence[Group], changes: Sequence[Group], keeps_rates: bool) -> None:
    """With `keeps_rates`, a rate that is a tensor stays that tensor, which a graph may read."""
    filled: dict[Tensor, float] = {}
    for group, change in zip(groups, changes, strict=True):
        rate = group["lr"]
        group.update(change)
        if keeps_rates and isinstance(rate, Tensor):
            value = float(group["lr"])
            # Groups that share a tensor may have been saved with different rates.
            own = rate if filled.setdefault(rate, value) == value else rate.clone()
            group["lr"] = own.fill_(value)


def option_changes(theirs: Sequence[Group], groups: Sequence[Group]) -> list[Group]:
    """What a load writes into each group. Raises if the saved groups do not fit."""
    saved_sizes, sizes = ([len(it["params"]) for it in each] for each in (theirs, groups))
    if saved_sizes != sizes:
        raise ValueError(
            f"the state has groups of {saved_sizes} parameters, but the optimizer has {sizes}; "
            "import_momentum takes momentum from other groups"
        )
    changes = []
    for own, other in zip(groups, theirs, strict=True):
        options = recorded_rules(other) | other
        change = copy.deepcopy({key: it for key, it in options.items() if key not in _OWN_KEYS})
        change |= {key: None for key in OPTIONAL if key in own and key not in other}
        change["inexact"] = own["inexact"] or other.get("inexact", False)
        try:
            _native.check_options(options_of(own | change))
        except ValueError as error:
            raise ValueError(f"{error} (the saved options outrank the optimizer's)") from None
        _form_of(other)  # Refuses a later format, and an unknown optimizer's.
        changes.append(change)
    return changes


def _require_rules_state(own: Group, other: Group, entries: Sequence[Mapping[str, Any]]) -> None:
    """torch.distributed.checkpoint passes over the state that the optimizer has no place for."""
    saved = recorded_rules(other) | other
    for name, start in _RULES_WITH_STATE.items():
        lacking = (it for it in entries if not any(str(key).startswith(start) for key in it))
        if saved.get(name) and not own.get(name) and any(MOMENTUM in it for it in lacking):
            raise ValueError(
                f"the state was saved with {name}=True, but that rule's part of it was not read; "
                "build the optimizer with that option, or set it to False in the saved groups"
            )


def import_momentum(
    source: torch.optim.Optimizer | Mapping[str, Tensor],
    form: str | None,
    engines: Engines,
    groups: Sequence[Group],
    state: State,
) -> list[str]:
    if form not in ("sum", "average") and (form is not None or isinstance(source, Mapping)):
        raise ValueError(f'option form: must be "sum" or "average", not {form!r}')
    muon = {own.name: own for own in engines.states if own.member.uses_muon}
    found: dict[str, tuple[Tensor, str]] = {}
    if isinstance(source, Mapping):
        for name in source.keys() - muon.keys():
            raise ValueError(f"the optimizer has no parameter {name} that goes to Muon")
        found = {name: (momentum, str(form)) for name, momentum in source.items()}
    else:
        homes = {it: group for group in source.param_groups for it in group["params"]}
        for name, own in muon.items():
            entry = source.state.get(own.parameter, {})
            if (momentum := entry.get(MOMENTUM, entry.get("momentum"))) is not None:
                found[name] = momentum, form or _form_of(homes[own.parameter])
    if not found:
        raise ValueError("the source has no momentum for any of this optimizer's Muon parameters")
    writes = []
    for name, (momentum, its_form) in found.items():
        own = muon[name]
        gain = _gain(its_form, groups[own.member.group])
        writes.append(own.prepare(own.entry | {MOMENTUM: momentum}, gain))
    engines.write(writes, state)
    return list(found)


def _warn_of_unread(theirs: Sequence[Group], state: Mapping[Any, Any]) -> None:
    """With `allow_partial_load`, torch.distributed.checkpoint passes over the keys that it lacks.

    A parameter that has changed sides then has zeros, in a group that was saved without its name.
    """
    for other in theirs:
        # Its keys are names too, but without a wrapper's first parts.
        names = map(name_parts, other.get("param_names", ()))
        endings = {".".join(it[start:]) for it in names for start in range(len(it))}
        strangers = [it for it in other["params"] if it not in endings]
        for key in strangers if len(strangers) < len(other["params"]) else ():
            moments = [it for name, it in _entry_at(state, key).items() if name in _MOMENTS]
            if any(isinstance(it, Tensor) and not local(it).any() for it in moments):
                warnings.warn(
                    f"no state was read for {key}; if the checkpoint has it under another route, "
                    "call load_routes before loading",
                    stacklevel=5,
                )


def _entry_at(state: Mapping[Any, Any], key: object) -> dict[str, Any]:
    """Given an optimizer itself, torch.distributed.checkpoint fills its tensors in place.

    It puts the other values, the step counts among them, under each position as a string.
    """
    return {**state.get(key, {}), **state.get(str(key), {})}


def _keys_for(own: Group, other: Group) -> list[Any]:
    """By position, unless the saved group has the same names in another order."""
    keys, names = list(other["params"]), other.get("param_names") or other.get("names") or ()
    # torch.distributed.checkpoint has put names in the keys' place, in our order.
    if sorted(names) != sorted(own["param_names"]) or any(isinstance(it, str) for it in keys):
        return keys
    by_name = dict(zip(names, keys, strict=True))
    return [by_name[name] for name in own["param_names"]]


def _form_of(group: Mapping[str, Any]) -> str:
    """Whose group it is says how its momentum was kept."""
    if FORMAT_KEY in group:
        recorded(group)  # Refuses a later format.
        return str(group["momentum_form"])
    if {"ns_coefficients", "adjust_lr_fn"} <= group.keys():
        return "average"  # torch.optim.Muon
    if {"use_muon", "adamw_betas", "none_grad"} <= group.keys():
        return "sum"  # Motif
    raise ValueError(
        "the state does not say whether its momentum is a sum or an average; "
        "use import_momentum with form="
    )


def _gain(form: str, group: Mapping[str, Any]) -> float:
    """An average is the sum times 1 - mu."""
    if form == group["momentum_form"]:
        return 1.0
    share = 1 - float(group["momentum"])
    return share if form == "sum" else 1 / share
