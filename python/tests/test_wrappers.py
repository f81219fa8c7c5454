"""Weights that are wrapper subclasses. two_ranks.py has torchao's under FSDP2."""

import pytest
import torch
from support import ending, named, run, train
from torch import nn
from torch.utils._pytree import tree_map_only

from orthostep import Muon


class Scaled(torch.Tensor):
    """Its values are those of `inner`, times `scale`."""

    def __new__(cls, inner, scale=1):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner, scale=1):
        self.inner, self.scale = inner, scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].inner, args[0].scale)
        args, kwargs = tree_map_only(cls, lambda it: it.inner * it.scale, (args, kwargs or {}))
        return function(*args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrapped_weight_is_stepped_as_a_plain_one(device, dtype):
    plain = named(device, dtype=dtype)
    wrapped = [(name, nn.Parameter(Scaled(it.detach()))) for name, it in plain]
    optimizer = Muon(wrapped, master_weights=True)
    train(optimizer, wrapped, [0, 1])
    resumed = Muon(wrapped, master_weights=True)
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed, wrapped, [2])
    assert ending(resumed, wrapped) == run(device, dtype=dtype, master_weights=True)


def test_a_wrapper_that_changes_the_values_is_refused():
    with pytest.raises(TypeError, match="w is a Scaled whose values are not those"):
        Muon([("w", nn.Parameter(Scaled(torch.ones(2, 2), 3)))])


def test_a_wrapped_gradient_of_a_plain_weight_is_refused():
    [(_, weight)] = parameters = named("cpu", {"w": (2, 2)})
    optimizer = Muon(parameters)
    weight.grad = Scaled(torch.ones(2, 2), 3)
    with pytest.raises(TypeError, match="gradient of w is a Scaled"):
        optimizer.step()
