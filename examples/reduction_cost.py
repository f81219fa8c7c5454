#!/usr/bin/env python3
"""Times a GPT's forward and backward passes with PyTorch's reduction and with reduce_in_order.

    torchrun --standalone --nproc-per-node 8 examples/reduction_cost.py

The two take turns. The batch is small, so that little of the reduction is hidden behind the passes.
Ranks that share a GPU talk over sockets, which says little about NVLink or a network.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from layouts import join, wrap
from models import BYTES, GPT, HEAD_WIDTH
from torch import Tensor, nn

import orthostep

CONTEXT, WARMUP = 128, 2


def measure(model: nn.Module, batch: Tensor) -> tuple[float, float]:
    """Milliseconds, and on a GPU the most MiB that the passes added to what was allocated."""
    dist.barrier()
    if batch.is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held, started = torch.cuda.memory_allocated(), time.perf_counter()
    model(batch).backward()
    if batch.is_cuda:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    model.zero_grad()
    return 1e3 * seconds, (torch.cuda.max_memory_allocated() - held) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=1, help=f"sequences of {CONTEXT} on a rank")
    parser.add_argument("--repeats", type=int, default=7)
    flags = parser.parse_args()
    if min(flags.width, flags.layers, flags.batch, flags.repeats) < 1 or flags.width % HEAD_WIDTH:
        parser.error(f"sizes must be positive, and the width a multiple of {HEAD_WIDTH}")
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --standalone --nproc-per-node 8")
    meshes = join(flags.device)
    batch = torch.randint(BYTES, (flags.batch, CONTEXT + 1), device=flags.device)

    for layout, mesh in meshes.items():
        models = [
            wrap(GPT(flags.width, flags.layers, CONTEXT, experts=0).to(flags.device), mesh)
            for _ in range(2)
        ]
        orthostep.reduce_in_order(models[1])
        rounds = [[measure(it, batch) for it in models] for _ in range(WARMUP + flags.repeats)]
        (usual_ms, usual_mib), (ms, mib) = (
            map(statistics.median, zip(*own, strict=True))
            for own in zip(*rounds[WARMUP:], strict=True)
        )
        line = (
            f"{layout}: {usual_ms:.1f} ms as usual, {ms:.1f} ms in order, ratio {ms / usual_ms:.2f}"
        )
        if batch.is_cuda:
            line += f"; peak {usual_mib:.0f} MiB as usual, {mib:.0f} MiB in order"
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
