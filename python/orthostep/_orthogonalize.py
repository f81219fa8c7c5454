"""The iteration alone, for those who write their own optimizer."""

import functools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from . import _native
from ._devices import DeviceContext, Settings, outside_graphs
from ._edited import changes_the_bits
from ._options import defaults_of, options_of
from ._tensors import TYPE_NAMES, require_plain

_ONE_AT_A_TIME = threading.Lock()


@outside_graphs
@torch.no_grad()
def orthogonalize(
    tensor: Tensor,
    *,
    preset: str = "default",
    ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]] | None = None,
    ns_steps: int | None = None,
    ns_method: Literal["auto", "standard", "gram"] | None = None,
    eps: float | None = None,
    dtype: torch.dtype | None = None,
    ns_restarts: Sequence[int] | None = None,
    ns_operand: torch.dtype | None = None,
    kernel_dir: str | os.PathLike[str] | None = None,
) -> Tensor:
    """Normalises and iterates each matrix of the last two axes, exactly as a step does.

    The result is a new tensor with no gradient, of the input's type unless `dtype` is given.
    A DTensor is gathered, iterated on every rank and sharded again.
    The kernels of a `kernel_dir` are read at each call, with a warning if they change the bits.
    """
    given = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "ns_method": ns_method}
    group = defaults_of(preset, eps=eps, ns_restarts=ns_restarts, ns_operand=ns_operand, **given)
    options = json.dumps(options_of(group))
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a {type(tensor).__name__} cannot be orthogonalized; pass a tensor")
    if dtype is not None and dtype not in TYPE_NAMES:
        raise TypeError(f"dtype must be float32, bfloat16 or float16, not {dtype}")
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    require_plain("the tensor to orthogonalize", whole)

    whole = whole.resolve_neg()
    result = torch.empty(whole.shape, dtype=dtype or whole.dtype, device=whole.device)
    with _ONE_AT_A_TIME:
        if kernel_dir is None:
            context, orthogonalizer = _shipped(whole.device, options)
        else:
            changes_the_bits(whole.device, [group], Settings(kernel_dir=kernel_dir))
            context, orthogonalizer = _build(whole.device, options, os.fspath(kernel_dir))
        with context.in_order():
            orthogonalizer.run(whole, result)
    if not isinstance(tensor, DTensor):
        return result
    mesh = tensor.device_mesh
    placements = [Replicate() if it.is_partial() else it for it in tensor.placements]
    replicated = DTensor.from_local(result, mesh, [Replicate()] * mesh.ndim)
    return replicated.redistribute(placements=placements)


def kernels_of(device: torch.device, options: Mapping[str, Any]) -> list[str]:
    """The product kernels of the last call with these options."""
    with _ONE_AT_A_TIME:
        return _shipped(device, json.dumps(options))[1].kernels()


def _build(
    device: torch.device, options: str, kernel_dir: str | None = None
) -> tuple[DeviceContext, _native.Orthogonalizer]:
    context = DeviceContext(device)
    return context, _native.Orthogonalizer(context.native, json.loads(options), kernel_dir)


# Each keeps its workspace. One with edited kernels is not kept, as the next edit must show.
_shipped = functools.lru_cache(maxsize=4)(_build)
