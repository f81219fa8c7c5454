"""A parameter's entry in `optimizer.state`, when its state is offloaded.

Frameworks move an optimizer's state to the GPU without asking. Lightning assigns each moved tensor
to its entry, and accelerate builds a new entry of the same type from them. These entries take such
tensors straight back to the host, so only one parameter's state is on the GPU at a time.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from ._state import MASTER, STEP, Entry
from ._tensors import local


class OffloadedEntry(dict[str, Any]):
    """For `offload="all"`."""

    resident_keys: tuple[str, ...] = (STEP,)

    def __init__(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        for key, value in dict(items).items():
            self[key] = value

    def __setitem__(self, key: str, value: object) -> None:
        old = self.get(key)
        is_resident = key in self.resident_keys or (isinstance(old, Tensor) and old.is_cuda)
        if isinstance(value, Tensor) and value.is_cuda and not is_resident:
            if isinstance(old, Tensor) and _kind(old) == _kind(value):
                # A new tensor would double the state on the host until the next step.
                local(old).copy_(local(value).detach())
                return
            value = value.to("cpu")
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved state must open with `weights_only=True`, and without this package."""
        return OrderedDict, (), None, None, iter(self.items())


class ResidentMasterEntry(OffloadedEntry):
    """For `offload="state"`."""

    resident_keys = (STEP, MASTER)


ENTRY_TYPES: dict[str, type[Entry]] = {
    "none": dict,
    "state": ResidentMasterEntry,
    "all": OffloadedEntry,
}


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, local(tensor).shape, getattr(tensor, "placements", None)


def register_as_dict(mapping_type: type) -> None:
    """PyTorch's tree functions know containers by their exact type."""
    _pytree.register_pytree_node(
        mapping_type,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


register_as_dict(OffloadedEntry)
register_as_dict(ResidentMasterEntry)
