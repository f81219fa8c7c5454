#!/usr/bin/env python3
"""Time a step through orthostep.Muon beside `orthostep bench step`, taking turns.

    python_step.py ORTHOSTEP [NAME ...]    the names are of workloads.json's steps

Python's gradients are at other addresses at every step, as they are in training.
"""

import itertools
import json
import statistics
import subprocess
import sys

import torch
from peers import WORKLOADS, median_ms, parameters

import orthostep

ROUNDS = 3


def compare(command: str, name: str) -> None:
    weights = parameters(name, split_experts=False)
    optimizer = orthostep.Muon([(f"experts.{index}", it) for index, it in enumerate(weights)])
    gradients = itertools.cycle([[torch.randn_like(it) for it in weights] for _ in range(2)])

    def step() -> None:
        for weight, gradient in zip(weights, next(gradients), strict=True):
            weight.grad = gradient
        optimizer.step()

    rounds = []
    for _ in range(ROUNDS):
        record = subprocess.check_output([command, "--json", "bench", "step", name])
        rounds.append((json.loads(record)["ms"], median_ms(step)))
    rust, python = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = ", ".join(f"{own / other:.3f}" for other, own in rounds)
    print(f"{name}: {python:.3f} ms through Python, {rust:.3f} without; by round {ratios}")


def main() -> None:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(WORKLOADS["step"]):
        sys.exit(__doc__)
    for name in sys.argv[2:] or ["gpt2-small", "llama-1b"]:
        compare(sys.argv[1], name)


if __name__ == "__main__":
    main()
