"""Finds this rank's blocks of the weights and gradients, for the engine.

Each step does this for every tensor, while the GPU may be waiting for work. So plain tensors, which
need no unwrapping, are looked at all at once.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from ._native import Views
from ._tensors import PLAIN_TYPES, local, require_plain, unwrapped


def local_blocks(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """This rank's block of each, from inside any DTensor or wrapper."""
    are_plain = PLAIN_TYPES.issuperset(map(type, weights))
    return weights if are_plain else list(map(unwrapped, weights))


def gradient_views(
    names: Sequence[str], weights: Sequence[Tensor], weight_views: Views, errors: list[Exception]
) -> Views:
    """Where each weight's gradient lies, if it has one.

    A bad one is added to `errors` and not raised, since a later one may need a collective.
    """
    if (views := weight_views.of_gradients(weights, list(PLAIN_TYPES))) is not None:
        return views
    gradients = []
    for name, weight in zip(names, weights, strict=True):
        try:
            gradients.append(_gradient_block(name, weight))
        except Exception as error:
            errors.append(error)
    try:
        return Views(gradients)
    except RuntimeError as error:
        # PyTorch refuses some tensors' storage, such as those that torch.func has wrapped.
        errors.append(error)
        return Views([])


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
