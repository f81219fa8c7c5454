"""Eight processes under torchrun: over gloo on the CPU, and over both NCCL paths on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import ranks

RESULTS = {}


def launch(device, folder, *path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "8"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", ranks.__file__, device, folder, *path]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    finished = subprocess.run(
        ["timeout", os.environ.get("ORTHOSTEP_TEST_SECONDS", "600"), *command],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
    )
    lines = [Path(folder, f"{rank}.jsonl") for rank in range(8)]
    passed = [
        [*map(json.loads, it.read_text().splitlines())] if it.exists() else [] for it in lines
    ]
    return finished, passed


@pytest.mark.parametrize("case", [*ranks.CASES, "the end"])
def test_on_eight_ranks(device, case, tmp_path):
    check(case, device, tmp_path)


@pytest.mark.parametrize("case", [*ranks.CASES, "the end"])
def test_on_eight_ranks_with_their_own_communicator(gpu, case, tmp_path):
    check(case, gpu, tmp_path, "own")


def check(case, device, folder, *path):
    if (device, path) not in RESULTS:
        finished, _ = RESULTS[device, path] = launch(device, folder, *path)
        print(finished.stdout, finished.stderr[-8000:])
    finished, passed = RESULTS[device, path]
    if case == "the end":
        assert finished.returncode == 0, finished.stderr[-8000:]
    else:
        assert [dict(own).get(case, "not run") for own in passed] == ["passed"] * 8
