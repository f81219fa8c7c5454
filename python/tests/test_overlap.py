"""Offload's copies beside forward and backward. The CPU backend runs the same schedule."""

import copy
import gc
import io
import math
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from layered import Layered, hidden_share
from support import bits, ending

from orthostep import Muon
from orthostep._pieces import Piece

STEPS = 6


def build(device, offload="all", **options):
    model = Layered(device)
    return model, Muon(model, lr=0.01, master_weights=True, offload=offload, **options)


def plain(model, optimizer, step, **forward):
    model(step, **forward).backward()
    optimizer.step()
    optimizer.zero_grad()


def accumulating(model, optimizer, step):
    # Once there is a backward more than expected, and once one fewer.
    for more in range({2: 2, 3: 0}.get(step, 1)):
        model(step + more).backward()
    plain(model, optimizer, step)


def evaluating(model, optimizer, step):
    with torch.inference_mode():
        model(step)
    plain(model, optimizer, step)


def with_unused_layers(model, optimizer, step):
    plain(model, optimizer, step, unused=[None, 1, 0, 3, 2, 2][step])


def skipping(model, optimizer, step):
    if step != 3:
        return plain(model, optimizer, step)
    with pytest.warns(RuntimeWarning, match="skipped"):
        plain(model, optimizer, math.nan)


def switching_modes(model, optimizer, step):
    optimizer.offload = ["all", "none", "all", "state", "state", "state"][step]
    plain(model, optimizer, step)


@cache
def traffic():
    host = torch.empty(2, 1 << 26, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    return (torch.cuda.Stream(), host[0], device[0]), (torch.cuda.Stream(), device[1], host[1])


def on_a_busy_link(model, optimizer, step):
    """Long copies on other streams hold up the optimizer's, which queue behind them."""
    for stream, target, source in traffic() if model.inputs.is_cuda else ():
        with torch.cuda.stream(stream):
            for _ in range(32):
                target.copy_(source, non_blocking=True)
    plain(model, optimizer, step)


LOOPS = {
    it.__name__: it
    for it in (
        plain,
        accumulating,
        evaluating,
        with_unused_layers,
        skipping,
        switching_modes,
        on_a_busy_link,
    )
}
LOOPS |= {f"checkpointing-{it}": partial(plain, reentrant=it) for it in (False, True)}


def trained(model, optimizer, loop=plain, steps=None):
    for step in steps or range(STEPS):
        loop(model, optimizer, step)
    return ending(optimizer, model.named_parameters())


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_it_changes_no_bit(device, loop):
    model, optimizer = build(device)
    optimizer.overlap_offload(model, budget_bytes=1 << 30)
    assert trained(model, optimizer, loop) == trained(*build(device), loop)
    assert hidden_share(optimizer) == 1


@pytest.mark.parametrize("options", [{"normuon": True, "max_grad_norm": 0.1}, {"capturable": True}])
def test_what_a_budget_leaves_goes_through_the_ring(device, options):
    model, optimizer = build(device, **options)
    optimizer.overlap_offload(model, budget_bytes=4 * sum(it.numel() for it in model.parameters()))
    assert trained(model, optimizer) == trained(*build(device, "none", **options))
    assert 0.3 < hidden_share(optimizer) <= 0.5
    assert "budget_bytes allows no more" in optimizer.summary()


def test_state_leaves_during_forward_and_returns_during_backward(device):
    model, optimizer = build(device)
    optimizer.overlap_offload(model, budget_bytes=1 << 30)
    for step in range(3):
        plain(model, optimizer, step)
    forward, backward, fetched = [], [], optimizer._lifecycle.engines.fetched_bytes
    for layer in model.layers:
        layer.norm.register_forward_hook(lambda *_: forward.append(fetched()))
        layer.up.weight.register_hook(lambda _: backward.append(fetched()))
    total, loss = fetched(), model(0)
    assert fetched() == 0
    loss.backward()
    assert (
        forward == sorted(forward, reverse=True)
        and forward[0] == total > forward[2] > forward[3] == 0
    )
    assert backward == sorted(backward) and backward[0] == 0 < backward[1] < backward[-1] == total


def test_it_can_be_switched_between_any_two_steps(device):
    (model, optimizer), handle = build(device), None
    for step in range(8):
        if step in (0, 4, 5):
            handle = optimizer.overlap_offload(model, budget_bytes=1 << 30)
        if step == 3:
            handle.remove()
            assert not any(it._forward_hooks or it._forward_pre_hooks for it in model.modules())
            assert "overlap" not in optimizer.summary()
        plain(model, optimizer, step)
        assert not optimizer.summary().endswith(": ")
    assert hidden_share(optimizer) == 1
    assert ending(optimizer, model.named_parameters()) == trained(*build(device), steps=range(8))


@pytest.mark.parametrize("moment", ["after the step", "in forward", "in backward"])
def test_a_save_or_a_load_may_come_at_any_moment(device, moment):
    def saved(optimizer):
        return copy.deepcopy(optimizer.state_dict())

    def run(overlaps):
        (model, optimizer), states = build(device), []
        if overlaps:
            optimizer.overlap_offload(model, budget_bytes=1 << 30)
        first = saved(optimizer)
        for step, action in enumerate([None, None, None, "save", None, "load", None]):

            def act(*_, action=action):
                states.append(saved(optimizer)) if action == "save" else None
                optimizer.load_state_dict(first) if action == "load" else None

            hooks = []
            if moment == "in forward":
                hooks.append(model.layers[2].norm.register_forward_hook(act))
            elif moment == "in backward":
                hooks.append(model.layers[1].up.weight.register_hook(act))
            else:
                act()
            plain(model, optimizer, step)
            for hook in hooks:
                hook.remove()
        entries = [bits(it) for entry in states[0]["state"].values() for it in entry.values()]
        return entries, ending(optimizer, model.named_parameters())

    assert run(overlaps=True) == run(overlaps=False)


def test_reading_the_state_finds_it_current(device):
    def momentum(overlaps):
        model, optimizer = build(device)
        if overlaps:
            optimizer.overlap_offload(model)
        for step in range(4):
            plain(model, optimizer, step)
        if device == "cuda":
            torch.cuda.synchronize()
        return bits(optimizer.state[model.layers[0].up.weight]["momentum_buffer"])

    assert momentum(overlaps=True) == momentum(overlaps=False)


@pytest.mark.parametrize("whole", [True, False])
def test_it_stays_out_of_compiled_graphs(device, whole):
    def run(overlaps):
        torch._dynamo.reset()
        model, optimizer = build(device)
        compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
        if whole:
            layers = compiled(torch.nn.Sequential(*model.layers))
        else:
            layers = torch.nn.Sequential(*map(compiled, model.layers))
        if overlaps:
            optimizer.overlap_offload(layers, budget_bytes=1 << 30)
        for _ in range(4):
            layers(model.inputs).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer, ending(optimizer, model.named_parameters())

    optimizer, found = run(overlaps=True)
    assert found == run(overlaps=False)[1]
    assert hidden_share(optimizer) == (0 if whole else 1)
    assert ("inside torch.compile" in optimizer.summary()) == whole


def test_a_copy_of_the_model_moves_nothing(device):
    model, optimizer = build(device)
    optimizer.overlap_offload(model, budget_bytes=1 << 30)
    for step in range(3):
        plain(model, optimizer, step)
    torch.save(model, io.BytesIO())
    copy.deepcopy(model)(0)
    assert optimizer._lifecycle.engines.fetched_bytes() > 0


def test_bad_arguments_are_named():
    model, optimizer = build("cpu", "none")
    with pytest.raises(TypeError, match="needs the model"):
        optimizer.overlap_offload(model.parameters())
    with pytest.raises(ValueError, match="budget_bytes"):
        optimizer.overlap_offload(model, budget_bytes=-1)
    with pytest.warns(UserWarning, match="until offload is set"):
        optimizer.overlap_offload(model)


def test_memory_does_not_grow(device):
    model, optimizer = build(device)
    optimizer.overlap_offload(model, budget_bytes=1 << 30)

    def after(steps):
        for _ in range(steps):
            plain(model, optimizer, 0)
        gc.collect()
        on_gpu = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return len(gc.get_objects()), on_gpu if device == "cuda" else None

    (objects, memory), (later_objects, later) = after(10), after(1000 if device == "cuda" else 60)
    assert later == memory and later_objects < objects + 50 and hidden_share(optimizer) == 1


@pytest.mark.parametrize("rows", [1 << 15, 1 << 12, 1 << 9])
def test_by_default_it_does_not_raise_the_peak(gpu, rows):
    def peak(overlaps):
        gc.collect()
        model, optimizer = build(gpu)
        model.inputs = model.inputs[:1].repeat(rows, 1)
        if overlaps:
            optimizer.overlap_offload(model)
        for step in range(STEPS):
            plain(model, optimizer, step)
            if step == 0:
                torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated(), overlaps and hidden_share(optimizer)

    (usual, _), (overlapped, hidden) = peak(overlaps=False), peak(overlaps=True)
    # Each further plan has its tables.
    assert overlapped <= usual + (64 << 10)
    assert {1 << 15: hidden == 1, 1 << 9: hidden < 1}.get(rows, hidden > 0)


def test_state_in_slabs_gives_the_same_bits_and_reserves_no_more(gpu):
    def outcome(overlaps):
        gc.collect()
        torch.cuda.empty_cache()
        model, optimizer = build(gpu)
        model.inputs = model.inputs.repeat(4, 1)
        handle = optimizer.overlap_offload(model) if overlaps else None
        ended = trained(model, optimizer)
        assert handle is None or (handle._pacer.slabs and hidden_share(optimizer) > 0)
        return ended, torch.cuda.memory_reserved()

    (expected, usual), (found, overlapped) = outcome(overlaps=False), outcome(overlaps=True)
    # Timing the link, and each further plan's tables, may take small blocks.
    assert found == expected and overlapped <= usual + (20 << 20)


def test_with_no_memory_for_a_prefetch_the_ring_takes_over(device, monkeypatch):
    model, optimizer = build(device)
    optimizer.overlap_offload(model, budget_bytes=1 << 30)
    trained(model, optimizer, steps=range(3))
    begin_fetch = Piece.begin_fetch

    def only_the_first(piece, slabs):
        if piece.start:
            raise torch.OutOfMemoryError("planted")
        begin_fetch(piece, slabs)

    with monkeypatch.context() as patch:
        patch.setattr(Piece, "begin_fetch", only_the_first)
        plain(model, optimizer, 3)
    assert 0 < hidden_share(optimizer) < 1 and "no memory for more" in optimizer.summary()
    assert trained(model, optimizer, steps=range(4, STEPS)) == trained(*build(device))


def test_the_step_writes_back_what_forward_has_no_time_for(device, monkeypatch):
    monkeypatch.setattr("orthostep._pacer.PROBE_BYTES", 0)
    monkeypatch.setattr("orthostep._meters.LayerTimer.link_bytes", lambda _: 20_000)
    model, optimizer = build(device)
    optimizer.overlap_offload(model, budget_bytes=1 << 30)
    for step in range(STEPS):
        plain(model, optimizer, step)
    assert 0 < optimizer._overlap._pacer.early_bytes < optimizer._overlap._pacer.total_bytes
    assert ending(optimizer, model.named_parameters()) == trained(*build(device))


@pytest.mark.parametrize(("link_share", "least", "most"), [(1.0, 1, 1), (0.99, 0.6, 0.875)])
def test_a_fetch_keeps_time_in_hand_unless_it_can_have_everything(
    monkeypatch, link_share, least, most
):
    model, optimizer = build("cpu")
    handle = optimizer.overlap_offload(model)
    monkeypatch.setattr(
        "orthostep._meters.LayerTimer.link_bytes", lambda _: link_share * handle._pacer.total_bytes
    )
    trained(model, optimizer, steps=range(4))
    assert least <= hidden_share(optimizer) <= most


def test_a_handler_at_exit_saves_current_state():
    program = """
import atexit
atexit.register(lambda: print(found[0] == ending(optimizer, model.named_parameters())))
from test_overlap import *
found = [trained(*build("cpu", capturable=True))]
model, optimizer = build("cpu", capturable=True)
optimizer.overlap_offload(model)
for step in range(STEPS):
    plain(model, optimizer, step)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
    assert printed.split() == [b"True"]
