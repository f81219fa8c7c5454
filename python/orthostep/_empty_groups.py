"""Lets an optimizer with an empty group resume from a flattened distributed checkpoint.

Such a checkpoint keeps a group's options under its parameters' names, so it has none for an empty
group. PyTorch's reader indexes each group's first parameter, and offers no hook before it does.
So that one function is shown only the groups that have parameters, and the load adds the others.
"""

import inspect
from collections.abc import Sequence
from operator import itemgetter

from ._options import Group

_READER = "torch.distributed.checkpoint.state_dict", "_unflatten_optim_state_dict"
# Enough frames to see past the properties of an optimizer's wrappers.
_DEPTH = 6


def as_the_caller_needs(groups: list[Group]) -> list[Group]:
    if all(map(itemgetter("params"), groups)):
        return groups
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if frame is None:
            break
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _READER:
            return [it for it in groups if it["params"]]
        frame = frame.f_back
    return groups


def with_empty_groups(theirs: Sequence[Group], groups: Sequence[Group]) -> Sequence[Group]:
    """The saved groups, and our empty ones if those are all that they lack."""
    sizes = [len(it["params"]) for it in groups if it["params"]]
    if [len(it["params"]) for it in theirs] != sizes:
        return theirs
    saved = iter(theirs)
    return [next(saved) if it["params"] else it for it in groups]
