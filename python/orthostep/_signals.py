"""Holds back Python's signal handlers while weights, state and counts are being changed.

A handler runs between any two bytecodes of the main thread, and also inside the engine's callbacks.
One that saves would see half a step there, and one that raises would leave half a step behind.
Masking does not help: another thread would take the signal, and the handler would still run here.
"""

import ctypes
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

# `signal` wraps this module with enum conversions, which are too slow to repeat at every step.
_raw = importlib.import_module("_signal")
_NUMBERS = sorted(map(int, signal.valid_signals()))
_sigaction = ctypes.PyDLL(None).sigaction
# Larger than `struct sigaction` on any platform.
_SIGACTION_BYTES = 512

# Each signal that has arrived, with its handler and the frame that it interrupted.
_Arrived = dict[int, tuple[Handler, FrameType | None]]
# None unless handlers are being held back.
_arrived: _Arrived | None = None


class _Deferring:
    """Stands in for a handler. If an exception leaves it installed, it passes signals on."""

    def __init__(self, handler: Handler) -> None:
        self.handler: Handler = handler.handler if isinstance(handler, _Deferring) else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _arrived is None:
            self.handler(number, frame)
        else:
            _arrived[number] = self.handler, frame


@contextmanager
def signals_deferred() -> Iterator[None]:
    """The handler of each signal that arrives meanwhile runs once, at the end."""
    global _arrived
    if _arrived is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: _Arrived = {}
    with ExitStack() as afterwards:
        afterwards.callback(_deliver, arrived)
        for number, handler in zip(_NUMBERS, map(_raw.getsignal, _NUMBERS), strict=True):
            if callable(handler):
                deferring = _Deferring(handler)
                afterwards.callback(_set_python_handler, number, deferring.handler)
                _set_python_handler(number, deferring)
        try:
            _arrived = arrived
            yield
        finally:
            _arrived = None


def _deliver(arrived: _Arrived) -> None:
    """In order of arrival. A handler that raises does not keep the later ones from running."""
    if not arrived:
        return
    with ExitStack() as deliveries:
        for number, (handler, frame) in reversed(arrived.items()):
            deliveries.callback(handler, number, frame)


def _set_python_handler(number: int, handler: Handler) -> None:
    """Keeps what the kernel calls, such as a C library's handler, and flags such as SA_RESTART."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _sigaction(number, None, action)
    try:
        _raw.signal(number, handler)
    finally:
        _sigaction(number, action, None)
