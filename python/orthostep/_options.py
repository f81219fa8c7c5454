"""What a parameter group says of the arithmetic."""

import json
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from . import _native
from ._tensors import TYPE_NAMES

Group = dict[str, Any]

_USUAL_STEPS: int = _native.preset("default")["ns_steps"]

_ROW_TYPES = list, tuple
_IMMUTABLE_TYPES = float, int, str, type(None), torch.dtype


def _floats(values: Sequence[Any], count: int) -> list[float]:
    if len(values) != count:
        raise ValueError(f"it needs {count} numbers")
    return [float(value) for value in values]


def _table(table: str | Sequence[Any]) -> object:
    if isinstance(table, str):
        return table
    if all(isinstance(row, _ROW_TYPES) for row in table):
        return [_floats(row, 3) for row in table]
    return _floats(table, 3)


def type_name(dtype: object) -> str:
    """Groups keep a type by its name, as torch.distributed.checkpoint cannot gather a dtype."""
    return TYPE_NAMES.get(dtype, str(dtype)) if isinstance(dtype, torch.dtype) else str(dtype)


def _steps(steps: Sequence[Any] | None) -> list[int] | None:
    if steps is None:
        return None
    numbers = [operator.index(step) for step in steps]
    if not all(0 <= step < 2**32 for step in numbers):
        raise ValueError("it needs numbers of steps")
    return numbers


def operand_name(dtype: object) -> str | None:
    return None if dtype is None else type_name(dtype)


def _number(value: float) -> float:
    """JSON has no infinity. As a limit, the largest float does what that would."""
    if math.isnan(value):
        raise ValueError("it needs a number")
    return max(-sys.float_info.max, min(float(value), sys.float_info.max))


# A group has these only if they were given. A distributed checkpoint must have every key that the
# optimizer has, and those of release 0.1 lack these.
OPTIONAL = ("ns_restarts", "ns_operand")
_PLAIN: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("lr", "weight_decay", "momentum", "eps", "adamw_eps"), float),
    **dict.fromkeys(("nesterov", "master_weights"), bool),
    **dict.fromkeys(("momentum_form", "ns_method"), str),
    "ns_steps": operator.index,
    "ns_coefficients": _table,
    "adamw_betas": lambda betas: _floats(betas, 2),
    # None is how torch.optim.Muon says "original".
    "adjust_lr_fn": lambda name: str(name or "original"),
    "momentum_dtype": type_name,
    "ns_restarts": _steps,
    "ns_operand": operand_name,
}
# The library reads these by name. A group has them only if they were given, and None turns one off.
_RULES: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("normuon", "cautious_weight_decay", "hyperball", "stochastic_rounding"), bool),
    **dict.fromkeys(("normuon_beta2", "max_grad_norm"), _number),
    "normuon_axis": str,
    "rounding_seed": operator.index,
}
NAMES = {*_PLAIN, *_RULES}
# Options that have no effect without another.
NEEDS = {
    "normuon_beta2": "normuon",
    "normuon_axis": "normuon",
    "rounding_seed": "stochastic_rounding",
}
# These decide which state there is.
OF_THE_STATE = {"momentum_dtype", "master_weights", "normuon", "normuon_axis"}
# Arguments that a group cannot set for itself.
_OF_THE_WHOLE: tuple[str, ...] = (
    "preset",
    "adamw_lr",
    "adamw_weight_decay",
    "routes",
    "clip_config",
    "offload",
)
_OF_THE_WHOLE += ("decay_norms_and_biases", "capturable")


def defaults_of(preset: str, **given: object) -> Group:
    """The preset's options, with those that are given in their place."""
    state_types = {"momentum_dtype": "f32", "master_weights": False}
    chosen = {name: value for name, value in given.items() if value is not None}
    defaults = {**_native.preset(preset), **state_types}
    if "ns_steps" not in chosen:
        chosen["ns_steps"] = steps_of(chosen.get("ns_coefficients"))
    return defaults | chosen


def steps_of(table: object) -> int:
    """Where ns_steps is not given, a table is never cut short."""
    rows = table if isinstance(table, list | tuple) else ()
    return max(_USUAL_STEPS, sum(isinstance(row, list | tuple) for row in rows))


def check_keys(group: Group, index: int) -> None:
    """A group may hold any key, but these would seem to have an effect that they do not."""
    is_adamw = group.get("use_muon") is not None and not group["use_muon"]
    for key in ("betas", "eps") if is_adamw else ("betas",):
        if key in group and f"adamw_{key}" not in group:
            raise ValueError(f"group {index} has {key}, but AdamW's is called adamw_{key}")
    for key in _OF_THE_WHOLE:
        if key in group:
            message = f"group {index}: {key} is for the whole optimizer, and is ignored here"
            warnings.warn(message, stacklevel=3)


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in plain values, so that it can be compared with a later one."""
    options = {name: _plain(group, name, convert) for name, convert in _PLAIN.items()}
    rules = rules_of(group)
    return options | {"rules": json.dumps(rules) if rules else "{}"}


def has_immutable_options(group: Mapping[str, Any]) -> bool:
    """False if one could change in place, as a list or a tensor can."""
    return _are_immutable(map(group.get, NAMES))


def _are_immutable(values: Iterable[object]) -> bool:
    others = (it for it in values if not isinstance(it, _IMMUTABLE_TYPES))
    return all(isinstance(it, tuple) and _are_immutable(it) for it in others)


def rules_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the other rules' options that the group has."""
    given = ((name, convert) for name, convert in _RULES.items() if group.get(name) is not None)
    return {name: _plain(group, name, convert) for name, convert in given}


def _plain(group: Mapping[str, Any], name: str, convert: Callable[[Any], object]) -> object:
    try:
        return convert(group.get(name) if name in OPTIONAL else group[name])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"option {name}: cannot be {group[name]!r}") from error
