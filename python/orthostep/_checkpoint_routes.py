"""Reads which routes and groups a torch.distributed.checkpoint was saved under.

Such a checkpoint is read into the tensors that the optimizer already has, so the optimizer must
take its routes first. A group's options are under `KEY.param_groups.N`, or in a flattened
checkpoint under `KEY.param_groups.NAME` for each of its parameters.
"""

import os
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from ._options import Group
from ._router import Member, Router, Source, name_parts
from ._saved_routes import FORMAT_KEY, by_saved_group, restore, routes_of

if TYPE_CHECKING:
    from torch.distributed.checkpoint.storage import StorageReader

Checkpoint: TypeAlias = "str | os.PathLike[str] | StorageReader"

_GROUP = re.compile(rf"(?:(.*?)\.)?param_groups\.(.+)\.{FORMAT_KEY}")
_OPTIONS = (FORMAT_KEY, "param_names", "use_muon")


def restore_from(
    checkpoint: Checkpoint,
    key: str | None,
    groups: list[Group],
    members: Sequence[Member],
    router: Router,
) -> tuple[list[Group], Router] | None:
    """As `restore`, but raises if the caller has put a parameter on another side than it had."""
    theirs = _saved_groups(checkpoint, key, members)
    for other, home in zip(theirs, by_saved_group(theirs, members), strict=True):
        for member, route in routes_of(other, home, groups, router.strict).items():
            is_given = member.source in (Source.OVERRIDE, Source.GROUP)
            if is_given and (route != "adamw") != member.uses_muon:
                raise ValueError(
                    f"parameter {member.name} was saved with the route {route}, but routes= or "
                    f"its group's use_muon sends it to {member.route}"
                )
    return restore(theirs, groups, members, router)


def _saved_groups(
    checkpoint: Checkpoint, key: str | None, members: Sequence[Member]
) -> list[Group]:
    """Those of the one saved optimizer that has our parameters."""
    saved = _read(checkpoint)
    found = {
        its_key: own
        for its_key, by_place in saved.items()
        if key in (None, its_key) and (own := _own_groups(by_place, members))
    }
    if not found:
        raise ValueError(
            "the checkpoint has no state of orthostep's for just this optimizer's parameters"
            + ("" if key is None else f" under {key!r}")
            + f"; it has orthostep's groups under {sorted(saved)}"
        )
    first, *others = found.values()
    if any(it != first for it in others):
        raise ValueError(
            f"the checkpoint has these parameters under each of {sorted(found)}; pick one with key="
        )
    return first


def _read(checkpoint: Checkpoint) -> dict[str, dict[str, Group]]:
    """By each optimizer's key and then by N or NAME. No tensor is read, and no other rank asked."""
    # Importing it takes long, and most programs do without.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.storage import StorageReader

    reader = checkpoint if isinstance(checkpoint, StorageReader) else FileSystemReader(checkpoint)
    stored = reader.read_metadata().state_dict_metadata
    places = {
        path: (match[1] or "", match[2], option)
        for match in filter(None, map(_GROUP.fullmatch, stored))
        for option in _OPTIONS
        if (path := match[0].removesuffix(FORMAT_KEY) + option) in stored
    }
    values: dict[str, Any] = dict.fromkeys(places)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load(values, storage_reader=reader, no_dist=True)
    saved: dict[str, dict[str, Group]] = {}
    for path, (key, place, option) in places.items():
        saved.setdefault(key, {}).setdefault(place, {})[option] = values[path]
    return saved


def _own_groups(by_place: dict[str, Group], members: Sequence[Member]) -> list[Group]:
    """In order. Empty unless some of these groups have just our parameters between them."""
    is_flattened = not all(place.isdecimal() for place in by_place)
    if is_flattened:
        distinct = list({tuple(it["param_names"]): it for it in by_place.values()}.values())
    else:
        distinct = [by_place[place] for place in sorted(by_place, key=int)]
    every = [it | {"params": list(range(len(it["param_names"])))} for it in distinct]
    # Several optimizers, such as those of pipeline stages, may have been saved as one.
    names = {tuple(name_parts(it.name)) for it in members}
    ours = [it for it in every if names & {tuple(name_parts(name)) for name in it["param_names"]}]
    for theirs in (every, ours):
        if homes := by_saved_group(theirs, members):
            pairs = list(zip(theirs, homes, strict=True))
            return [it for it, _ in (sorted(pairs, key=_position) if is_flattened else pairs)]
    return []


def _position(saved: tuple[Group, Sequence[Member]]) -> tuple[float, bool]:
    """A flattened checkpoint does not order its groups, but a scheduler's state counts on it."""
    other, home = saved
    is_adamw = other.get("use_muon") is False
    stayed = (it.group for it in home if other.get("use_muon") in (None, it.uses_muon))
    return min(stayed, default=float("inf") if is_adamw else 0), is_adamw
