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
    config, grouping = state.pop("_recipe"), Grouping(state.pop("_adamw"))
    overrides, strict = config.router.overrides, config.router.strict
    saved = {
        name: legacy_route(name, it.ndim, expert_keys(group), group.get("use_muon"), strict)
        for group in state["param_groups"]
        for name, it in zip(group["param_names"], group["params"], strict=True)
    }
    config = replace(config, router=Router(overrides, strict, saved=saved))
    del state["_engines"]
    own = {"_config": config, "_grouping": grouping, "_warnings": WarnOnce()}
    return state | own | {"_is_pending": False, "skipped_steps": 0}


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
