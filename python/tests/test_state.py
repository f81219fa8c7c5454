"""Saving, loading, offload and momentum from elsewhere."""

import copy
import io
from pathlib import Path

import pytest
import torch
from support import bits, distance, ending, named, run, train
from torch.distributed.checkpoint import state_dict as gathering

from orthostep import Muon

NARROW = {"dtype": torch.bfloat16, "master_weights": True, "momentum_dtype": torch.bfloat16}


def narrow(device, **options):
    parameters = named(device, dtype=torch.bfloat16)
    optimizer = Muon(parameters, master_weights=True, momentum_dtype=torch.bfloat16, **options)
    return optimizer, parameters


def resume(optimizer, parameters, saved):
    # The weights come last, which must not wipe out the master copies.
    optimizer.load_state_dict(saved["optimizer"])
    with torch.no_grad():
        for name, parameter in parameters:
            parameter.copy_(saved["weights"][name])


@pytest.mark.parametrize("before", ["none", "all"])
@pytest.mark.parametrize("after", ["none", "state", "all"])
def test_a_resumed_run_equals_an_unbroken_one(device, before, after):
    (optimizer, parameters), file = narrow(device, lr=0.01, offload=before), io.BytesIO()
    train(optimizer, parameters, [0, 1])
    torch.save({"optimizer": optimizer.state_dict(), "weights": dict(parameters)}, file)
    optimizer, parameters = narrow(device, lr=5, offload=after)
    resume(optimizer, parameters, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(optimizer, parameters, [2])
    assert ending(optimizer, parameters) == run(device, lr=0.01, **NARROW)


def test_the_first_format_still_opens(device):
    """The file has `narrow` after two steps at a rate of 0.01, and its ending after a third."""
    saved = torch.load(Path(__file__).with_name("state-1.pt"), weights_only=True)
    optimizer, parameters = narrow(device)
    resume(optimizer, parameters, saved)
    for name, parameter in parameters:
        parameter.grad = saved["gradients"][name].to(device)
    optimizer.step()
    assert all(bits(it) == bits(saved["ending"][name]) for name, it in parameters)


def test_offload_switches_between_any_steps(device):
    optimizer, parameters = narrow(device)
    for step, (switch, mode) in enumerate(
        [
            (optimizer.turn_on_cpu_offload, "state"),
            (lambda: setattr(optimizer, "offload", "all"), "all"),
            (optimizer.turn_on_cpu_offload, "all"),
            (optimizer.turn_off_cpu_offload, "none"),
        ]
    ):
        switch()
        assert optimizer.offload == mode
        on_host = [it.is_cpu for it in optimizer.state[parameters[1][1]].values()]
        assert device == "cpu" or on_host == [mode != "none", mode == "all"]
        train(optimizer, parameters, [step])
    with pytest.raises(ValueError, match="'disk' is not one of none, state, all"):
        optimizer.offload = "disk"
    assert (optimizer.offload, ending(optimizer, parameters)) == ("none", run(device, 4, **NARROW))


@pytest.mark.parametrize(
    ("damage", "error", "words"),
    [
        (lambda it: it["state"][5].update(exp_avg=torch.ones(3)), ValueError, "of norm.weight"),
        (lambda it: it["state"][5].pop("exp_avg_sq"), ValueError, "needs exp_avg_sq"),
        (lambda it: it["state"][5].update(step=-1), ValueError, "norm.weight cannot be at"),
        (lambda it: it["state"][5].update(exp_avg=None), TypeError, "exp_avg of norm.weight"),
        (lambda it: it["state"][3].update(master_weight=1), ValueError, "master_weights=True"),
        (lambda it: it["param_groups"][1].update(lr=-1), ValueError, "option lr"),
        (lambda it: it["param_groups"][1].update(orthostep_format=2), ValueError, "format 2"),
        (lambda it: it["param_groups"].pop(), ValueError, r"groups of \[4\]"),
        (lambda it: it.pop("state"), ValueError, "not an optimizer's state"),
    ],
)
def test_a_refused_state_changes_nothing(device, damage, error, words):
    parameters = named(device)
    optimizer = Muon(parameters)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 1
    damage(saved)
    train(optimizer, parameters, [0, 1])
    with pytest.raises(error, match=words):
        optimizer.load_state_dict(saved)
    train(optimizer, parameters, [2])
    assert ending(optimizer, parameters) == run(device)


def test_hooks_run_and_the_inexact_mark_stays():
    optimizer, calls = Muon(named("cpu")), []
    optimizer.register_load_state_dict_pre_hook(
        lambda *_: Muon(named("cpu"), inexact=True).state_dict()
    )
    optimizer.register_load_state_dict_post_hook(calls.append)
    optimizer.load_state_dict({})
    later = Muon(named("cpu"))
    later.load_state_dict(optimizer.state_dict())
    later.load_state_dict(Muon(named("cpu")).state_dict())
    assert (calls, later.state_dict()["param_groups"][0]["inexact"]) == ([optimizer], True)


def test_pytorch_can_gather_the_state_on_the_host(device):
    model = torch.nn.Linear(4, 4, device=device)
    optimizer = Muon([{"params": model.named_parameters(), "momentum_dtype": torch.bfloat16}])
    options = gathering.StateDictOptions(cpu_offload=True)
    saved = gathering.get_optimizer_state_dict(model, optimizer, options=options)
    assert saved["state"]["weight"]["momentum_buffer"].dtype == torch.bfloat16


def test_state_follows_names_that_come_in_another_order():
    parameters = named("cpu")
    optimizer = Muon(parameters)
    train(optimizer, parameters, [0, 1])
    reordered = Muon(parameters[::-1])
    reordered.load_state_dict(optimizer.state_dict())
    train(reordered, parameters, [2])
    assert ending(reordered, parameters) == run("cpu")


def test_state_that_is_given_other_storage_stays_current(device):
    parameters = named(device)
    optimizer = Muon(parameters)
    for step in range(3):
        for entry in optimizer.state_dict()["state"].values():
            for value in filter(torch.is_tensor, entry.values()):
                value.data = value.data.clone()
        train(optimizer, parameters, [step])
    assert ending(optimizer, parameters) == run(device)


def test_state_made_in_inference_mode_can_be_loaded_into(device):
    parameters = named(device)
    with torch.inference_mode():
        optimizer = Muon(parameters)
        optimizer.turn_on_cpu_offload()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run(device)


def test_clearing_the_state_starts_afresh(device):
    parameters = named(device)
    optimizer = Muon(parameters, lr=0)
    train(optimizer, parameters, [7])
    optimizer.state.clear()
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run(device, lr=0)


def test_state_outlives_its_optimizer(device):
    parameters = named(device, {"w": (512, 512)})
    optimizer = Muon(parameters, offload="state", ns_steps=1)
    train(optimizer, parameters, [0])
    momentum = optimizer.state_dict()["state"][0]["momentum_buffer"]
    del optimizer
    Muon(parameters, offload="state")
    assert bits(momentum) == bits(parameters[0][1].grad)


@pytest.mark.parametrize("offload", ["none", "all"])
def test_writes_to_weights_reach_their_masters(device, offload):
    optimizer, parameters = narrow(device, lr=0, offload=offload)
    (_, noticed), (_, told), *_ = parameters
    train(optimizer, parameters, [0])
    with torch.no_grad():
        noticed.fill_(2)
    train(optimizer, parameters, [1])
    told.data.fill_(3)
    optimizer.refresh_masters()
    train(optimizer, parameters, [2])
    assert (noticed.unique().tolist(), told.unique().tolist()) == ([2], [3])


@pytest.mark.parametrize("form", ["sum", "average"])
@pytest.mark.parametrize("way", ["import", "load", "names"])
def test_momentum_comes_over_from_torch(device, form, way):
    parameters, twin = (named(device, {"w": (16, 32)}) for _ in range(2))
    theirs, reference = torch.optim.Muon(parameters), Muon(twin, momentum_form=form)
    train(theirs, parameters, range(3))
    train(reference, twin, range(3))
    ours, weight = Muon(parameters, momentum_form=form), parameters[0][1]
    if way == "import":
        assert ours.import_momentum(theirs) == ["w"]
    elif way == "names":
        ours.import_momentum({"w": theirs.state[weight]["momentum_buffer"]}, "average")
    else:
        ours.load_state_dict(theirs.state_dict())
    found, expected = ours.state[weight], reference.state[twin[0][1]]
    assert distance(found["momentum_buffer"], expected["momentum_buffer"]) < 1e-6


def test_motifs_state_loads_and_an_unknown_one_does_not(device):
    parameters = named(device)
    optimizer = Muon(parameters)
    train(optimizer, parameters, [0, 1])
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in (saved["state"][4], saved["state"][5]):
        entry.update(moment1=entry.pop("exp_avg"), moment2=entry.pop("exp_avg_sq"))
        entry["step"] = torch.tensor(2.0)
    keys = ["params", "lr", "momentum", "adamw_betas", "none_grad", "use_muon"]
    saved["param_groups"] = [{key: it[key] for key in keys} for it in saved["param_groups"]]
    optimizer = Muon(parameters)
    optimizer.load_state_dict(saved)
    train(optimizer, parameters, [2])
    assert ending(optimizer, parameters) == run(device)

    del saved["param_groups"][0]["adamw_betas"]
    with pytest.raises(ValueError, match="import_momentum with form="):
        optimizer.load_state_dict(saved)
