"""Ways to see what the optimizer allocates and does."""

import gc
import sys
from contextlib import contextmanager
from unittest import mock

from orthostep import _native
from orthostep._partition import Partition


@contextmanager
def state_allocations():
    """The bytes of state, on the device and offloaded, each time that an engine allocates any."""
    sizes, build, allocate = [], _native.Engine, Partition.allocate_state

    def building(*arguments):
        engine = build(*arguments)
        if size := state_bytes(engine):
            sizes.append(size)
        return engine

    def allocating(partition):
        before = state_bytes(partition.engine)
        allocate(partition)
        if size := state_bytes(partition.engine) - before:
            sizes.append(size)

    with (
        mock.patch.object(_native, "Engine", building),
        mock.patch.object(Partition, "allocate_state", allocating),
    ):
        yield sizes


def state_bytes(engine):
    resident, _, offloaded = engine.ledger()
    return resident + offloaded


@contextmanager
def on_each_line(action):
    """Calls `action` before each line of Python that this thread runs."""

    def trace(frame, event, _):
        if event == "line":
            action()
        return trace

    previous = sys.gettrace()
    # The collector would run finalizers' lines at moments of its own.
    gc.disable()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
        gc.enable()


def lines_run(work):
    lines = []
    with on_each_line(lambda: lines.append(None)):
        work()
    return len(lines)
