"""Chooses the offloaded state that is fetched ahead of a step, and cuts it into pieces."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from ._partition import Partition
from ._slabs import Slabs
from ._tensors import TYPES

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Offloaded:
    """One parameter's offloaded state."""

    partition: Partition
    name: str
    size: int


@dataclass
class Piece:
    """Parameters whose state moves together. With the pieces end to end, it has these bytes."""

    start: int
    end: int
    names: dict[Partition, list[str]] = field(default_factory=lambda: defaultdict(list))
    sizes: list[int] = field(default_factory=list)

    def begin_fetch(self, slabs: Slabs | None) -> None:
        for partition, names in self.names.items():
            context = partition.context
            with context.in_order(), context.packing_into(slabs) if slabs else nullcontext():
                partition.engine.begin_fetch(names)

    def begin_write_back(self) -> None:
        for partition, names in self.names.items():
            with partition.context.in_order():
                partition.engine.begin_write_back(names)

    def finish_write_back(self) -> None:
        for partition, names in self.names.items():
            with partition.context.in_order():
                partition.engine.finish_write_back(names)


def offloaded_state(partitions: Sequence[Partition]) -> list[Offloaded]:
    """In the order in which it is worth fetching.

    AdamW's comes first, since a step has no products to hide its copies behind. Muon's follows in
    an order that spreads any first part evenly, so that the rest has products between its copies.
    """
    states = [(partition, own) for partition in partitions for own in partition.states]
    keys = [(own.member.uses_muon, n * _GOLDEN_RATIO % 1) for n, (_, own) in enumerate(states)]
    found = []
    for _, (partition, own) in sorted(zip(keys, states, strict=True), key=lambda it: it[0]):
        pinned = (it for it in partition.engine.state(own.name).values() if it.pinned)
        if size := sum(math.prod(it.shape) * TYPES[it.dtype].itemsize for it in pinned):
            found.append(Offloaded(partition, own.name, size))
    return found


def cut(state: Sequence[Offloaded], most_bytes: float, count: int) -> list[Piece]:
    """Takes what fits, in at most `count` pieces of about one size."""
    chosen, total = [], 0
    for it in state:
        if total + it.size <= most_bytes:
            chosen.append(it)
            total += it.size
    pieces: list[Piece] = []
    end = 0
    for it in chosen:
        if not pieces or end * count // total > pieces[-1].start * count // total:
            pieces.append(Piece(end, end))
        pieces[-1].names[it.partition].append(it.name)
        pieces[-1].sizes.append(it.size)
        pieces[-1].end = end = end + it.size
    return pieces
