"""Packs fetched state into the blocks that activations have left in PyTorch's cache.

PyTorch gives each allocation the smallest free block that fits. State that took small blocks would
push the next forward's small activations into larger ones, and those in turn into the logits', and
then the logits would need new memory. A slab takes one whole block of the size that has the most
free bytes, so every other allocation finds the block that it had before.
"""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

# An address, and the object that keeps its memory.
Allocation = tuple[int, object]

# As PyTorch aligns its own blocks.
_ALIGNMENT_BYTES = 512


@dataclass
class _Slab:
    """It is freed when the last of its parts is."""

    address: int
    owner: object
    used_bytes: int = 0


class Slabs:
    """Cuts small allocations, called parts, out of blocks of this size, called slabs."""

    def __init__(self, size: int) -> None:
        self.size = size
        # The slabs that may still take parts: the newest two, unless they have been freed.
        self._open: deque[weakref.ref[_Slab]] = deque(maxlen=2)

    def held_for(self, sizes: Iterable[int]) -> int:
        """What parts of these sizes would take, by a dry run."""
        trial, taken = Slabs(self.size), []

        def pretend(size: int) -> Allocation:
            taken.append(size)
            return 0, None

        # A slab stays open only while a part of it is kept.
        _parts = [trial.allocate(size, pretend) for size in sizes]
        return sum(taken)

    def allocate(self, size: int, from_cache: Callable[[int], Allocation]) -> Allocation:
        size += -size % _ALIGNMENT_BYTES
        if size > self.size:
            return from_cache(size)
        alive = filter(None, (it() for it in self._open))
        slab = next((it for it in alive if it.used_bytes + size <= self.size), None)
        if slab is None:
            slab = _Slab(*from_cache(self.size))
            self._open.append(weakref.ref(slab))
        slab.used_bytes += size
        return slab.address + slab.used_bytes - size, slab


def slabs_for(stream: torch.cuda.Stream | None, layers: int) -> Slabs | None:
    """Call it between a backward and a forward. None unless each layer has left a block."""
    if stream is None or torch.cuda.get_allocator_backend() != "native":
        return None
    counts = Counter(
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if (segment["device"], segment["stream"]) == (stream.device.index, stream.cuda_stream)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    )
    sizes = [size for size, count in counts.items() if count >= layers]
    return Slabs(max(sizes, key=lambda size: size * counts[size])) if sizes else None
