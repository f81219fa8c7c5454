#!/usr/bin/env python3
"""Time orthostep and its peers in one run, or print the ratios of a run that was recorded.

    compare.py run ORTHOSTEP RECORD [SET ...]    ORTHOSTEP is the command; RECORD gets the lines
    compare.py show RECORD

The sets are those of workloads.json (orthogonalize, step, others and small), and random-SEED: forty
shapes drawn from that seed. The default is the first two.
The peers need PyTorch and gram-newton-schulz: see pack-peers.sh.
"""

import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import uuid
from pathlib import Path

WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())
MOST_ELEMENTS = 1 << 28


def random_shapes(seed: int) -> list[str]:
    """Log-uniform: batches from 1 to 512, and sides from 8 to 8192.

    The sides are multiples of 8, without which the peers would lose their fastest kernels.
    """
    source = random.Random(seed)
    shapes: list[str] = []
    while len(shapes) < 40:
        batch, rows, columns = (round(most ** source.random()) for most in (512, 1024, 1024))
        shape = (batch, 8 * rows, 8 * columns)
        name = "x".join(map(str, shape))
        if math.prod(shape) <= MOST_ELEMENTS and name not in shapes:
            shapes.append(name)
    return shapes


def names_in(name: str) -> list[str] | None:
    seed = re.fullmatch(r"random-([0-9]+)", name)
    return random_shapes(int(seed[1])) if seed else list(WORKLOADS.get(name, [])) or None


def run(orthostep: str, record: Path, names: list[str]) -> None:
    os.environ.setdefault("ORTHOSTEP_RUN", uuid.uuid4().hex[:12])
    steps = [name for name in names if name in WORKLOADS["step"]]
    jobs = {"step": steps, "orthogonalize": [name for name in names if name not in steps]}
    ours = [[orthostep, "--json", "bench", job, *own] for job, own in jobs.items() if own]
    peers = [sys.executable, str(Path(__file__).with_name("peers.py")), "any", *names]
    with record.open("w") as file:
        for command in (*ours, peers):
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                for line in process.stdout or ():
                    print(line if line.startswith("{") else "", end="", file=file, flush=True)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)


def show(record: Path) -> None:
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    listed = {name for workloads in WORKLOADS.values() for name in workloads}
    drawn = {line["workload"] for line in lines if "peer" in line} - listed
    for name, workloads in {**WORKLOADS, "random": drawn}.items():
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
        case ["run", orthostep, record, *sets] if all(map(names_in, sets)):
            chosen = sets or ["orthogonalize", "step"]
            run(orthostep, Path(record), [name for it in chosen for name in names_in(it) or ()])
            show(Path(record))
        case ["show", record]:
            show(Path(record))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
