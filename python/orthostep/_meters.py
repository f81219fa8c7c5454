"""Measures a GPU's memory, and how many bytes its link can move during forward and backward."""

import functools
import math
from collections import deque
from itertools import pairwise

import torch
from torch.cuda import Event

PROBE_BYTES = 16 << 20

Span = tuple[Event, Event]


def memory_bytes(device: torch.device) -> tuple[int, int]:
    """What is allocated now, and the sum of all allocations so far."""
    if device.type != "cuda":
        return 0, 0
    # `memory_allocated` would flatten all the statistics first.
    counts = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return counts["current"], counts["allocated"]


class LayerTimer:
    """Times the layers of the last pass before a step. It never waits for them."""

    def __init__(self, device: torch.device, layers: int) -> None:
        self.device, self._ms = device, 0.0
        self._start: Event | None = None
        self._spans: deque[Span] = deque(maxlen=layers)
        self._unread: list[Span] = []

    def begin_layer(self) -> None:
        self._start = _timestamp(self.device) if self.device.type == "cuda" else None

    def end_layer(self) -> None:
        if self._start is not None:
            self._spans.append((self._start, _timestamp(self.device)))
        self._start = None

    def end_step(self, layers: int) -> None:
        """Takes that many last layers. Their time counts once a step finds them done."""
        self._unread = self._unread or list(self._spans)[max(len(self._spans) - layers, 0) :]
        self._spans.clear()
        if self._unread and all(end.query() for _, end in self._unread):
            self._ms = sum(start.elapsed_time(end) for start, end in self._unread)
            self._unread = []

    def link_bytes(self) -> float:
        """What the link moves in that time. Nothing, until both have been measured."""
        if self.device.type != "cuda":
            return math.inf
        try:
            return self._ms * _link_bytes_per_ms(self.device)
        except torch.OutOfMemoryError:
            return 0


def _timestamp(device: torch.device) -> Event:
    event = Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


@functools.cache
def _link_bytes_per_ms(device: torch.device) -> float:
    """From the GPU to the host. This alone waits, once in a process."""
    target = torch.empty(PROBE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    source, marks = torch.empty_like(target, device=device), [_timestamp(device)]
    for _ in range(4):
        target.copy_(source, non_blocking=True)
        marks.append(_timestamp(device))
    marks[-1].synchronize()
    return PROBE_BYTES / min(float(start.elapsed_time(end)) for start, end in pairwise(marks))


class PeakMeter:
    """The memory in use between layers, apart from fetched state.

    PyTorch's own peak is the whole process's, and resetting it would spoil the caller's figures.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.others = device, 0
        self._peak = self._backward_peak = 0
        # A bound on what one layer's backward needs for a moment: all that it allocates.
        self._backward_needs = 0
        self._sum_at_layer: int | None = None

    def sample(self, fetched: int, counts: bool = True) -> None:
        """An evaluation's memory does not count towards the peak."""
        self._sample(fetched, counts)
        self._sum_at_layer = None

    def sample_in_backward(self, fetched: int) -> None:
        total = self._sample(fetched, counts=True) - fetched
        self._backward_peak = max(self._backward_peak, self.others)
        if self._sum_at_layer is not None:
            self._backward_needs = max(self._backward_needs, total - self._sum_at_layer)
        self._sum_at_layer = total

    def room(self) -> float:
        """What may be fetched now, without raising the peak."""
        return self._peak - self.others if self.device.type == "cuda" else math.inf

    def room_in_backward(self) -> float:
        """The same, although a layer's backward is about to need more.

        Each needs about as much, so it is safe to start one no higher than another has started.
        """
        return self.room() - min(self._peak - self._backward_peak, self._backward_needs)

    def _sample(self, fetched: int, counts: bool) -> int:
        allocated, total = memory_bytes(self.device)
        self.others = allocated - fetched
        self._peak = max(self._peak, self.others if counts else 0)
        return total
