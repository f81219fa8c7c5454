"""Puts the ordered mean in the place of PyTorch's own gradient reductions."""

from collections.abc import Callable

from torch import nn
from torch.distributed._composable.replicate import DDP as Replicated
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ._reduction_ddp import changes_to_ddp, changes_to_replicated
from ._reduction_fsdp import changes_to_fsdp


def reduce_in_order(model: nn.Module) -> None:
    """Makes the reduced gradients' bits depend only on the ranks' gradients and their number.

    Call it on every rank, once the model is wrapped in `DistributedDataParallel`, `fully_shard`
    or `replicate`. A second call changes nothing, and neither does one that raises.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"reduce_in_order takes a module, not a {type(model).__name__}")
    changes: list[Callable[[], None]] = []
    wrapped: set[int] = set()
    for path, module in model.named_modules():
        name = f"module {path}" if path else "the model"
        if isinstance(module, FSDPModule):
            changes += changes_to_fsdp(name, module)
        elif isinstance(module, DistributedDataParallel):
            changes += changes_to_ddp(name, module, module)
        elif isinstance(module, Replicated):
            changes += changes_to_replicated(name, module)
        else:
            continue
        wrapped.update(map(id, module.parameters()))
    outside = [
        f"parameter {name}"
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and id(parameter) not in wrapped
    ]
    if outside or not wrapped:
        raise ValueError(
            f"{outside[0] if wrapped else 'the model'} is not under DistributedDataParallel, "
            "fully_shard or replicate. Wrap the whole model first, and pass reduce_in_order "
            "the result"
        )
    for change in changes:
        change()
