"""A state records its routes, and resumes with them even if the rules have changed since.

The record shares a key with the format's version. A key of its own would be missing from older
checkpoints, and torch.distributed.checkpoint refuses to load those into a state that has it.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ._groups import with_parameters
from ._legacy_routes import legacy_route
from ._options import Group, rules_of
from ._router import Member, Router, Source, expert_keys, name_parts

# Each of our groups has this key. Its value is the version of the state's format, or a string of
# that and then a route for each of the group's param_names. If the group has any of the other
# rules, they come last, since torch.distributed.checkpoint reads only the keys it is asked for.
FORMAT_KEY, FORMAT = "orthostep_format", 1
_RULES_MARK = " rules="


def record(groups: Sequence[Group], members: Sequence[Member]) -> None:
    for group, own in zip(groups, _by_group(groups, members), strict=True):
        group[FORMAT_KEY] = " ".join([str(FORMAT), *(it.route for it in own)])
        if rules := rules_of(group):
            group[FORMAT_KEY] += _RULES_MARK + json.dumps(rules)


def recorded_rules(group: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(str(group.get(FORMAT_KEY)).partition(_RULES_MARK)[2] or "{}"))


def recorded(group: Mapping[str, Any]) -> list[str]:
    version, _, routes = str(group[FORMAT_KEY]).partition(_RULES_MARK)[0].partition(" ")
    if version != str(FORMAT):
        raise ValueError(f"the state has format {version}; update orthostep")
    return routes.split()


def restore(
    theirs: Sequence[Group], groups: list[Group], members: Sequence[Member], router: Router
) -> tuple[list[Group], Router] | None:
    """The groups and the router under which a state goes on as it was saved.

    None if the optimizer's own will do, or if the state differs in more than the rules explain.
    """
    if not all({FORMAT_KEY, "param_names", "params"} <= other.keys() for other in theirs):
        return None
    own = _by_group(groups, members)
    homes = by_saved_group(theirs, members) or own
    if [len(it) for it in homes] != [len(other["params"]) for other in theirs]:
        return None
    routes: dict[Member, str] = {}
    for other, home in zip(theirs, homes, strict=True):
        routes |= routes_of(other, home, groups, router.strict)
    kept = {
        it: route
        for it, route in routes.items()
        if route != it.route and it.source is not Source.OVERRIDE
    }
    crossing = {it for it, route in kept.items() if (route != "adamw") != it.uses_muon}
    if any(it.source is Source.GROUP for it in crossing):
        return None
    rerouted = replace(router, saved={**router.saved, **{it.name: to for it, to in kept.items()}})
    is_alike = [set(it) for it in homes if it] == [set(it) for it in own if it]
    if not crossing and not (is_alike and len(homes) > len(own)):
        return (groups, rerouted) if kept and is_alike else None
    made = []
    for other, home in zip(theirs, homes, strict=True):
        stayed = [it for it in home if it not in crossing] or home or members
        base = dict(groups[stayed[0].group if stayed else 0])
        base.pop("use_muon", None)
        base |= {"use_muon": other["use_muon"]} if "use_muon" in other else {}
        made.append(with_parameters(base, [(it.name, it.parameter) for it in home]))
    return made, rerouted


def _by_group(groups: Sequence[Group], members: Sequence[Member]) -> list[list[Member]]:
    own: list[list[Member]] = [[] for _ in groups]
    for member in members:
        own[member.group].append(member)
    return own


def by_saved_group(theirs: Sequence[Group], members: Sequence[Member]) -> list[list[Member]]:
    """Empty unless the state has just our parameters, by name."""
    # torch.distributed.checkpoint has names in the keys' place, and these say where state went.
    names = [
        it["params"] if all(isinstance(key, str) for key in it["params"]) else it["param_names"]
        for it in theirs
    ]
    saved = _unwrapped([name for group in names for name in group])
    by_name = dict(zip(_unwrapped([it.name for it in members]), members, strict=True))
    if len(by_name) != len(members) or sorted(saved) != sorted(by_name):
        return []
    found = (by_name[name] for name in saved)
    return [[next(found) for _ in group] for group in names]


def _unwrapped(names: Sequence[str]) -> list[str]:
    """Without the parts that all start with, as under DistributedDataParallel."""
    parts = [name_parts(name) for name in names]
    shared = len(os.path.commonprefix(parts))
    return [".".join(it[shared:]) for it in parts]


def routes_of(
    other: Group, home: Sequence[Member], groups: Sequence[Group], strict: bool
) -> dict[Member, str]:
    """The routes that a saved group gave its members."""
    routes, names, use_muon = recorded(other), other["param_names"], other.get("use_muon")
    if not routes:
        keys = (expert_keys(groups[it.group]) for it in home)
        return {
            it: legacy_route(it.name, it.parameter.ndim, its_keys, use_muon, strict)
            for it, its_keys in zip(home, keys, strict=True)
        }
    if len(routes) != len(names):
        # The caller has edited the group, so the record no longer says which route is whose.
        return {}
    by_name = dict(zip(names, routes, strict=True))
    found = {it: by_name[it.name] for it in home if it.name in by_name}
    return found if found or len(home) != len(routes) else dict(zip(home, routes, strict=True))
