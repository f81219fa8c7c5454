#!/usr/bin/env python3
"""Time orthostep and its peers in one run, or print the ratios of a run that was recorded.

    compare.py run ORTHOSTEP RECORD [SET ...]    ORTHOSTEP is the command; RECORD gets the lines
    compare.py show RECORD

The sets are those of workloads.json: orthogonalize, step and others. The default is the first two.
The peers need PyTorch and gram-newton-schulz: see pack-peers.sh.
"""

import json
import os
import statistics
import subprocess
import sys
import uuid
from pathlib import Path

WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())


def run(orthostep: str, record: Path, sets: list[str]) -> None:
    os.environ.setdefault("ORTHOSTEP_RUN", uuid.uuid4().hex[:12])
    peers = [sys.executable, str(Path(__file__).with_name("peers.py"))]
    with record.open("w") as file:
        for name in sets:
            arguments = ["step" if name == "step" else "orthogonalize", *WORKLOADS[name]]
            for command in (peers, [orthostep, "--json", "bench"]):
                printed = subprocess.check_output([*command, *arguments], text=True)
                lines = printed.splitlines(keepends=True)
                file.writelines(line for line in lines if line.startswith("{"))
                file.flush()


def show(record: Path) -> None:
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    for name, workloads in WORKLOADS.items():
        of_set = [line for line in lines if "peer" in line and line["workload"] in workloads]
        if not of_set:
            continue
        print(f"\n| {name} | ms | Best peer | Its ms | Speed-up | Floor, ms | Workspace, MiB |")
        print("|---|--:|---|--:|--:|--:|--:|")
        speed_ups = []
        for ours in (line for line in of_set if line["peer"] == "orthostep"):
            peers = (p for p in of_set if p["workload"] == ours["workload"] and p is not ours)
            best = min(peers, key=lambda peer: peer["ms"])
            speed_ups.append(best["ms"] / ours["ms"])
            theirs = f" (peer: {best['workspace_mib']:.0f})" if "workspace_mib" in best else ""
            print(
                f"| `{ours['workload']}` | {ours['ms']:.3f} | {best['peer']} | {best['ms']:.3f} "
                f"| {speed_ups[-1]:.2f} | {ours['floor_ms']:.3f} "
                f"| {ours['workspace_mib']:.0f}{theirs} |"
            )
        print(f"| Geometric mean | | | | **{statistics.geometric_mean(speed_ups):.2f}** | | |")


def main() -> None:
    match sys.argv[1:]:
        case ["run", orthostep, record, *sets] if set(sets) <= set(WORKLOADS):
            run(orthostep, Path(record), sets or ["orthogonalize", "step"])
            show(Path(record))
        case ["show", record]:
            show(Path(record))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
