#!/usr/bin/env python3
"""Time the peers on the workloads in workloads.json; print one JSON line a measurement.

    peers.py orthogonalize [NAME ...]    five iterations on a batch of bf16 matrices
    peers.py step [NAME ...]             a whole Muon step; fp32 weights, gradients, momentum

Peers: PyTorch (cuBLAS, torch.optim.Muon) and gram-newton-schulz 0.1.6 ("gns") with its
symmetric kernels, under torch.compile. Workloads compile side by side, one process each,
and are then timed one at a time on an otherwise idle GPU.
"""

import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import cast

import torch

WORKLOADS = json.loads((Path(__file__).parent / "workloads.json").read_text())
QUINTIC = (3.4445, -4.7750, 2.0315)

Measurements = dict[str, Callable[[], dict[str, float]]]


def median_ms(run: Callable[[], object], seconds: float = 0.4) -> float:
    """Median of back-to-back runs, after as long a warm-up, so the clocks have settled."""
    run()
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    torch.cuda.synchronize()
    count = max(3, min(2000, int(seconds / (time.perf_counter() - started))))
    for _ in range(count):
        run()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    marks[0].record()
    for mark in marks[1:]:
        run()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(float(a.elapsed_time(b)) for a, b in pairwise(marks))


def replayed(run: Callable[[], object]) -> dict[str, float]:
    """Time from a CUDA graph, so that Python's overhead is not held against the peer."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return {"ms": median_ms(graph.replay)}


def cublas_newton_schulz(x: torch.Tensor) -> torch.Tensor:
    tall = x.size(-2) > x.size(-1)
    x = x.mT if tall else x
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    a, b, c = QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def prepare_orthogonalize(name: str) -> Measurements:
    from gram_newton_schulz import GramNewtonSchulz

    _, rows, cols = shape = (WORKLOADS["orthogonalize"] | WORKLOADS["others"])[name]
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    gns = partial(
        GramNewtonSchulz,
        ns_use_kernels=rows % 8 == 0 and cols % 8 == 0,  # they need 16-byte rows
        compile_kwargs={"fullgraph": True, "dynamic": False},
    )
    peers = {"cublas": cublas_newton_schulz, "gns-standard": gns(use_gram_newton_schulz=False)}
    if rows != cols:  # on square matrices the package runs the standard iteration
        peers["gns-gram"] = gns()
    for orthogonalize in peers.values():
        orthogonalize(x)
    return {peer: partial(replayed, partial(run, x)) for peer, run in peers.items()}


def parameters(name: str, split_experts: bool) -> list[torch.nn.Parameter]:
    model = WORKLOADS["step"][name]
    made = []
    for shape in model["shapes"] * model["layers"]:
        copies = shape[0] if split_experts and len(shape) == 3 else 1
        for _ in range(copies):
            weight = torch.randn(shape[-2:] if split_experts else shape, device="cuda") * 0.02
            made.append(torch.nn.Parameter(weight))
            made[-1].grad = torch.randn_like(weight)
    return made


def step_figures(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """Workspace is the memory reserved beyond weights, gradients and momentum."""
    weights = sum(p.nbytes for group in optimizer.param_groups for p in group["params"])
    for _ in range(3):
        optimizer.step()
    ms = median_ms(optimizer.step)
    return {"ms": ms, "workspace_mib": (torch.cuda.memory_reserved() - 3 * weights) / 2**20}


def prepare_step(name: str) -> Measurements:
    from gram_newton_schulz import Muon

    def gns() -> torch.optim.Optimizer:
        made = Muon(parameters(name, False), gram_newton_schulz_restart_iterations=[2])
        return cast(torch.optim.Optimizer, made)

    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.automatic_dynamic_shapes = False
    gns().step()  # fills the compiler's caches
    torch._dynamo.reset()
    return {
        "torch.optim.Muon": lambda: step_figures(torch.optim.Muon(parameters(name, True))),
        "gns-muon": lambda: step_figures(gns()),
    }


JOBS = {"orthogonalize": prepare_orthogonalize, "step": prepare_step}


def measure(job: str, name: str, compiled: Barrier, gpu: Lock) -> None:
    try:
        measurements = JOBS[job](name)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:
        compiled.wait()
    with gpu:
        for peer, run in measurements.items():
            figures = {key: round(value, 4) for key, value in run().items()}
            record = {"format": 1, "job": job, "workload": name, "peer": peer, **figures}
            environment = {
                "device": torch.cuda.get_device_name(),
                "run": os.environ.get("ORTHOSTEP_RUN"),
                "torch": torch.__version__,
            }
            print(json.dumps({**record, "environment": environment}), flush=True)
            torch.cuda.empty_cache()
        torch._dynamo.reset()
        torch.cuda.empty_cache()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    job = sys.argv[1]
    names = sys.argv[2:] or list(WORKLOADS[job])
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(len(names)), context.Lock())
    workers = [context.Process(target=measure, args=(job, name, *shared)) for name in names]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
