"""NorMuon, cautious decay, Hyperball, stochastic rounding and clipping, from PyTorch."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import SHAPES, bits, distance, ending, feed, named, noise, run, train
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp_state

from orthostep import Muon, orthogonalize

RULES = {
    "normuon": {"normuon": True},
    "long": {"normuon": True, "normuon_axis": "long", "normuon_beta2": 0.9},
    "cautious": {"cautious_weight_decay": True},
    "hyperball": {"hyperball": True},
    "stochastic": {"stochastic_rounding": True, "momentum_dtype": torch.bfloat16},
    "clipped": {"max_grad_norm": 0.5},
}
RULES["together"] = RULES["long"] | RULES["hyperball"] | RULES["stochastic"] | RULES["clipped"]
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(no master copy|norms grow|distributed is disabled)"
)


def plain_step(rule, w, u, lr=0.1, decay=0.5):
    """The first step of a rule, in PyTorch's own operations."""
    if rule in ("normuon", "long"):
        q = u.square().mean(1 if rule == "normuon" else 0, keepdim=True)
        n = u / (q.sqrt() + 1e-10)
        u = n * u.norm() / n.norm()
    if rule == "hyperball":
        moved = w - lr * w.norm() * u / u.norm()
        return w.norm() * moved / moved.norm()
    return w - lr * u - lr * decay * w * (u * w >= 0 if rule == "cautious" else 1)


@pytest.mark.parametrize("rule", ["normuon", "long", "cautious", "hyperball"])
def test_a_rule_follows_its_formula(device, rule):
    start, gradient = noise((24, 64), 0).to(device), noise((24, 64), 1).to(device)
    gradient[:8] *= 0.01
    weight = nn.Parameter(start.clone())
    weight.grad = gradient
    options = {"lr": 0.1, "weight_decay": 0.5, "momentum": 0, "adjust_lr_fn": "original"}
    Muon([("w", weight)], **options, **RULES[rule]).step()
    u = orthogonalize(gradient)
    assert distance(weight.detach(), plain_step(rule, start, u), start) < 1e-3
    assert distance(weight.detach(), plain_step("muon", start, u), start) > 1e-2


@pytest.mark.parametrize("rule", RULES)
def test_a_run_resumes_exactly_with_or_without_offload(device, rule):
    expected = run("cpu", 4, dtype=torch.bfloat16, lr=0.02, **RULES[rule])
    parameters = named(device, dtype=torch.bfloat16)
    first = Muon(parameters, lr=0.02, offload="state", **RULES[rule])
    train(first, parameters, range(2))
    fixed = {key: it for key, it in RULES[rule].items() if key.startswith(("normuon", "momentum"))}
    second = Muon(parameters, **fixed)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(second, parameters, [2])
    third = copy.deepcopy(second)
    copies = [it for group in third.param_groups for it in zip(*map(group.get, KEYS), strict=True)]
    train(third, copies, [3])
    assert ending(third, copies) == expected
    assert expected != run("cpu", 4, dtype=torch.bfloat16, lr=0.02)


KEYS = ("param_names", "params")


def test_normuon_keeps_a_value_for_each_line():
    def shapes(key, **options):
        parameters = named("cpu")
        state = Muon(parameters, normuon=True, **options).state
        return [tuple(state[it][key].shape) for _, it in parameters if key in state[it]]

    assert shapes("variance_rows") == [(16,), (8,), (2, 24), (6,)]
    assert shapes("variance_long", normuon_axis="long") == [(16,), (16,), (2, 24), (18,)]


def test_normuons_state_is_never_dropped_or_started_in_silence():
    parameters = named("cpu")
    plain, rows = Muon(parameters), Muon(parameters, normuon=True)
    train(plain, parameters, [0])
    with pytest.raises(ValueError, match="has variance_rows, which the optimizer's options"):
        plain.load_state_dict(rows.state_dict())
    with pytest.warns(UserWarning, match="from before normuon"):
        rows.load_state_dict(plain.state_dict())
    found, saved = ending(rows, parameters), ending(plain, parameters)
    assert {key: found[key] for key in saved} == saved
    assert not rows.state[parameters[1][1]]["variance_rows"].any()
    plain.param_groups[0]["normuon"] = True
    with pytest.raises(ValueError, match="normuon.*fixed when the optimizer is built"):
        plain.step()


@pytest.mark.parametrize("off", [{}, {"normuon": False, "stochastic_rounding": False}])
@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_a_distributed_checkpoint_brings_its_rules_or_is_refused(rule, flattened, off, tmp_path):
    def build(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8)).bfloat16()
        return model, Muon(model, lr=0.02, **options), list(model.named_parameters())

    how = {"options": dcp_state.StateDictOptions(flatten_optimizer_state_dict=flattened)}
    model, saved, parameters = build(**(off | RULES[rule]))
    train(saved, parameters, range(2))
    dcp.save(dcp_state.get_optimizer_state_dict(model, saved, **how), checkpoint_id=tmp_path)

    momentum = RULES[rule].get("momentum_dtype", torch.float32)
    other, resumed, twins = build(momentum_dtype=momentum, **off)
    state = dcp_state.get_optimizer_state_dict(other, resumed, **how)
    dcp.load(state, checkpoint_id=tmp_path)
    if RULES[rule].keys() & {"normuon", "stochastic_rounding"}:
        with pytest.raises(ValueError, match="=True, but that rule's part of it was not read"):
            dcp_state.set_optimizer_state_dict(other, resumed, state, **how)
        return
    dcp_state.set_optimizer_state_dict(other, resumed, state, **how)
    other.load_state_dict(model.state_dict())
    train(saved, parameters, [2])
    train(resumed, twins, [2])
    assert ending(resumed, twins) == ending(saved, parameters)


def test_a_state_from_before_an_option_leaves_it_on():
    parameters = named("cpu", dtype=torch.bfloat16)
    optimizer = Muon(parameters, max_grad_norm=1, stochastic_rounding=True)
    optimizer.load_state_dict(Muon(parameters).state_dict())
    train(optimizer, parameters, [0])
    assert optimizer.grad_norm > 1
    assert [optimizer.state[it]["step"] for _, it in parameters] == [1] * len(SHAPES)


def test_stochastic_rounding_follows_its_seed_and_no_wrapper(device):
    def weight(name, **options):
        [(_, own)] = parameters = named(device, {"w": (16, 16)}, torch.bfloat16)
        train(Muon([(name, own)], stochastic_rounding=True, **options), parameters, range(2))
        return bits(own)

    assert weight("w") == weight("module.w") == weight("_orig_mod.module.w")
    assert weight("v") != weight("w") != weight("w", rounding_seed=1)


@pytest.mark.parametrize("limit", [0.5, 1e3, math.inf])
def test_clipping_is_pytorchs_and_leaves_the_gradients_alone(device, limit):
    ours, theirs = named(device), named(device)
    optimizer, plain = Muon(ours, max_grad_norm=limit), Muon(theirs)
    assert optimizer.grad_norm is None
    feed(ours, 0), feed(theirs, 0)
    norm = torch.nn.utils.clip_grad_norm_([it for _, it in theirs], limit)
    optimizer.step(), plain.step()
    torch.testing.assert_close(optimizer.grad_norm, norm, rtol=1e-6, atol=0)
    assert plain.grad_norm is None
    for (name, own), (_, other) in zip(ours, theirs, strict=True):
        assert bits(own.grad) == bits(noise(own.shape, name, 0))
        torch.testing.assert_close(optimizer.state[own], plain.state[other], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"hyperball": True, "cautious_weight_decay": True}, "cautious_weight_decay.*hyperball"),
        ({"stochastic_rounding": True, "master_weights": True}, "stochastic.*master_weights"),
        ({"normuon": True, "normuon_axis": "columns"}, "normuon_axis.*columns.*rows"),
        ({"normuon": True, "normuon_beta2": 1}, "normuon_beta2.*below 1"),
        ({"stochastic_rounding": True, "rounding_seed": -1}, "rounding_seed.*-1"),
        ({"max_grad_norm": 0}, "max_grad_norm.*above 0"),
        ({"max_grad_norm": math.nan}, "max_grad_norm.*nan"),
        ({"max_grad_norm": "1"}, "max_grad_norm"),
    ],
)
def test_bad_options_are_refused_by_name(options, words):
    with pytest.raises(ValueError, match=words):
        Muon(named("cpu"), **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"normuon_axis": "long"}, "normuon_axis has no effect.*normuon=True"),
        ({"rounding_seed": 1}, "rounding_seed has no effect"),
        ({"stochastic_rounding": True}, "stochastic_rounding has no effect.*bfloat16"),
    ],
)
def test_an_idle_option_warns(options, words):
    with pytest.warns(UserWarning, match=words):
        Muon(named("cpu"), **options)


def test_hyperball_warns_of_a_matrix_of_zeros(device):
    parameters = named(device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(Muon(parameters, hyperball=True), parameters, [0])
    stack = dict(parameters)["layers.0.experts.w1"]
    stack.data[1] = 0
    with pytest.warns(UserWarning, match="1 parameters, such as layers.0.experts.w1"):
        train(Muon(parameters, hyperball=True), parameters, [0])
    assert not stack[1].any()


@pytest.mark.parametrize("route", ["matrix", "matrix:4,4", "matrix:transposed:interleaved=1,1"])
def test_it_warns_of_one_that_comes_later_or_is_a_piece(route):
    parameters = named("cpu", {"first": (8, 8), "later": (8, 8)})
    optimizer = Muon(parameters, hyperball=True, routes={"later": route})
    later = parameters[1][1].requires_grad_(False)
    train(optimizer, parameters[:1], [0])
    zeros = {"matrix": later.data, "matrix:4,4": later.data[4:]}.get(route, later.data[:, ::2])
    zeros.zero_()
    later.requires_grad_()
    with pytest.warns(UserWarning, match="such as later, have a matrix of zeros"):
        train(optimizer, parameters, [1])


def test_hyperball_warns_that_random_rounding_lets_norms_grow():
    with pytest.warns(UserWarning, match="norms grow.*master_weights"):
        Muon(named("cpu", dtype=torch.bfloat16), hyperball=True, stochastic_rounding=True)
