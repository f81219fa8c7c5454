"""The build backend: maturin's, with the `orthostep` command added to the wheel.

maturin builds either a module or a program. So the program is built first, with the same
arguments and the same audit, and is put where maturin takes a wheel's scripts from.

The setting `command=FILE` packs a program that is already built. That one is not audited, so it
is for tests, and not for a wheel to publish.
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


def _build_command(settings: Settings) -> bytes:
    """Builds a wheel of the command alone, and takes the program out of it."""
    arguments = maturin.get_maturin_pep517_args(settings)
    arguments = [*arguments, "--bindings", "bin", "--manifest-path", "Cargo.toml"]
    with tempfile.TemporaryDirectory() as folder:
        name = maturin.build_wheel(folder, {"maturin.build-args": arguments})
        with zipfile.ZipFile(Path(folder, name)) as wheel:
            (entry,) = (it for it in wheel.namelist() if it.endswith(".data/scripts/orthostep"))
            return wheel.read(entry)


@contextmanager
def _command_staged(settings: Settings) -> Iterator[None]:
    """Keeps the command in `DATA` while a wheel is built."""
    # A build that was killed may have left it.
    shutil.rmtree(DATA, ignore_errors=True)
    prebuilt = (settings or {}).get("command")
    program = Path(prebuilt).read_bytes() if prebuilt else _build_command(settings)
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
