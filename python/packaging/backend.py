"""The build backend: maturin's, with the `orthostep` command added to the wheel.

maturin builds either a module or a program. So the program is built first, with the same
arguments and the same audit, and is put where maturin takes a wheel's scripts from.
"""

import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped]
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None

# maturin adds this folder to the wheel if it exists. Its name is that of the module.
DATA = Path("orthostep._native.data")

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


@contextmanager
def _command_staged(settings: Settings) -> Iterator[None]:
    arguments = maturin.get_maturin_pep517_args(settings)
    arguments = [*arguments, "--bindings", "bin", "--manifest-path", "Cargo.toml"]
    # A build that was killed may have left it.
    shutil.rmtree(DATA, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        name = maturin.build_wheel(folder, {"maturin.build-args": arguments})
        with zipfile.ZipFile(Path(folder, name)) as wheel:
            (entry,) = (it for it in wheel.namelist() if it.endswith(".data/scripts/orthostep"))
            program = wheel.read(entry)
    try:
        command = DATA / "scripts" / "orthostep"
        command.parent.mkdir(parents=True)
        command.write_bytes(program)
        command.chmod(0o755)
        yield
    finally:
        shutil.rmtree(DATA, ignore_errors=True)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _command_staged(config_settings):
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _command_staged(config_settings):
        return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
