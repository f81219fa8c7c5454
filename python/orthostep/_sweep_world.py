"""Starts the ranks of `check_layouts` on this machine, collects their results and ends them."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import cloudpickle
import torch
from torch import Tensor

from ._sweep_rank import Problem

# Each rank's blocks, or why there are none.
Result = list[dict[str, Tensor]] | str

_PROGRAM = (
    "import pathlib, sys; from orthostep._sweep_rank import main; "
    "main(pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))"
)


def run(problem: Problem, layouts: Sequence[str], size: int, time_limit: float) -> Iterator[Result]:
    """A result for each layout. After one fails, the rest get new processes."""
    while layouts:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="orthostep-")))
            (folder / "problem").write_bytes(cloudpickle.dumps((problem, list(layouts))))
            ranks = [_start(stack, folder, problem.device, rank, size) for rank in range(size)]
            for index in range(len(layouts)):
                result = _collect(folder, index, ranks, time_limit)
                layouts = layouts[1:]
                yield result
                if isinstance(result, str):
                    break


def _start(
    stack: ExitStack, folder: Path, device: str, rank: int, size: int
) -> subprocess.Popen[bytes]:
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    variables = {
        "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
        # The same at every world size, since it can change how PyTorch rounds.
        "OMP_NUM_THREADS": "1",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank % (gpus or size)),
        "WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if 0 < gpus < size:
        # NCCL lets ranks share a GPU if each claims a host of its own.
        variables |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
    command = [sys.executable, "-c", _PROGRAM, str(folder), str(rank), str(size)]
    log = stack.enter_context((folder / f"{rank}.log").open("wb"))
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=log, env=os.environ | variables
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _collect(
    folder: Path, index: int, ranks: Sequence[subprocess.Popen[bytes]], time_limit: float
) -> Result:
    deadline = time.monotonic() + time_limit
    files = [folder / f"{index}.{rank}.weights" for rank in range(len(ranks))]
    while waiting := [rank for rank, file in enumerate(files) if not file.exists()]:
        for rank in waiting:
            if ranks[rank].poll() is not None and not files[rank].exists():
                log = (folder / f"{rank}.log").read_text(errors="replace").strip().splitlines()
                return ": ".join([f"rank {rank} exited with {ranks[rank].returncode}", *log[-1:]])
        for error in sorted(folder.glob(f"{index}.*.error")):
            return error.read_text("utf-8")
        if time.monotonic() > deadline:
            return f"ranks {waiting} had not finished after {time_limit:g} s"
        time.sleep(0.02)
    return [torch.load(file, weights_only=True) for file in files]
