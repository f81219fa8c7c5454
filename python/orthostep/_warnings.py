"""Warnings about choices that are allowed, but seldom do what the caller meant."""

import warnings
from collections.abc import Sequence

import torch

from ._options import NEEDS, Group
from ._router import Member
from ._tensors import unwrapped

UNNAMED = (
    "parameters without names are routed by shape, so embeddings and output heads cannot be told "
    "from hidden matrices, and go to Muon; pass the model, or model.named_parameters()"
)
_ROUNDED = (
    "{count} bfloat16 parameters, such as {name}, have no master copy, so an update below about "
    "1/256 of a weight is rounded away, and norm gains may never move; pass master_weights=True, "
    "or stochastic_rounding=True, or keep the weights in float32 and use torch.autocast"
)
_DRIFTING = (
    "with hyperball, stochastic rounding of bfloat16 weights such as {name} makes their norms "
    "grow, by about 3% in 10,000 steps; pass master_weights=True to hold them"
)
_IDLE = "{option} has no effect, as no group has {needed}"
_ZEROS = (
    "{count} parameters, such as {name}, have a matrix of zeros on this rank; hyperball keeps each "
    "matrix at its norm, so one that is all zeros never moves; initialise it otherwise, or put it "
    "in a group with hyperball=False"
)
_BETAS = "a group's betas have no effect; AdamW's are called adamw_betas"
_CYCLED = (
    "the scheduler cycles Muon's momentum, but AdamW's first beta does not follow; write to each "
    "group's adamw_betas, or give the scheduler cycle_momentum=False"
)


class WarnOnce:
    """Gives each warning once."""

    # Looking for zeros waits for the GPU, so it is done once for each of these names.
    seen_by_hyperball: frozenset[str] = frozenset()

    def __init__(self) -> None:
        self.given: set[str] = set()

    def give(self, text: str, **values: object) -> None:
        if text not in self.given:
            self.given.add(text)
            warnings.warn(text.format(**values), UserWarning, stacklevel=4)

    def check_types(self, members: Sequence[Member], groups: Sequence[Group]) -> None:
        narrow = [
            it
            for it in members
            if it.parameter.dtype == torch.bfloat16
            and it.parameter.requires_grad
            and not groups[it.group]["master_weights"]
        ]
        if rounded := [it.name for it in narrow if not groups[it.group].get("stochastic_rounding")]:
            self.give(_ROUNDED, count=len(rounded), name=rounded[-1])
        for it in narrow:
            if it.uses_muon and all(
                map(groups[it.group].get, ("hyperball", "stochastic_rounding"))
            ):
                self.give(_DRIFTING, name=it.name)

    def check_idle(self, groups: Sequence[Group]) -> None:
        for option, needed in NEEDS.items():
            if any(option in it for it in groups) and not any(it.get(needed) for it in groups):
                self.give(_IDLE.format(option=option, needed=f"{needed}=True"))
        rounding = [it for it in groups if it.get("stochastic_rounding")]
        types = {weight.dtype for it in rounding for weight in it["params"]}
        if types == {torch.float32} and all(it["momentum_dtype"] == "f32" for it in rounding):
            needed = "bfloat16 weights or momentum"
            self.give(_IDLE.format(option="stochastic_rounding", needed=needed))

    def check_zeros(self, members: Sequence[Member], groups: Sequence[Group]) -> None:
        if not any(it.get("hyperball") for it in groups):
            return
        held = (it for it in members if it.uses_muon and groups[it.group].get("hyperball"))
        new = [
            it
            for it in held
            if it.name not in self.seen_by_hyperball and it.parameter.requires_grad
        ]
        if new:
            self.seen_by_hyperball |= {it.name for it in new}
        if zeros := [it.name for it in new if _has_zero_matrix(it)]:
            self.give(_ZEROS, count=len(zeros), name=zeros[0])

    def check_betas(self, members: Sequence[Member], groups: Sequence[Group]) -> None:
        for index, group in enumerate(groups):
            if "betas" in group and tuple(group["betas"]) != tuple(group["adamw_betas"]):
                self.give(_BETAS)
            # OneCycleLR and CyclicLR leave this key in each group whose momentum they write.
            is_cycled = "max_momentum" in group and _CYCLED not in self.given
            if is_cycled and any(it.group == index and not it.uses_muon for it in members):
                self.give(_CYCLED)


def _has_zero_matrix(member: Member) -> bool:
    block = unwrapped(member.parameter).detach()
    if not block.numel():
        return False
    kind, *words = member.route.split(":")
    matrices = block if kind == "stack" else block.flatten(1)
    if set(words) - {"transposed"}:
        # Wherever the pieces lie, one of zeros leaves a row or a column of them.
        return not (matrices.any(-1).all() and matrices.any(-2).all())
    return not matrices.flatten(-2).any(-1).all()
