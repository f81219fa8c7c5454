"""What went where, in words."""

from ._engines import Engines


def summary(engines: Engines) -> str:
    frozen = set(engines.frozen)
    rows = [("parameter", "shape", "group", "route", "because")]
    for it in engines.members:
        route = ("none", "frozen") if it.parameter in frozen else (it.route, it.reason)
        rows.append((it.name, str(list(it.parameter.shape)), str(it.group), *route))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for part in engines.parts:
        ranks, transport = len(part.team.ranks), "NCCL" if part.place.stream else "gloo"
        team = f"with {ranks} ranks over {transport}" if ranks > 1 else "alone"
        state, workspace, pinned = (size / 2**20 for size in part.engine.ledger())
        lines += [
            f"\n{len(part.held)} tensors on {part.place.native}, {team}",
            f"products: {', '.join(part.engine.kernels()) or 'none'}",
            f"MiB: {state:.1f} of state, {workspace:.1f} of workspace, {pinned:.1f} offloaded",
        ]
    return "\n".join(lines)
