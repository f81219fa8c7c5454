"""What a parameter group says of the arithmetic."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _native
from ._tensors import TYPE_NAMES

Group = dict[str, Any]

_USUAL_STEPS: int = _native.preset("default")["ns_steps"]


def _floats(values: Sequence[Any], count: int) -> list[float]:
    if len(values) != count:
        raise ValueError(f"it needs {count} numbers")
    return [float(value) for value in values]


def _table(table: str | Sequence[Any]) -> object:
    if isinstance(table, str):
        return table
    if all(isinstance(row, list | tuple) for row in table):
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
# Arguments that a group cannot set for itself.
_OF_THE_WHOLE: tuple[str, ...] = (
    "preset",
    "adamw_lr",
    "adamw_weight_decay",
    "routes",
    "clip_config",
    "offload",
)
_OF_THE_WHOLE += ("decay_norms_and_biases",)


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
    options = {}
    for name, plain in _PLAIN.items():
        try:
            options[name] = plain(group.get(name) if name in OPTIONAL else group[name])
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"option {name}: cannot be {group[name]!r}") from error
    return options
