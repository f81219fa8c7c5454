"""A weight that is stored transposed, or is cut, equals the same pieces as separate weights."""

import models
import pytest
from support import bits, feed, named
from torch import nn

from orthostep import Muon, check_layouts


def assert_equals_its_pieces(whole, optimizer, cut):
    """`cut` gives views of the pieces, each as (outputs, inputs)."""
    pieces = [nn.Parameter(it.contiguous().clone()) for it in cut(whole.detach())]
    separate = Muon([{"params": pieces, "use_muon": True}], preset="keller")
    for step in range(2):
        feed([("whole", whole)], step)
        for piece, gradient in zip(pieces, cut(whole.grad), strict=True):
            piece.grad = gradient.contiguous()
        optimizer.step()
        separate.step()
    assert [bits(it) for it in cut(whole.detach())] == [bits(it) for it in pieces]


@pytest.mark.parametrize("shape", [(64, 16), (16, 64), (24, 24)])
def test_conv1d_equals_the_equal_linear_layer(device, shape):
    model = models.filled(models.holder(c_fc=models.Conv1D(*shape))).to(device)
    assert_equals_its_pieces(model.c_fc.weight, Muon(model, preset="keller"), lambda it: [it.T])


SPLITS = {
    "c_attn": ((16, 48), "matrix:transposed:16,16,16", lambda it: it.T.split(16)),
    "llama4": (
        (3, 16, 48),
        "stack:transposed:24,24",
        lambda it: [half for expert in it for half in expert.T.split(24)],
    ),
    "gpt_oss": (
        (3, 16, 48),
        "stack:transposed:interleaved=1,1",
        lambda it: [expert.T[first::2] for expert in it for first in (0, 1)],
    ),
    "query_heads": ((32, 24), "matrix:blocks=8", lambda it: it.split(8)),
    "output_heads": ((24, 32), "matrix:columns:blocks=8", lambda it: it.split(8, 1)),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_split_equals_separate_weights(device, name):
    shape, route, cut = SPLITS[name]
    parameters = named(device, {name: shape})
    optimizer = Muon(parameters, preset="keller", routes={name: route})
    assert route in optimizer.summary()
    assert_equals_its_pieces(parameters[0][1], optimizer, cut)


def test_splits_hold_under_layouts():
    shapes = {name: shape for name, (shape, _, _) in SPLITS.items()}
    routes = {name: route for name, (_, route, _) in SPLITS.items()}
    report = check_layouts(
        lambda it: Muon(it, routes=routes), shapes, ["fsdp3"], expert_keys=["llama4", "gpt_oss"]
    )
    assert {it.verdict for it in report.findings} == {"equal"}
