"""Reads meshes and placements, and connects the ranks that share tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from . import _native
from ._devices import DeviceContext

# The size of a mesh axis, the dimension that it splits if any, and a strided shard's split factor.
Axis = tuple[int, int | None, int]
# A peer, and the bytes that go to it or come from it.
Message = tuple[int, bytearray]

# Keeps our messages apart from those of the caller's pipeline.
TAG = 0x4D75


@dataclass(frozen=True)
class Sharding:
    """How a tensor lies over ranks."""

    axes: Sequence[Axis]
    # The global rank at each position of the mesh. Empty for a tensor that is this rank's own.
    ranks: Sequence[int]
    # For each axis: its group, and the rank at its start.
    axis_groups: Sequence[tuple[ProcessGroup, int]]

    @staticmethod
    def over(group: ProcessGroup | None) -> "Sharding":
        """Replicated over the group, if there is one."""
        if group is None:
            return Sharding([(1, None, 1)], [], [])
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"{group!r} is not a process group that this rank is in")
        ranks = dist.get_process_group_ranks(group)
        return Sharding([(len(ranks), None, 1)], ranks, [(group, ranks[0])])

    @staticmethod
    def of(name: str, tensor: DTensor) -> "Sharding":
        mesh, own = tensor.device_mesh, tensor.device_mesh.get_coordinate()
        if own is None:
            raise ValueError(f"parameter {name} is on a mesh that this rank is not in")
        axes: list[Axis] = []
        for size, placement in zip(mesh.shape, tensor.placements, strict=True):
            if isinstance(placement, _StridedShard):
                axes.append((size, placement.dim % tensor.ndim, int(placement.split_factor)))
            elif type(placement) is Shard:
                axes.append((size, placement.dim % tensor.ndim, 1))
            elif type(placement) is Replicate:
                axes.append((size, None, 1))
            else:
                raise ValueError(
                    f"parameter {name} has placement {placement!r}, but must be sharded "
                    "or replicated"
                )
        grid = mesh.mesh
        starts = [int(grid[(*own[:axis], 0, *own[axis + 1 :])]) for axis in range(mesh.ndim)]
        axis_groups = [(mesh.get_group(axis), start) for axis, start in enumerate(starts)]
        return Sharding(
            axes, grid.flatten().tolist(), [it for it in axis_groups if it[0].size() > 1]
        )

    def of_leading(self, dimensions: int) -> "Sharding":
        """Split as this is along the first dimensions, and whole along the rest."""
        axes = [
            (size, dim, factor) if dim is not None and dim < dimensions else (size, None, 1)
            for size, dim, factor in self.axes
        ]
        return Sharding(axes, self.ranks, self.axis_groups)

    def block(self, shape: Sequence[int]) -> tuple[slice, ...]:
        """This rank's part of a whole tensor."""
        position = self.ranks.index(dist.get_rank()) if self.ranks else 0
        return tuple(slice(*bounds) for bounds in _native.block(shape, self.axes, position))

    def all_reduce_max(self, values: Tensor) -> Tensor:
        """Each element's largest value on any rank, in place."""
        for group, _ in self.axis_groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
        return values

    def connect(self, context: DeviceContext, time_limit: float | None) -> _native.Transport | None:
        """A transport whose ranks are numbered by their position here. Only they take part."""
        if len(self.ranks) < 2:
            return None
        rank, size = self.ranks.index(dist.get_rank()), len(self.ranks)
        if context.device.type == "cuda":
            with torch.cuda.device(context.device):
                seconds = time_limit or 120
                return _native.Transport.nccl(context.native, rank, size, seconds, self._broadcast)
        limit = timedelta(seconds=time_limit or 3600)
        return _native.Transport.blocking(rank, size, partial(self._exchange, self._gloo(), limit))

    def _broadcast(self, own: bytes) -> bytes:
        held = [own]
        for group, start in self.axis_groups:
            dist.broadcast_object_list(held, start, group)
        return held[0]

    def _gloo(self) -> ProcessGroup:
        for group in (*(group for group, _ in self.axis_groups), dist.group.WORLD):
            members = dist.get_process_group_ranks(group)
            if (
                group
                and "cpu:gloo" in dist.get_backend_config(group)
                and set(self.ranks) <= set(members)
            ):
                return group
        raise ValueError(f"CPU tensors on ranks {self.ranks} need a gloo group that has them all")

    def _exchange(
        self, group: ProcessGroup, limit: timedelta, sends: list[Message], receives: list[Message]
    ) -> None:
        # Messages between pairs need no group of exactly these ranks, which all would have to make.
        started = [
            start(torch.frombuffer(data, dtype=torch.uint8), self.ranks[peer], group, TAG)
            for start, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, data in messages
        ]
        for work in filter(None, started):
            work.wait(limit)
