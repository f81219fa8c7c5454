#!/usr/bin/env python3
"""Trains a small GPT with its whole step in a CUDA graph, and times that beside eager steps."""

import statistics
import sys
from collections.abc import Callable

import torch
from models import BYTES, GPT
from train import SIZES, clock

import orthostep

SIZE, ROUNDS = SIZES["cuda"], 50


class Trainer:
    def __init__(self, capturable: bool) -> None:
        torch.manual_seed(0)
        self.model = GPT(SIZE.width, SIZE.layers, SIZE.context, experts=0).cuda()
        # A graph reads its batch and its rate from the same tensors at each replay.
        self.text = torch.randint(BYTES, (SIZE.batch, SIZE.context + 1), device="cuda")
        rate = torch.tensor(1e-3, device="cuda") if capturable else 1e-3
        self.optimizer = orthostep.Muon(self.model, rate, max_grad_norm=1.0, capturable=capturable)

    def step(self) -> None:
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = self.model(self.text)
        loss.backward()
        self.optimizer.step()

    def captured(self) -> Callable[[], None]:
        """PyTorch wants the steps before a capture on another stream than the default one."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self.step()
        with torch.cuda.graph(graph):
            self.step()
        return graph.replay


def step_ms(step: Callable[[], None]) -> float:
    """Of one of ten steps back to back."""
    started = clock("cuda")
    for _ in range(10):
        step()
    return (clock("cuda") - started) / 10


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("CUDA graphs need a GPU")
    plain, queued, replayed = Trainer(False), Trainer(True), Trainer(True)
    steps = {"eager": plain.step, "eager, capturable": queued.step, "captured": replayed.captured()}
    rounds = [[step_ms(step) for step in steps.values()] for _ in range(ROUNDS)]
    for name, times in zip(steps, zip(*rounds, strict=True), strict=True):
        print(f"a training step, {name}: {statistics.median(times):.2f} ms")
    print(f"skipped steps: {replayed.optimizer.skipped_steps}")


if __name__ == "__main__":
    main()
