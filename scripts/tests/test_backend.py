"""The build backend builds the command and packs it, shown on a crate that takes a second to build.

scripts/test gives the backend a command that is already built, so only this test has it build one.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

BACKEND = Path(__file__).parents[2] / "python" / "packaging"

PACKAGE = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2024"\n'
PROJECT = {
    "Cargo.toml": PACKAGE.format("orthostep") + '[workspace]\nmembers = ["python"]\n',
    "src/main.rs": 'fn main() { print!("the command"); }',
    # A second program stands in for the module, which would need PyO3 compiled.
    "python/Cargo.toml": PACKAGE.format("native"),
    "python/src/main.rs": "fn main() {}",
    "python/orthostep/__init__.py": "",
    "pyproject.toml": """
        [build-system]
        requires = ["maturin"]
        build-backend = "backend"
        [project]
        name = "orthostep"
        version = "0.1.0"
        [tool.maturin]
        manifest-path = "python/Cargo.toml"
        python-source = "python"
        module-name = "orthostep._native"
    """,
}


def test_the_wheel_has_a_command_built_from_the_source(tmp_path: Path) -> None:
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    # The backend runs the `maturin` on the path, which is installed beside this Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "PYTHONPATH": str(BACKEND), "CARGO_TARGET_DIR": "target"}
    build = [sys.executable, "-c", "import backend; backend.build_wheel('.')"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | variables, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        entry = wheel.getinfo("orthostep-0.1.0.data/scripts/orthostep")
        command = Path(wheel.extract(entry, tmp_path))
    # The upper half holds the file's mode, which pip restores.
    command.chmod(entry.external_attr >> 16)
    assert subprocess.check_output([command], text=True) == "the command"
    assert not list(tmp_path.glob("*._native.data"))
