#!/usr/bin/env python3
"""What small models gain when batches of different shapes share their launches. Prints JSON lines.

Kernels from a folder get one batch at a time, so an export of the shipped ones is the baseline.
Steps are replayed from a CUDA graph, as the host would otherwise set the pace of some.
"""

import subprocess
import sys
import tempfile

import torch
from peers import replayed
from rules import ours, show
from torch import nn

Shapes = list[tuple[int, int]]


def transformer(width: int, layers: int) -> Shapes:
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers


def resnet50() -> Shapes:
    shapes, inputs = [(64, 3 * 7 * 7)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        shapes.append((4 * width, inputs))
        for _ in range(blocks):
            shapes += [(width, inputs), (width, 9 * width), (4 * width, width)]
            inputs = 4 * width
    return shapes


MODELS = {
    "resnet50": resnet50(),
    "vit-tiny": transformer(192, 12),
    "vit-small": transformer(384, 12),
    "gpt2-small-1-layer": transformer(768, 1),
    "gpt2-small-4-layers": transformer(768, 4),
}


def step_ms(shapes: Shapes, kernel_dir: str | None) -> float:
    weights = [nn.Parameter(torch.randn(shape, device="cuda")) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = ours(weights, capturable=True, kernel_dir=kernel_dir)
    optimizer.step()
    return round(replayed(optimizer.step)["ms"], 4)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        export = ["orthostep", "kernels", "export", f"{folder}/kernels"]
        subprocess.run(export, check=True, capture_output=True)
        for name, shapes in MODELS.items():
            unmixed = step_ms(shapes, f"{folder}/kernels")
            show(job="mix", workload=name, ms=step_ms(shapes, None), unmixed_ms=unmixed)


if __name__ == "__main__":
    main()
