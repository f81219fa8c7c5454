"""QK-clip of biases and of fused projections."""

import models
import pytest
import torch
from support import feed, named, noise, train
from torch import nn

from orthostep import Muon


def factors(device, shapes, logits, **config):
    parameters = [
        (f"layers.0.{name}", nn.Parameter(torch.ones(it, device=device)))
        for name, it in shapes.items()
    ]
    feed(parameters, 0)
    optimizer = Muon(parameters, lr=0, clip_config={"head_dim": 1, "threshold": 10, **config})
    optimizer.step(qk_logits=[torch.tensor(logits)])
    return [it.reshape(len(it), -1)[:, 0].tolist() for _, it in parameters]


@pytest.mark.parametrize("biased", [("q_proj", "k_proj"), ("q_proj",), ("k_proj",)])
def test_a_logit_that_biases_make_large_falls_to_the_threshold(device, biased):
    layer = {name: nn.Linear(16, 16, bias=name in biased) for name in ("q_proj", "k_proj")}
    model = models.filled(nn.ModuleList([models.holder(**layer)])).to(device)
    for name in biased:
        nn.init.constant_(layer[name].bias, 8 if len(biased) > 1 else 200)
    inputs = noise((12, 16)).to(device)

    @torch.no_grad()
    def largest():
        query, key = (it(inputs).view(12, 2, 8).transpose(0, 1) for it in layer.values())
        return (query @ key.mT).amax((1, 2))

    assert largest().min() > 150
    feed(model.named_parameters(), 0)
    Muon(model, lr=0, clip_config={"head_dim": 8}).step(qk_logits=[largest()])
    assert largest().tolist() == pytest.approx([100, 100], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "config", "rows"),
    [
        ("qkv_proj", {}, [1, 0.5, 0.25, 1, 0.5, 0.25, 1, 1]),
        ("query_key_value", {}, [1, 0.5, 0.5, 1, 0.25, 1, 0.25, 1]),
        ("wqkv", {"qkv_grouped": True}, [1, 0.5, 0.5, 1, 0.25, 1, 0.25, 1]),
    ],
)
def test_fused_rows_and_their_bias_leave_the_values_alone(device, name, config, rows):
    shapes = {f"{name}.weight": (8, 6), f"{name}.bias": (8,), "o_proj.weight": (6, 4)}
    assert factors(device, shapes, [1.0, 40, 160, 10], **config) == [rows, rows, [1] * 6]


def test_a_fused_weight_beside_separate_ones_is_another_towers():
    shapes = {"wq.weight": (2, 2), "wk.weight": (2, 2), "vision.qkv.weight": (6, 2)}
    assert factors("cpu", shapes, [40.0, 1]) == [[0.5, 1], [0.5, 1], [1] * 6]


def test_heads_in_columns_are_refused():
    model = models.filled(nn.ModuleList([models.holder(c_attn=models.Conv1D(24, 8))]))
    optimizer = Muon(model, clip_config={"head_dim": 4})
    with pytest.raises(ValueError, match="c_attn.weight is stored as .inputs, outputs."):
        optimizer.step(qk_logits=[torch.ones(2)])


@pytest.mark.parametrize(
    ("biased", "rows"), [("q_proj", [0.5, 0.25, 1, 1]), ("kv_b_proj", [0.5, 1, 1, 1, 1, 1])]
)
def test_a_lone_bias_of_latent_attention_follows_its_weight(device, biased, rows):
    shapes = {"q_proj.weight": (4, 4), "kv_b_proj.weight": (6, 4), f"{biased}.bias": (len(rows),)}
    config = {"is_mla": True, "qk_nope_head_dim": 1, "qk_rope_head_dim": 1, "v_head_dim": 2}
    assert factors(device, shapes, [40.0, -40], **config)[2] == rows


@pytest.mark.parametrize(
    ("others", "config"),
    [
        ({"to_out.weight": (4, 2)}, {}),
        ({"to_out.0.weight": (4, 2)}, {}),
        ({}, {"q_indices": [0, 1], "k_indices": [0, 1]}),
    ],
)
def test_queries_need_not_be_as_wide_as_the_input(others, config):
    found = factors("cpu", {"to_qkv.weight": (6, 4), **others}, [40.0, 160], **config)
    assert found[0] == [0.5, 0.25, 0.5, 0.25, 1, 1]


@pytest.mark.parametrize(
    ("shapes", "config", "words"),
    [
        ({"qkv.weight": (6, 4)}, {}, "list all its heads"),
        ({"qkv.weight": (12, 2)}, {"q_indices": [0, 1], "k_indices": [0, 1]}, "list all its heads"),
        ({"qkv.weight": (6, 2), "proj.weight": (2, 2)}, {"q_indices": [0, 3]}, "go beyond"),
        ({"a.qkv.weight": (6, 2), "b.qkv.weight": (6, 2)}, {}, "would both take"),
    ],
)
def test_fused_rows_that_are_not_known_are_refused_only_with_logits(shapes, config, words):
    parameters = named("cpu", {f"layers.0.{name}": it for name, it in shapes.items()})
    optimizer = Muon(parameters, clip_config={"head_dim": 1, **config})
    train(optimizer, parameters, [0])
    with pytest.raises(ValueError, match=words):
        optimizer.step(qk_logits=[torch.ones(2)])


def clipped(model, logits):
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    feed([it for it in model.named_parameters() if it[1].requires_grad], 0)
    Muon(model, lr=0, clip_config={"head_dim": 1}).step(qk_logits=torch.tensor(logits))
    return {name: it.reshape(len(it), -1)[:, 0].tolist() for name, it in model.named_parameters()}


def test_a_frozen_output_projection_and_separate_biases_count():
    layer = models.holder(qkv=models.linear(4, 6), q_bias=(2,), k_bias=(2,), v_bias=(2,))
    layer.proj = models.linear(2, 4).requires_grad_(False)
    found = clipped(nn.ModuleList([layer]), [[400.0, 1]])
    assert found["0.qkv.weight"] == [0.5, 1, 0.5, 1, 1, 1]
    assert [found[f"0.{it}_bias"] for it in "qkv"] == [[0.5, 1], [0.5, 1], [1, 1]]


def test_each_fused_weight_takes_only_its_own_logits():
    layers = [nn.ModuleList([models.holder(qkv=models.linear(1, 3))]) for _ in range(2)]
    found = clipped(models.holder(layers=nn.ModuleList(layers)), [[1.0], [400]])
    assert list(found.values()) == [[1, 1, 1], [0.5, 0.5, 1]]
    found = clipped(nn.TransformerDecoder(nn.TransformerDecoderLayer(1, 1, 2), 1), [[400.0]])
    assert found["layers.0.self_attn.in_proj_weight"] == [0.5, 0.5, 1]
    assert found["layers.0.multihead_attn.in_proj_weight"] == [1, 1, 1]
