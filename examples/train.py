#!/usr/bin/env python3
"""Trains a GPT and a mixture of experts with torch.optim.Muon and with orthostep.Muon.

With --rules, it trains the GPT with each of orthostep's rules instead. No rate was tuned for any.
Each run prints a record, which `orthostep report all RECORDS --out DIR` draws.
"""

import argparse
import gc
import json
import math
import os
import re
import statistics
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from models import GPT
from torch import Tensor

import orthostep

MUONS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "torch.optim.Muon": torch.optim.Muon,
    "orthostep.Muon": partial(orthostep.Muon, preset="torch"),
}
RULES: dict[str, dict[str, object]] = {
    "Muon": {},
    "NorMuon": {"normuon": True},
    "cautious": {"cautious_weight_decay": True},
    "Hyperball": {"hyperball": True},
    "bf16": {"momentum_dtype": torch.bfloat16},
    "bf16 stochastic": {"momentum_dtype": torch.bfloat16, "stochastic_rounding": True},
}
EXPERTS = {"gpt": 0, "moe": 8}


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int
    batch: int
    steps: int


SIZES = {"cuda": Size(384, 4, 128, 64, 200), "cpu": Size(64, 2, 32, 16, 60)}


def clock(device: str) -> float:
    """Milliseconds, once the device is idle."""
    if device == "cuda":
        torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


def driver() -> str | None:
    """NVIDIA's, such as 580.82.07."""
    file = Path("/proc/driver/nvidia/version")
    found = re.search(r" (\d+\.[\d.]+) ", file.read_text()) if file.exists() else None
    return found[1] if found else None


def optimizers_of(model: GPT, name: str) -> list[torch.optim.Optimizer]:
    """Muon comes first. With a rule, it has every parameter and clips their gradients itself."""
    if name not in MUONS:
        options = RULES[name.removeprefix("orthostep ")]
        if "momentum_dtype" in options:
            model.bfloat16()
        adamw = {"adamw_lr": 3e-3, "adamw_weight_decay": 0}
        both: Callable[..., orthostep.Muon] = partial(orthostep.Muon, adjust_lr_fn="original")
        return [both(model, lr=0.02, max_grad_norm=1.0, **adamw, **options)]
    matrices, others = orthostep.get_default_muon_param_groups(model)
    muon = MUONS[name](matrices["params"], lr=0.02, weight_decay=0.1)
    return [muon, torch.optim.AdamW(others["params"], lr=3e-3, betas=(0.9, 0.95), weight_decay=0)]


def train(
    kind: str, name: str, seed: int, text: Tensor, steps: int
) -> tuple[list[float], float, int]:
    """Each step's loss, the median time of Muon's step, and the peak bytes on the device."""
    device = text.device.type
    size = SIZES[device]
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(seed)
    model = GPT(size.width, size.layers, size.context, EXPERTS[kind]).to(device)
    starts = torch.randint(len(text) - size.context, (steps, size.batch, 1)).to(device)
    offsets = torch.arange(size.context + 1, device=device)

    optimizers = optimizers_of(model, name)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(it, lambda n: min((n + 1) / 10, 1 - n / steps))
        for it in optimizers
    ]
    losses, times = [], []
    for start in starts:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(text[start + offsets].long())
        loss.backward()
        if name in MUONS:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = clock(device)
        optimizers[0].step()
        times.append(clock(device) - before)
        for optimizer in optimizers[1:]:
            optimizer.step()
        model.zero_grad()
        for schedule in schedules:
            schedule.step()
        losses.append(round(loss.item(), 4))
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return losses, statistics.median(times), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument(
        "--device", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, help="default: 200 on a GPU, 60 on a CPU")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rules", action="store_true", help="compare orthostep's rules")
    flags = parser.parse_args()
    size = SIZES[flags.device]
    steps = size.steps if flags.steps is None else flags.steps
    try:
        data = flags.text.read_bytes() if flags.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(str(error))
    if len(data) <= size.context or steps < 1 or flags.seeds < 1:
        parser.error(f"it needs a step, a seed, and more than {size.context} bytes of text")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(flags.device)
    environment = {
        "version": orthostep.__version__,
        "device": torch.cuda.get_device_name() if text.is_cuda else "cpu",
        "driver": driver() if text.is_cuda else None,
        "torch": torch.__version__,
        "run": os.environ.get("ORTHOSTEP_RUN", uuid.uuid4().hex[:12]),
        "date": date.today().isoformat(),
    }

    for kind in ["gpt"] if flags.rules else EXPERTS:
        for name in [f"orthostep {rule}" for rule in RULES] if flags.rules else MUONS:
            ends = []
            for seed in range(flags.seeds):
                losses, ms, peak = train(kind, name, seed, text, steps)
                ends.append(statistics.fmean(losses[-max(1, steps // 10) :]))
                record = {"format": 1, "job": "training", "model": kind, "optimizer": name}
                record |= {"seed": seed, "steps": steps, "optimizer_ms": ms, "peak_bytes": peak}
                record["loss"] = [loss if math.isfinite(loss) else None for loss in losses]
                print(json.dumps(record | {"environment": environment}), flush=True)
            by_seed = ", ".join(f"{end:.4f}" for end in ends)
            print(f"{kind}, {name}: ends at {by_seed}; {ms:.2f} ms a step", file=sys.stderr)


if __name__ == "__main__":
    main()
