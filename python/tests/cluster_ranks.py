"""A rank of test_cluster.py: cluster_ranks.py DEVICE FOLDER CASE SETTINGS."""

import faulthandler
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launching import share_the_device
from support import bits, ending, feed, named, noise, train
from torch import nn

from orthostep import Muon


def note(**facts):
    with (FOLDER / f"{RANK}.jsonl").open("a") as notes:
        print(json.dumps(facts), file=notes)


def build(parameters):
    options = {key: SETTINGS[key] for key in ("time_limit", "own_communicator") if key in SETTINGS}
    optimizer = Muon(parameters, process_group=dist.group.WORLD, **options)
    note(summary=optimizer.summary())
    return optimizer


def paused():
    parameters, twins = named(DEVICE), named("cpu")
    optimizer = build(parameters)
    train(optimizer, parameters, [0])
    if RANK == 1:
        time.sleep(SETTINGS["pause"])
    train(optimizer, parameters, [1, 2])
    train(alone := Muon(twins), twins, range(3))
    note(is_equal=ending(optimizer, parameters) == ending(alone, twins))


def lost():
    """The survivors end as a program does that catches nothing."""
    parameters, optimizer = named(DEVICE), None
    if SETTINGS.get("steps_first", True):
        optimizer = build(parameters)
        train(optimizer, parameters, [0])
        optimizer.synchronize()
    # No collective could tell a rank that its own last message has left.
    (FOLDER / f"ready-{RANK}").touch()
    while len(list(FOLDER.glob("ready-*"))) < dist.get_world_size():
        time.sleep(0.01)
    if RANK == 1:
        os.kill(os.getpid(), signal.Signals[SETTINGS["signal"]])
    feed(parameters, 1)
    started = time.monotonic()
    try:
        (optimizer or build(parameters)).step()
    except RuntimeError as error:
        note(error=str(error), seconds=time.monotonic() - started)
        raise


def differs():
    """With capturable, which does not wait to hear of it."""
    parameters, rate = named(DEVICE), torch.tensor(0.01, device=DEVICE)
    optimizer = Muon(parameters, lr=rate, capturable=True, process_group=dist.group.WORLD)
    train(optimizer, parameters, [0])
    group = optimizer.param_groups[0]
    group["momentum"] = 2
    with pytest.raises(ValueError, match="momentum"):
        optimizer.step()
    # All have refused alike, so they can go on.
    group["momentum"] = 0.9
    optimizer.step()
    optimizer.synchronize()
    before = [bits(it) for _, it in parameters]
    if RANK == 1 and SETTINGS["in"] == "rate":
        rate.mul_(2)
    elif RANK == 1:
        group["momentum"] = 2
    try:
        optimizer.step()
        optimizer.synchronize()
    except (RuntimeError, ValueError) as error:
        note(error=str(error), is_unchanged=[bits(it) for _, it in parameters] == before)
        raise


def captures():
    layers = nn.Linear(256, 512, bias=False), nn.Linear(512, 256, bias=False)
    model = nn.Sequential(*layers).to(DEVICE)
    model.load_state_dict(
        {key: noise(it.shape, key) / 16 for key, it in model.state_dict().items()}
    )
    optimizer, side = build(model), torch.cuda.Stream()
    batch = noise((32, 256)).to(DEVICE)

    def forward_and_backward():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        return [it.grad for it in model.parameters()]

    def eagerly():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            gradients = forward_and_backward()
        torch.cuda.synchronize()
        return gradients

    eagerly()
    for count in range(1, SETTINGS["captures"] + 1):
        graph = torch.cuda.CUDAGraph()
        # Each graph had a pool of its own.
        torch.cuda.empty_cache()
        optimizer.step()
        # torch.cuda.graph would first wait for the step, and leave no event to query.
        with torch.cuda.stream(side):
            graph.capture_begin()
            captured = forward_and_backward()
            # Long enough for our watchdog to wake meanwhile.
            time.sleep(0.015)
            graph.capture_end()
        graph.replay()
        torch.testing.assert_close(captured, eagerly())
        del captured
        note(captures=count)


if __name__ == "__main__":
    DEVICE, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
    SETTINGS = json.loads(sys.argv[4])
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    share_the_device(DEVICE)
    if DEVICE == "cuda":
        if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
            os.environ["NCCL_HOSTID"] = f"rank-{RANK}"
        torch.cuda.set_device(RANK % torch.cuda.device_count())
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        f"file://{FOLDER}/store",
        timedelta(seconds=SETTINGS.get("group_limit", 600)),
        int(os.environ["WORLD_SIZE"]),
        RANK,
    )
    {"paused": paused, "lost": lost, "differs": differs, "captures": captures}[sys.argv[3]]()
    dist.barrier()
    dist.destroy_process_group()
