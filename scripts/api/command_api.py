"""The command's subcommands, flags, values and defaults.

Arguments are tried on the command itself: with `--help` after them, it parses them and stops.
So a flag or value that lives on as a hidden alias passes.
"""

import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from facts import Api, requires

ACCEPTS = " accepts "
INVALID = "?"
# A flag of a kind that the help cannot list is tried with each of these.
SAMPLES = [
    *["2", "0.5", "2,3", "8x16", "3,-4.5,2;2,-1.5,0.5"],
    *["dp2", "fsdp8", "zero3", "pp2_hsdp2x4_ep2_tp2", "dp2,fsdp2"],
    *["w=adamw", "w=matrix", "w=stack", "w=matrix:4,2", "w=stack:4,2"],
]
# These names are looked up after parsing. The error for an unknown one lists them.
LOOKED_UP = ["plan --model", "parity --backend cpu --cases", "bench orthogonalize"]
# A flag or a positional argument in the help, with all of its text.
ENTRY = re.compile(r"^ {2,6}(?:-\w, )?(--[\w-]+|[<\[][A-Z]\S*)(.*(?:\n {8,}.*)*)", re.MULTILINE)
DEFAULT = re.compile(r"\[default: ([^] ]+)\]")


def words(text: str) -> set[str]:
    return set(re.findall(r"\w[\w+/-]*", text))


class CommandApi(Api):
    def __init__(self, program: Path) -> None:
        self.program = program

    def run(self, line: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([self.program, *line.split()], capture_output=True, text=True)

    def parses(self, line: str) -> bool:
        return self.run(f"{line} --help").returncode == 0

    def help_pages(self, command: str = "") -> Iterator[tuple[str, str]]:
        page = self.run(f"{command} -h").stdout
        yield command, page
        listed = page.partition("\nCommands:\n")[2].partition("\n\n")[0]
        for name in re.findall(r"^  (?!help\b)(\S+)", listed, re.MULTILINE):
            yield from self.help_pages(f"{command} {name}")

    def facts(self, released: list[str]) -> set[str]:
        with ThreadPoolExecutor() as pool:
            tried = [fact for fact in released if ACCEPTS in fact]
            facts = {fact for fact in pool.map(self.if_accepted, tried) if fact}
        for command, page in self.help_pages():
            # A choice among flags is written `<--a <A>|--b <B>>`, so none of them follows a space.
            needed = re.findall(r" (--[\w-]+)", re.findall(r"Usage: .*", page)[0])
            needed += re.findall(r"^  (<\w+>)", page, re.MULTILINE)
            facts.add(requires(f"orthostep{command}", needed))
            for flag, text in ENTRY.findall(page):
                for default in DEFAULT.findall(text) if flag.startswith("--") else ():
                    facts.add(f"orthostep{command} defaults {flag} to {default}")
        for line in LOOKED_UP:
            names = re.findall(r"(\S+(?:, \S+)+)$", self.run(f"{line} {INVALID}").stderr.strip())
            facts.update(f"orthostep {line} knows {it}" for it in "".join(names).split(", "))
        return facts

    def if_accepted(self, fact: str) -> str | None:
        """The fact, if the command takes its arguments with each of the `{a|b}` at their end."""
        start, _, choices = fact.removeprefix("orthostep").replace(ACCEPTS, " ").partition("{")
        values = choices.removesuffix("}").split("|")
        return fact if all(self.parses(start + value) for value in values) else None

    def renewed(self, released: list[str]) -> set[str]:
        # The released facts are kept, since the help may no longer mention an alias.
        facts = self.facts(released)
        for command, page in self.help_pages():
            uses = [use for entry in ENTRY.findall(page) for use in self.uses(command, *entry)]
            facts.update(f"orthostep{command}{ACCEPTS}{use}" for use in uses)
        return facts

    def uses(self, command: str, name: str, text: str) -> Iterator[str]:
        """The ways to give one argument."""
        flag = f"{name} " if name.startswith("--") else ""
        if flag and not text.startswith(" <"):
            yield name
            if not text.startswith(" [<"):
                return
        refusal = self.run(f"{command} {flag}{INVALID} --help")
        values = ["text"]
        if refusal.returncode != 0:
            choices = refusal.stderr.rpartition(f"'{INVALID}'")[2].partition("\n\n")[0]
            candidates = sorted({*words(text + choices), *DEFAULT.findall(text), *SAMPLES})
            values = [it for it in candidates if self.parses(f"{command} {flag}{it}")]
        yield f"{flag}{{{'|'.join(values)}}}"
        for twice in {f"{flag}{values[0]} {values[0]}", f"{flag}{values[0]} {flag}{values[0]}"}:
            # After a flag that takes one value, a second may pass as a positional argument.
            if self.parses(f"{command} {twice}") and (
                "..." in name + text or twice.count("--") > 1
            ):
                yield twice
