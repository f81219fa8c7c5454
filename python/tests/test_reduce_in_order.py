"""reduce_in_order on real ranks: over gloo on the CPU, and over NCCL on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import reduction_ranks

EXAMPLE = Path(__file__).parents[2] / "examples/same_bits.py"
RESULTS = {}


def python(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        ["timeout", os.environ.get("ORTHOSTEP_TEST_SECONDS", "600"), sys.executable, *arguments],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("case", [*(it.__name__ for it in reduction_ranks.CASES), "the end"])
def test_on_eight_ranks(device, case, tmp_path):
    if device not in RESULTS:
        finished = python(reduction_ranks.__file__, device, tmp_path)
        print(finished.stdout)
        lines = [it.read_text().splitlines() for it in tmp_path.glob("*.jsonl")]
        RESULTS[device] = finished, [dict(map(json.loads, own)) for own in lines]
    finished, results = RESULTS[device]
    if case == "the end":
        assert finished.returncode == 0, finished.stderr[-8000:]
    else:
        found = [own.get(case, "not run") for own in results]
        assert found == ["passed"] * reduction_ranks.RANKS, "\n".join(set(found))


def test_a_whole_run_ends_with_one_digest_under_every_layout(device):
    ranks, layers = (8, "2") if device == "cuda" else (4, "1")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    finished = python(*torchrun, EXAMPLE, "--device", device, "--layers", layers)
    assert finished.returncode == 0, finished.stderr[-8000:]
    print(finished.stdout)
    rows = [line.split() for line in finished.stdout.splitlines()[-3:]]
    layouts, digests, losses, clipped, usual_digests, usual_losses, _ = zip(*rows, strict=True)
    assert layouts == (f"dp{ranks}", f"fsdp{ranks}", f"hsdp2x{ranks // 2}")
    assert len(set(digests)) == 1 < len(set(usual_digests))
    assert all(int(it) > 0 for it in clipped)
    # A model that has learnt nothing has a loss of ln 256, which is 5.5.
    for ours, usual in zip(losses, usual_losses, strict=True):
        assert float(ours) < 3.5 and abs(float(ours) - float(usual)) < 0.05
