"""Tells the engine where weights and gradients lie.

Each step does this for every tensor, while the GPU may be waiting for work. So these functions read
one field of all the tensors at a time, which is faster than a Python call for each tensor.
"""

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter

import torch
from torch import Tensor, UntypedStorage
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from ._tensors import PLAIN_TYPES, TYPE_NAMES, local, require_plain, unwrapped

# Where a tensor's elements are: its storage, that storage's address and bytes, and then its own
# type, offset, shape and strides. A named tuple would take as long to make as all of these.
View = tuple[UntypedStorage, int, int, str, int, Sequence[int], Sequence[int]]


def views(tensors: Sequence[Tensor]) -> list[View]:
    """Where each one lies. They must be tensors that `require_plain` accepts."""
    storages = list(map(Tensor.untyped_storage, tensors))
    found: list[View] = list(
        zip(
            storages,
            map(UntypedStorage.data_ptr, storages),
            map(UntypedStorage.nbytes, storages),
            map(TYPE_NAMES.get, map(attrgetter("dtype"), tensors), repeat("")),
            map(Tensor.storage_offset, tensors),
            map(attrgetter("shape"), tensors),
            map(Tensor.stride, tensors),
            strict=True,
        )
    )
    # An empty shard's address is arbitrary, and must not make it look tied to another.
    return [(it[0], 0, 0, it[3], 0, *it[5:]) if 0 in it[5] else it for it in found]


def local_blocks(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """This rank's block of each, from inside any DTensor or wrapper."""
    return weights if _are_plain(weights) else list(map(unwrapped, weights))


def relocated(old: View) -> View:
    """The same elements, wherever a resize has since left their storage."""
    storage, _, size = old[:3]
    return (storage, storage.data_ptr(), storage.nbytes(), *old[3:]) if size else old


def type_and_shape(of: View) -> tuple[str, Sequence[int]]:
    return of[3], of[5]


def gradient_views(
    names: Sequence[str], weights: Sequence[Tensor], device: torch.device, errors: list[Exception]
) -> list[View | None]:
    """Where each weight's gradient lies, or None if it has none.

    A bad one is added to `errors` and not raised, since a later one may need a collective.
    """
    gradients: list[Tensor | None] = list(map(attrgetter("grad"), weights))
    if not (_are_plain(weights) and _are_ready(_present(gradients), device)):
        gradients = []
        for name, weight in zip(names, weights, strict=True):
            try:
                gradients.append(_gradient_block(name, weight))
            except Exception as error:
                errors.append(error)
    try:
        found = iter(views(_present(gradients)))
    except RuntimeError as error:
        # PyTorch refuses some tensors' storage, such as those that torch.func has wrapped.
        errors.append(error)
        return []
    return [None if it is None else next(found) for it in gradients]


def _present(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [it for it in gradients if it is not None]


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return PLAIN_TYPES.issuperset(map(type, tensors))


def _are_ready(gradients: Sequence[Tensor], device: torch.device) -> bool:
    """Whether `_gradient_block` would pass each one as it is."""
    usual = {(torch.strided, False, dtype, device) for dtype in TYPE_NAMES}
    return (
        _are_plain(gradients)
        and usual.issuperset(map(attrgetter("layout", "is_nested", "dtype", "device"), gradients))
        and not any(map(Tensor.is_neg, gradients))
        and all(map(Tensor.numel, gradients))
    )


def _gradient_block(name: str, weight: Tensor) -> Tensor | None:
    """This rank's part of the gradient."""
    gradient = weight.grad
    if gradient is None:
        return None
    if isinstance(weight, DTensor):
        if not isinstance(gradient, DTensor) or gradient.device_mesh != weight.device_mesh:
            raise TypeError(f"the gradient of {name} must be a DTensor on its parameter's mesh")
        if gradient.placements != weight.placements:
            # Tensor parallelism leaves some gradients partial.
            gradient = gradient.redistribute(placements=weight.placements)
        gradient = local(gradient)
    if isinstance(gradient, AsyncCollectiveTensor):
        gradient = gradient.wait()
    block = unwrapped(weight)
    if type(gradient) is type(local(weight)):
        gradient = unwrapped(gradient)
    require_plain(f"the gradient of {name}", gradient)
    if gradient.device != block.device:
        raise ValueError(f"the gradient of {name} is on {gradient.device}, not {block.device}")
    # Empty shards of one tensor do not always have the same shape.
    return gradient.resolve_neg() if gradient.numel() or block.numel() else block
