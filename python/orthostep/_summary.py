"""What went where, in words."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ._function import name_of
from ._fused import by_owner, owner_and_label, suggested_route
from ._lifecycle import Lifecycle
from ._router import Member, Source
from ._table import aligned
from ._tensors import is_trained

# The number of a layer or an expert, as in layers.3 or expert_3.
_NUMBER = re.compile(r"(?:(?<![^.])|(?<=expert_))(\d+)(?=\.)")


def summary(members: Sequence[Member], lifecycle: Lifecycle, skipped_steps: int) -> str:
    frozen = {
        it.parameter
        for it in members
        if not (is_trained(it.parameter) or it.name in lifecycle.promised)
    }
    frozen -= {it for it, entry in lifecycle.state.items() if entry}
    trained = [it for it in members if it.parameter not in frozen]
    rows = [("parameter", "shape", "group", "route", "because")]
    guesses, fused, owners = [], [], by_owner(list(members))
    for name, it in _repeats(members, frozen):
        route = ("none", "frozen") if it.parameter in frozen else (it.route, it.reason)
        rows.append((name, str(list(it.parameter.shape)), str(it.group), *route))
        if it.parameter in frozen or it.source is Source.OVERRIDE:
            continue
        if it.source is Source.GUESS:
            guesses.append(f"  {name}: {it.route} ({it.reason})")
        if cut := suggested_route(it, owners[owner_and_label(it.name)[0]]):
            pattern = ".".join("*" if part.isdecimal() else part for part in it.name.split("."))
            fused.append(f'  "{pattern}": "{cut}"')
    lines = aligned(rows)
    lines += ["", _share("Muon", True, trained), _share("AdamW", False, trained)]
    if guesses:
        lines += ["\nThese routes are guesses. Check them, and correct any with routes=:", *guesses]
    if fused:
        lines.append("\nThese look fused, but are left whole. To cut them, add to routes=:")
        lines += dict.fromkeys(fused)
    if skipped_steps:
        lines.append(f"\nSteps that the guard has skipped: {skipped_steps}")
    return "\n".join(lines + _memory(trained, lifecycle))


def _memory(trained: Sequence[Member], lifecycle: Lifecycle) -> list[str]:
    lines, engines = [], lifecycle.engines
    partitions = [] if engines is None else engines.partitions
    for partition in (it for it in partitions if it.states or len(it.peers.ranks) > 1):
        ranks, group = len(partition.peers.ranks), partition.peers.carrier
        backend = "NCCL" if partition.context.stream else "gloo"
        path = f"process group {group.group_desc}" if group else "a communicator of its own"
        peers = f"with {ranks} ranks over {backend}, on {path}" if ranks > 1 else "alone"
        state, workspace, pinned = (size / 2**20 for size in partition.engine.ledger())
        products = ", ".join(partition.engine.kernels()) or "none"
        if (holder := lifecycle.config.function) is not None:
            products = (
                f"your function {name_of(holder.function)}, so the results are marked inexact"
            )
        lines += [
            f"\n{len(partition.states)} tensors on {partition.context.native}, {peers}",
            f"products: {products}",
            f"MiB: {state:.1f} of state, {workspace:.1f} of workspace, {pinned:.1f} offloaded",
        ]
    built = {it.parameter for it in engines.states} if engines and engines.has_state else set()
    waiting = Counter(it.parameter.device for it in trained if it.parameter not in built)
    for device, count in waiting.items():
        lines.append(f"\n{count} tensors on {device}, whose state is allocated when first needed")
    return lines


def _share(title: str, uses_muon: bool, trained: Sequence[Member]) -> str:
    sizes = [it.parameter.numel() for it in trained if it.uses_muon == uses_muon]
    share = sum(sizes) / max(1, sum(it.parameter.numel() for it in trained))
    return f"{title}: {share:.1%} of trained parameters ({sum(sizes):,} in {len(sizes)} tensors)"


def _repeats(members: Sequence[Member], frozen: set[Tensor]) -> list[tuple[str, Member]]:
    """One of each set that differs only in its numbers, under a name that lists them."""
    alike: dict[object, list[Member]] = {}
    for it in members:
        same = it.parameter.shape, it.group, it.route, it.reason, it.parameter in frozen
        alike.setdefault((*_NUMBER.split(it.name)[::2], same), []).append(it)
    found = []
    for own in alike.values():
        columns = zip(*(_NUMBER.split(it.name) for it in own), strict=True)
        found.append(
            ("".join(it[0] if len(set(it)) == 1 else _ranges(it) for it in columns), own[0])
        )
    return found


def _ranges(numbers: Sequence[str]) -> str:
    ordered = enumerate(sorted(set(map(int, numbers))))
    runs = [[n for _, n in run] for _, run in itertools.groupby(ordered, lambda it: it[1] - it[0])]
    return "{" + ",".join(f"{it[0]}-{it[-1]}" if it[1:] else str(it[0]) for it in runs) + "}"
