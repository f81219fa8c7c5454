#!/usr/bin/env python3
"""How long `step()` holds the host behind 20 ms of queued work, on training_step.py's Llama.

Prints JSON lines. The time depends on what the host did just before, since that decides what is in
its caches. So each optimizer is timed after another step, after a wait, and after a backward pass.
It also grows with the tensors, so the same is done with the first 4 of the 16 layers.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from rules import show
from training_step import SHAPE, llama

import orthostep

WARM_UP, TIMED = 3, 15
# 20 ms at an H100's highest clock.
QUEUED_CYCLES = 40_000_000


def host_ms(optimizer: torch.optim.Optimizer, before: Callable[[], None]) -> float:
    before()
    torch.cuda._sleep(QUEUED_CYCLES)
    started = time.perf_counter()
    optimizer.step()
    return 1e3 * (time.perf_counter() - started)


def measure(workload: str, layers: int) -> None:
    model = llama(torch.bfloat16)
    del model.model.layers[layers:]
    tokens = torch.randint(SHAPE["vocab_size"], (1, 256), device="cuda")

    def backward() -> None:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        # The driver's queue is bounded, and a full one would make any launch wait.
        torch.cuda.synchronize()

    optimizers = {
        "default": orthostep.Muon(model, lr=1e-4, master_weights=True),
        "capturable": orthostep.Muon(model, lr=1e-4, master_weights=True, capturable=True),
        "fused AdamW": torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True),
    }
    befores: dict[str, Callable[[], None]] = {
        "a step": lambda: None,
        "a wait": torch.cuda.synchronize,
        "backward": backward,
    }
    for name, optimizer in optimizers.items():
        for after, before in befores.items():
            backward()
            times = [host_ms(optimizer, before) for _ in range(WARM_UP + TIMED)][WARM_UP:]
            low, ms, high = (round(it, 3) for it in statistics.quantiles(times))
            figures = {"ms": ms, "quartiles": [low, high]}
            show(job="host-time", workload=workload, optimizer=name, after=after, **figures)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    measure("llama-1100m", 16)
    measure("llama-1100m-4-layers", 4)
