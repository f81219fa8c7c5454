"""QK-clip of biases and of fused projections."""

import models
import pytest
import torch
from support import feed, noise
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
