"""State that release 0.1 wrote. The files are never made again."""

from pathlib import Path

import pytest
import torch
from support import bits

from orthostep import Muon

GROUPS = [["qkv.weight", "experts.gate_up"], ["down.weight"], ["norm.weight", "wte.weight"]]
ROUTES = {"qkv": "matrix:4,2,2", "gate_up": "stack:2,2"}


def build(weights, device, **options):
    """Only what a load leaves alone is set: the groups, the routes and the types of the state."""
    named = {name: torch.nn.Parameter(it.clone().to(device)) for name, it in weights.items()}
    groups = [{"params": [(name, named[name]) for name in names]} for names in GROUPS]
    groups[0] |= {"master_weights": True, "momentum_dtype": torch.bfloat16}
    groups[2] |= {"master_weights": True, "use_muon": False}
    return Muon(groups, routes=ROUTES, **options), named


def state_bits(state_dict):
    entries = state_dict["state"].items()
    return {(index, key): bits(it) for index, entry in entries for key, it in entry.items()}


@pytest.mark.parametrize("offload", ["none", "all"])
def test_groups_with_options_of_their_own_open_whole(device, offload):
    """The file has a run after two steps and after three. One tensor missed the first."""
    saved = torch.load(Path(__file__).with_name("state-1-groups.pt"), weights_only=True)
    optimizer, named = build(saved["weights"], device, offload=offload)
    optimizer.load_state_dict(saved["optimizer"])

    loaded = optimizer.state_dict()
    assert state_bits(loaded).items() >= state_bits(saved["optimizer"]).items()
    for own, theirs in zip(loaded["param_groups"], saved["optimizer"]["param_groups"], strict=True):
        keys = theirs.keys() - {"orthostep_format"}
        assert {key: own[key] for key in keys} == {key: theirs[key] for key in keys}

    for name, parameter in named.items():
        parameter.grad = saved["gradients"][name].to(device)
    optimizer.step()
    assert all(bits(it) == bits(saved["next_weights"][name]) for name, it in named.items())
    assert state_bits(optimizer.state_dict()).items() >= state_bits(saved["next_optimizer"]).items()
