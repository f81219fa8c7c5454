"""Measures a GPU's memory, and how many bytes can leave it during a forward."""

import functools
import math
from collections import deque

import torch
from torch.cuda import Event

PROBE_BYTES = 16 << 20


def allocated_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    # `memory_allocated` would flatten all the statistics first.
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


class ForwardTimer:
    """Times the layers of the last forward before a step, without any waits between them."""

    def __init__(self, device: torch.device, layers: int) -> None:
        self.device = device
        self._ms = 0.0
        self._start: Event | None = None
        self._spans: deque[tuple[Event, Event]] = deque(maxlen=layers)
        self._unread: list[tuple[Event, Event]] = []

    def begin_layer(self) -> None:
        self._start = self._now()

    def end_layer(self) -> None:
        if self._start is not None and (end := self._now()) is not None:
            self._spans.append((self._start, end))
        self._start = None

    def end_step(self, layers: int) -> None:
        """`layers` is how many ran. The result comes at the first step that finds them finished."""
        self._unread = self._unread or list(self._spans)[len(self._spans) - layers :]
        self._spans.clear()
        if self._unread and all(end.query() for _, end in self._unread):
            self._ms = sum(start.elapsed_time(end) for start, end in self._unread)
            self._unread = []

    def bytes_in_a_forward(self) -> float:
        """Until a forward and the link have been timed, nothing is known to fit."""
        try:
            return (
                self._ms * _link_bytes_per_ms(self.device)
                if self.device.type == "cuda"
                else math.inf
            )
        except torch.OutOfMemoryError:
            return 0

    def _now(self) -> Event | None:
        return _timestamp(self.device) if self.device.type == "cuda" else None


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
    times = (float(a.elapsed_time(b)) for a, b in zip(marks, marks[1:], strict=False))
    return PROBE_BYTES / min(times)
