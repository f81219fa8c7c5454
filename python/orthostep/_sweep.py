"""The parity sweep, for anyone's optimizer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import nn

from . import _native, _sweep_world
from ._kinds import kinds_of
from ._router import EXPERT_KEYS
from ._sweep_judge import MOST_ROUNDING, Judge
from ._sweep_rank import NUDGED, MakeOptimizer, Problem
from ._verdicts import Finding, LayoutReport

LAYOUTS = ("dp4", "fsdp4", "hsdp2x2", "fsdp4_ep2", "fsdp2_tp2")
MAX_RANKS = 64

# Wide, tall and square; rows that do not divide evenly; stacks of experts; and AdamW's tensors.
_LAYER = {
    "attention.wq.weight": (64, 64),
    "attention.wo.weight": (64, 64),
    "feed_forward.w1.weight": (100, 64),
    "feed_forward.w2.weight": (64, 100),
    "moe.router.weight": (33, 64),
    "moe.experts.w1": (4, 48, 64),
    "moe.experts.w2": (4, 64, 48),
    "norm.weight": (64,),
}
_MODEL = {
    "tok_embeddings.weight": (128, 64),
    **{f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in _LAYER.items()},
}


def check_layouts(
    make_optimizer: MakeOptimizer,
    model: nn.Module | Mapping[str, Sequence[int]] | None = None,
    layouts: Sequence[str] = LAYOUTS,
    *,
    steps: int = 2,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Literal["cpu", "cuda"] = "cpu",
    expert_keys: Sequence[str] = EXPERT_KEYS,
    rounding: float = MOST_ROUNDING,
    time_limit: float = 300,
) -> LayoutReport:
    """Gives an optimizer the same weights and gradients under each layout, and compares the ends.

    `make_optimizer` takes a list of names and parameters. It is called once with plain tensors on
    one rank, and then with DTensors on each rank of each layout, in processes that this starts.
    No values are taken from `model`; the default is a small mixture of experts.
    A tensor is wrong if it differs by more than the optimizer's own rounding noise explains, which
    is measured and at most a tenth of its update. Any other `rounding` is a share of the update to
    use in its place. A layout that raises, or outlasts `time_limit` seconds, has failed.
    """
    kinds = kinds_of(model) if isinstance(model, nn.Module) else {}
    if isinstance(model, nn.Module):
        model = {name: it.shape for name, it in model.named_parameters() if it.requires_grad}
    shapes = {name: tuple(shape) for name, shape in (_MODEL if model is None else model).items()}
    if isinstance(layouts, str) or not layouts or not shapes or steps < 1:
        raise ValueError("the sweep needs a list of layouts, a tensor and a step, at least")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.is_available()):
        raise ValueError(f"device must be cpu, or cuda where there is a GPU, not {device!r}")
    tensors = [
        (name, it, _native.route(name, it, kinds.get(name), expert_keys, ()).route)
        for name, it in shapes.items()
    ]
    problem = Problem(make_optimizer, tensors, dtype, device, steps, seed)
    if not any(route.startswith("stack") and len(shape) > 2 for _, shape, route in tensors):
        layouts = _without_expert_layouts(layouts)
    by_size = defaultdict(list)
    for layout in dict.fromkeys(layouts):
        if (size := _native.world_size(layout)) > MAX_RANKS:
            raise ValueError(f"layout {layout} has {size} ranks, and {MAX_RANKS} is the most")
        _native.lay_out(layout, tensors)
        by_size[size].append(layout)

    alone = []
    for result in _sweep_world.run(problem, ["single", NUDGED], 1, time_limit):
        if isinstance(result, str):
            reason = "the optimizer fails on one rank, so nothing can be compared"
            raise RuntimeError(f"{reason}: {result}")
        alone.append(result[0])
    single, nudged = alone
    if all(torch.equal(single[name], problem.values(name, it, 0)) for name, it in shapes.items()):
        raise RuntimeError("the optimizer changes no weight, so nothing can be compared")
    judge = Judge(problem, single, nudged, None if rounding == MOST_ROUNDING else rounding)
    findings: list[Finding] = []
    for size, group in by_size.items():
        results = _sweep_world.run(problem, group, size, time_limit)
        for layout, result in zip(group, results, strict=True):
            if isinstance(result, str):
                findings += [Finding(layout, name, "failed", math.nan, result) for name in shapes]
            else:
                findings += judge.findings(layout, result)
    return LayoutReport(tuple(sorted(findings, key=lambda it: layouts.index(it.layout))))


def _without_expert_layouts(layouts: Sequence[str]) -> Sequence[str]:
    """With no stack to spread, such a layout would pass without checking what its name says."""
    idle = [it for it in layouts if "_ep" in it]
    if idle and layouts is not LAYOUTS:
        raise ValueError(
            f"layout {idle[0]} would spread nothing, as the model has no stack of experts; "
            "give their shapes as stacks, as in {'experts.w1': (8, 64, 32)}"
        )
    return [it for it in layouts if it not in idle]
