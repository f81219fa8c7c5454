"""Reads meshes and placements, and connects the ranks that share tensors."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from . import _native
from ._devices import DeviceContext
from ._links import Link, NcclLink, is_connected, time_limit_of

# The size of a mesh axis, the dimension that it splits if any, and a strided shard's split factor.
Axis = tuple[int, int | None, int]

# The least default time limit on CPUs, where one rank may iterate for long while another waits.
_CPU_SECONDS = 3600


@dataclass(frozen=True)
class Sharding:
    """How a tensor lies over ranks."""

    axes: Sequence[Axis]
    # The global rank at each position of the mesh. Empty for a tensor that is this rank's own.
    ranks: Sequence[int]
    # For each axis: its group, and the rank at its start.
    axis_groups: Sequence[tuple[ProcessGroup, int]]
    # The group that carries exchanges. Without one, the ranks get a communicator of their own.
    carrier: ProcessGroup | None = None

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

    def with_carrier(self, device: torch.device, own_communicator: bool) -> "Sharding":
        """Picks the caller's group that exchanges will go over. All ranks pick alike."""
        if len(self.ranks) < 2 or (device.type == "cuda" and own_communicator):
            return self
        group = self._group_of_all("cuda:nccl" if device.type == "cuda" else "cpu:gloo")
        if device.type != "cuda":
            if group is None:
                raise ValueError(
                    f"CPU tensors on ranks {self.ranks} need a gloo group that has them all"
                )
        elif group is None:
            return self._without_carrier("no NCCL process group has them all")
        elif group.size() > len(self.ranks) and not is_connected(group, device):
            return self._without_carrier(
                "the default process group has not connected yet, and other ranks would have to "
                "join in; give init_process_group a device_id to use that group"
            )
        return replace(self, carrier=group)

    def connect(self, context: DeviceContext, time_limit: float | None) -> _native.Transport | None:
        """A transport whose ranks are numbered by their position here. Only they take part."""
        if len(self.ranks) < 2:
            return None
        rank, size = self.ranks.index(dist.get_rank()), len(self.ranks)
        groups = [group for group, _ in self.axis_groups]
        if self.carrier is None:
            seconds = time_limit or max(map(time_limit_of, groups))
            with torch.cuda.device(context.device):
                return _native.Transport.nccl(context.native, rank, size, seconds, self._broadcast)
        if context.stream is None:
            seconds = time_limit or max(_CPU_SECONDS, time_limit_of(self.carrier))
            link = Link(self.carrier, self.ranks, seconds)
            return _native.Transport.linked(rank, size, link, None)
        seconds = time_limit or time_limit_of(self.carrier)
        link = NcclLink(self.carrier, self.ranks, seconds, context.stream, groups)
        return _native.Transport.linked(rank, size, link, time_limit)

    def _broadcast(self, own: bytes) -> bytes:
        held = [own]
        for group, start in self.axis_groups:
            dist.broadcast_object_list(held, start, group)
        return held[0]

    def _group_of_all(self, backend: str) -> ProcessGroup | None:
        for group in (*(group for group, _ in self.axis_groups), dist.group.WORLD):
            members = dist.get_process_group_ranks(group)
            if backend in dist.get_backend_config(group) and set(self.ranks) <= set(members):
                return group
        return None

    def _without_carrier(self, reason: str) -> "Sharding":
        warnings.warn(
            f"ranks {self.ranks} get an NCCL communicator of the optimizer's own, as with "
            f"own_communicator=True: {reason}",
            stacklevel=1,
        )
        return self
