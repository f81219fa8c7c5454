"""The API check fails on what breaks a caller, and passes on an addition. Nothing is built."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import pytest
from command_api import CommandApi
from facts import Api
from python_api import PythonApi, signature_facts
from rust_api import Crate

import orthostep

SCRIPT = Path(__file__).parents[1] / "api"


class Fixed(Api):
    def __init__(self, facts: Iterable[str]) -> None:
        self.all = set(facts)

    def facts(self, released: list[str]) -> set[str]:
        return self.all


CRATE = """
mod inner {
    pub struct Open { pub rate: f32 }
    pub struct Closed { count: u8 }
    impl Closed { pub fn get(&self) -> u8 { 0 } }
}
pub use inner::{Closed, Open};
#[derive(Clone)]
pub enum Mode { Fast, Exact }
pub trait Link { fn send(&self); fn flush(&self) {} }
"""


def rust_facts(source: str, folder: Path) -> list[str]:
    command = "rustdoc - --edition 2024 --crate-name a -Z unstable-options --output-format json"
    variables = os.environ | {"RUSTC_BOOTSTRAP": "1"}
    subprocess.run(
        [*command.split(), "--out-dir", folder], input=source.encode(), env=variables, check=True
    )
    return list(Crate(json.loads((folder / "a.json").read_bytes()), set()).facts())


@pytest.fixture(scope="module")
def released_crate(tmp_path_factory: pytest.TempPathFactory) -> list[str]:
    return rust_facts(CRATE, tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("{Closed, Open}", "Closed", "a::Open is exported"),
        ("pub fn get", "fn get", "a::Closed::get: fn(self: &a::Closed) -> u8"),
        ("rate: f32", "rate: f64", "a::Open::rate: field f32"),
        ("rate: f32", "rate: f32, pub more: u8", "a::Open is built as braces from exactly: rate"),
        ("count: u8", "count: *const u8", "a::Closed: impl Send for a::Closed"),
        ("#[derive(Clone)]", "", "a::Mode: impl Clone for a::Mode"),
        ("Exact", "Exact, Other", "a::Mode is matched by exactly: Exact, Fast"),
        ("Fast, Exact", "Exact, Fast", "a::Mode::Fast casts to 0"),
        ("flush(&self) {}", "flush(&self);", "a::Link requires only: send"),
    ],
)
def test_a_rust_change_that_breaks_a_caller_fails(
    released_crate: list[str], tmp_path: Path, old: str, new: str, broken: str
) -> None:
    assert broken in Fixed(rust_facts(CRATE.replace(old, new), tmp_path)).broken(released_crate)


def test_rust_additions_and_private_changes_pass(released_crate: list[str], tmp_path: Path) -> None:
    source = CRATE.replace("inner", "moved").replace("count: u8", "total: u64")
    source = source.replace("send(&self);", "send(&self) {}") + "pub fn added() {}"
    assert Fixed(rust_facts(source, tmp_path)).broken(released_crate) == []


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda params, lr=1, added=2: None, []),
        (lambda params, *, lr=1: None, ["f takes lr at position 1"]),
        (lambda params, lr=2: None, ["f defaults lr to 1"]),
        (lambda params, lr=1, *, added: None, ["f requires only: params"]),
        (
            lambda params: None,
            ["f takes lr by keyword", "f takes lr at position 1", "f defaults lr to 1"],
        ),
    ],
)
def test_python_signatures(changed: Callable[..., None], broken: list[str]) -> None:
    released = list(signature_facts("f", lambda params, lr=1: None))
    assert Fixed(signature_facts("f", changed)).broken(released) == broken


def test_a_name_a_method_or_an_argument_gone_from_the_package_fails(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    released = sorted(PythonApi().facts([]))
    monkeypatch.setattr(orthostep, "__all__", set(orthostep.__all__) - {"check_layouts"})
    monkeypatch.delattr(orthostep.Muon, "summary")
    monkeypatch.setattr(orthostep, "orthogonalize", lambda tensor: tensor)
    broken = PythonApi().broken(released)
    assert "check_layouts is exported" in broken
    assert "Muon.summary requires only:" in broken
    assert "orthogonalize takes eps by keyword" in broken
    assert "orthogonalize takes tensor by keyword" not in broken


@pytest.fixture
def command(tmp_path: Path) -> Path:
    """A stand-in for the command, with one flag that takes one value."""
    program = tmp_path / "orthostep"
    program.write_text("""#!/bin/sh
case "$*" in
  -h) printf 'Usage: orthostep\\n\\nOptions:\\n      --mode <MODE>  [default: fast]\\n' ;;
  '--mode fast --help') ;;
  *) exit 2 ;;
esac
""")
    program.chmod(0o755)
    return program


def test_a_flag_a_value_or_a_default_that_is_gone_fails(command: Path) -> None:
    kept = ["orthostep accepts --mode {fast}", "orthostep defaults --mode to fast"]
    gone = [
        "orthostep accepts --json",
        "orthostep accepts --mode {fast|exact}",
        "orthostep defaults --mode to exact",
    ]
    assert CommandApi(command).broken(kept + gone) == gone


def test_the_script_names_what_is_gone_and_fails(command: Path) -> None:
    arguments = ["--only", "command", "--command", str(command)]
    result = subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)
    assert "command: no longer true: orthostep step accepts --json\n" in result.stdout
    assert result.returncode == 1
