"""Decides how much offloaded state is fetched ahead of a step, and when each piece of it moves.

Activations are at their peak when forward ends, and the state is needed only when backward does.
So it comes back into their memory while they shrink, and leaves while they grow. One step is
watched first, to learn the number of layers, the peak and the time that the passes take.

Pieces leave in the opposite order to that in which they came. Each then frees the blocks of a layer
before that layer needs them again, and PyTorch's allocator has no need to reserve more.
"""

import itertools
import math
from collections import deque

import torch

from ._engines import Engines
from ._lifecycle import Lifecycle
from ._meters import PROBE_BYTES, LayerTimer, PeakMeter
from ._pieces import Piece, cut, offloaded_state
from ._slabs import Slabs, slabs_for

# A step whose state is all fetched takes up to a quarter as much again for its scratch.
_WITH_SCRATCH = 1.25
# Without slabs, pieces leave sooner still, by this share of the layers. Activations do not take
# exactly the same blocks in each step, and one that finds none may split a much larger block.
_LEAD = 1 / 8
# Copies are planned for this share of the link's measured rate. One that ends late makes the GPU
# wait, whereas bytes that are left to the step are copied while it computes.
_LINK_SHARE = 7 / 8
# How many layers' worth of write-backs is in flight. With more, any copy of the model's own to the
# host would wait long behind them.
_LAYERS_AHEAD = 2
# Other pieces need another plan, so they are cut anew only after a change of this share.
_NOTABLE_CHANGE = 0.15
_PEAK = "more would raise the peak"


class Pacer:
    """It holds for one set of engines, under one offload mode."""

    def __init__(self, engines: Engines, layer_count: int, budget_bytes: int | None) -> None:
        self.engines, self.mode, self.budget_bytes = engines, engines.offload, budget_bytes
        self.device = device = engines.partitions[0].context.device
        everything = offloaded_state(engines.partitions)
        self.state = [it for it in everything if it.partition.context.device == device]
        self.total_bytes = sum(it.size for it in everything)
        self.memory = PeakMeter(device)
        self.forward, self.backward = (LayerTimer(device, layer_count) for _ in range(2))

        self.pieces: list[Piece] = []
        self.cut_for = 0.0
        # What the pieces are packed into, if there is room for that.
        self.slabs: Slabs | None = None
        # Of the last pieces, what the step writes back itself.
        self.early_bytes = 0
        # The last step's layers, and the times that its backward passes reached one.
        self.layer_count = self.expected_visits = 0
        # What the last step found fetched, what kept it from more, and what will keep the next.
        self.hidden_bytes, self.limit = 0, ""
        self.next_limit = "it was watched, to learn the peak"

        # Each piece goes through these in turn.
        self.to_fetch: deque[Piece] = deque()
        self.fetched: list[Piece] = []
        self.leaving: deque[Piece] = deque()
        # Since the last step.
        self.layers_seen: set[int] = set()
        self.visits = 0
        # In this forward: the layers that have begun, and the fetched bytes that it began with.
        self.position = self.bytes_at_first = 0
        self.room_at_step = 0.0

    def is_for(self, lifecycle: Lifecycle) -> bool:
        engines = self.engines
        return lifecycle.engines is engines and engines.offload == self.mode and engines.close.alive

    def before_layer(self, layer: int, is_training: bool) -> None:
        self.layers_seen.add(layer)
        before = self.memory.others
        self.memory.sample(self.engines.fetched_bytes(), is_training)
        if not self.position:
            self.bytes_at_first, before = (
                self.fetched[-1].end if self.fetched else 0,
                self.memory.others,
            )
        # This layer will probably take as much as the last one did.
        room = self.memory.room() - (self.memory.others - before)
        layers, total = self._layers_to_leave(), self.bytes_at_first
        kept = total * (layers - self.position) / max(self.layer_count - 1, 1)
        unmoved = (total - self.early_bytes) * (1 - (self.position + _LAYERS_AHEAD) / layers)
        self._write_back(min(kept, room) if self.budget_bytes is None else kept, unmoved)
        self.position += 1
        self.forward.begin_layer()

    def after_layer(self) -> None:
        self.forward.end_layer()
        if self.position >= self.layer_count:
            self._write_back(0, 0)

    def after_model(self, is_training: bool) -> None:
        self.memory.sample(self.engines.fetched_bytes(), is_training)
        self._end_forward()

    def in_backward(self) -> None:
        """Only the last backward before a step fetches, if there are as many as before."""
        self._end_forward()
        self.backward.end_layer()
        self.backward.begin_layer()
        self.memory.sample_in_backward(self.engines.fetched_bytes())
        self.visits += 1
        # The last layer's backward comes first, and has no room yet.
        window = max(min(self.layer_count, self.expected_visits) - 1, 1)
        share = (self.visits - (self.expected_visits - window)) / window
        while self.to_fetch and (piece := self.to_fetch[0]).start < share * self.pieces[-1].end:
            room = self.memory.room_in_backward()
            if self.budget_bytes is None and piece.end > room:
                return
            can_pack = self.slabs and piece.start + self.slabs.held_for(piece.sizes) <= room
            try:
                piece.begin_fetch(self.slabs if can_pack else None)
            except (torch.OutOfMemoryError, MemoryError):
                piece.finish_write_back()
                self.to_fetch.clear()
                self.next_limit = "there was no memory for more"
                return
            self.fetched.append(self.to_fetch.popleft())

    def before_step(self) -> None:
        self._end_forward()
        self.backward.end_layer()
        self.memory.sample(self.engines.fetched_bytes())
        self.room_at_step = self.memory.room_in_backward()

    def after_step(self) -> None:
        self.hidden_bytes, self.limit = self.engines.fetched_bytes(), self.next_limit
        if self.to_fetch:
            is_short = self.visits < self.expected_visits
            self.limit = "its backward was shorter than the one before" if is_short else _PEAK
        self.layer_count, self.expected_visits = len(self.layers_seen), self.visits
        self.forward.end_step(self.layer_count)
        self.backward.end_step(max(self.layer_count - 1, 1))
        most, self.next_limit = self._most_bytes()
        most = max(min(most, self.total_bytes), 0)
        is_newly_all = most == self.total_bytes != self.cut_for
        if is_newly_all or abs(most - self.cut_for) > _NOTABLE_CHANGE * self.cut_for:
            self._cut(most)
        if not self.layer_count:
            self.engines.write_back()
            self.fetched.clear()
        self.to_fetch, self.layers_seen, self.visits = deque(self.pieces), set(), 0

    def _most_bytes(self) -> tuple[float, str]:
        """How much the next step should have, and what sets that.

        Forward waits for whatever it has no time to write back. That still beats the ring, which
        would have to move those bytes both ways at once.
        """
        if not (self.layer_count and self.expected_visits):
            return 0, "no layer ran its hooks, as inside torch.compile"
        if self.budget_bytes is not None:
            return self.budget_bytes, "budget_bytes allows no more"
        in_room = self.room_at_step / _WITH_SCRATCH
        # Timing the link must not raise the peak either, and less than its probe takes no time.
        in_time = self.backward.link_bytes() if in_room > PROBE_BYTES else math.inf
        # A fetch of all the state gets no margin: the step then starts the write-back itself, which
        # makes up for some lateness.
        if in_time < self.total_bytes:
            in_time *= _LINK_SHARE
        return min((in_room, _PEAK), (in_time, "backward is too short for more"))

    def _cut(self, most: float) -> None:
        self.pieces, self.cut_for = cut(self.state, most, max(self.layer_count - 1, 1)), most
        self.slabs = self._slabs_for_pieces()
        left = math.inf
        # If some state is left for the ring, that keeps the link busy during the step.
        if most == self.total_bytes > PROBE_BYTES:
            share = _LINK_SHARE * self._layers_to_leave() / self.layer_count
            left = share * self.forward.link_bytes()
        ends = itertools.accumulate(it.size for it in self.state)
        early = [it for it, end in zip(self.state, ends, strict=True) if end > left]
        self.early_bytes = sum(it.size for it in early)
        for partition in self.engines.partitions:
            names = [it.name for it in early if it.partition is partition]
            partition.engine.set_early_write_back(names)

    def _slabs_for_pieces(self) -> Slabs | None:
        """Slabs leave gaps, so none are used under a budget, or if the gaps may raise the peak."""
        if self.budget_bytes is not None or not self.pieces:
            return None
        slabs = slabs_for(self.engines.partitions[0].context.home, self.layer_count)
        sizes = (size for piece in self.pieces for size in piece.sizes)
        fits = slabs and slabs.held_for(sizes) * _WITH_SCRATCH <= self.room_at_step
        return slabs if fits else None

    def _layers_to_leave(self) -> int:
        """All the state has left after this many layers of a forward."""
        lead = 0 if self.slabs else int(_LEAD * self.layer_count)
        return max(self.layer_count - 1 - lead, 1)

    def _end_forward(self) -> None:
        if self.position:
            self._write_back(0, 0)
        self.position = 0

    def _write_back(self, kept: float, unmoved: float) -> None:
        """Frees the pieces that lie past the first of these bytes, and starts those that reach
        past the second.
        """
        while self.fetched and self.fetched[-1].end > min(kept, unmoved):
            self.fetched[-1].begin_write_back()
            self.leaving.append(self.fetched.pop())
        while self.leaving and self.leaving[0].start >= kept:
            self.leaving.popleft().finish_write_back()
            if not (self.leaving or self.fetched):
                # After a backward that was not the last after all, these must come again.
                self.to_fetch = deque(self.pieces)
