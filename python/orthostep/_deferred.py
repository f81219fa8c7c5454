"""The "state" in the `state_dict` of an optimizer that accelerate is about to shard.

accelerate takes the `state_dict`, moves every tensor in it to the GPU and loads it back, all before
it shards the model. It looks only into dicts, lists and tuples, so it passes this mapping on
unread, and the unsharded state is never allocated. Whoever does read it finds the state there.

Other code also expects a dict, so this is used only where accelerate has turned FSDP on.
"""

import os
from collections import OrderedDict, UserDict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from torch.distributed.tensor import DTensor

from ._offloaded import register_as_dict
from ._options import Group


def awaits_accelerate(groups: Sequence[Group]) -> bool:
    """accelerate sets this variable whether its launcher or a plugin asks for FSDP."""
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() != "true":
        return False
    return not any(isinstance(it, DTensor) for group in groups for it in group["params"])


class DeferredState(UserDict[Any, Any]):
    """Made in the usual way, as tree functions do, it is a plain `UserDict`."""

    _read: Callable[[], dict[Any, Any]]

    @classmethod
    def of(cls, read: Callable[[], dict[Any, Any]]) -> "DeferredState":
        deferred = cls.__new__(cls)
        deferred._read = read
        return deferred

    @cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._read()

    def is_unread(self, read: Callable[[], dict[Any, Any]]) -> bool:
        """Whether it has yet to call this very function."""
        return "data" not in vars(self) and self._read == read

    def __copy__(self) -> "DeferredState":
        return DeferredState(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved state must open with `weights_only=True`, and without this package."""
        return OrderedDict, (), None, None, iter(self.items())


register_as_dict(DeferredState)
