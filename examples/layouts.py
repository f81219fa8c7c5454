"""Joins the ranks of a torchrun launch, and wraps a GPT in DDP, FSDP2 or HSDP."""

import os

import torch
import torch.distributed as dist
from models import GPT
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def join(device: str) -> dict[str, DeviceMesh | None]:
    """Returns the mesh of each layout that this number of ranks allows. DDP has none."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            # NCCL lets ranks share a GPU if each claims a host of its own.
            host = f"rank-{os.environ['RANK']}"
            os.environ.update(NCCL_HOSTID=host, NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    ranks = dist.get_world_size()
    meshes = {f"dp{ranks}": None, f"fsdp{ranks}": init_device_mesh(device, (ranks,))}
    if replicas := next((it for it in range(2, ranks) if ranks % it == 0), None):
        shards, names = ranks // replicas, ("replicate", "shard")
        mesh = init_device_mesh(device, (replicas, shards), mesh_dim_names=names)
        meshes[f"hsdp{replicas}x{shards}"] = mesh
    return meshes


def wrap(model: GPT, mesh: DeviceMesh | None) -> nn.Module:
    if mesh is None:
        return DistributedDataParallel(model)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model
