"""Sets the caller's own orthogonalizer beside ours: its time, its error and its bits."""

import datetime
import json
import math
import operator
import os
import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._function import Function, call, name_of, require_function
from ._options import defaults_of, options_of
from ._orthogonalize import kernels_of, orthogonalize
from ._table import aligned

Record = dict[str, Any]

_OURS = "orthostep"
# The two take turns, so that a card that slows as it warms is as slow for both.
_ROUNDS = 11
_MOST_CALLS = 1000


@torch.no_grad()
def compare_orthogonalizer(
    function: Function,
    shapes: Sequence[Sequence[int]],
    *,
    device: torch.device | str | None = None,
    out: str | os.PathLike[str] | None = None,
    seconds: float = 0.5,
    preset: str = "default",
    ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]] | None = None,
    ns_steps: int | None = None,
) -> list[Record]:
    """Runs `function` and ours on the same random batches, prints a table and returns its records.

    Each shape is (matrices, rows, columns), and is timed for about `seconds` with each. The last
    three arguments choose our iteration, which in f64 is also what errors are measured against.
    The records are added to the file `out`, for `orthostep report timing` to draw.
    """
    require_function(function)
    batches = [_batch_shape(shape) for shape in shapes]
    if not batches or not 0 <= seconds < math.inf:
        raise ValueError("it needs at least one shape, and a number of seconds from 0")
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    chosen: dict[str, Any] = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
    options = options_of(defaults_of(preset, **chosen))
    name = name_of(function).replace(_OURS, "yours")
    contenders: dict[str, Function] = {
        _OURS: lambda batch: orthogonalize(batch, preset=preset, dtype=torch.float16, **chosen),
        name: function,
    }
    if out is not None:
        _add_records(Path(out), [])

    environment, records = _environment(place), []
    for shape in batches:
        batch = _random_batch(shape, place)
        common = {"format": 1, "job": "orthogonalize", "workload": "x".join(map(str, shape))}
        times = _times(list(contenders.values()), batch, seconds)
        kernels = kernels_of(batch.device, options)
        marks: list[Record] = [{"kernels": kernels, "inexact": False}, {"inexact": True}]
        for peer, timing, mark in zip(contenders, times, marks, strict=True):
            own = {"shape": shape, "peer": peer, **timing, **mark}
            records.append({**common, **own, "environment": environment})
    # After all the timings, since other batch sizes make torch.compile take slower code.
    for ours, theirs in zip(records[::2], records[1::2], strict=True):
        batch = _random_batch(ours["shape"], place)
        exact = _in_f64(batch[0], *_native.iteration(options))
        for record in (ours, theirs):
            record |= _accuracy(contenders[record["peer"]], batch, exact)
    print(_table(records))
    if out is not None:
        _add_records(Path(out), records)
    return records


def _batch_shape(shape: Sequence[int]) -> list[int]:
    if not isinstance(shape, Sequence) or len(shape) not in (2, 3) or min(shape) < 1:
        raise ValueError(f"each shape must be (matrices, rows, columns), not {shape!r}")
    return [1, *map(operator.index, shape)][-3:]


def _random_batch(shape: Sequence[int], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, device="cpu").to(device, torch.bfloat16)


def _in_f64(matrix: Tensor, rows: Sequence[Sequence[float]], eps: float) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _in_f64(matrix.T, rows, eps).T
    x: Tensor = matrix.double() / matrix.double().norm().clamp_min(eps)
    for a, b, c in rows:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def _accuracy(function: Function, batch: Tensor, exact: Tensor) -> Record:
    """The first matrix's error, and whether other batches give each matrix the same bits."""
    # A function may use one buffer for every result.
    whole, count = call(function, batch).clone(), len(batch)
    error = float((whole[0].double() - exact).norm() / exact.norm())
    # Alone, in a smaller batch, and at other places in a larger one.
    others = [[count - 1], range(count // 2 + 1), [*reversed(range(count)), 0]]
    same = all(
        torch.equal(_bytes(call(function, batch[list(it)])), _bytes(whole[list(it)]))
        for it in others
    )
    return {"error": error if math.isfinite(error) else None, "same_in_batches": same}


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


def _times(functions: Sequence[Function], batch: Tensor, seconds: float) -> list[Record]:
    """Of calls back to back, by the host's clock."""

    def timer(function: Function) -> Callable[[int], float]:
        own = batch.clone()

        def mean_ms(calls: int) -> float:
            # A function may overwrite its input.
            own.copy_(batch)
            _synchronize(batch.device)
            started = time.perf_counter()
            for _ in range(calls):
                function(own)
            _synchronize(batch.device)
            return 1e3 * (time.perf_counter() - started) / calls

        return mean_ms

    timers = [timer(it) for it in functions]
    # The first call of a shape may compile, so the faster of two sets the number of calls.
    counts = [math.ceil(1e3 * seconds / _ROUNDS / min(it(1), it(1))) for it in timers]
    counts = [min(max(it, 1), _MOST_CALLS) for it in counts]
    rounds = [[it(calls) for it, calls in zip(timers, counts, strict=True)] for _ in range(_ROUNDS)]
    deciles = [
        statistics.quantiles(it, n=10, method="inclusive") for it in zip(*rounds, strict=True)
    ]
    return [
        {"ms": it[4], "spread_ms": [it[0], it[8]], "runs": _ROUNDS * calls}
        for it, calls in zip(deciles, counts, strict=True)
    ]


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _environment(device: torch.device) -> Record:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "version": _native.VERSION,
        "date": datetime.date.today().isoformat(),
        "run": os.environ.get("ORTHOSTEP_RUN") or uuid.uuid4().hex[:12],
    }


def _table(records: Sequence[Record]) -> str:
    rows = [("shape", "function", "ms", "over ours", "from f64", "bits in other batches")]
    for ours, theirs in zip(records[::2], records[1::2], strict=True):
        for it in (ours, theirs):
            error = "not finite" if it["error"] is None else f"{it['error']:.3%}"
            times = f"{it['ms']:.4g}", f"{it['ms'] / ours['ms']:.3g}"
            bits = "the same" if it["same_in_batches"] else "DIFFER"
            rows.append((it["workload"], it["peer"], *times, error, bits))
    lines = aligned(rows)
    kernels = ", ".join(dict.fromkeys(name for it in records for name in it.get("kernels", ())))
    return "\n".join([*lines, f"on {records[0]['environment']['device']}; our products: {kernels}"])


def _add_records(path: Path, records: Sequence[Record]) -> None:
    """With none, it only finds out that they could be added."""
    old = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    if not all(line.startswith("{") for line in old.splitlines() if line.strip()):
        raise ValueError(f"{path} is not a UTF-8 file of records, so none can be added to it")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" if records and old and not old.endswith("\n") else "")
        file.writelines(json.dumps(it) + "\n" for it in records)
