#!/usr/bin/env python3
"""Trains one GPT under DDP, FSDP2 and HSDP, and prints a digest of the weights that each ends with.

    torchrun --standalone --nproc-per-node 8 examples/same_bits.py

With reduce_in_order and max_grad_norm they are one digest. Beside them are those of the usual way:
PyTorch's own reduction, and clip_grad_norm_. The ranks may share a GPU.
"""

import argparse
import hashlib
import os
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from layouts import join, wrap
from models import GPT
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import orthostep

WIDTH, CONTEXT, BATCH = 32, 32, 4
MAX_GRAD_NORM = 1.0


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(
    mesh: DeviceMesh | None, in_order: bool, layers: int, batches: Tensor
) -> tuple[str, float, int]:
    """The weights' digest, this rank's last loss, and the number of steps that were clipped."""
    torch.manual_seed(0)
    model = wrap(GPT(WIDTH, layers, CONTEXT, experts=0).to(batches.device), mesh)
    if in_order:
        orthostep.reduce_in_order(model)
    optimizer = orthostep.Muon(
        model,
        lr=0.02,
        adamw_lr=0.01,
        max_grad_norm=MAX_GRAD_NORM if in_order else None,
        process_group=dist.group.WORLD if mesh is None else None,
    )
    clipped = 0
    for batch in batches:
        loss = model(batch)
        loss.backward()
        if in_order:
            optimizer.step()
            norm = optimizer.grad_norm
        else:
            norm = whole(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM))
            optimizer.step()
        optimizer.zero_grad()
        clipped += bool(norm > MAX_GRAD_NORM)
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(whole(weight.detach()).cpu().numpy().tobytes())
    return digest.hexdigest()[:16], loss.item(), clipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=2)
    flags = parser.parse_args()
    if flags.steps < 1 or flags.layers < 1:
        parser.error("it needs at least one step and one layer")
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --standalone --nproc-per-node 8")
    # Each rank's own gradients must be the same in every run. These settings cover cuBLAS, and the
    # backward passes of attention and the embedding.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    meshes = join(flags.device)

    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
    own = torch.Generator().manual_seed(dist.get_rank())
    starts = torch.randint(len(text) - CONTEXT, (flags.steps, BATCH, 1), generator=own)
    batches = text[starts + torch.arange(CONTEXT + 1)].long().to(flags.device)

    lines = [f"{'layout':10}{'in order':18}loss    clipped   {'usual way':18}loss    clipped"]
    digests = set()
    for layout, mesh in meshes.items():
        ends = [train(mesh, in_order, flags.layers, batches) for in_order in (True, False)]
        cells = [f"{digest:18}{loss:<8.4f}{clipped:<10}" for digest, loss, clipped in ends]
        lines.append(f"{layout:10}{''.join(cells)}".rstrip())
        digests.add(ends[0][0])
    if dist.get_rank() == 0:
        print("\n".join(lines), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    if len(digests) > 1:
        sys.exit("the layouts ended with different weights")


if __name__ == "__main__":
    main()
