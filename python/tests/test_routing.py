"""What goes where, by name and through Motif's interface."""

import math

import pytest
import torch
from support import SHAPES, bits, ending, feed, named, run, train
from torch import nn

import orthostep
from orthostep import Muon


def routes(optimizer):
    lines = optimizer.summary().split("\n\n")[0].splitlines()[1:]
    return {line.split()[0]: line.split("]  ")[-1].split()[1] for line in lines}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.table.weight
        self.bank = nn.ParameterDict({"w": nn.Parameter(torch.ones(2, 4, 8))})
        self.frozen = nn.Linear(8, 8, bias=False).requires_grad_(False)


def test_names_route_and_the_summary_says_how(device):
    optimizer = Muon(named(device))
    expected = ["adamw", "matrix", "matrix", "stack", "matrix", "adamw"]
    assert routes(optimizer) == dict(zip(SHAPES, expected, strict=True))
    assert [group["use_muon"] for group in optimizer.param_groups] == [True, False]
    assert "embedding or output head" in optimizer.summary()
    assert f"6 tensors on {device}" in optimizer.summary()


def test_a_model_shows_its_embeddings_whatever_their_names():
    found = routes(Muon(Tied(), expert_keys=["bank"]))
    assert found == {"table.weight": "adamw", "bank.w": "stack", "frozen.weight": "none"}


def test_a_tied_weight_is_stepped_once_or_refused(device):
    parameters = named(device)
    optimizer = Muon([*parameters, ("lm_head.weight", parameters[0][1])])
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run(device)
    with pytest.raises(ValueError, match="head.weight is tied to wte.weight"):
        Muon([*parameters, ("head.weight", parameters[0][1])])


def test_a_fused_weight_equals_its_pieces(device):
    pieces = named(device, {"q": (8, 16), "k": (4, 16)})
    fused = nn.Parameter(torch.cat([it.detach() for _, it in pieces]))
    train(Muon(pieces), pieces, [0])
    fused.grad = torch.cat([it.grad for _, it in pieces])
    Muon([("attn.qk.weight", fused)], routes={"qk": "matrix:8,4"}).step()
    assert bits(fused) == bits(torch.cat([it for _, it in pieces]))
    with pytest.warns(UserWarning, match="'qkv' matches no parameter"):
        Muon(pieces, routes={"qkv": "adamw"})


def test_motifs_groups_equal_routing_by_name(device):
    parameters = named(device)
    muon, adamw = parameters[1:5], [parameters[0], parameters[5]]
    groups = [
        {"params": [it for _, it in muon], "names": [it for it, _ in muon], "use_muon": True},
        {"params": [it for _, it in adamw], "use_muon": False},
    ]
    common = {"ns_steps": 4, "adamw_betas": (0.8, 0.9), "adamw_eps": 1e-4}
    groups = [group | common for group in groups]
    optimizer = Muon(groups, chunk_size=2, warmup_step=5, use_distributed_muon=True)
    train(optimizer, parameters, range(3))
    assert ending(optimizer, parameters) == run(device, **common) != run(device)


def test_default_groups():
    model = Tied()
    muon, adamw = orthostep.get_default_muon_param_groups(model, expert_keys=["bank"])
    assert (muon["names"], muon["use_muon"], adamw["use_muon"]) == (["bank.w"], True, False)
    assert "names" not in adamw
    assert routes(Muon([muon, adamw])) == {"bank.w": "stack", "table.weight": "adamw"}
    chosen = orthostep.get_default_muon_param_groups(model, lambda name, _: "table" in name)
    assert routes(Muon(chosen)) == {"table.weight": "matrix", "bank.w": "adamw"}


def clip_factors(device, shapes, config, logits):
    """What QK-clip multiplies each row by."""
    parameters = [
        (name, nn.Parameter(torch.ones(it, device=device))) for name, it in shapes.items()
    ]
    feed(parameters, 0)
    Muon(parameters, lr=0, clip_config=config).step(qk_logits=logits)
    return [it[:, 0].tolist() for _, it in parameters]


@pytest.mark.parametrize(
    ("indices", "query", "key"),
    [
        ({}, [1, 0.5, 0.25, 1], [0.5, 0.25]),
        ({"q_indices": [3, 2, 1, 0], "k_indices": [1, 0, 0, 1]}, [1, 0.25, 0.5, 1], [0.25, 1]),
        ({"q_indices": [0, 1, 2, 3], "k_indices": []}, [1, 0.5, 0.25, 1], [1, 1]),
    ],
)
def test_clip_config_scales_the_heads_that_are_over(device, indices, query, key):
    shapes = {
        f"layers.{n}.{name}": it
        for n in (3, 4)
        for name, it in {"attn.q_proj.weight": (8, 4), "attn.k_proj.weight": (4, 4)}.items()
    }
    config = {"head_dim": 2, "threshold": 10, **indices}
    logits = {3: torch.tensor([-1.0, 40, 160, 10], device=device)}
    rows = [[factor for factor in heads for _ in range(2)] for heads in (query, key)]
    assert clip_factors(device, shapes, config, logits) == [*rows, [1] * 8, [1] * 4]


def test_clipping_sees_through_wrappers_and_takes_one_tensor_of_logits():
    shapes = {f"0.{it}._checkpoint_wrapped_module.weight": (2, 4) for it in ("wq", "wk")}
    config, logits = {"head_dim": 1}, torch.tensor([[1.0, 400]])
    assert clip_factors("cpu", shapes, config, logits) == [[1, 0.5], [1, 0.5]]
    with pytest.raises(TypeError, match="layer's number, not by '0'"):
        clip_factors("cpu", shapes, config, {"0": logits[0]})


def test_latent_attention_and_logits_that_overflow(device):
    shapes = {"layers.0.wq_b.weight": (4, 4), "layers.0.wkv_b.weight": (6, 4)}
    config = {"is_mla": True, "qk_nope_head_dim": 1, "qk_rope_head_dim": 1, "v_head_dim": 2}
    found = clip_factors(device, shapes, config, [torch.tensor([400.0, 1])])
    assert found == [[0.5, 0.25, 1, 1], [0.5, 1, 1, 1, 1, 1]]
    with pytest.warns(RuntimeWarning, match="wq_b"):
        found = clip_factors(device, shapes, config, [torch.tensor([400.0, math.nan])])
    assert found == [[1] * 4, [1] * 6]
