"""Holds back Python's signal handlers while weights, state and counts are being changed.

A handler runs between any two bytecodes of the main thread, and also inside the engine's callbacks.
One that saves would see half a step there, and one that raises would leave half a step behind.
Masking does not help: another thread would take the signal, and the handler would still run here.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from . import _native

Handler = Callable[[int, FrameType | None], object]

_NUMBERS = bytes(sorted(signal.valid_signals()))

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
    stand_ins = [(number, _Deferring(it)) for number, it in _native.signal_handlers(_NUMBERS)]
    originals = [(number, it.handler) for number, it in stand_ins]
    try:
        _native.set_signal_handlers(stand_ins)
        _arrived = arrived
        yield
    finally:
        _arrived = None
        try:
            _native.set_signal_handlers(originals)
        finally:
            _deliver(arrived)


def _deliver(arrived: _Arrived) -> None:
    """In order of arrival. A handler that raises does not keep the later ones from running."""
    if not arrived:
        return
    with ExitStack() as deliveries:
        for number, (handler, frame) in reversed(arrived.items()):
            deliveries.callback(handler, number, frame)
