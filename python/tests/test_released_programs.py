"""What programs that were written for the first release rely on."""

import models
import pytest
import torch
from support import ending, named, run, train

from orthostep import Muon, get_default_muon_param_groups


def test_an_empty_default_group_is_kept():
    model = models.matrices()
    optimizer = Muon(get_default_muon_param_groups(model), lr=1)
    torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.5, lambda _: 0.25])
    train(optimizer, list(model.named_parameters()), [0])
    resumed = Muon(get_default_muon_param_groups(model))
    resumed.load_state_dict(optimizer.state_dict())
    assert [it["lr"] for it in resumed.param_groups] == [0.5, 0.25]


def test_a_wrapper_that_copies_attributes_shares_the_state():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.__dict__.update(inner.__dict__)

    optimizer = Muon(parameters := named("cpu"))
    wrapper = Wrapper(optimizer)
    train(optimizer, parameters, [0])
    assert wrapper.state is optimizer.state and wrapper.param_groups is optimizer.param_groups


@pytest.mark.parametrize(
    ("name", "shape", "route"),
    [
        ("layers.0.mlp.fc1.weight", (16, 16, 9), "matrix"),
        ("experts.scale", (4, 16, 16), "stack"),
        ("experts.w", (4, 1, 16), "stack"),
    ],
)
def test_a_muon_group_stacks_only_experts(name, shape, route):
    parameters = named("cpu", {name: shape})
    optimizer = Muon([{"params": parameters, "use_muon": True}])
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run("cpu", shapes={name: shape}, routes={name: route})
