"""Ways to see what the optimizer allocates and does."""

import gc
import sys
from contextlib import contextmanager
from unittest import mock

from orthostep import _native


@contextmanager
def state_allocations():
    """The bytes of state, on the device and offloaded, of each engine that is built with any."""
    sizes, build = [], _native.Engine

    def recording(*arguments):
        engine = build(*arguments)
        resident, _, offloaded = engine.ledger()
        if resident + offloaded:
            sizes.append(resident + offloaded)
        return engine

    with mock.patch.object(_native, "Engine", recording):
        yield sizes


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
