"""A distributed checkpoint resumes although parameters have since changed sides."""

import models
import pytest
import torch
import torch.distributed.checkpoint as dcp
from old_states import CASES, OWN_RATE
from support import ending, named, train
from test_saved_routes import OLD, assert_ends_as_released, load_distributed, start, unpacked
from torch.distributed.checkpoint import state_dict as gathering

from orthostep import Muon, get_default_muon_param_groups

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("case", ["model", "recut"])
def test_one_that_the_first_release_wrote(device, case, has_state, tmp_path):
    model, optimizer = start(case, device)
    if has_state:
        optimizer.state_dict()
    optimizer.load_routes(unpacked(case, tmp_path))
    load_distributed(model, optimizer, tmp_path)
    assert_ends_as_released(case, model, optimizer)


def old_optimizer(case):
    """It has the first release's routes and state."""
    model, optimizer = start(case)
    optimizer.load_state_dict(OLD[case]["optimizer"])
    return model, optimizer


def save(model, optimizer, folder, **options):
    options = gathering.StateDictOptions(**options)
    state = gathering.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optim": state}, checkpoint_id=folder)


@pytest.mark.parametrize("form", ["by name", "flattened", "by position"])
@pytest.mark.parametrize("case", [it for it in CASES if it != "empty group"])
def test_every_form_of_checkpoint_and_of_groups(case, form, tmp_path):
    (its_model, old), (model, optimizer) = old_optimizer(case), start(case)
    options = {"flatten_optimizer_state_dict": form == "flattened"}
    if form == "by position":
        dcp.save({"optim": old}, checkpoint_id=tmp_path)
        optimizer.load_routes(dcp.FileSystemReader(tmp_path))
        dcp.load({"optim": optimizer}, checkpoint_id=tmp_path)
    else:
        save(its_model, old, tmp_path, **options)
        optimizer.load_routes(tmp_path)
        load_distributed(model, optimizer, tmp_path, **options)
    found, expected = ([it["param_names"] for it in own.param_groups] for own in (optimizer, old))
    assert found == expected
    assert_ends_as_released(case, model, optimizer)


def test_an_optimizer_under_a_wrapper_finds_its_groups(tmp_path):
    model, _ = start("model")
    optimizer = Muon(models.holder(module=model), **OWN_RATE)
    optimizer.load_routes(unpacked("model", tmp_path))
    load_distributed(model, optimizer, tmp_path)
    assert_ends_as_released("model", model, optimizer)


@pytest.mark.parametrize("is_flattened", [False, True])
def test_each_of_several_optimizers_takes_its_own(is_flattened, tmp_path):
    model = models.holder(a=models.matrices(), b=models.matrices())
    stages = [list(it.named_parameters(name)) for name, it in model.named_children()]
    old = [Muon(own, routes={it: "adamw"}) for own, it in zip(stages, ["up", "down"], strict=True)]
    save(model, old, tmp_path, flatten_optimizer_state_dict=is_flattened)
    for stage, expected in zip(stages, ["a.up.weight", "b.down.weight"], strict=True):
        optimizer = Muon(stage)
        optimizer.load_routes(tmp_path)
        assert [name for name, it in stage if "exp_avg" in optimizer.state[it]] == [expected]


def test_state_stays_where_the_side_does(tmp_path):
    parameters = named("cpu", {"a": (4, 4), "b": (4, 4)})
    dcp.save({"optim": Muon(parameters, routes={"b": "adamw"})}, checkpoint_id=tmp_path)
    train(optimizer := Muon(parameters), parameters, [0])
    before = ending(optimizer, parameters[:1])
    optimizer.load_routes(tmp_path)
    assert ending(optimizer, parameters[:1]) == before
    assert not optimizer.state[parameters[1][1]]["exp_avg"].any()


def test_what_is_unclear_or_contradicts_the_caller_is_refused(tmp_path):
    parameters = named("cpu", {"a": (4, 4), "b": (4, 4)})
    saved = {it: Muon(parameters, routes={it: "adamw"}).state_dict() for it in "ab"}
    dcp.save({"app": saved}, checkpoint_id=tmp_path)
    for optimizer, key, words in [
        (Muon(parameters), None, r"each of \['app.a', 'app.b'\]; pick one with key="),
        (Muon(parameters), "optim", r"under 'optim'; it has .* \['app.a', 'app.b'\]"),
        (Muon(named("cpu")), None, "no state of orthostep's for just this optimizer's"),
        (Muon(parameters, routes={"b": "matrix"}), "app.b", "b was saved with the route adamw"),
    ]:
        before = optimizer.summary()
        with pytest.raises(ValueError, match=words):
            optimizer.load_routes(tmp_path, key)
        assert optimizer.summary() == before
    (optimizer := Muon(parameters)).load_routes(tmp_path, "app.b")
    assert [it["param_names"] for it in optimizer.param_groups] == [["a"], ["b"]]


@pytest.mark.filterwarnings("error:no state was read")
@pytest.mark.parametrize("is_flattened", [False, True])
@pytest.mark.parametrize("moved", ["up.weight", "down.weight", "table", "last_table"])
@pytest.mark.parametrize("wrap", [lambda it: it, get_default_muon_param_groups])
def test_a_partial_load_does_not_hide_a_change_of_side(wrap, moved, is_flattened, tmp_path):
    model = models.matrices()
    model.table, model.last_table = torch.nn.Embedding(4, 8), torch.nn.Embedding(4, 8)
    old = Muon(models.filled(model), routes={moved: "matrix" if "table" in moved else "adamw"})
    train(old, list(model.named_parameters()), [0])
    options = gathering.StateDictOptions(flatten_optimizer_state_dict=is_flattened)
    save(model, old, tmp_path, flatten_optimizer_state_dict=is_flattened)
    optimizer = Muon(wrap(model))
    state = {"optim": gathering.get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises((ValueError, UserWarning), match=f"(read for|the state of) {moved}"):
        gathering.set_optimizer_state_dict(model, optimizer, state["optim"], options=options)
