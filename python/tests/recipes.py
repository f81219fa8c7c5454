"""What the tests of the recipes share: a run that saves halfway, and one that resumes there."""

import torch
from sharded_model import TOKENS, Model
from support import bits
from torch.distributed.tensor import DTensor

STEPS, HALFWAY = 4, 2


def fresh_model(resumes):
    """One that resumes has other weights, so that it fails unless it loads them."""
    model = Model("cpu", experts=2, rows=(32, 32))
    with torch.no_grad():
        for parameter in model.parameters() if resumes else ():
            parameter.add_(1)
    return model


def batch(step, rank=0):
    return torch.randint(TOKENS, (16,), generator=torch.Generator().manual_seed(2 * step + rank))


def own_block(value):
    return value.to_local() if isinstance(value, DTensor) else value


def final_bits(model, optimizer, steps=STEPS):
    """This rank's weights and state, once it is clear that all were stepped, and offloaded."""
    entries = optimizer.state_dict()["state"].values()
    assert len(entries) == len(list(model.parameters()))
    assert {it["step"] for it in entries if "step" in it} == {steps}
    state = [own_block(it) for own in entries for key, it in own.items() if key != "step"]
    assert all(it.is_cpu and it.any() for it in state)
    return [bits(own_block(it)) for it in (*model.parameters(), *state)]
