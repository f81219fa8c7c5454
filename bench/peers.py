#!/usr/bin/env python3
"""Time the peers on the workloads in workloads.json; print one JSON line a measurement.

    peers.py orthogonalize [NAME ...]    five iterations on a batch of bf16 matrices
    peers.py step [NAME ...]             a whole Muon step; fp32 weights, gradients, momentum
    peers.py any NAME ...                either, by the name

A shape such as 16x1024x4096 will do for a name. Peers: PyTorch (cuBLAS, torch.optim.Muon),
gram-newton-schulz 0.1.6 ("gns") with its symmetric kernels, under torch.compile, and dion if it is
installed. PEERS, a regular expression, keeps only those that it matches. Workloads compile side by
side in several processes, and are then timed one at a time on an otherwise idle GPU.
"""

import gc
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import re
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
# A step holds three copies of its model while it compiles, so few of those fit on a card at once.
WORKERS = {"orthogonalize": 13, "step": 2}

Measurements = dict[str, Callable[[], dict[str, float]]]


def is_wanted(peer: str) -> bool:
    return re.search(os.environ.get("PEERS", ""), peer) is not None


def gns_name(method: str) -> str:
    """It names the kernels too, unless they are those that the package asks for."""
    version = importlib.metadata.version("quack-kernels")
    return f"gns-{method}" + ("" if version == "0.5.0" else f"-quack-{version}")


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

    listed = (WORKLOADS["orthogonalize"] | WORKLOADS["others"] | WORKLOADS["small"]).get(name)
    _, rows, cols = shape = listed or [int(size) for size in name.split("x")]
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    gns = partial(
        GramNewtonSchulz,
        ns_use_kernels=rows % 8 == 0 and cols % 8 == 0,  # they need 16-byte rows
        compile_kwargs={"fullgraph": True, "dynamic": False},
    )
    peers = {
        "cublas": cublas_newton_schulz,
        gns_name("standard"): gns(use_gram_newton_schulz=False),
    }
    if rows != cols:  # on square matrices the package runs the standard iteration
        peers[gns_name("gram")] = gns()
    runs = {peer: partial(run, x) for peer, run in peers.items() if is_wanted(peer)}
    return {peer: partial(replayed, run) for peer, run in runs.items() if works(peer, name, run)}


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

    def dion() -> torch.optim.Optimizer:
        made = importlib.import_module("dion").Muon(parameters(name, False), nesterov=True)
        return cast(torch.optim.Optimizer, made)

    def figures(make: Callable[[], torch.optim.Optimizer]) -> dict[str, float]:
        found = step_figures(make())
        torch._dynamo.reset()  # frees the memory that compiled code holds
        return found

    compiled = {gns_name("muon"): gns} | (
        {"dion": dion} if importlib.util.find_spec("dion") else {}
    )
    for peer, make in list(compiled.items()):
        # A first step fills the compiler's caches.
        if is_wanted(peer) and not works(peer, name, partial(first_step, make)):
            del compiled[peer]
        torch._dynamo.reset()
        release_memory()
    peers = {"torch.optim.Muon": lambda: torch.optim.Muon(parameters(name, True)), **compiled}
    return {peer: partial(figures, make) for peer, make in peers.items() if is_wanted(peer)}


def first_step(make: Callable[[], torch.optim.Optimizer]) -> None:
    make().step()


def works(peer: str, name: str, run: Callable[[], object]) -> bool:
    """A peer that fails on a workload is left out of it, and said to be."""
    try:
        run()
    except Exception as error:
        print(f"{peer} does not run {name}: {error!r:.500}", file=sys.stderr)
        return False
    return True


def release_memory() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


JOBS = {"orthogonalize": prepare_orthogonalize, "step": prepare_step}


def measure(job: str, names: list[str], compiled: Barrier, gpu: Lock) -> None:
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.automatic_dynamic_shapes = False
    prepared = {}
    try:
        for name in names:
            prepared[name] = JOBS[job](name)
            release_memory()
    finally:
        compiled.wait()
        # What was prepared before a failure is still worth timing.
        with gpu:
            for name, measurements in prepared.items():
                print_measurements(job, name, measurements)


def print_measurements(job: str, name: str, measurements: Measurements) -> None:
    for peer, run in measurements.items():
        figures = {key: round(value, 4) for key, value in run().items()}
        record = {"format": 1, "job": job, "workload": name, "peer": peer, **figures}
        environment = {
            "device": torch.cuda.get_device_name(),
            "run": os.environ.get("ORTHOSTEP_RUN"),
            "torch": torch.__version__,
        }
        print(json.dumps({**record, "environment": environment}), flush=True)
        if job == "step":
            gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    match sys.argv[1:]:
        case ["any", *names] if names:
            steps = [name for name in names if name in WORKLOADS["step"]]
            jobs = {"step": steps, "orthogonalize": [name for name in names if name not in steps]}
        case [job, *names] if job in JOBS:
            jobs = {job: names or list(WORKLOADS[job])}
        case _:
            sys.exit(__doc__)
    shares = [
        (job, names[first :: WORKERS[job]])
        for job, names in jobs.items()
        for first in range(min(len(names), WORKERS[job]))
    ]
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(len(shares)), context.Lock())
    workers = [context.Process(target=measure, args=(*share, *shared)) for share in shares]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
