import math
import time

import pytest
import torch
from torch.distributed.tensor import DTensor

import orthostep

SHAPES = dict.fromkeys(["same", "rounded", "alone", "drifting", "biased", "noisy"], (32, 32))


def in_bf16(gradient):
    """Newton-Schulz as most Muons have it, with 3% of noise."""
    x = gradient.bfloat16() / gradient.bfloat16().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.float()


class Flawed(torch.optim.Optimizer):
    """A Muon with no momentum, whose flaw depends on the tensor's name."""

    def __init__(self, named):
        super().__init__(named, {})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for name, weight in zip(group["param_names"], group["params"], strict=True):
            sharded = isinstance(weight, DTensor)
            own = weight.to_local() if sharded else weight
            if name == "alone":
                own -= orthostep.orthogonalize(weight.grad.to_local() if sharded else weight.grad)
                continue
            if name in ("biased", "noisy"):
                # A scale changes only the roundings.
                gradient = weight.grad.full_tensor() * 1.3 if sharded else weight.grad
                update, rank = in_bf16(gradient), torch.distributed.get_rank()
                update *= 1.05 if name == "biased" and rank == 1 else 1
                own -= update if own.shape == update.shape else update.chunk(2)[rank]
                continue
            dtype = torch.bfloat16 if sharded and name == "rounded" else None
            weight -= orthostep.orthogonalize(weight.grad, dtype=dtype)
            if name == "drifting" and torch.distributed.get_rank() == 1:
                own *= 2


def test_ours_is_equal_under_every_layout(device):
    layouts = ["fsdp4_ep2", "fsdp2_tp2", "pp2_fsdp2"] + ["dp4", "hsdp2x2"] * (device == "cpu")
    report = orthostep.check_layouts(
        lambda named: orthostep.Muon(named, lr=0.02), layouts=layouts, device=device
    )
    assert report.verdict == "equal", str(report)
    assert len(report.findings) == 17 * len(layouts)


def test_equal_rounding_and_wrong_are_told_apart():
    report = orthostep.check_layouts(Flawed, SHAPES, ["fsdp2", "dp2"])
    assert {(it.layout, it.tensor): it.verdict for it in report.findings} == {
        ("fsdp2", "same"): "equal",
        ("fsdp2", "rounded"): "rounding",
        ("fsdp2", "alone"): "wrong",
        ("fsdp2", "drifting"): "wrong",
        ("fsdp2", "biased"): "wrong",
        ("fsdp2", "noisy"): "rounding",
        ("dp2", "same"): "equal",
        ("dp2", "rounded"): "rounding",
        ("dp2", "alone"): "equal",
        ("dp2", "drifting"): "wrong",
        ("dp2", "biased"): "wrong",
        ("dp2", "noisy"): "rounding",
    }
    assert 0.3 < report.findings[2].distance < 1
    assert report.verdict == "wrong"
    assert str(report).startswith("fsdp2  wrong     3 of 6 tensors")
    assert not report
    biased = orthostep.LayoutReport(report.findings[4:5])
    assert biased.findings[0].bias == pytest.approx(0.05, abs=0.015) and "in size" in str(biased)
    assert orthostep.LayoutReport(report.findings[:2])


def test_a_layout_that_raises_or_hangs_has_failed_and_the_rest_go_on():
    def make(named):
        placements = getattr(named[0][1], "placements", None)
        if placements and torch.distributed.get_rank() == 1:
            if len(placements) == 2:
                time.sleep(600)
            if placements[0].is_shard():
                raise NotImplementedError("no shards")
        return orthostep.Muon(named)

    layouts = ["fsdp2", "dp2", "hsdp1x2"]
    report = orthostep.check_layouts(make, {"w": (4, 4)}, layouts, time_limit=25)
    raised, equal, hung = report.findings
    assert [it.verdict for it in report.findings] == ["failed", "equal", "failed"]
    assert not report
    assert raised.error == "rank 1 raised NotImplementedError: no shards"
    assert "had not finished after 25 s" in hung.error
    assert (math.isnan(raised.distance), equal.distance) == (True, 0)


def test_a_sweep_that_could_not_fail_is_refused():
    for layouts, words in [([], "list of layouts"), (["zero2"], "DTensor"), (["fsdp"], "number")]:
        with pytest.raises(ValueError, match=words):
            orthostep.check_layouts(orthostep.Muon, layouts=layouts)
    numbered = {f"experts.{index}.up_proj.weight": (8, 8) for index in range(4)}
    with pytest.raises(ValueError, match="fsdp4_ep4 would spread nothing"):
        orthostep.check_layouts(orthostep.Muon, numbered, ["fsdp4_ep4"])
    with pytest.raises(RuntimeError, match="changes no weight"):
        orthostep.check_layouts(lambda named: orthostep.Muon(named, lr=0), SHAPES)
