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
from orthostep._router import Source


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


def sides(model):
    """Each weight's optimizer, with a question mark if the summary calls its route a guess."""
    optimizer = Muon(model)
    members = optimizer._lifecycle.members(optimizer.param_groups)
    return {
        it.name.removesuffix(".weight"): it.route + "?" * (it.source is Source.GUESS)
        for it in members
    }


def block():
    return holder(up=linear(8, 16), down=linear(16, 8))


def test_hidden_layers_are_not_taken_for_heads():
    vgg = holder(classifier=nn.Sequential(linear(8, 16), nn.ReLU(), linear(16, 16), linear(16, 3)))
    expected = {"classifier.0": "matrix", "classifier.2": "matrix", "classifier.3": "adamw?"}
    assert sides(vgg) == expected
    assert sides(vgg.named_parameters()) == sides([{"params": vgg.named_parameters()}]) == expected
    vgg.get_classifier = lambda: vgg.classifier
    assert sides(vgg) == expected | {"classifier.3": "adamw"}
    for table, layer in [("pos", "mix"), ("tokens", "qkv")]:
        layers = {table: nn.Embedding(24, 8), layer: linear(8, 24), "out": linear(8, 8)}
        assert sides(holder(**layers))[layer] == "matrix"


def test_a_head_as_wide_as_the_mlp_is_found_or_flagged():
    def model(**layers):
        return holder(table=nn.Embedding(16, 8), **layers, value=linear(8, 8))

    for body in (block(), nn.ModuleList([block(), block()])):
        found = sides(model(body=body, guess=linear(8, 16)))
        assert found["guess"] == "adamw?"
        assert {it for name, it in found.items() if name.startswith("body")} == {"matrix"}
    # Side by side, either of the two could feed the third.
    flat = model(up=linear(8, 16), down=linear(16, 8), guess=linear(8, 16))
    assert [sides(flat)[it] for it in ("up", "down", "guess")] == ["matrix?", "matrix", "matrix?"]
    assert "guess.weight: matrix (shaped like an output head" in Muon(flat).summary()
    # Here it is the model that is as wide as the vocabulary, and a narrow table is widened to it.
    wide = model(widen=linear(8, 16), body=holder(up=linear(16, 32), down=linear(32, 16)))
    assert sides(wide)["widen"] == "matrix?"


def test_a_head_in_a_list_is_found_or_flagged():
    head = nn.Sequential(nn.LayerNorm(8), linear(8, 10))
    assert sides(nn.Sequential(nn.Embedding(10, 8), block(), head))["2.1"] == "adamw"
    mlp = holder(layers=nn.ModuleList([linear(8, 16), linear(16, 16), linear(16, 3)]))
    assert list(sides(mlp).values()) == ["matrix", "matrix", "matrix?"]
    for outputs, expected in [(10, "adamw"), (3, "matrix?")]:
        ends = nn.ModuleList(linear(8, outputs) for _ in range(2))
        found = sides(holder(table=nn.Embedding(10, 8), body=block(), ends=ends))
        assert found["ends.0"] == found["ends.1"] == expected


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda it: nn.ModuleList([it])])
def test_a_list_around_a_model_changes_no_route(wrap):
    model = holder(blocks=nn.ModuleList([block()]), head=linear(8, 3), other=linear(8, 8))
    assert sides(wrap(model))["0.head"] == "adamw?"
    assert list(sides(wrap(model)).values()) == list(sides(model).values())


def test_the_biases_of_a_stack_go_to_adamw():
    bank = holder(w1=(4, 8, 16), b1=(4, 16), router=(4, 8))
    assert sides(bank) == {"w1": "stack?", "b1": "adamw", "router": "matrix?"}


@pytest.mark.filterwarnings("ignore:parameters without names")
def test_an_unnamed_convolution_is_one_matrix_or_is_asked_about():
    assert routes(Muon(nn.Conv2d(3, 768, 16, bias=False).parameters())) == {"group0[0]": "matrix"}
    with pytest.raises(ValueError, match='"stack".*"matrix" for a convolution'):
        Muon(nn.Conv1d(16, 16, 9).parameters())


def test_a_groups_own_rate_stays_0_or_gives_way_with_a_warning():
    parameters = named("cpu", SHAPES)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = Muon([{"params": parameters, "lr": 0, "weight_decay": 0.1}], adamw_lr=0.25)
    assert [it["lr"] for it in optimizer.param_groups] == [0, 0]
    with pytest.warns(UserWarning, match="gain .* adamw_lr=0.25, not the group's lr=0.5"):
        optimizer = Muon([{"params": parameters, "lr": 0.5, "weight_decay": 0.1}], adamw_lr=0.25)
    assert [it["lr"] for it in optimizer.param_groups] == [0.5, 0.25]
