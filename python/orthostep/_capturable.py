"""Steps that the host does not wait for, and what keeps one from being captured in a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native
from ._options import NAMES, Group
from ._tensors import borrow


class DeviceNumbers:
    """The numbers that a capturable engine keeps on its device."""

    @torch.inference_mode(False)
    def __init__(self, engine: _native.Engine, device: torch.device) -> None:
        rates, self.logits, status = (borrow(it, device) for it in engine.device_numbers())
        self.rates, self.grad_norm = rates.view(torch.float64).split(1), status[0]
        self.device = device

    def has_rate_of(self, group: Group) -> bool:
        """Whether the engine reads the group's rate on the device."""
        rate = group["lr"]
        return isinstance(rate, Tensor) and rate.device == self.device and rate.shape in ((), (1,))

    def take_rates(self, groups: Sequence[Group]) -> list[bool]:
        """Says which of the engine's groups have such a rate. A graph repeats these copies."""
        taken = [self.has_rate_of(group) for group in groups]
        for target, group, is_taken in zip(self.rates, groups, taken, strict=True):
            if is_taken:
                target.copy_(group["lr"])
        return taken

    def require_replayable(self, index: int, group: Group) -> None:
        """A graph keeps each number that it was captured with, so none may be meant to change."""
        if "initial_lr" in group and not self.has_rate_of(group):
            raise refusal(
                f"the scheduler of group {index}",
                f"give the optimizer lr as a tensor on {self.device}",
            )
        if "max_momentum" in group:
            raise refusal(f"the cycled momentum of group {index}", "pass cycle_momentum=False")
        for name in NAMES - {"lr"}:
            if isinstance(group.get(name), Tensor):
                raise refusal(f"the tensor {name} of group {index}", "only lr can be a tensor")


def refusal(what: str, remedy: str) -> RuntimeError:
    return RuntimeError(f"{what} cannot be captured in a CUDA graph; {remedy}")
