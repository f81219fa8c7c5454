"""What a sweep of layouts found."""

import math
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["equal", "rounding", "wrong", "failed"]
VERDICTS: tuple[Verdict, ...] = ("equal", "rounding", "wrong", "failed")


@dataclass(frozen=True)
class Finding:
    """One tensor under one layout, against the same optimizer on one rank.

    `distance` is the norm of the difference, over that of the single rank's whole change to the
    tensor, for the replica that is furthest. It is NaN where the optimizer raised `error`.
    `limit` is the most that counts as rounding. `bias` is 0, unless some rank's part of the change
    is larger or smaller than rounding explains: then it is by how much, as a share.
    """

    layout: str
    tensor: str
    verdict: Verdict
    distance: float
    error: str = ""
    limit: float = field(default=math.nan, compare=False)
    bias: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class LayoutReport:
    """A finding for each layout and tensor. Printed, it has a line for each layout.

    It is true unless a finding is wrong or has failed, so it can be asserted.
    """

    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> Verdict:
        """The worst of all."""
        return max((it.verdict for it in self.findings), key=VERDICTS.index)

    def __bool__(self) -> bool:
        return all(it.verdict in ("equal", "rounding") for it in self.findings)

    def __str__(self) -> str:
        layouts = dict.fromkeys(it.layout for it in self.findings)
        lines = []
        for layout in layouts:
            own = [it for it in self.findings if it.layout == layout]
            worst = max(own, key=lambda it: (VERDICTS.index(it.verdict), it.distance))
            count = sum(it.verdict == worst.verdict for it in own)
            detail = f"{count} of {len(own)} tensors"
            if worst.verdict != "equal":
                detail += f"; {worst.tensor} is {worst.distance:.3g} of its update away"
                if worst.distance <= worst.limit and worst.bias:
                    detail += f", and a rank's part of that update is {worst.bias:+.1%} in size"
                else:
                    detail += f", where rounding explains {worst.limit:.2g}"
            start = f"{layout:{max(map(len, layouts))}}  {worst.verdict:8}"
            lines.append(f"{start}  {worst.error or detail}")
        return "\n".join(lines)
