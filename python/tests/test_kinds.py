"""Routing by module and by shape, the groups that it makes, and the summary."""

import warnings

import models
import pytest
import torch
from models import holder, linear
from support import ending, named, run, train
from test_routing import routes
from torch import nn

from orthostep import Muon, get_default_muon_param_groups


@pytest.mark.parametrize("wrap", [lambda it: it, get_default_muon_param_groups])
def test_modules_decide(wrap):
    optimizer = Muon(wrap(models.rerouted()))
    assert routes(optimizer) == {
        "blocks.0.attention.output.weight": "matrix",
        "blocks.0.mlp.c_fc.weight": "matrix:transposed",
        "blocks.0.mlp.input_linear.weight": "stack",
        "blocks.0.conv.weight": "adamw",
        "blocks.0.conv.bias": "adamw",
        "table.weight": "adamw",
        "head.weight": "adamw",
    }
    assert all("param_kinds" not in group for group in optimizer.param_groups)


def test_a_head_is_found_whatever_its_name():
    last = nn.Sequential(nn.Embedding(10, 8), linear(8, 8), linear(8, 10))
    assert routes(Muon(last)) == {"1.weight": "matrix", "{0,2}.weight": "adamw"}
    early = holder(a=nn.Embedding(10, 8), b=linear(8, 10), c=linear(8, 8))
    assert routes(Muon(early))["b.weight"] == "adamw"
    declared = holder(a=linear(8, 3), b=linear(8, 8))
    declared.get_output_embeddings = lambda: declared.a
    assert routes(Muon(declared)) == {"a.weight": "adamw", "b.weight": "matrix"}


def test_only_a_convolution_module_is_a_convolution():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 4, 9, bias=False))
    model = holder(experts=nn.Conv1d(8, 4, 9, bias=False), stem=nn.Conv2d(1, 4, 3), normed=normed)
    found = routes(Muon(model))
    assert found["experts.weight"] == found["stem.weight"] == "matrix"
    assert found["normed.parametrizations.weight.original1"] == "matrix"


def test_the_summary_groups_layers_and_flags_what_to_check():
    layers = [holder(qkv=linear(8, 16), o_proj=linear(8, 8), mix=(8, 8)) for _ in range(4)]
    model = holder(table=nn.Embedding(32, 8), layers=nn.ModuleList(layers))
    layers[2].o_proj.requires_grad_(False)
    summary = Muon(model).summary()
    for words in [
        "layers.{0-3}.qkv.weight",
        "layers.{0-1,3}.o_proj.weight",
        "Muon: 78.9%",
        "AdamW: 21.1%",
        "layers.{0-3}.mix: matrix (looks like one matrix)",
        '"layers.*.qkv.weight": "matrix:8,4,4"',
    ]:
        assert words in summary
    assert "fused" not in Muon(model, routes={"layers.*.qkv.weight": "matrix:8,4,4"}).summary()


SHAPES = {"w": (8, 4), "conv": (6, 2, 3, 3), "gain": (8,), "token": (1, 1, 8)}


def test_unnamed_parameters_go_by_shape_with_one_warning(device):
    parameters = named(device, SHAPES)
    with pytest.warns(UserWarning, match="embeddings and output heads") as caught:
        optimizer = Muon([it for _, it in parameters], adamw_lr=0.1)
    train(optimizer, parameters, range(3))
    assert len(caught) == 1
    assert ending(optimizer, parameters) == run(device, shapes=SHAPES, adamw_lr=0.1)


@pytest.mark.filterwarnings("ignore:parameters without names")
@pytest.mark.parametrize("has_names", [False, True])
def test_decay_groups_take_adamws_rate_and_a_scheduler(device, has_names):
    parameters = named(device, SHAPES)
    given = [it if has_names else it[1] for it in parameters]
    groups = [{"params": given[:3], "weight_decay": 0.2}, {"params": given[3:], "weight_decay": 0}]
    optimizer = Muon(groups, lr=0.5, adamw_lr=0.25, adamw_weight_decay=0.1)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
    found = [(len(it["params"]), it["lr"], it["weight_decay"]) for it in optimizer.param_groups]
    assert found == [(2, 0.25, 0.2), (1, 0.125, 0.1), (1, 0.125, 0)]
    train(optimizer, parameters, [0])


def test_norms_and_biases_can_be_exempt_from_decay(device):
    model = nn.Sequential(nn.Embedding(4, 8), nn.LayerNorm((2, 8)), nn.Linear(8, 8)).to(device)
    for parameter in model.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    Muon(model, lr=1, weight_decay=0.5, decay_norms_and_biases=False).step()
    assert [float(it.detach().mean()) for it in model.parameters()] == [0.5, 1, 1, 0.5, 1]


def test_a_group_that_is_refused_leaves_none_of_its_parts():
    optimizer = Muon(named("cpu"), adamw_lr=0.1)
    with pytest.raises(TypeError, match="float16"):
        optimizer.add_param_group({"params": named("cpu", SHAPES, torch.float16)})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
    assert len(optimizer.param_groups) == 2
