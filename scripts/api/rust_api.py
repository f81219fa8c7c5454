"""The public items of the three crates, by public path, from rustdoc's JSON."""

import json
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from facts import Api, requires

Json = Any

CRATES = ["orthostep", "orthostep_oracle", "orthostep_reports"]
# The API must not need the `cli` feature.
DOCUMENT = "cargo doc --locked --quiet --no-deps --workspace --no-default-features"
# Stable rustdoc writes JSON only with this variable. Cargo would rebuild everything if it saw it.
RUSTDOC = '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n'
UNSTABLE_TRAITS = {"Freeze", "UnsafeUnpin", "StructuralPartialEq", "TrivialClone"}


def listed(parts: Iterable[str], start: str, end: str = "") -> str:
    """The parts between brackets, or nothing if there are none."""
    text = ", ".join(parts)
    return text and f"{start}{text}{end}"


class Crate:
    def __init__(self, document: Json, released: set[str]) -> None:
        self.index, self.origins = document["index"], document["paths"]
        self.paths: dict[int, list[str]] = defaultdict(list)
        root = self.item(document["root"])
        self.collect(root, root["name"])
        # An item with several paths goes by a released one, so that a new path changes no fact.
        for paths in self.paths.values():
            paths.sort(key=lambda path: (path not in released, len(path), path))
        self.self_type = "Self"

    def item(self, number: int) -> Json:
        return self.index[str(number)]

    def collect(self, module: Json, prefix: str) -> None:
        """Finds each path by which a user can name an item."""
        for item in map(self.item, module["inner"]["module"]["items"]):
            name, use = item["name"], item["inner"].get("use")
            if use and str(use["id"]) not in self.index:
                self.paths[use["id"]].append(f"{prefix}::{use['name']}")
                continue
            if use:
                name, item = use["name"], self.item(use["id"])
            path = prefix if use and use["is_glob"] else f"{prefix}::{name}"
            if "module" in item["inner"]:
                self.collect(item, path)
            elif name:
                self.paths[item["id"]].append(path)

    def facts(self) -> Iterator[str]:
        for number, paths in self.paths.items():
            for path in paths:
                yield f"{path} is exported"
            if str(number) in self.index:
                yield from self.item_facts(paths[0], self.item(number))

    def item_facts(self, path: str, item: Json) -> Iterator[str]:
        ((kind, inner),) = item["inner"].items()
        match kind:
            case "function":
                qualifiers = "".join(
                    f"{it} " for it in ("unsafe", "async") if inner["header"][f"is_{it}"]
                )
                signature = self.generic(inner, self.signature(inner["sig"]))
                yield f"{path}: {qualifiers}fn{signature}"
                if inner["header"]["is_const"]:
                    yield f"{path} is const"
            case "constant" | "assoc_const" | "static":
                yield f"{path}: {kind} {self.type(inner['type'])}"
            case "type_alias":
                yield f"{path}: type{self.generic(inner)} = {self.type(inner['type'])}"
            case "assoc_type":
                yield f"{path}: type {self.bounds(inner['bounds'])}{self.type(inner['type'])}"
            case "struct_field":
                yield f"{path}: field {self.type(inner)}"
            case "variant":
                yield from self.field_facts(path, item, inner["kind"])
            case "struct" | "enum":
                yield f"{path}: {kind}{self.generic(inner)}"
                if kind == "struct":
                    yield from self.field_facts(path, item, inner["kind"])
                else:
                    yield from self.variant_facts(path, item, inner)
                yield from self.impl_facts(path, inner["impls"])
            case "trait":
                yield from self.trait_facts(path, inner)
            case _:
                yield f"{path}: {kind}"

    def member_facts(self, path: str, members: Iterable[Json]) -> Iterator[str]:
        for member in members:
            yield from self.item_facts(f"{path}::{member['name']}", member)

    def field_facts(self, path: str, item: Json, kind: Json) -> Iterator[str]:
        numbers: list[int | None] = []
        form, has_private = "unit", False
        match kind:
            case {"tuple": numbers}:
                form, has_private = "tuple", None in numbers
            case {"plain": named} | {"struct": named}:
                form, numbers, has_private = "braces", named["fields"], named["has_stripped_fields"]
        fields = [self.item(number) for number in numbers if number is not None]
        yield from self.member_facts(path, fields)
        if not has_private and "non_exhaustive" not in item["attrs"]:
            names = sorted(field["name"] for field in fields)
            yield f"{path} is built as {form}{listed(names, ' from exactly: ')}"

    def variant_facts(self, path: str, item: Json, inner: Json) -> Iterator[str]:
        variants = [self.item(number) for number in inner["variants"]]
        yield from (f"{path}::{variant['name']}: variant" for variant in variants)
        yield from self.member_facts(path, variants)
        if "non_exhaustive" not in item["attrs"] and not inner["has_stripped_variants"]:
            names = sorted(variant["name"] for variant in variants)
            yield f"{path} is matched by exactly: {', '.join(names)}"
        # Users can cast such an enum with `as`, and see its order.
        if all(variant["inner"]["variant"]["kind"] == "plain" for variant in variants):
            value = -1
            for variant in variants:
                given = variant["inner"]["variant"]["discriminant"]
                value = int(given["value"]) if given else value + 1
                yield f"{path}::{variant['name']} casts to {value}"

    def trait_facts(self, path: str, inner: Json) -> Iterator[str]:
        members = [self.item(number) for number in inner["items"]]
        unsafe = "unsafe " if inner["is_unsafe"] else ""
        yield f"{path}: {unsafe}trait{self.generic(inner)} [{self.bounds(inner['bounds'])}]"
        yield from self.member_facts(path, members)
        if inner["is_dyn_compatible"]:
            yield f"{path} is dyn compatible"

        def has_default(member: Json) -> bool:
            ((kind, it),) = member["inner"].items()
            return bool(it[{"function": "has_body", "assoc_const": "value"}.get(kind, "type")])

        yield requires(path, (it["name"] for it in members if not has_default(it)))

    def impl_facts(self, path: str, numbers: list[int]) -> Iterator[str]:
        """Methods, and traits with the auto traits among them. Blanket ones follow from those."""
        for block in (self.item(number)["inner"]["impl"] for number in numbers):
            if block["blanket_impl"] or block["is_negative"]:
                continue
            self.self_type = self.type(block["for"])
            members = [self.item(number) for number in block["items"]]
            if not block["trait"]:
                yield from self.member_facts(path, members)
            elif (trait := self.path(block["trait"])) not in UNSTABLE_TRAITS | {"Drop"}:
                header = self.generic(block, f" {trait} for {self.self_type}")
                yield f"{path}: impl{header}"
                yield from self.member_facts(
                    f"{path} as {trait}", (it for it in members if "assoc_type" in it["inner"])
                )
            self.self_type = "Self"

    def path(self, path: Json) -> str:
        """A type's or trait's name, without the private modules that define it."""
        if path["id"] in self.paths:
            name = self.paths[path["id"]][0]
        else:
            origin = self.origins.get(str(path["id"]), {"path": ["std", *path["path"].split("::")]})
            crate, *_, name = origin["path"]
            name = name if crate in ("std", "core", "alloc") else f"{crate}::{name}"
        match path["args"]:
            case {"parenthesized": signature}:
                inputs = [["", it] for it in signature["inputs"]]
                return name + self.signature(signature | {"inputs": inputs})
            case {"angle_bracketed": {"args": arguments, "constraints": constraints}}:
                parts = [self.type(it) for it in arguments if it != {"lifetime": "'_"}]
                parts += [f"{it['name']} = {self.type(it['binding'])}" for it in constraints]
                return name + listed(parts, "<", ">")
        return name

    def type(self, node: Json) -> str:
        match node:
            case None:
                return ""
            case {"generic": "Self"}:
                return self.self_type
            case (
                {"generic": name}
                | {"primitive": name}
                | {"lifetime": name}
                | {"const": {"expr": name}}
            ):
                return str(name)
            case {"resolved_path": path}:
                return self.path(path)
            case {"tuple": parts}:
                return f"({', '.join(map(self.type, parts))})"
            case {"slice": element}:
                return f"[{self.type(element)}]"
            case {"array": array}:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case {"borrowed_ref": it}:
                lifetime = f"{it['lifetime']} " if it["lifetime"] not in (None, "'_") else ""
                return f"&{lifetime}{'mut ' * it['is_mutable']}{self.type(it['type'])}"
            case {"raw_pointer": it}:
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.type(it['type'])}"
            case {"impl_trait": bounds} | {"constraint": bounds}:
                return f"impl {self.bounds(bounds)}"
            case {"dyn_trait": it}:
                traits = sorted(self.path(bound["trait"]) for bound in it["traits"])
                return f"dyn {' + '.join(traits + [it['lifetime']] * bool(it['lifetime']))}"
            case {"function_pointer": it}:
                return f"fn{self.signature(it['sig'])}"
            case {"qualified_path": it}:
                return f"{self.type(it['self_type'])}::{it['name']}"
            case {"type": inner} | {"equality": inner}:
                return self.type(inner)
        raise ValueError(f"rustdoc wrote a type that this script cannot read: {node}")

    def signature(self, signature: Json) -> str:
        inputs = (
            ("self: " if name == "self" else "") + self.type(it) for name, it in signature["inputs"]
        )
        return f"({', '.join(inputs)}){listed([self.type(signature['output'])], ' -> ')}"

    def bounds(self, bounds: list[Json]) -> str:
        def bound(it: Json) -> str:
            if trait := it.get("trait_bound"):
                return ("?" if trait["modifier"] == "maybe" else "") + self.path(trait["trait"])
            return str(it.get("outlives", "use<..>"))

        return " + ".join(sorted(map(bound, bounds)))

    def generic(self, inner: Json, middle: str = "") -> str:
        """An item's generic parameters, then `middle`, and then its `where` clause."""
        return self.parameters(inner["generics"]) + middle + self.where(inner["generics"])

    def parameters(self, generics: Json) -> str:
        parts = []
        for parameter in generics["params"]:
            it = parameter["kind"].get("type", {})
            # `impl Trait` in an argument is listed here too.
            if not it.get("is_synthetic"):
                bounds = listed([self.bounds(it.get("bounds", []))], ": ")
                parts.append(
                    parameter["name"] + bounds + listed([self.type(it.get("default"))], " = ")
                )
        return listed(parts, "<", ">")

    def where(self, generics: Json) -> str:
        predicates = filter(
            None, (it.get("bound_predicate") for it in generics["where_predicates"])
        )
        parts = (f"{self.type(it['type'])}: {self.bounds(it['bounds'])}" for it in predicates)
        return listed(sorted(parts), " where ")


class RustApi(Api):
    def __init__(self, root: Path) -> None:
        self.root = root

    def facts(self, released: list[str]) -> set[str]:
        target = self.root / os.environ.get("CARGO_TARGET_DIR", "target")
        rustdoc = target / "rustdoc-json"
        target.mkdir(exist_ok=True)
        rustdoc.write_text(RUSTDOC)
        rustdoc.chmod(0o755)
        variables = {
            "RUSTDOC": str(rustdoc),
            "RUSTDOCFLAGS": "-Z unstable-options --output-format json",
        }
        # Cargo does not track the JSON files, and would keep one made with other features.
        subprocess.run(["cargo", "clean", "--quiet", "--doc"], cwd=self.root, check=True)
        subprocess.run(DOCUMENT.split(), cwd=self.root, env=os.environ | variables, check=True)
        paths = {path for fact in released for path in re.findall(r"^(\S+): ", fact)}
        facts: set[str] = set()
        for crate in CRATES:
            document = json.loads((target / "doc" / f"{crate}.json").read_bytes())
            facts.update(Crate(document, paths).facts())
        return facts
