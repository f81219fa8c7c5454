"""`to_empty` and `fully_shard` put new parameters in a model, and the groups must take them."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ._options import Group
from ._router import name_parts


class Follower:
    """Keeps neither the model nor a parameter alive. Without a model it does nothing."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = None if model is None else weakref.ref(model)
        # By name, the model's parameters that the groups were given. An entry that someone else
        # has replaced is theirs. PyTorch cannot swap a tensor that has a weak reference.
        self._ids: dict[str, int] = {}
        # Each later name of a tied weight, with its first.
        self._ties: dict[str, str] = {}
        self._replaced: set[str] = set()
        firsts: dict[Tensor, str] = {}
        for name, it in () if model is None else model.named_parameters(remove_duplicate=False):
            if firsts.setdefault(it, name) == name:
                self._ids[name] = id(it)
            else:
                self._ties[name] = firsts[it]

    def follow(self, groups: Sequence[Group]) -> bool:
        """Puts the model's new parameters in the groups, and says whether there were any.

        Between forward and backward, a sharded model shows gathered parameters that are not the
        ones to step, so a sharded one never gives way to a plain one.
        """
        if self._model is None:
            return False
        is_on_meta = any(it.is_meta for group in groups for it in group["params"])
        if not (is_on_meta or self._replaced or dist.is_initialized()):
            return False
        now, has_changed = self._parameters(), False
        for group in groups:
            named = zip(group.get("param_names", ()), group["params"], strict=False)
            for index, (name, old) in enumerate(named):
                new = now.get(_plain(name), old)
                if new is old or self._ids.get(name) != id(old):
                    continue
                was_sharded, is_sharded = isinstance(old, DTensor), isinstance(new, DTensor)
                # One that was replaced may be replaced again, as when it is tied anew.
                is_open = old.is_meta or name in self._replaced
                if is_sharded > was_sharded or (is_open and is_sharded == was_sharded):
                    group["params"][index], self._ids[name], has_changed = new, id(new), True
                    self._replaced.add(name)
        return has_changed

    def require_ties(self, groups: Sequence[Group]) -> None:
        """A weight that lost its tie is in no group, and would never train."""
        ties = {name: first for name, first in self._ties.items() if first in self._replaced}
        if not ties:
            return
        now, held = self._parameters(), {it for group in groups for it in group["params"]}
        for name, first in ties.items():
            own = now.get(_plain(name))
            if own is None or own is now.get(_plain(first)):
                continue
            if own.requires_grad and own not in held:
                raise ValueError(
                    f"parameter {name} was tied to {first} when the optimizer was built, but "
                    "to_empty or sharding has untied them, so it would not train; tie them again, "
                    "or build the optimizer afterwards"
                )

    def _parameters(self) -> dict[str, Tensor]:
        model = None if self._model is None else self._model()
        named = () if model is None else model.named_parameters(remove_duplicate=False)
        return {_plain(name): it for name, it in named}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Follower":
        """Follows the model's copy, if the same call has made one."""
        made, model = Follower(), None if self._model is None else self._model()
        if model is not None and id(model) in memo:
            made._model = weakref.ref(memo[id(model)])
            made._ids = {name: id(memo[it]) for name, it in self._ids.items() if it in memo}
            made._ties, made._replaced = dict(self._ties), set(self._replaced)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Follower, ()


def _plain(name: str) -> str:
    return ".".join(name_parts(name))
