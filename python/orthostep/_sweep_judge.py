"""Tells a fault from rounding, by the optimizer's own noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ._sweep_rank import Problem, block
from ._verdicts import Finding, Verdict

# Shares of an update. The least allows for roundings to bf16 that happen only between ranks.
LEAST_ROUNDING, MOST_ROUNDING = 0.01, 0.1
# Rounding has no direction, so it hardly changes an update's size, however noisy the optimizer is.
LEAST_BIAS = 0.02

Weights = Mapping[str, Tensor]


class Judge:
    """`single` is how one rank ends, and `nudged` how it ends with other roundings.

    With a `limit`, that share of its update is all that a tensor is held to.
    """

    def __init__(
        self, problem: Problem, single: Weights, nudged: Weights, limit: float | None
    ) -> None:
        self.problem, self.single, self.is_measured = problem, single, limit is None
        self.updates = {
            name: it.double() - problem.values(name, it.shape, 0).double()
            for name, it in single.items()
        }
        self.limits = {
            name: self._noise_limit(name, nudged[name]) if limit is None else limit
            for name, _, _ in problem.tensors
        }

    def _share(self, name: str, apart: float) -> float:
        update = float(self.updates[name].norm())
        return apart / update if update > 0 else math.inf if apart else 0.0

    def _noise_limit(self, name: str, nudged: Tensor) -> float:
        single = self.single[name]
        if not single.numel():
            return LEAST_ROUNDING
        noise = float((nudged.double() - single.double()).norm())
        # The noise of a small tensor varies more, and by chance may have moved no weight at all.
        margin = 1.5 + 8 / math.sqrt(single.numel())
        last_place = float(single.abs().max()) * torch.finfo(single.dtype).eps
        share = self._share(name, margin * max(noise, last_place))
        return min(MOST_ROUNDING, max(LEAST_ROUNDING, share))

    def _bias(self, name: str, difference: Tensor, update: Tensor) -> float:
        """How much larger a block's update is than one rank's, or 0 if rounding explains that."""
        if not (self.is_measured and update.any()):
            return 0.0
        bias = float((difference * update).sum() / update.square().sum())
        # The noise is spread over the whole tensor, even where this block's update is small.
        noise = self.limits[name] * self.updates[name].square().mean().sqrt() / update.norm()
        return bias if abs(bias) > max(LEAST_BIAS, 4 * float(noise)) else 0.0

    def findings(self, layout: str, ranks: Sequence[Weights]) -> Iterator[Finding]:
        # For each tensor, the largest squared difference of any replica of each of its blocks.
        squares: dict[str, dict[str, float]] = defaultdict(dict)
        biases: dict[str, float] = defaultdict(float)
        unequal = set()
        for rank, blocks in enumerate(ranks):
            for name, shape, axes, position in self.problem.share(layout, rank):
                place = block(shape, axes, position)
                pair = blocks[name], self.single[name][place]
                if not torch.equal(*(it.flatten().contiguous().view(torch.uint8) for it in pair)):
                    unequal.add(name)
                difference = pair[0].double() - pair[1].double()
                square = float(difference.square().sum())
                square = math.inf if math.isnan(square) else square
                squares[name][str(place)] = max(square, squares[name].get(str(place), 0.0))
                bias = self._bias(name, difference, self.updates[name][place])
                biases[name] = max(biases[name], bias, key=abs)
        for name, limit in self.limits.items():
            apart = math.sqrt(sum(squares[name].values()))
            distance = self._share(name, apart)
            verdict: Verdict = "rounding" if distance <= limit and not biases[name] else "wrong"
            # NaNs on one rank are wrong even if every layout has the same ones.
            verdict = "equal" if name not in unequal and apart == 0 else verdict
            yield Finding(layout, name, verdict, distance, limit=limit, bias=biases[name])
