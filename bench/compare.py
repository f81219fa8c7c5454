#!/usr/bin/env python3
"""Time orthostep and its peers in one run, or print the ratios of a run that was recorded.

    compare.py run ORTHOSTEP RECORD    ORTHOSTEP is the command; RECORD gets every JSON line
    compare.py show RECORD

The peers need PyTorch and gram-newton-schulz: see pack-peers.sh.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

JOBS = ("orthogonalize", "step")


def run(orthostep: str, record: Path) -> None:
    peers = [sys.executable, str(Path(__file__).with_name("peers.py"))]
    with record.open("w") as file:
        for job in JOBS:
            for command in ([*peers, job], [orthostep, "bench", job, "--json"]):
                printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
                lines = printed.stdout.splitlines(keepends=True)
                file.writelines(line for line in lines if line.startswith("{"))
                file.flush()


def show(record: Path) -> None:
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    for job in JOBS:
        print(f"\n| {job} | ms | Best peer | Its ms | Speed-up | Floor, ms | Workspace, MiB |")
        print("|---|--:|---|--:|--:|--:|--:|")
        of_job = [line for line in lines if line["job"] == job]
        speed_ups = []
        for ours in (line for line in of_job if line["peer"] == "orthostep"):
            peers = (p for p in of_job if p["workload"] == ours["workload"] and p is not ours)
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
        case ["run", orthostep, record]:
            run(orthostep, Path(record))
            show(Path(record))
        case ["show", record]:
            show(Path(record))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
