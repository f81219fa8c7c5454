"""Packing fetched state into whole blocks of PyTorch's cache."""

import itertools
import weakref

import pytest

from orthostep._slabs import Slabs

SIZE = 8192


class Cache:
    """Hands out addresses that never repeat, and knows which are still held."""

    class Block:
        pass

    def __init__(self):
        self.end, self.held = 0, weakref.WeakKeyDictionary()

    def __call__(self, size):
        block, self.end = self.Block(), self.end + size
        self.held[block] = size
        return self.end - size, block


@pytest.mark.parametrize(
    ("sizes", "blocks"),
    [
        ([4096, 2048, 2048], [SIZE]),
        ([5000, 5000, 3000, 3000], [SIZE, SIZE]),
        ([1] * 17, [SIZE, SIZE]),
        ([100, 3 * SIZE, 100], [SIZE, 3 * SIZE]),
    ],
)
def test_parts_share_whole_blocks_without_overlapping(sizes, blocks):
    slabs, cache = Slabs(SIZE), Cache()
    parts = [slabs.allocate(size, cache) for size in sizes]
    assert list(cache.held.values()) == blocks
    assert slabs.held_for(sizes) == sum(blocks)
    runs = sorted(
        (address, address + size) for (address, _), size in zip(parts, sizes, strict=True)
    )
    assert all(start % 512 == 0 for start, _ in runs) and runs[-1][1] <= cache.end
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(runs))


def test_a_slab_is_freed_with_its_last_part():
    slabs, cache = Slabs(SIZE), Cache()
    parts = [slabs.allocate(1024, cache) for _ in range(2)]
    parts.pop(0)
    assert len(cache.held) == 1
    parts.pop(0)
    assert not cache.held and slabs.allocate(1024, cache)[0] == SIZE
