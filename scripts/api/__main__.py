"""Checks that all of the last release's API is still there. Additions pass.

A snapshot in tests/data/api has one fact a line, and the check prints those that no longer hold.
Run it with the Python that the wheel is installed in, as scripts/test does.
"""

import argparse
import sys
from pathlib import Path

from command_api import CommandApi
from facts import Api
from python_api import PythonApi
from rust_api import RustApi

ROOT = Path(__file__).resolve().parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/api", description=__doc__)
    parser.add_argument("--only", choices=["rust", "python", "command"], help="one of the three")
    parser.add_argument(
        "--renew", action="store_true", help="at a release: rewrite each snapshot that passes"
    )
    parser.add_argument(
        "--command",
        type=Path,
        default=Path(sys.executable).with_name("orthostep"),
        help="the command to check [default: the one installed beside this Python]",
    )
    arguments = parser.parse_args()
    apis: dict[str, Api] = {
        "rust": RustApi(ROOT),
        "python": PythonApi(),
        "command": CommandApi(arguments.command),
    }
    failed = False
    for name in [arguments.only] if arguments.only else apis:
        snapshot = ROOT / "tests" / "data" / "api" / f"{name}.txt"
        released = snapshot.read_text(encoding="utf-8").splitlines()
        broken = apis[name].broken(released)
        for fact in broken:
            print(f"{name}: no longer true: {fact}")
        print(f"{name}: {len(released) - len(broken)} of {len(released)} released facts hold")
        failed |= bool(broken)
        if arguments.renew and not broken:
            facts = sorted(apis[name].renewed(released))
            snapshot.write_text("".join(f"{fact}\n" for fact in facts), encoding="utf-8")
            print(f"{name}: wrote {len(facts)} facts")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
