#!/usr/bin/env python3
"""Time a whole training step of a 1.1 B Llama under each kind of offload. Prints JSON lines.

    training_step.py [SETTING ...]

`orthostep report timing RECORDS --out DIR` draws them. It needs transformers, and a GPU of 48 GiB.
The weights are bf16 with f32 master copies. A batch is 8 sequences of 2,048 tokens, in eager mode.
"""

import gc
import json
import os
import statistics
import sys
import uuid
from collections.abc import Iterator
from datetime import date
from itertools import pairwise, starmap
from typing import Any

import torch
import torch.distributed as dist
from step_trace import StepTrace
from torch._C._distributed_c10d import HashStore
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import orthostep

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32_000}
BATCH, WARM_UP, TIMED = (8, 2048), 5, 9
# Each one's offload mode, and whether it overlaps.
OURS: dict[str, tuple[Any, bool]] = {
    "resident": ("none", False),
    "state": ("state", False),
    "state, overlapped": ("state", True),
    "all": ("all", False),
    "all, overlapped": ("all", True),
}
PEER = "FSDP2 offload, AdamW"

Setting = tuple[str, Any, torch.optim.Optimizer]


def llama(dtype: torch.dtype) -> Any:  # noqa: ANN401
    torch.manual_seed(0)
    with torch.device("cuda"):
        model: Any = LlamaForCausalLM(LlamaConfig.from_dict(SHAPE | {"use_cache": False}))  # type: ignore[no-untyped-call]
    return model.to(dtype)


def ours(names: list[str]) -> Iterator[Setting]:
    model = llama(torch.bfloat16)
    optimizer = orthostep.Muon(model, lr=1e-4, master_weights=True)
    for name in names:
        optimizer.offload, overlaps = OURS[name]
        handle = optimizer.overlap_offload(model) if overlaps else None
        yield name, model, optimizer
        if handle is not None:
            print(f"{name}: {optimizer.summary().splitlines()[-1]}", file=sys.stderr)
            handle.remove()


def peer() -> Iterator[Setting]:
    """It keeps weights and gradients on the host too, and steps there, too slowly for a Muon."""
    dist.init_process_group("cuda:nccl,cpu:gloo", store=HashStore(), rank=0, world_size=1)
    model, in_bf16 = llama(torch.float32), MixedPrecisionPolicy(torch.bfloat16)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=in_bf16, offload_policy=CPUOffloadPolicy())
    yield PEER, model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    dist.destroy_process_group()


def measure(name: str, model: Any, optimizer: torch.optim.Optimizer) -> dict[str, object]:  # noqa: ANN401
    """The peaks are of all the steps, from an empty cache on."""
    tokens, trace = torch.randint(SHAPE["vocab_size"], BATCH, device="cuda"), StepTrace()

    def step() -> None:
        trace.mark("forward")
        loss = model(tokens, labels=tokens).loss
        trace.mark("backward")
        loss.backward()
        trace.mark("step")
        optimizer.step()
        optimizer.zero_grad()

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    warm_up, timed = (1, 3) if name == PEER else (WARM_UP, TIMED)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(warm_up + timed)]
    for mark in marks:
        step()
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in pairwise(marks)][-timed:]
    low, *_, high = statistics.quantiles(times, n=10, method="inclusive")
    print(f"{name}: {statistics.median(times):.1f} ms", file=sys.stderr)
    return {
        "ms": round(statistics.median(times), 2),
        "spread_ms": [round(low, 2), round(high, 2)],
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        # The peer takes so long that the others could not be seen on one axis with it.
        **({} if name == PEER else trace.record(step, model.model.layers)),
    }


def main() -> None:
    names = sys.argv[1:] or [*OURS, PEER]
    if not set(names) <= {*OURS, PEER} or not torch.cuda.is_available():
        sys.exit(f"{__doc__}The settings are: {'; '.join([*OURS, PEER])}")
    environment = {
        "version": orthostep.__version__,
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "run": os.environ.get("ORTHOSTEP_RUN", uuid.uuid4().hex[:12]),
        "date": date.today().isoformat(),
    }

    def show(name: str, *setting: Any) -> None:  # noqa: ANN401
        record = {"format": 1, "job": "training-step", "workload": "llama-1100m", "setting": name}
        record |= measure(name, *setting)
        print(json.dumps(record | {"environment": environment}), flush=True)

    # `starmap` holds no setting afterwards, so each model is freed before the next is made.
    list(starmap(show, ours([it for it in names if it in OURS])))
    list(starmap(show, peer() if PEER in names else ()))


if __name__ == "__main__":
    main()
