"""Decides how much offloaded state is fetched ahead of a step, and when each piece of it moves.

Activations are at their peak when forward ends, and the state is needed only when backward does.
So it leaves while they grow, and comes back into their memory while they shrink. One step is
watched first, to learn the number of layers, the peak and the time that forward takes.
"""

import math
from collections import deque

import torch

from ._engines import Engines
from ._lifecycle import Lifecycle
from ._meters import PROBE_BYTES, ForwardTimer, allocated_bytes
from ._pieces import Piece, cut, offloaded_state

# A step whose state is all fetched takes up to a quarter as much again for its scratch.
_WITH_SCRATCH = 1.25
# Forward may wait a little for the last of the state, since the ring costs a step its fused passes.
_WORTH_A_WAIT = 1.15
# Other pieces need another plan, so they are cut anew only after a change of this share.
_NOTABLE_CHANGE = 0.15


class Pacer:
    """It holds for one set of engines, under one offload mode."""

    def __init__(self, engines: Engines, layer_count: int, budget_bytes: int | None) -> None:
        self.engines, self.mode, self.budget_bytes = engines, engines.offload, budget_bytes
        self.device = engines.partitions[0].context.device
        self.state = offloaded_state(
            [it for it in engines.partitions if it.context.device == self.device]
        )
        self.total_bytes = sum(it.size for it in offloaded_state(engines.partitions))
        self.timer = ForwardTimer(self.device, layer_count)
        # The most that was allocated between two layers, apart from fetched state.
        self.peak_bytes = 0
        self.pieces: list[Piece] = []
        self.cut_for = 0.0
        # The last step's layers, and the times that its backward passes reached one.
        self.layer_count = self.expected_visits = 0
        # What kept the last step from having more, and what will keep the next.
        self.hidden_bytes, self.limit = 0, ""
        self.next_limit = "it was watched, to learn the peak"

        # Each piece goes through these in turn.
        self.to_fetch: deque[Piece] = deque()
        self.fetched: deque[Piece] = deque()
        self.leaving: deque[Piece] = deque()
        # Since the last step.
        self.layers_seen: set[int] = set()
        self.visits = 0
        # In this forward: the layers that have begun, and the memory before the last of them.
        self.position = self.bytes_before_layer = 0
        self.bytes_at_step = 0

    def is_for(self, lifecycle: Lifecycle) -> bool:
        engines = self.engines
        return lifecycle.engines is engines and engines.offload == self.mode and engines.close.alive

    def before_layer(self, layer: int, is_training: bool) -> None:
        """The copies run one layer ahead of the waits, so the link is never idle."""
        self.layers_seen.add(layer)
        others = self._other_bytes(is_training)
        growth = others - self.bytes_before_layer if self.position else 0
        if on_device := self.leaving + self.fetched:
            end, share = on_device[-1].end, on_device[-1].end / max(self.layer_count, 1)
            over_peak = end - (self._limit_bytes() - others - growth)
            self._write_back(max(self.position * share, over_peak), (self.position + 1) * share)
        self.position, self.bytes_before_layer = self.position + 1, others
        self.timer.begin_layer()

    def after_layer(self) -> None:
        self.timer.end_layer()
        if self.position >= self.layer_count:
            self._write_back(math.inf, math.inf)

    def after_model(self, is_training: bool) -> None:
        self._other_bytes(is_training)
        self._end_forward()

    def in_backward(self) -> None:
        """Only the last backward before a step fetches, if there are as many as before."""
        self._end_forward()
        self.visits += 1
        others = self._other_bytes(is_training=True)
        window = min(self.layer_count, self.expected_visits)
        if not (self.to_fetch and window):
            return
        due = self.pieces[-1].end * (self.visits - (self.expected_visits - window)) / window
        while self.to_fetch and (piece := self.to_fetch[0]).start < due:
            if others + piece.end > self._limit_bytes():
                self.next_limit = "more would raise the peak"
                return
            try:
                piece.begin_fetch()
            except (torch.OutOfMemoryError, MemoryError):
                piece.finish_write_back()
                self.to_fetch.clear()
                self.next_limit = "there was no memory for more"
                return
            self.fetched.append(self.to_fetch.popleft())

    def before_step(self) -> None:
        self._end_forward()
        self.bytes_at_step = self._other_bytes(is_training=True)

    def after_step(self) -> None:
        self.hidden_bytes, self.limit = self.engines.fetched_bytes(), self.next_limit
        if self.to_fetch and self.visits < self.expected_visits:
            self.limit = "its backward was shorter than the one before"
        self.layer_count, self.expected_visits = len(self.layers_seen), self.visits
        self.timer.end_step(self.layer_count)
        most, self.next_limit = self._most_bytes()
        most = min(most, self.total_bytes)
        is_all = most == self.total_bytes != self.cut_for
        if is_all or abs(most - self.cut_for) > _NOTABLE_CHANGE * self.cut_for:
            self.pieces, self.cut_for = cut(self.state, most, max(self.layer_count, 1)), most
        if not self.layer_count:
            self.engines.write_back()
            self.fetched.clear()
        self.to_fetch, self.layers_seen, self.visits = deque(self.pieces), set(), 0

    def _most_bytes(self) -> tuple[float, str]:
        """How much the next step should have, and what sets that."""
        if not (self.layer_count and self.expected_visits):
            return 0, "no layer ran its hooks, as inside torch.compile"
        if self.budget_bytes is not None:
            return self.budget_bytes, "budget_bytes allows no more"
        in_room = (self._limit_bytes() - self.bytes_at_step) / _WITH_SCRATCH
        # Timing the link must not raise the peak either, and less than its probe takes no time.
        in_time = self.timer.bytes_in_a_forward() if in_room > PROBE_BYTES else math.inf
        if in_time * _WORTH_A_WAIT >= self.total_bytes:
            in_time = math.inf
        return min(
            (in_room, "more would raise the peak"), (in_time, "forward is too short for more")
        )

    def _limit_bytes(self) -> float:
        is_bound = self.budget_bytes is None and self.device.type == "cuda"
        return self.peak_bytes if is_bound else math.inf

    def _other_bytes(self, is_training: bool) -> int:
        """What is allocated apart from fetched state. An evaluation does not set the peak."""
        others = allocated_bytes(self.device) - self.engines.fetched_bytes()
        self.peak_bytes = max(self.peak_bytes, others if is_training else 0)
        return others

    def _end_forward(self) -> None:
        if self.position:
            self._write_back(math.inf, math.inf)
        self.position = 0

    def _write_back(self, finish_to: float, begin_to: float) -> None:
        """Begins the pieces that start before one byte, and frees those that end by another."""
        while self.fetched and self.fetched[0].start < max(finish_to, begin_to):
            self.fetched[0].begin_write_back()
            self.leaving.append(self.fetched.popleft())
        while self.leaving and self.leaving[0].end <= finish_to:
            self.leaving.popleft().finish_write_back()
            if not (self.leaving or self.fetched):
                # After a backward that was not the last after all, these must come again.
                self.to_fetch = deque(self.pieces)
