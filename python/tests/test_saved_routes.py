"""A state resumes with the routes that it was saved under."""

import copy
import io
import zipfile
from pathlib import Path

import models
import pytest
import torch
import torch.distributed.checkpoint as dcp
from old_states import CASES, OWN_RATE
from support import bits, ending, named, train
from torch.distributed.checkpoint import state_dict as gathering
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from orthostep import Muon, get_default_muon_param_groups

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
OLD = torch.load(Path(__file__).with_name("state-1-routes.pt"), weights_only=True)


def start(case, device="cpu"):
    model = CASES[case][0]().to(device)
    model.load_state_dict(OLD[case]["weights"])
    return model, CASES[case][1](model)


def assert_ends_as_released(case, model, optimizer, steps=(2, 3)):
    train(optimizer, list(model.named_parameters()), steps)
    for name, weight in model.state_dict().items():
        assert bits(weight) == bits(OLD[case]["ending"][name]), name


def unpacked(case, folder):
    zipfile.ZipFile(io.BytesIO(OLD[case]["distributed"])).extractall(folder)
    return folder


def load_distributed(model, optimizer, folder, **options):
    options = gathering.StateDictOptions(**options)
    state = {"optim": gathering.get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(state, checkpoint_id=folder)
    gathering.set_optimizer_state_dict(model, optimizer, state["optim"], options=options)


@pytest.mark.parametrize("case", CASES)
def test_an_old_state_goes_on_as_it_would_have_and_so_does_its_next(device, case):
    model, optimizer = start(case, device)
    optimizer.load_state_dict(OLD[case]["optimizer"])
    train(optimizer, list(model.named_parameters()), [2])
    later = CASES[case][1](model)
    later.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_ends_as_released(case, model, later, [3])
    assert case == "empty group" or "as in the loaded state" in later.summary()


def test_an_old_state_loads_under_a_wrapper():
    model, _ = start("model")
    optimizer = Muon(models.holder(module=model), **OWN_RATE)
    optimizer.load_state_dict(OLD["model"]["optimizer"])
    assert_ends_as_released("model", model, optimizer)


def test_an_optimizer_that_was_pickled_whole_keeps_its_routes():
    both = torch.load(io.BytesIO(OLD["model"]["pickled"]), weights_only=False)
    assert_ends_as_released("model", *both)


def test_an_old_distributed_checkpoint_loads(tmp_path):
    model, optimizer = start("recut")
    load_distributed(model, optimizer, unpacked("recut", tmp_path))
    assert_ends_as_released("recut", model, optimizer)


def test_one_whose_parameters_changed_optimizer_loads_whole(tmp_path):
    dcp_to_torch_save(unpacked("model", tmp_path / "old"), tmp_path / "whole.pt")
    model, optimizer = start("model")
    optimizer.load_state_dict(torch.load(tmp_path / "whole.pt")["optim"])
    assert_ends_as_released("model", model, optimizer)


def test_or_in_shards_once_those_parameters_are_given_their_old_side(tmp_path):
    model, _ = start("model")
    routes = {"head": "matrix", "conv.weight": "matrix", "output": "adamw"}
    optimizer = Muon(model, routes=routes, **OWN_RATE)
    load_distributed(model, optimizer, unpacked("model", tmp_path))
    assert_ends_as_released("model", model, optimizer)


def test_a_refused_old_state_leaves_groups_and_routes_alone():
    (model, optimizer), saved = start("model"), copy.deepcopy(OLD["model"]["optimizer"])
    before = ending(optimizer, list(model.named_parameters())), optimizer.summary()
    saved["state"][0]["momentum_buffer"] = torch.ones(3)
    with pytest.raises(ValueError, match="has shape"):
        optimizer.load_state_dict(saved)
    assert (ending(optimizer, list(model.named_parameters())), optimizer.summary()) == before


def test_a_state_records_its_routes_and_an_override_outranks_them():
    parameters = named("cpu", {"qk": (8, 4), "w": (4, 4)})
    saved = Muon(parameters, routes={"qk": "matrix:6,2", "w": "adamw"}).state_dict()
    for routes, route in [({}, "matrix:6,2"), ({"qk": "matrix:4,4"}, "matrix:4,4")]:
        optimizer = Muon(parameters, routes=routes)
        optimizer.load_state_dict(saved)
        assert route in optimizer.summary()
        assert [it["param_names"] for it in optimizer.param_groups] == [["qk"], ["w"]]


def test_matrices_alone_resume_from_a_flattened_checkpoint(tmp_path):
    model, twin = models.matrices(), models.matrices()
    optimizer, resumed = (Muon(get_default_muon_param_groups(it)) for it in (model, twin))
    train(optimizer, list(model.named_parameters()), [0])
    options = gathering.StateDictOptions(flatten_optimizer_state_dict=True)
    saved = gathering.get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optim": saved}, checkpoint_id=tmp_path)
    twin.load_state_dict(model.state_dict())
    load_distributed(twin, resumed, tmp_path, flatten_optimizer_state_dict=True)
    endings = []
    for own, its_model in [(optimizer, model), (resumed, twin)]:
        train(own, list(its_model.named_parameters()), [1])
        endings.append(ending(own, list(its_model.named_parameters())))
    assert endings[0] == endings[1]
