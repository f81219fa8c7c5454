"""Takes in a saved state, with new engines if its routes are not those of the optimizer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from . import _loading, _saved_routes
from ._deferred import DeferredState
from ._empty_groups import with_empty_groups
from ._engines import Engines, State
from ._lifecycle import Lifecycle
from ._options import Group
from ._ranks import Sharding


def restore(
    lifecycle: Lifecycle,
    own: list[Group],
    saved: Mapping[str, Any],
    read_own: Callable[[], dict[Any, Any]],
) -> None:
    """The work of `load_state_dict`. `own` is the optimizer's list of groups, changed in place.

    `read_own` identifies a `DeferredState` that this optimizer gave out and nobody has read yet.
    Loading that back needs no state to be allocated.
    """
    lifecycle.read_back()
    theirs = with_empty_groups(_loading.saved_groups(saved), own)
    saved = {**saved, "param_groups": theirs}
    config, members = lifecycle.config, lifecycle.members(own)
    restored = _saved_routes.restore(theirs, own, members, config.router)
    groups, router = restored or (own, config.router)
    config, entries = replace(config, router=router), saved["state"]
    is_own = isinstance(entries, DeferredState) and entries.is_unread(read_own)
    options_only = lifecycle.is_blank and (is_own or not entries)
    rebuilds = restored is not None
    if options_only and lifecycle.engines is None:
        rebuilds = False
    elif config.guard_group is not None and members:
        # Building is collective, so if one pipeline stage must, all do.
        votes = torch.tensor([int(rebuilds)], device=members[0].parameter.device)
        rebuilds = bool(Sharding.over(config.guard_group).all_reduce_max(votes))
    if options_only and not rebuilds:
        changes = _loading.option_changes(theirs, groups)
        _loading.change_options(groups, changes, keeps_rates=config.settings.capturable)
        lifecycle.config, own[:] = config, groups
        return
    if rebuilds:
        state: State = {}
        lifecycle.synchronize()
        engines = Engines(config, groups, state, lifecycle.promised)
        _loading.load(saved, engines, groups, state)
        lifecycle.config, own[:] = config, groups
        lifecycle.adopt(engines, groups)
        lifecycle.state.clear()
        lifecycle.state.update(state)
    else:
        _loading.load(saved, lifecycle.current(groups), groups, lifecycle.state)
    lifecycle.has_history = True
