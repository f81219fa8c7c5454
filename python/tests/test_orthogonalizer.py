"""The caller's own function in place of the iteration, and its comparison with ours."""

import copy
import gc
import json
import subprocess
import weakref

import pytest
import torch
from support import SHAPES, ending, feed, named, noise, run, train

import orthostep
from orthostep import Muon, compare_orthogonalizer

AWKWARD = {**SHAPES, "layers.0.odd.weight": (7, 531), "layers.0.fused.weight": (22, 18)}
ROUTES = {"fused": "matrix:transposed:interleaved=2,1"}


def ours(directions):
    return orthostep.orthogonalize(directions, dtype=torch.float16)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ns_steps": 2, "workspace_bytes": 0},
        {"offload": "all", "dtype": torch.bfloat16, "master_weights": True},
        {"normuon": True, "hyperball": True, "max_grad_norm": 0.5},
    ],
)
def test_our_own_iteration_as_a_function_gives_the_usual_bits(device, options):
    def function(directions):
        steps = options.get("ns_steps")
        return orthostep.orthogonalize(directions, dtype=torch.float16, ns_steps=steps)

    common = {"shapes": AWKWARD, "routes": ROUTES, **options}
    assert run(device, orthogonalizer=function, **common) == run(device, **common)


def test_it_sees_whole_directions_and_its_result_is_the_update(device):
    seen = []

    def signs(directions):
        seen.append(directions)
        return directions.sign()

    parameters = named(device, {"a": (5, 9), "b": (5, 9), "bias": (9,)})
    before = parameters[0][1].detach().clone()
    options = {"momentum": 0, "weight_decay": 0, "adjust_lr_fn": "original"}
    optimizer = Muon(parameters, lr=0.5, orthogonalizer=signs, **options)
    train(optimizer, parameters, [0])
    [batch], gradients = seen, torch.stack([it.grad for _, it in parameters[:2]])
    assert batch.is_contiguous() and torch.equal(batch, gradients.bfloat16())
    assert torch.equal(parameters[0][1], before - 0.5 * gradients[0].sign())


def test_its_results_are_marked_for_good_and_a_copy_keeps_it():
    parameters = named("cpu")
    optimizer = Muon(parameters, orthogonalizer=torch.sign)
    train(optimizer, parameters, [0])
    assert "your function sign, so the results are marked inexact" in optimizer.summary()
    plain = Muon(named("cpu"))
    plain.load_state_dict(optimizer.state_dict())
    assert all(group["inexact"] for group in plain.param_groups)

    twin, twins = copy.deepcopy((optimizer, parameters))
    train(optimizer, parameters, [1])
    train(twin, twins, [1])
    assert ending(twin, twins) == ending(optimizer, parameters)


@pytest.mark.parametrize(
    ("function", "cause", "words"),
    [
        (lambda d: 1 / 0, ZeroDivisionError, "division by zero"),
        (lambda d: None, TypeError, "tensor, not NoneType"),
        (lambda d: d.int(), TypeError, "not torch.int32"),
        (lambda d: d[0], ValueError, r"shape, \[1, 5, 9\], not \[5, 9\]"),
        (lambda d: d / 0, FloatingPointError, "NaN"),
        (lambda d: d * 1e9, FloatingPointError, "too large for torch.float16"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_no_garbage(device, function, cause, words):
    parameters = named(device, {"w": (5, 9)})
    optimizer = Muon(parameters, weight_decay=0, orthogonalizer=function)
    feed(parameters, 0)
    with pytest.raises(RuntimeError, match=f"orthogonalizer .*{words}.*part-way") as raised:
        optimizer.step()
    assert type(raised.value.__cause__) is cause
    assert torch.equal(parameters[0][1].cpu(), 0.1 * noise((5, 9), "w"))
    with pytest.raises(RuntimeError, match="part-way"):
        optimizer.step()


def test_a_method_as_the_function_keeps_nothing_alive():
    class Trial:
        def __init__(self):
            self.parameters = named("cpu")
            groups = [{"params": self.parameters, "inexact": False}]
            self.optimizer = Muon(groups, orthogonalizer=self.signs)

        def signs(self, directions):
            return directions.sign()

    trial = Trial()
    gc.collect()
    train(trial.optimizer, trial.parameters, [0])
    assert trial.optimizer.param_groups[0]["inexact"]
    watched = weakref.ref(trial)
    del trial
    gc.collect()
    assert watched() is None


def test_a_comparison_times_each_shape_before_it_tries_others_and_allows_one_buffer():
    sizes, buffer = [], torch.empty(9, 4, 4)

    def reusing(directions):
        sizes.append(len(directions))
        return buffer[: len(directions)].copy_(directions)

    records = compare_orthogonalizer(reusing, [(4, 4, 4), (8, 4, 4)], device="cpu", seconds=0)
    assert list(dict.fromkeys(sizes))[:2] == [4, 8]
    assert all(it["same_in_batches"] for it in records)


def test_a_skipped_step_does_not_call_it():
    parameters = named("cpu")
    optimizer = Muon(parameters, orthogonalizer=lambda d: 1 / 0)
    feed(parameters, 0)
    parameters[1][1].grad[0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()


def test_a_comparison_tells_a_faithful_function_from_a_flawed_one(device, tmp_path, capsys):
    def pooled(directions):
        return ours(directions) / len(directions) ** 0.1

    out, shapes = tmp_path / "new/records.jsonl", [(4, 24, 64), (40, 16)]
    found = [
        compare_orthogonalizer(it, shapes, device=device, out=out, seconds=0.01)
        for it in (ours, pooled)
    ]
    assert [json.loads(line) for line in out.read_text().splitlines()] == found[0] + found[1]
    (built_in, faithful, _, _), (_, flawed, _, lone) = found
    assert 0 < built_in["error"] == faithful["error"] < 0.01 and faithful["same_in_batches"]
    assert flawed["error"] == pytest.approx(1 - 4**-0.1, abs=0.01)
    assert not flawed["same_in_batches"] and not lone["same_in_batches"]
    assert (built_in["inexact"], flawed["inexact"], lone["shape"]) == (False, True, [1, 40, 16])
    assert built_in["kernels"][0] in capsys.readouterr().out
    subprocess.run(["orthostep", "report", "timing", out, "--out", tmp_path], check=True)
    assert (tmp_path / "orthogonalize.png").exists()


def test_bad_arguments_are_refused_before_any_work(tmp_path):
    with pytest.raises(TypeError, match="orthogonalizer: must be a function"):
        Muon(named("cpu"), orthogonalizer="svd")
    for shapes in ([], [(4,)], [4, 4], [(0, 4, 4)]):
        with pytest.raises(ValueError, match="shape"):
            compare_orthogonalizer(ours, shapes)
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not a UTF-8 file of records"):
        compare_orthogonalizer(lambda d: 1 / 0, [(4, 4)], out=notes)
    assert notes.read_text() == "mine"
