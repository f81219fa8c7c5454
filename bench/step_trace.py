"""Records one training step on the GPU's clock: its memory, and when each stream is busy."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import DeviceType, ProfilerActivity, profile

# Work that is closer than this makes one span.
GAP_MS = 0.25
COPIES = {"Memcpy HtoD (Pinned": "fetch", "Memcpy DtoH (Device -> Pinned": "write-back"}


class StepTrace:
    def __init__(self) -> None:
        # For each mark: its phase, its time, and the most that was allocated since the one before.
        self.marks: list[tuple[str | None, torch.cuda.Event, int]] | None = None

    def mark(self, phase: str | None = None) -> None:
        """Notes a moment, at which a phase may begin. It does nothing outside `record`."""
        if self.marks is not None:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self.marks.append((phase, event, torch.cuda.max_memory_allocated()))
            torch.cuda.reset_peak_memory_stats()

    def record(self, step: Callable[[], None], layers: Iterable[nn.Module]) -> dict[str, Any]:
        def after_layer(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
            self.mark()
            output.register_hook(lambda _: self.mark())

        hooks = [layer.register_forward_hook(after_layer) for layer in layers]
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.marks = []
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            step()
            self.mark()
            torch.cuda.synchronize()
        marks, self.marks = self.marks, None
        for hook in hooks:
            hook.remove()

        times = [round(marks[0][1].elapsed_time(event), 2) for _, event, _ in marks]
        phases = [(ms, it[0]) for ms, it in zip(times, marks, strict=True) if it[0]]
        work = [it for it in profiler.events() if it.device_type == DeviceType.CUDA]
        memory = [[ms, it[2]] for ms, it in zip(times, marks, strict=True)]
        return {"memory": memory, "spans": _spans(work, phases)}


def _spans(work: list[Any], phases: list[tuple[float, str]]) -> list[dict[str, Any]]:
    spans: list[dict[str, Any]] = []
    last: dict[tuple[str, str], dict[str, Any]] = {}
    work = sorted(work, key=lambda it: it.time_range.start)
    for it in work:
        ends = it.time_range.start, it.time_range.end
        start, end = (round((us - work[0].time_range.start) / 1e3, 2) for us in ends)
        copies = (stream for prefix, stream in COPIES.items() if it.name.startswith(prefix))
        stream = next(copies, "compute")
        name = max(it for it in phases if it[0] <= start)[1] if stream == "compute" else stream
        span = last.get((stream, name))
        if span is None or start > span["end_ms"] + GAP_MS:
            span = last[stream, name] = {"stream": stream, "name": name, "start_ms": start}
            spans.append(span)
        span["end_ms"] = max(end, span.get("end_ms", 0))
    return spans
