"""Warnings about choices that are allowed, but seldom do what the caller meant."""

import warnings
from collections.abc import Sequence

import torch

from ._options import Group
from ._router import Member

UNNAMED = (
    "parameters without names are routed by shape, so embeddings and output heads cannot be told "
    "from hidden matrices, and go to Muon; pass the model, or model.named_parameters()"
)
_ROUNDED = (
    "{count} bfloat16 parameters, such as {name}, have no master copy, so an update below about "
    "1/256 of a weight is rounded away, and norm gains may never move; pass master_weights=True, "
    "or keep the weights in float32 and use torch.autocast"
)
_BETAS = "a group's betas have no effect; AdamW's are called adamw_betas"
_CYCLED = (
    "the scheduler cycles Muon's momentum, but AdamW's first beta does not follow; write to each "
    "group's adamw_betas, or give the scheduler cycle_momentum=False"
)


class WarnOnce:
    """Gives each warning once."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def give(self, text: str, **values: object) -> None:
        if text not in self.given:
            self.given.add(text)
            warnings.warn(text.format(**values), UserWarning, stacklevel=4)

    def check_types(self, members: Sequence[Member], groups: Sequence[Group]) -> None:
        rounded = [
            it.name
            for it in members
            if it.parameter.dtype == torch.bfloat16
            and it.parameter.requires_grad
            and not groups[it.group]["master_weights"]
        ]
        if rounded:
            self.give(_ROUNDED, count=len(rounded), name=rounded[-1])

    def check_betas(self, members: Sequence[Member], groups: Sequence[Group]) -> None:
        for index, group in enumerate(groups):
            if "betas" in group and tuple(group["betas"]) != tuple(group["adamw_betas"]):
                self.give(_BETAS)
            # OneCycleLR and CyclicLR leave this key in each group whose momentum they write.
            is_cycled = "max_momentum" in group and _CYCLED not in self.given
            if is_cycled and any(it.group == index and not it.uses_muon for it in members):
                self.give(_CYCLED)
