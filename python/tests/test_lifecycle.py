"""When state comes and goes."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from sharded_model import Model
from spies import lines_run, state_allocations
from support import bits, ending, feed, named, run, train
from torch import nn

from orthostep import Muon

NEEDS = {
    "step": lambda it: it.step(),
    "state": lambda it: it.state,
    "state_dict": lambda it: it.state_dict(),
}


@pytest.mark.parametrize("need", NEEDS)
def test_there_is_no_state_until_it_is_needed(device, need):
    parameters = named(device)
    with state_allocations() as sizes:
        optimizer = Muon(parameters[1:])
        optimizer.add_param_group({"params": parameters[:1]})
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        optimizer.turn_on_cpu_offload()
        optimizer.zero_grad()
        optimizer.synchronize()
        optimizer.refresh_masters()
        copy.deepcopy(optimizer)
        assert "allocated when first needed" in optimizer.summary()
        assert sizes == []
        NEEDS[need](optimizer)
        assert len(sizes) == 1
        train(optimizer, parameters, range(3))
    assert (len(sizes), ending(optimizer, parameters)) == (1, run(device))


def test_building_takes_no_gpu_memory(gpu):
    parameters = named(gpu)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer = Muon(parameters)
    assert torch.cuda.max_memory_allocated() == before
    assert len(optimizer.state) == len(parameters)
    assert torch.cuda.memory_allocated() > before


def test_state_that_is_read_at_once_is_the_state_itself(device):
    parameters = named(device)
    optimizer, weight = Muon(parameters), parameters[1][1]
    momentum = optimizer.state[weight]["momentum_buffer"]
    assert not momentum.any()
    train(optimizer, parameters, [0])
    assert bits(momentum) == bits(weight.grad)


def test_a_parameter_that_is_frozen_after_building_still_gets_state():
    parameters = named("cpu")
    optimizer = Muon(parameters)
    parameters[1][1].requires_grad_(False)
    assert len(optimizer.state_dict()["state"]) == len(parameters)


def trained(model, optimizer):
    train(optimizer, list(model.named_parameters()), range(2))
    return ending(optimizer, list(model.named_parameters()))


@pytest.mark.parametrize("given", ["model", "parameters"])
def test_it_can_be_built_on_meta(device, given):
    model, twin = Model("meta"), Model(device)
    optimizer = Muon(model if given == "model" else model.named_parameters(), lr=5)
    saved = optimizer.state_dict()
    assert saved["state"] == optimizer.state == {}
    optimizer.load_state_dict(
        saved | {"param_groups": [it | {"lr": 0.5} for it in saved["param_groups"]]}
    )
    with pytest.raises(ValueError, match="still on meta"):
        optimizer.step()
    model.to_empty(device=device).load_state_dict(twin.state_dict())
    for group in optimizer.param_groups if given == "parameters" else ():
        group["params"] = [model.get_parameter(it) for it in group["param_names"]]
    assert trained(model, optimizer) == trained(twin, Muon(twin, lr=0.5))


def test_what_meta_shows_to_be_wrong_is_refused_at_once():
    with pytest.raises(ValueError, match="w1.weight.*do not add up"):
        Muon(Model("meta"), routes={"w1.weight": "matrix:1,1"})
    with pytest.raises(ValueError, match="still on meta"):
        Muon(Model("meta")).load_state_dict(Muon(Model("cpu")).state_dict())
    with pytest.raises(ValueError, match="late is on meta, but .* is on cpu"):
        Muon(Model("cpu")).add_param_group({"params": named("meta", {"late": (2, 2)})})


def test_edited_kernels_wait_for_a_device(tmp_path):
    optimizer = Muon(model := Model("meta"), kernel_dir=tmp_path / "missing")
    model.to_empty(device="cpu")
    with pytest.raises(OSError, match="missing"):
        optimizer.step()


def swap(optimizer, parameters):
    for group in optimizer.param_groups:
        group["params"] = [dict(parameters)[it] for it in group["param_names"]]


@pytest.mark.parametrize("had_state", [False, True])
def test_swapped_parameters_and_their_state_are_let_go(device, had_state):
    old, new = named(device), named(device)
    optimizer = Muon(old)
    gone = [weakref.ref(it) for _, it in old]
    if had_state:
        gone += [weakref.ref(optimizer.state[old[1][1]]["momentum_buffer"])]
    del old
    swap(optimizer, new)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        if had_state:
            assert len(optimizer.state_dict()["state"]) == len(new)
        assert [it() for it in gone] == [None] * len(gone)
        train(optimizer, new, range(3))
    assert ending(optimizer, new) == run(device)


def test_state_that_a_swap_loses_is_missed_unless_it_was_handed_over():
    old, new, newer = (named("cpu") for _ in range(3))
    optimizer = Muon(old, lr=0)
    train(optimizer, old, [0])
    swap(optimizer, new)
    for (_, before), (_, after) in zip(old, new, strict=True):
        optimizer.state[after] = optimizer.state.pop(before)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(optimizer, new, [1, 2])
    assert ending(optimizer, new) == run("cpu", lr=0)
    swap(optimizer, newer)
    with pytest.warns(UserWarning, match="6 parameters.*were replaced"):
        train(optimizer, newer, range(3))
    assert ending(optimizer, newer) == run("cpu", lr=0)


def test_a_group_that_is_taken_out_and_put_back_keeps_its_state():
    parameters = named("cpu")
    optimizer = Muon(parameters)
    train(optimizer, parameters, [0, 1])
    optimizer.zero_grad()
    group = optimizer.param_groups.pop()
    optimizer.step()
    assert len(optimizer.state_dict()["state"]) == 4
    optimizer.add_param_group(group)
    train(optimizer, parameters, [2])
    assert ending(optimizer, parameters) == run("cpu")


def through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "keep",
    [through_a_file, copy.deepcopy, lambda it: torch.utils._pytree.tree_map(copy.deepcopy, it)],
)
def test_a_deferred_state_is_there_for_whoever_reads_it(monkeypatch, keep):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    parameters = named("cpu")
    optimizer = Muon(parameters, lr=0)
    with state_allocations() as sizes:
        optimizer.load_state_dict(optimizer.state_dict())
        assert sizes == []
    saved = keep(optimizer.state_dict())
    assert isinstance(saved["state"], dict) and len(saved["state"]) == len(parameters)
    train(optimizer, parameters, [7])
    optimizer.load_state_dict(saved)
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run("cpu", lr=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("offload", ["none", "all"])
def test_a_distributed_checkpoint_loads_into_a_new_optimizer(offload, tmp_path):
    parameters = named("cpu")
    optimizer, resumed = (Muon(parameters, offload=offload) for _ in range(2))
    train(optimizer, parameters, [0, 1])
    dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": resumed}, checkpoint_id=tmp_path)
    train(resumed, parameters, [2])
    assert ending(resumed, parameters) == run("cpu")


@pytest.mark.parametrize("options", [{}, {"clip_config": {"head_dim": 2}}])
def test_adding_groups_takes_work_in_proportion(options):
    def work(count):
        optimizer = Muon(named("cpu"), **options)
        optimizer.step()
        late = named("cpu", {f"late{it}": (2, 2) for it in range(count)})
        with state_allocations() as sizes:
            lines = lines_run(lambda: [optimizer.add_param_group({"params": [it]}) for it in late])
            train(optimizer, late, [0])
        assert len(sizes) == 1
        assert all(optimizer.state[it]["momentum_buffer"].any() for _, it in late)
        return lines

    assert work(300) < 10.5 * work(30)


def test_an_added_group_is_checked_at_once():
    parameters = named("cpu")
    optimizer = Muon(parameters, clip_config={"head_dim": 4})
    for late, words in [
        ([("again", parameters[0][1])], "more than one parameter group: again"),
        (named("cpu", {"norm.weight": (2,)}), "two parameters are named norm.weight"),
        (named("cpu", {"layers.1.wq.weight": (4, 4)}), "QK-clip needs wk"),
        ([("wide", nn.Parameter(torch.ones(1, 2).expand(2, 2)))], "wide.*overlap"),
    ]:
        with pytest.raises(ValueError, match=words):
            optimizer.add_param_group({"params": late})
    feed(parameters, 0)
    optimizer.step()
    assert ending(optimizer, parameters) == run("cpu", 1)
    for name in ("wk", "wq"):
        optimizer.add_param_group({"params": named("cpu", {f"layers.1.{name}.weight": (4, 4)})})
