"""One rank of `check_layouts`, in a process of its own."""

import functools
import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from . import _native
from ._ranks import Axis
from ._tensors import local

MakeOptimizer = Callable[[list[tuple[str, nn.Parameter]]], torch.optim.Optimizer]

# In place of a layout: one rank, with each gradient scaled by this. That is about one bf16 step. It
# leaves Muon's and Adam's exact results as they were, and changes their roundings.
NUDGED, _NUDGE = "nudged", 1.006


@dataclass(frozen=True)
class Problem:
    """All that a rank needs to know."""

    make_optimizer: MakeOptimizer
    # Each one's name, shape and route.
    tensors: list[tuple[str, tuple[int, ...], str]]
    dtype: torch.dtype
    device: str
    steps: int
    seed: int

    def values(self, name: str, shape: Sequence[int], step: int) -> Tensor:
        """The whole weight for step 0, and after that its gradients."""
        seed = zlib.crc32(f"{self.seed} {step} {name}".encode())
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (noise if step else 0.02 * noise).to(self.dtype)

    def share(self, layout: str, rank: int) -> list[tuple[str, tuple[int, ...], list[Axis], int]]:
        """The tensors of a rank's stage, each with its mesh and the rank's position in that."""
        shares = []
        placed = _native.lay_out(layout, self.tensors)
        for (name, shape, _), (stage, axes) in zip(self.tensors, placed, strict=True):
            its_stage, position = divmod(rank, torch.Size(axis[0] for axis in axes).numel())
            if its_stage == stage:
                shares.append((name, shape, axes, position))
        return shares


def block(shape: Sequence[int], axes: Sequence[Axis], position: int) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in _native.block(shape, axes, position))


@functools.cache
def _mesh(device: str, sizes: tuple[int, ...]) -> DeviceMesh:
    """Of this rank's stage. All ranks make every stage's, in the same order."""
    names = tuple(f"axis{index}" for index in range(len(sizes)))
    stages = dist.get_world_size() // torch.Size(sizes).numel()
    return init_device_mesh(device, (stages, *sizes), mesh_dim_names=("stage", *names))[names]


def _placement(axis: Axis) -> Placement:
    _, dimension, factor = axis
    if dimension is None:
        return Replicate()
    return Shard(dimension) if factor == 1 else _StridedShard(dimension, split_factor=factor)


def _run(problem: Problem, layout: str) -> dict[str, Tensor]:
    is_nudged, layout = layout == NUDGED, "single" if layout == NUDGED else layout
    alone = dist.get_world_size() == 1 and layout == "single"
    for _, axes in [] if alone else _native.lay_out(layout, problem.tensors):
        _mesh(problem.device, tuple(axis[0] for axis in axes))
    share = problem.share(layout, dist.get_rank())

    def tensors(step: int) -> list[Tensor]:
        made = []
        for name, shape, axes, position in share:
            whole = problem.values(name, shape, step)
            own = whole[block(shape, axes, position)].contiguous().to(problem.device, copy=True)
            if not alone:
                mesh = _mesh(problem.device, tuple(axis[0] for axis in axes))
                placements = [_placement(axis) for axis in axes]
                own = DTensor.from_local(
                    own, mesh, placements, shape=whole.shape, stride=whole.stride()
                )
            made.append(own)
        return made

    named = [(it[0], nn.Parameter(weight)) for it, weight in zip(share, tensors(0), strict=True)]
    if named:
        optimizer = problem.make_optimizer(list(named))
        for step in range(1, problem.steps + 1):
            for (_, parameter), gradient in zip(named, tensors(step), strict=True):
                parameter.grad = _NUDGE * gradient if is_nudged else gradient
            optimizer.step()
    return {name: local(parameter).detach().to("cpu", copy=True) for name, parameter in named}


def main(folder: Path, rank: int, size: int) -> None:
    """Leaves a file for each layout, until one fails."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    staged = folder / f"{rank}.staged"
    problem, layouts = pickle.loads((folder / "problem").read_bytes())
    if problem.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    backend = "nccl" if problem.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    for index, layout in enumerate(layouts):
        try:
            result = _run(problem, layout)
        except Exception as error:
            # The others may be waiting for this rank, so the parent ends them all.
            staged.write_text(f"rank {rank} raised {type(error).__name__}: {error}", "utf-8")
            staged.rename(folder / f"{index}.{rank}.error")
            break
        torch.save(result, staged)
        staged.rename(folder / f"{index}.{rank}.weights")
    # Leaving early would look like a failure to the ranks that are still at work.
    threading.Event().wait()


def _end_with_parent() -> None:
    sys.stdin.read()
    os._exit(1)
