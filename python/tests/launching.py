"""Runs a script's cases on two ranks under `accelerate launch`, all in one launch."""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def launch(script, flags, device, folder):
    """Returns the process, and for each rank each case's result."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "2"]
    command += ["--main_process_port", "0", *flags, script, device, folder]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # The user's own accelerate configuration would be found under HF_HOME.
    settings |= {"HF_HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    finished = subprocess.run(
        ["timeout", os.environ.get("ORTHOSTEP_TEST_SECONDS", "600"), *command],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    files = [Path(folder, f"{rank}.jsonl") for rank in range(2)]
    lines = [it.read_text().splitlines() if it.exists() else [] for it in files]
    return finished, [dict(map(json.loads, own)) for own in lines]


def assert_passed(launched, case):
    finished, results = launched
    found = [own.get(case, f"not run:\n{finished.stderr[-6000:]}") for own in results]
    assert found == ["passed"] * 2, "\n".join(found)


def share_the_device(device):
    """Call it in a rank, before anything reads the environment."""
    if device == "cuda" and torch.cuda.device_count() < 2:
        # NCCL lets ranks share a GPU if each claims a host of its own.
        host = f"rank-{os.environ['RANK']}"
        os.environ.update(NCCL_HOSTID=host, NCCL_IB_DISABLE="1", NCCL_NET="Socket", LOCAL_RANK="0")


def run_cases(cases, folder):
    with Path(folder, f"{dist.get_rank()}.jsonl").open("w") as results:
        for case in cases:
            started, result = time.monotonic(), "passed"
            try:
                case()
            except (Exception, pytest.fail.Exception):
                result = traceback.format_exc()
            print(json.dumps([case.__name__, result]), file=results, flush=True)
            if dist.get_rank() == 0:
                print(f"{case.__name__}: {time.monotonic() - started:.1f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()
