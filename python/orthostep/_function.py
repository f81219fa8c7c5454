"""The caller's own function, in place of the normalisation and the iteration."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _native
from ._devices import DeviceContext
from ._tensors import borrow

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class FunctionHolder:
    """The optimizer keeps this alive, and its engines have only a weak reference to it.

    A function may lead back to the optimizer, as a model's method does, and the garbage collector
    cannot follow a cycle through an engine.
    """

    function: Function


def require_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"option orthogonalizer: must be a function, not {function!r}")


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def call(function: Function, directions: Tensor) -> Tensor:
    """The function gets a contiguous copy, which it may change or keep."""
    result: object = function(directions.clone(memory_format=torch.contiguous_format))
    if not isinstance(result, Tensor) or not result.is_floating_point():
        found = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(f"{name_of(function)} must return a floating-point tensor, not {found}")
    if result.shape != directions.shape:
        shapes = f"{list(directions.shape)}, not {list(result.shape)}"
        raise ValueError(f"{name_of(function)} must return its input's shape, {shapes}")
    return result


def call_in_step(
    reference: "weakref.ref[FunctionHolder]",
    context: DeviceContext,
    guards: bool,
    source: _native.StateBuffer,
    target: _native.StateBuffer,
) -> None:
    """What the engine calls for each batch. With the guard, the host waits to see the result."""
    holder = reference()
    assert holder is not None
    function = holder.function
    # A caller's autocast is meant for the model, and would round the function's products.
    plain = torch.autocast(context.device.type, enabled=False)
    with context.on_stream(), plain:
        updates = borrow(target, context.device)
        updates.copy_(call(function, borrow(source, context.device)))
        if guards and not updates.isfinite().all():
            raise FloatingPointError(
                f"{name_of(function)} returned a NaN, an infinity or a value too large for "
                f"{updates.dtype}; note that an unused expert's matrix is all zeros"
            )
