"""Steps that the host does not wait for, and their replays from a CUDA graph."""

import copy
import gc
import math

import pytest
import torch
from replays import history
from support import SHAPES, ending, feed, named, train

from orthostep import Muon

BF16 = torch.bfloat16
BIASED = {"layers.0.wq.bias": (16,), "layers.0.wk.bias": (8,)}
# On a GPU, two batches that hide each other's passes, and two that share a launch.
FUSED = {"layers.0.experts.w1": (12, 512, 1024), "layers.0.experts.w2": (12, 1024, 512)}
FUSED |= {"layers.0.up.weight": (400, 200), "layers.0.down.weight": (200, 400)}
RULES = {
    "muon": {},
    "clipped": {"max_grad_norm": 30.0, "adamw_lr": 1e-3, "cautious_weight_decay": True},
    "normuon": {"normuon": True, "dtype": BF16, "master_weights": True, "offload": "all"},
    "hyperball": {"hyperball": True, "normuon": True, "max_grad_norm": 1.0},
    "stochastic": {"stochastic_rounding": True, "dtype": BF16, "momentum_dtype": BF16},
    "qk-clip": {"clip_config": {"head_dim": 4}, "logits": [99.0, 350.0, -1.0, 120.0]},
}


def run(device, mode, steps, dtype=torch.float32, **options):
    shapes = SHAPES | BIASED | (FUSED if device == "cuda" else {})
    return history(named(device, shapes, dtype), mode, steps, **options)


@pytest.mark.parametrize("options", RULES.values(), ids=RULES)
def test_queued_steps_equal_plain_ones(device, options):
    assert run(device, "queued", 6, **options) == run(device, "plain", 6, **options)


@pytest.mark.parametrize("options", RULES.values(), ids=RULES)
def test_a_hundred_replays_equal_a_hundred_plain_steps(gpu, options):
    assert run(gpu, "replayed", 100, **options) == run(gpu, "plain", 100, **options)


def test_latent_attention_with_a_bias_and_a_bad_logit(device):
    shapes = {"layers.0.q_proj.weight": (8, 4), "layers.0.q_proj.bias": (8,)}
    shapes["layers.0.kv_b_proj.weight"] = (6, 4)
    rows = {"qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 1}

    def found(capturable):
        parameters = named(device, shapes)
        config = {"is_mla": True, "threshold": 30, **rows}
        optimizer = Muon(parameters, clip_config=config, capturable=capturable)
        feed(parameters, 0)
        optimizer.step(qk_logits=[torch.tensor([20.0, 77.7], device=device)])
        return optimizer, parameters

    optimizer, parameters = found(capturable=True)
    optimizer.step(qk_logits=[torch.tensor([1.0, math.nan], device=device)])
    assert optimizer.skipped == "layers.0.q_proj.weight"
    assert ending(optimizer, parameters) == ending(*found(capturable=False))


def test_each_tensor_counts_its_own_steps_and_either_mode_resumes_the_other(device):
    def found(modes):
        parameters, saved = named(device), None
        for start, capturable in zip((0, 3), modes, strict=True):
            optimizer = Muon(parameters, capturable=capturable, guard=False)
            if saved is not None:
                optimizer.load_state_dict(saved)
            for step in range(start, start + 3):
                feed(parameters, step)
                parameters[0][1].grad = parameters[0][1].grad if step % 2 else None
                optimizer.step()
            saved = copy.deepcopy(optimizer.state_dict())
        return ending(optimizer, parameters)

    expected = found([False, False])
    assert (expected["wte.weight", "step"], expected["norm.weight", "step"]) == (3, 6)
    assert found([True, False]) == found([False, True]) == expected


@pytest.mark.parametrize("change", ["a rule", "a tensor"])
def test_a_change_between_steps_keeps_the_counts(device, change):
    def found(capturable):
        parameters = named(device)
        optimizer = Muon(parameters, capturable=capturable, momentum_dtype=BF16)
        entry = optimizer.state[parameters[-1][1]]
        train(optimizer, parameters, range(2))
        if change == "a rule":
            optimizer.param_groups[0]["stochastic_rounding"] = True
        else:
            entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])
        train(optimizer, parameters, range(2, 5))
        return ending(optimizer, parameters)

    assert found(capturable=True) == found(capturable=False)


def test_skips_are_counted_however_seldom_they_are_read(device):
    parameters = named(device)
    optimizer = Muon(parameters, capturable=True)
    for bad in (True, False, True, True):
        feed(parameters, 0)
        parameters[1][1].grad[0] *= math.nan if bad else 1
        optimizer.step()
    assert (optimizer.skipped, optimizer.skipped_steps) == (parameters[1][0], 3)
    optimizer.skipped, optimizer.skipped_steps = None, 0
    assert optimizer.skipped is None
    optimizer.step()
    assert (optimizer.skipped, optimizer.skipped_steps) == (parameters[1][0], 1)


def test_a_load_keeps_the_tensor_that_a_graph_reads_its_rate_from(device):
    parameters, rate = named(device), torch.tensor(0.5, device=device)
    optimizer = Muon(parameters, lr=rate, capturable=True)
    train(optimizer, parameters, [0])
    optimizer.load_state_dict(Muon(named(device), lr=0.25).state_dict())
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.25

    def halves(*rates):
        own = named(device, {"a": (2, 2), "b": (2, 2)})
        return [{"params": [it], "lr": rate} for it, rate in zip(own, rates, strict=True)]

    optimizer = Muon(halves(rate, rate), capturable=True)
    optimizer.load_state_dict(Muon(halves(0.5, 0.125)).state_dict())
    assert [it["lr"].item() for it in optimizer.param_groups] == [0.5, 0.125]


def test_a_bad_rate_skips_its_step_and_is_an_error_by_the_next_wait(device):
    parameters, rate = named(device), torch.tensor(0.01, device=device)
    optimizer = Muon(parameters, lr=rate, capturable=True)
    train(optimizer, parameters, [0])
    before = ending(optimizer, parameters)
    rate.fill_(math.nan)
    with pytest.raises(ValueError, match="option lr: .* not finite"):
        optimizer.step()
        optimizer.synchronize()
    assert ending(optimizer, parameters) == before
    rate.fill_(0.01)
    optimizer.step()
    assert ending(optimizer, parameters) != before


def test_what_must_wait_is_refused_by_name():
    with pytest.raises(ValueError, match="capturable: it cannot go with orthogonalizer"):
        Muon(named("cpu"), capturable=True, orthogonalizer=lambda it: it)


def test_the_host_does_not_wait(gpu):
    parameters = named(gpu)
    optimizer = Muon(
        parameters, lr=torch.tensor(0.01, device=gpu), max_grad_norm=1, capturable=True
    )
    train(optimizer, parameters, [0])
    torch.cuda._sleep(2 * 10**9)
    (behind := torch.cuda.Event()).record()
    optimizer.step()
    assert optimizer.grad_norm is not None and not behind.query()
    assert optimizer.skipped is None and behind.query()


def capture(work):
    gc.collect()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
        work()
    return graph


def test_what_cannot_be_captured_is_refused_by_name(gpu):
    parameters = named(gpu)
    optimizer = Muon(parameters, capturable=True)
    with pytest.raises(RuntimeError, match="after one step outside"):
        capture(optimizer.step)
    train(optimizer, parameters, [0])
    with pytest.raises(RuntimeError, match="call it outside"):
        capture(lambda: optimizer.skipped)
    parameters[0][1].grad = None
    with pytest.raises(ValueError, match="needs a new plan"):
        capture(optimizer.step)
    optimizer.step()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(RuntimeError, match="scheduler of group 0 .* as a tensor"):
        capture(optimizer.step)
    with pytest.raises(ValueError, match="wq.weight and other are not"):
        Muon(parameters + named("cpu", {"other": (2, 2)}), capturable=True).step()


def test_a_graph_outlives_later_plans_and_moved_state_warns(gpu):
    def found(replays):
        parameters = named(gpu, SHAPES | FUSED)
        optimizer = Muon(parameters, capturable=True)
        train(optimizer, parameters, [0])
        step = capture(optimizer.step).replay if replays else optimizer.step
        for steps in (*range(6, 16), 5):
            optimizer.param_groups[0]["ns_steps"] = steps
            optimizer.step()
        litter = [
            torch.full((1 << size,), 255, dtype=torch.uint8, device=gpu) for size in range(8, 27)
        ]
        step()
        assert all(it.min() == 255 for it in litter)
        return optimizer, ending(optimizer, parameters)

    optimizer, replayed = found(replays=True)
    assert replayed == found(replays=False)[1]
    with pytest.warns(UserWarning, match="must not be replayed"):
        optimizer.offload = "state"
