#!/usr/bin/env python3
"""Fails if the files of a Rust crate import each other in a circle, and prints each circle.

A file depends on the file that defines a name it uses, whatever re-exports lie between. The
check reads paths, not types, so it does not see a method call. Test modules are left out.
"""

import argparse
import re
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

RustPath = list[str]
# For each file, the files that it depends on, each with a name that it takes from there.
Graph = dict["Module", dict["Module", str]]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \bb?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
VISIBILITY = r"(?:pub(?:\([^)]*\))? )?"
# rustfmt ends an inline module with a brace in the first column.
TEST_MODULE = re.compile(rf"#\[cfg\(test\)\]\n{VISIBILITY}mod \w+(?:;| \{{.*?\n\}})", re.DOTALL)
MODULE = re.compile(rf"^{VISIBILITY}mod (\w+);", re.MULTILINE)
USE = re.compile(rf"\b({VISIBILITY})use ([^;]+);")
DEFINITION = re.compile(
    r"(?:\b(?:struct|enum|trait)|^(?:\w[^\n=]*? )?(?:fn|const|static|type|macro_rules!))"
    r" (?!fn )(\w+)",
    re.MULTILINE,
)
# Neither a method or field after a dot, nor a name being declared before a colon.
PATH = re.compile(r"(?<![^.]\.)(?<!::)\b\w+(?:::\w+)*\b(?!: )")


def expand(tree: str) -> Iterator[tuple[str, RustPath]]:
    """The names that a `use` tree such as `a::{self, b as c, d::*}` binds, with their paths."""
    prefixes: list[RustPath] = [[]]
    for text, end in re.findall(r"([^{},]*)([{},]|$)", tree):
        written, _, alias = text.strip().partition(" as ")
        path = prefixes[-1] + [part for part in written.split("::") if part not in ("", "self")]
        if end == "{":
            prefixes.append(path)
        elif written:
            yield alias or path[-1], path
        if end == "}":
            prefixes.pop()


class Module:
    """One file, with the modules that it declares."""

    def __init__(self, file: Path, parent: "Module | None" = None) -> None:
        self.file, self.parent = file, parent
        self.root: Module = parent.root if parent else self
        code = TEST_MODULE.sub("", COMMENT_OR_LITERAL.sub("", file.read_text(encoding="utf-8")))

        self.children: dict[str, Module] = {}
        folder = file.parent if file.name in ("lib.rs", "mod.rs") else file.with_suffix("")
        for name in MODULE.findall(code):
            flat = folder / f"{name}.rs"
            self.children[name] = Module(flat if flat.exists() else folder / name / "mod.rs", self)

        self.imports: dict[str, RustPath] = {}
        self.globs: list[RustPath] = []
        self.used: list[RustPath] = []
        for visibility, tree in USE.findall(code):
            for name, path in expand(tree):
                if name == "*":
                    self.globs.append(path[:-1])
                    continue
                self.imports[name] = path
                # A re-export counts only if the code names it. A trait is used without that.
                if not visibility:
                    self.used.append(path)
        body = USE.sub("", MODULE.sub("", code))
        self.defined = set(DEFINITION.findall(body))
        self.used += [path.split("::") for path in PATH.findall(body)]

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def module_at(self, path: RustPath, seen: tuple[object, ...] = ()) -> "Module | None":
        """The module that a path names from here, if it names one of this crate."""
        if not path:
            return self
        name, rest = path[0], path[1:]
        scope = {"crate": self.root, "super": self.parent, "self": self, **self.children}
        found = scope.get(name)
        if found is None and name in self.imports and (self, name) not in seen:
            found = self.module_at(self.imports[name], (*seen, (self, name)))
        return found and found.module_at(rest, seen)

    def definer(self, path: RustPath, seen: tuple[object, ...] = ()) -> "Module | None":
        """The file that defines the item at a path. None for modules and for other crates."""
        name, rest = path[0], path[1:]
        if rest and (inner := self.module_at([name])):
            return inner.definer(rest, seen)
        if (self, name) in seen:
            return None
        seen = (*seen, (self, name))
        if self.imports.get(name, [name]) != [name]:
            return self.definer_of_import(self.imports[name], seen)
        if name in self.defined:
            return self
        through_globs = (self.module_at(glob) for glob in self.globs)
        return next(filter(None, (it and it.definer([name], seen) for it in through_globs)), None)

    def definer_of_import(self, path: RustPath, seen: tuple[object, ...]) -> "Module | None":
        """As `definer`, except that a name with no visible source comes from a macro call."""
        owner = self.module_at(path[:-1])
        if owner and path[-1] not in {*owner.imports, *owner.children}:
            return self.definer(path, seen) or owner
        return self.definer(path, seen)


def dependencies(root: Module) -> Graph:
    graph: Graph = {module: {} for module in root.walk()}
    for module, edges in graph.items():
        for path in module.used:
            if (target := module.definer(path)) and target is not module:
                edges.setdefault(target, "::".join(path))
    return graph


def shortest_circle(graph: Graph, start: Module) -> list[Module]:
    """The files on the shortest way from `start` back to it, or none."""
    paths, visited = deque([[start]]), set()
    while paths:
        path = paths.popleft()
        for target in graph[path[-1]]:
            if target is start:
                return path
            if target not in visited:
                visited.add(target)
                paths.append([*path, target])
    return []


def circles(graph: Graph) -> Iterator[str]:
    reported = set()
    for start in graph:
        circle = shortest_circle(graph, start)
        if circle and frozenset(circle) not in reported:
            reported.add(frozenset(circle))
            steps = list(zip(circle, [*circle[1:], start], strict=True))
            files = " -> ".join(str(module.file) for module in [*circle, start])
            yield f"circle: {files}\n  through {', '.join(graph[a][b] for a, b in steps)}"


def misordered(root: Module, graph: Graph) -> Iterator[str]:
    """Uses of a top-level module that lib.rs declares later. lib.rs itself comes last."""
    layers = enumerate(root.children.values())
    layer = {module: index for index, top in layers for module in top.walk()}
    layer[root] = len(root.children)
    for module, edges in graph.items():
        for target, name in edges.items():
            if layer[target] > layer[module]:
                yield f"order: {module.file} takes {name} from {target.file}, which comes later"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each has a lib.rs")
    parser.add_argument(
        "--ordered",
        action="store_true",
        help="also require each top-level module to use only those declared before it in lib.rs",
    )
    arguments = parser.parse_args()
    problems: list[str] = []
    for folder in arguments.folders:
        if not (folder / "lib.rs").is_file():
            parser.error(f"{folder} has no lib.rs")
        root = Module(folder / "lib.rs")
        graph = dependencies(root)
        problems += circles(graph)
        problems += misordered(root, graph) if arguments.ordered else []
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
