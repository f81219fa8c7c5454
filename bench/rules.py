#!/usr/bin/env python3
"""What each rule costs, and how close it is to dion's, if that is installed. Prints JSON lines.

    rules.py time [NAME]      steps of one of workloads.json's models, with and without each option
    rules.py compare FOLDER   three steps on weights.safetensors and grads-1 to 3.safetensors

The optimizers take turns in a shuffled order, so that the card's clock affects all alike. A turn is
ten steps, since that clock swings from one step to the next.
"""

import importlib
import importlib.util
import json
import random
import statistics
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peers import WORKLOADS, parameters
from torch import Tensor, nn

import orthostep

WARM_UP, ROUNDS, STEPS = 1, 12, 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RULES: dict[str, dict[str, Any]] = {
    "max_grad_norm": {"max_grad_norm": 1.0},
    "cautious_weight_decay": {"cautious_weight_decay": True},
    "normuon": {"normuon": True},
    "normuon, long": {"normuon": True, "normuon_axis": "long"},
    "hyperball": {"hyperball": True},
}
Make = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def ours(weights: list[nn.Parameter], **options: Any) -> torch.optim.Optimizer:  # noqa: ANN401
    return orthostep.Muon([(f"experts.{n}", it) for n, it in enumerate(weights)], **options)


def show(**record: object) -> None:
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    environment = {"device": device, "torch": torch.__version__}
    print(json.dumps({"format": 1, **record, "environment": environment}), flush=True)


def time_rules(workload: str) -> None:
    wide = parameters(workload, split_experts=False)
    narrow = [nn.Parameter(it.detach().bfloat16()) for it in wide]
    for weight in narrow:
        weight.grad = torch.randn_like(weight)
    # Each optimizer, and the one that its time is divided by.
    rivals = {"muon": (ours(wide), "muon")}
    rivals |= {name: (ours(wide, **options), "muon") for name, options in RULES.items()}
    for types, momentum in {"bf16 weights": torch.float32, "all bf16": torch.bfloat16}.items():
        make, base = partial(ours, narrow, momentum_dtype=momentum), f"muon, {types}"
        rivals[base] = make(), "muon"
        rivals[f"stochastic_rounding, {types}"] = make(stochastic_rounding=True), base
    if importlib.util.find_spec("dion"):
        theirs = importlib.import_module("dion").NorMuon(wide, nesterov=True)
        rivals["dion normuon"] = theirs, "normuon"

    shuffled = random.Random(0).sample
    turns = [name for _ in range(WARM_UP + ROUNDS) for name in shuffled(list(rivals), len(rivals))]
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    marks[0].record()
    for name, mark in zip(turns, marks[1:], strict=True):
        for _ in range(STEPS):
            rivals[name][0].step()
        mark.record()
    torch.cuda.synchronize()
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for name, (start, end) in list(zip(turns, pairwise(marks), strict=True))[
        -ROUNDS * len(rivals) :
    ]:
        times[name].append(start.elapsed_time(end) / STEPS)
    for name, (_, base) in rivals.items():
        ratios = [own / other for own, other in zip(times[name], times[base], strict=True)]
        ratio, error = statistics.mean(ratios), statistics.stdev(ratios) / ROUNDS**0.5
        ms = round(statistics.mean(times[name]), 3)
        figures = {"ms": ms, "over": base, "ratio": round(ratio, 4), "error": round(error, 4)}
        show(job="rule", workload=workload, rule=name, **figures)


def compare(folder: Path) -> None:
    """The distance is relative to how far dion's update moved the weight, apart from decay."""
    dion = importlib.import_module("dion")
    load = partial(importlib.import_module("safetensors.torch").load_file, device=DEVICE)
    start = {name: it for name, it in load(folder / "weights.safetensors").items() if it.ndim == 2}
    gradients = [load(folder / f"grads-{step}.safetensors") for step in (1, 2, 3)]

    def train(make: Make) -> list[Tensor]:
        weights = [nn.Parameter(it.clone()) for it in start.values()]
        optimizer = make(weights)
        for step in gradients:
            for name, weight in zip(start, weights, strict=True):
                weight.grad = step[name].clone()
            optimizer.step()
        return [it.detach() for it in weights]

    # dion's defaults, but with its quintic iteration, and enough decay for a wrong mask to show.
    common: dict[str, Any] = {"lr": 0.02, "weight_decay": 0.1, "nesterov": False}
    its_own = {"use_polar_express": False, **common}
    plain = partial(ours, adjust_lr_fn="ratio", **common)
    pairs: dict[str, tuple[Make, Make]] = {
        "muon": (plain, partial(dion.Muon, **its_own)),
        "normuon": (partial(plain, normuon=True), partial(dion.NorMuon, **its_own)),
        "cautious_weight_decay": (
            partial(plain, cautious_weight_decay=True),
            partial(dion.Muon, cautious_wd=True, **its_own),
        ),
    }
    without = train(plain)
    for rule, makers in pairs.items():
        for name, own, theirs, other in zip(start, *map(train, makers), without, strict=True):
            moved = (theirs - start[name] * (1 - 0.02 * 0.1) ** 3).norm()
            apart = [round(float((it - theirs).norm() / moved), 4) for it in (own, other)]
            show(job="peer", rule=rule, tensor=name, distance=apart[0], plain_muon=apart[1])


def main() -> None:
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.automatic_dynamic_shapes = False
    match sys.argv[1:]:
        case ["time"]:
            time_rules("llama-1b")
        case ["time", workload] if workload in WORKLOADS["step"]:
            time_rules(workload)
        case ["compare", folder]:
            compare(Path(folder))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
