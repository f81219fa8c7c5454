"""The ordered mean as FSDP2's reduce-scatter and HSDP's all-reduce."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_api import ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultReduceScatter,
    ProcessGroupAllocReduceScatter,
)
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from ._ordered_mean import ordered_mean, refusal


class _OrderedReduceScatter(ReduceScatter):
    """FSDP2's reduce-scatter, with the sum over the replicas and the division in it."""

    def __init__(
        self, usual: ReduceScatter, replicas: ProcessGroup | None, divisor: float | None
    ) -> None:
        self.usual, self.replicas, self.divisor = usual, replicas, divisor

    def allocate(
        self, size: Sequence[int | torch.SymInt], *, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        return self.usual.allocate(size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: object,
        async_op: bool = False,
    ) -> None:
        ordered_mean(output_tensor, input_tensor, group, self.replicas, self.divisor)

    def unsharded(self, gradients: Tensor) -> None:
        ordered_mean(gradients, gradients, None, self.replicas, self.divisor)


@contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    before = {key: getattr(owner, key) for key in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def _post_backward(name: str, group: FSDPParamGroup, *unused: object) -> None:
    """FSDP2's own, under settings that leave all the arithmetic to the ordered mean.

    They last for this call alone, so the caller's settings stay the caller's to read and change.
    """
    _check_fsdp(name, group)
    mesh = group.mesh_info
    shards = getattr(mesh, "shard_process_group", None)
    replicas = None if mesh.replicate_mesh_dim is None else group._all_reduce_process_group
    ours = _OrderedReduceScatter(group._reduce_scatter_comm, replicas, group.gradient_divide_factor)
    settings: dict[str, object] = {
        "_reduce_scatter_comm": ours,
        "gradient_divide_factor": 1.0,
        "force_sum_reduction_for_comms": True,
    }
    if shards is None or shards.size() == 1:
        # With one shard FSDP2 skips the reduce-scatter, but it still calls this hook.
        settings["_all_reduce_hook"] = ours.unsharded
        settings["_all_reduce_hook_stream"] = group.comm_ctx.reduce_scatter_stream
    # With no group of replicas, FSDP2 skips its all-reduce, which it has no way to replace.
    no_replicas = {} if replicas is None else {"replicate_process_group": None}
    with _replaced(group, **settings), _replaced(mesh, **no_replicas):
        FSDPParamGroup.post_backward(group, *unused)


def _check_fsdp(name: str, group: FSDPParamGroup) -> None:
    usual = DefaultReduceScatter, ProcessGroupAllocReduceScatter
    if type(group._reduce_scatter_comm) not in usual:
        raise refusal(name, "has a reduction of its own, from set_custom_reduce_scatter")
    if group._all_reduce_hook is not None:
        raise refusal(name, "has a reduction of its own, from set_all_reduce_hook")


def changes_to_fsdp(name: str, module: FSDPModule) -> list[Callable[[], None]]:
    """Checks the module, and returns what is left to do to it."""
    state = module._get_fsdp_state()
    # After PyTorch 2.11 a module has a group for each of its parameters' meshes.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [_change_to_group(name, group) for group in groups if group is not None]


def _change_to_group(name: str, group: FSDPParamGroup) -> Callable[[], None]:
    _check_fsdp(name, group)
    ranks = group.mesh_info.mesh.mesh.flatten().tolist()
    if ranks != sorted(ranks):
        raise refusal(name, f"is on a mesh whose ranks do not ascend: {ranks}")
    return partial(setattr, group, "post_backward", partial(_post_backward, name, group))
