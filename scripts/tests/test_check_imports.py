"""The import check finds circles and uses out of order, in small made-up crates."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "check_imports.py"


def check(folder: Path, first: str, second: str, *flags: str) -> str:
    """The problems of a crate whose two modules define `First` and `Second`, and have more code."""
    (folder / "lib.rs").write_text("mod first;\nmod second;\npub use second::Second;\n")
    (folder / "first.rs").write_text(f"pub struct First;\n{first}\n")
    (folder / "second.rs").write_text(f"pub struct Second;\n{second}\n")
    command = [sys.executable, str(SCRIPT), *flags, str(folder)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1 if result.stdout else 0, "")
    return result.stdout


@pytest.mark.parametrize(
    "code",
    [
        "use super::second::Second;",
        "use crate::{second::{Second as Other}};",
        "use crate::Second;",
        "use crate::second::*;\nfn make() -> Second { Second }",
        "fn make() { crate::second::Second::new(); }",
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path: Path, code: str) -> None:
    assert check(tmp_path, code, "use crate::first::First;").startswith("circle: ")


@pytest.mark.parametrize(
    "code",
    [
        "/// See [`crate::Second`].",
        'const NAME: &str = "crate::Second";',
        "#[cfg(test)]\nmod tests {\n    use crate::Second;\n}",
    ],
)
def test_comments_strings_and_tests_make_no_circle(tmp_path: Path, code: str) -> None:
    assert check(tmp_path, code, "use crate::first::First;") == ""


def test_the_order_of_modules_is_checked_on_request(tmp_path: Path) -> None:
    assert check(tmp_path, "use crate::Second;", "") == ""
    assert check(tmp_path, "use crate::Second;", "", "--ordered").startswith("order: ")
    assert check(tmp_path, "", "use crate::first::First;", "--ordered") == ""
