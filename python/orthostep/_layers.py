"""Finds a model's layers, and tells when each begins and ends, in forward and in backward."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists, or else its children, or else the model itself."""
    listed = list(dict.fromkeys(_listed(model)))
    return listed or list(filter(_has_weights, model.children())) or [model]


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    children = list(filter(_has_weights, module.children()))
    for child in children:
        if isinstance(module, _LISTS) and len(children) > 1 and not isinstance(child, _LISTS):
            yield child
        else:
            yield from _listed(child)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_recomputing() -> bool:
    """Whether a forward that runs now is part of a backward, as under activation checkpointing."""
    return bool(torch._C._current_graph_task_id() != -1)


def hook_gradient(output: object, hook: Callable[..., None]) -> None:
    """Has the hook called when backward reaches this output of a layer."""
    for leaf in _pytree.tree_leaves(output):
        # A leaf would keep its hook for good.
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(hook)
            return


class Hook:
    """Calls a method, unless its object is gone or torch.compile is tracing.

    In a copy of the model, such as an average of its weights, it does nothing.
    """

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self.method = None if method is None else weakref.WeakMethod(method)

    def __call__(self, *arguments: object) -> None:
        if torch.compiler.is_compiling() or self.method is None:
            return
        if (method := self.method()) is not None:
            method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()
