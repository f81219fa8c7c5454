"""The parity sweep, for anyone's optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from . import _native, _sweep_world
from ._kinds import kinds_of
from ._router import EXPERT_KEYS
from ._sweep_rank import NUDGED, MakeOptimizer, Problem, block
from ._verdicts import Finding, LayoutReport, Verdict

LAYOUTS = ("dp4", "fsdp4", "hsdp2x2", "fsdp4_ep2", "fsdp2_tp2")
MAX_RANKS = 64
ROUNDING = 0.1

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
    rounding: float = ROUNDING,
    time_limit: float = 300,
) -> LayoutReport:
    """Gives an optimizer the same weights and gradients under each layout, and compares the ends.

    `make_optimizer` takes a list of names and parameters. It is called once with plain tensors on
    one rank, and then with DTensors on each rank of each layout, in processes that this starts.
    No values are taken from `model`; the default is a small mixture of experts.
    A tensor is wrong if it differs by over twice the optimizer's own rounding noise, which is
    measured, or by over a tenth of its update. Any other `rounding` is a share of the update that
    takes the place of both. A layout that raises, or outlasts `time_limit` seconds, has failed.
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
    limits = dict.fromkeys(shapes, rounding)
    if rounding == ROUNDING:
        limits = {name: _noise_limit(problem, name, single[name], nudged[name]) for name in shapes}
    findings: list[Finding] = []
    for size, group in by_size.items():
        results = _sweep_world.run(problem, group, size, time_limit)
        for layout, result in zip(group, results, strict=True):
            if isinstance(result, str):
                findings += [Finding(layout, name, "failed", math.nan, result) for name in shapes]
            else:
                findings += _compare(problem, layout, single, result, limits)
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


def _share_of_update(problem: Problem, name: str, single: Tensor, apart: float) -> float:
    update = float((single.double() - problem.values(name, single.shape, 0).double()).norm())
    return apart / update if update > 0 else math.inf if apart else 0.0


def _noise_limit(problem: Problem, name: str, single: Tensor, nudged: Tensor) -> float:
    """Twice what other roundings change. By chance that may be nothing, so there is a floor."""
    noise = float((nudged.double() - single.double()).norm())
    largest = float(single.abs().max()) if single.numel() else 0.0
    last_place = largest * torch.finfo(single.dtype).eps
    share = _share_of_update(problem, name, single, 2 * max(noise, last_place))
    return min(ROUNDING, max(torch.finfo(torch.bfloat16).eps / 2, share))


def _compare(
    problem: Problem,
    layout: str,
    single: Mapping[str, Tensor],
    ranks: Sequence[Mapping[str, Tensor]],
    limits: Mapping[str, float],
) -> Iterator[Finding]:
    # For each tensor, the largest squared difference of any replica of each of its blocks.
    squares: dict[str, dict[str, float]] = defaultdict(dict)
    unequal = set()
    for rank, blocks in enumerate(ranks):
        for name, shape, axes, position in problem.share(layout, rank):
            place = block(shape, axes, position)
            pair = blocks[name], single[name][place]
            if not torch.equal(*(it.flatten().contiguous().view(torch.uint8) for it in pair)):
                unequal.add(name)
            square = float((pair[0].double() - pair[1].double()).square().sum())
            square = math.inf if math.isnan(square) else square
            squares[name][str(place)] = max(square, squares[name].get(str(place), 0.0))
    for name, limit in limits.items():
        apart = math.sqrt(sum(squares[name].values()))
        distance = _share_of_update(problem, name, single[name], apart)
        verdict: Verdict = "rounding" if distance <= limit else "wrong"
        # NaNs on one rank are wrong even if every layout has the same ones.
        equal = name not in unequal and apart == 0
        yield Finding(layout, name, "equal" if equal else verdict, distance, limit=limit)
