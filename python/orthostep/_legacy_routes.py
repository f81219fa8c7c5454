"""The routes of states that record none. Every such state was saved under this rule."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ._groups import Grouping
from ._router import Router, expert_keys, name_parts
from ._warnings import WarnOnce

_TABLES = {"embed_tokens", "tok_embeddings", "embeddings", "wte", "wpe", "lm_head"}


def legacy_route(name: str, axes: int, keys: Sequence[str], use_muon: object, strict: bool) -> str:
    if use_muon is None:
        return "matrix" if strict else _by_name(name_parts(name), axes, keys)
    if not use_muon:
        return "adamw"
    return "stack" if _by_name(name_parts(name), axes, keys) == "stack" else "matrix"


def from_legacy_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of an optimizer that was pickled whole under this rule."""
    state = dict(state)
    recipe, grouping = state["_recipe"], Grouping(state.pop("_adamw"))
    overrides, strict = recipe.router.overrides, recipe.router.strict
    saved = {
        name: legacy_route(name, it.ndim, expert_keys(group), group.get("use_muon"), strict)
        for group in state["param_groups"]
        for name, it in zip(group["param_names"], group["params"], strict=True)
    }
    recipe = replace(recipe, router=Router(overrides, strict, saved=saved))
    return state | {"_recipe": recipe, "_grouping": grouping, "_advice": WarnOnce()}


def _by_name(parts: list[str], axes: int, keys: Sequence[str]) -> str:
    if axes < 2 or _TABLES & set(parts) or parts[-2:] in (["output", "weight"], ["output"]):
        return "adamw"
    for key in filter(None, map(name_parts, keys)):
        for end in range(len(key), len(parts) + 1):
            if all(
                it in ("*", part) for it, part in zip(key, parts[end - len(key) :], strict=False)
            ):
                is_numbered = end < len(parts) and parts[end].isdecimal()
                return "stack" if axes > 2 else "matrix" if is_numbered else "adamw"
    return "matrix"
