"""Ranks that are slow, killed or frozen, and graphs captured beside them. No test needs another.

ORTHOSTEP_TEST_PAUSE is how many seconds the slow rank pauses.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import cluster_ranks
import pytest
import torch.distributed as dist
from conftest import needs_gpu
from support import named, train

from orthostep import Muon, _native
from orthostep._links import meet
from orthostep._ranks import Sharding

PATHS = {
    "gloo": ("cpu", {}, "over gloo, on process group default_pg"),
    "cuda-group": ("cuda", {}, "over NCCL, on process group default_pg"),
    "cuda-own": ("cuda", {"own_communicator": True}, "over NCCL, on a communicator of its own"),
}
ON_A_GPU = [pytest.param(it, marks=needs_gpu) for it in ("cuda-group", "cuda-own")]
# On a GPU, the limit must also cover connecting, and compiling the kernels.
LIMITS = {"gloo": 6, "cuda-group": 45, "cuda-own": 45}
# What raising may take once the limit has passed.
SLACK = 10
# When PyTorch sees a failure itself, it ends the process by default. These make it abort the group.
RAISING = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}


def launch(path, case, folder, size=2, variables=(), **settings):
    """Each rank's exit status and notes. torchrun would end the survivors before they raise."""
    device, options, words = PATHS[path]
    command = [sys.executable, cluster_ranks.__file__, device, folder, case]
    common = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    # As torchrun sets it.
    common |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "NCCL_DEBUG": "WARN", **dict(variables)}
    common |= {"TORCH_FR_DUMP_TEMP_FILE": f"{folder}/trace-", "WORLD_SIZE": str(size)}
    ranks = []
    for rank in range(size):
        with Path(folder, f"{rank}.log").open("w") as log:
            own = os.environ | common | {"RANK": str(rank)}
            arguments = [*command, json.dumps(options | settings)]
            ranks.append(subprocess.Popen(arguments, env=own, stdout=log, stderr=log))
    awaited = ranks[:1] + ranks[2:] if settings.get("signal") == "SIGSTOP" else ranks
    deadline = time.monotonic() + settings.get("pause", 0) + 240
    try:
        while time.monotonic() < deadline and any(it.poll() is None for it in awaited):
            time.sleep(0.05)
        statuses = [it.poll() for it in ranks]
        for late in (it for it in awaited if it.poll() is None):
            # It prints where each of its threads is.
            late.send_signal(signal.SIGUSR1)
            time.sleep(1)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    notes = [{} for _ in ranks]
    for rank, own in enumerate(notes):
        file = Path(folder, f"{rank}.jsonl")
        for line in file.read_text().splitlines() if file.exists() else ():
            own.update(json.loads(line))
        summary = own.pop("summary", None)
        print(f"rank {rank}: status {statuses[rank]}, {own}")
        print(Path(folder, f"{rank}.log").read_text()[-5000:])
        assert summary is None or words in summary
    return statuses, notes


def lose_a_rank(path, folder, endings=(1,), **settings):
    size = 2 if path == "gloo" else 3
    statuses, notes = launch(path, "lost", folder, size, **settings)
    del statuses[1], notes[1]
    for status, own in zip(statuses, notes, strict=True):
        assert "a rank has" in own.get("error", "") and own["seconds"] < LIMITS[path] + SLACK
        assert status in endings


@pytest.mark.parametrize("path", ["gloo", *ON_A_GPU])
def test_a_paused_rank_is_waited_for(path, tmp_path):
    pause = float(os.environ.get("ORTHOSTEP_TEST_PAUSE", "1"))
    assert launch(path, "paused", tmp_path, pause=pause) == ([0, 0], [{"is_equal": True}] * 2)


@pytest.mark.parametrize("path", ["gloo", *ON_A_GPU])
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_lost_rank_raises_in_the_others_within_the_time_limit(path, fate, tmp_path):
    variables = RAISING if (path, fate) == ("cuda-group", "SIGKILL") else {}
    lose_a_rank(path, tmp_path, variables=variables, signal=fate, time_limit=LIMITS[path])


@pytest.mark.parametrize("path", ON_A_GPU)
def test_the_groups_limit_holds_where_none_is_given(path, tmp_path):
    lose_a_rank(path, tmp_path, variables=RAISING, signal="SIGSTOP", group_limit=LIMITS[path])


@needs_gpu
def test_on_cuda_the_exception_comes_before_pytorch_ends_the_process(tmp_path):
    endings, limit = (1, -signal.SIGABRT), LIMITS["cuda-group"]
    lose_a_rank("cuda-group", tmp_path, endings, signal="SIGKILL", time_limit=limit)


@needs_gpu
def test_on_cuda_a_rank_that_never_builds_raises_in_the_others(tmp_path):
    limit = LIMITS["cuda-group"]
    lose_a_rank("cuda-group", tmp_path, signal="SIGSTOP", time_limit=limit, steps_first=False)


@needs_gpu
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_on_cuda_a_rank_is_lost_while_buffers_are_registered(fate, tmp_path):
    variables, limit = {"ORTHOSTEP_NCCL_REGISTER": "1"}, LIMITS["cuda-own"]
    lose_a_rank("cuda-own", tmp_path, variables=variables, signal=fate, time_limit=limit)
    assert "stay unregistered" not in (tmp_path / "0.log").read_text()


@needs_gpu
@pytest.mark.parametrize("is_refused", [False, True])
def test_on_cuda_registering_changes_no_bit_and_a_refusal_is_said(is_refused, tmp_path):
    variables = {"ORTHOSTEP_NCCL_REGISTER": "1", "NCCL_LOCAL_REGISTER": str(int(not is_refused))}
    found = launch("cuda-own", "paused", tmp_path, variables=variables, pause=0)
    assert found == ([0, 0], [{"is_equal": True}] * 2)
    assert ("stay unregistered" in (tmp_path / "0.log").read_text()) == is_refused


@pytest.mark.parametrize("path", ON_A_GPU)
def test_a_graph_is_captured_right_after_a_step(path, tmp_path):
    # With a time limit, our watchdog runs on both paths.
    found = launch(path, "captures", tmp_path, captures=200, time_limit=120)
    assert found == ([0, 0], [{"captures": 200}] * 2)


@pytest.mark.parametrize("path", ["gloo", ON_A_GPU[0]])
@pytest.mark.parametrize(
    ("part", "words"), [("rate", ["disagree"] * 2), ("option", ["were refused", "momentum"])]
)
def test_capturable_ranks_that_differ_take_no_step_and_all_raise(path, part, words, tmp_path):
    statuses, notes = launch(path, "differs", tmp_path, variables=RAISING, **{"in": part})
    assert statuses == [1, 1]
    for own, word in zip(notes, words, strict=True):
        assert word in own["error"] and own["is_unchanged"]


def test_the_watchdog_aborts_a_link_that_is_stuck():
    """The link is a stand-in for NCCL's, whose exchange only an abort can end."""
    aborted = threading.Event()
    link = mock.Mock(exchange=lambda *_: aborted.wait(60), abort=aborted.set)
    parameters, transport = named("cpu"), _native.Transport.linked(0, 2, link, 0.05)
    stuck = mock.patch.object(Sharding, "connect", return_value=transport)
    with stuck, pytest.raises(RuntimeError, match="stalled.*took over 50ms"):
        train(Muon(parameters), parameters, [0])
    assert aborted.is_set()


def test_ranks_meet_only_once_all_have_come():
    store, long = dist.HashStore(), timedelta(seconds=60)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda ranks: meet(store, ranks, long), [[0, 2, 4], [4, 2, 0], [2, 0, 4]]))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not all ranks built the optimizer within 0.05 s"):
            meet(store, [1, 3, 5], timedelta(seconds=0.05))
