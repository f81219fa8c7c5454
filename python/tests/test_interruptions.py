"""Signals, other threads and skipped steps."""

import contextlib
import faulthandler
import itertools
import random
import signal
import threading
import warnings
from unittest import mock

import pytest
import torch
from spies import lines_run, on_each_line
from support import bits, ending, feed, named, run, train

from orthostep import Muon, _lifecycle, _native

SHAPES = {"w": (4, 4), "bias": (4,), "gain": (4,)}


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def started(device, steps):
    parameters = named(device, SHAPES, torch.bfloat16)
    optimizer = Muon(parameters, master_weights=True)
    train(optimizer, parameters, range(steps))
    feed(parameters, steps)
    return optimizer, parameters


def saved(optimizer, parameters):
    """What a checkpoint would hold."""
    entries = optimizer.state_dict()["state"].values()
    return [bits(it) for _, it in parameters], [[*map(bits, it.values())] for it in entries]


def outcomes(reaction, taken, moments):
    """For a signal at each of some seeded lines of a step: the step that all was of, if any."""
    whole = [saved(*started("cpu", steps)) for steps in range(taken + 3)]
    lines = lines_run(started("cpu", taken)[0].step)
    for moment in random.Random(taken).sample(range(lines), moments):
        (optimizer, parameters), seen, line = started("cpu", taken), [], itertools.count()

        def handler(*_, seen=seen, both=(optimizer, parameters)):
            if reaction == "raises":
                raise KeyboardInterrupt
            seen.append(saved(*both))

        def maybe_signal(line=line, moment=moment):
            if next(line) == moment:
                signal.raise_signal(signal.SIGUSR1)

        with handling(signal.SIGUSR1, handler), torch.enable_grad():
            try:
                with on_each_line(maybe_signal):
                    optimizer.step()
            except KeyboardInterrupt:
                seen.append(saved(optimizer, parameters))
        [found] = seen
        steps = whole.index(found) if found in whole else None
        if steps is not None:
            done = steps if reaction == "raises" else taken + 1
            train(optimizer, parameters, range(done, taken + 2))
            assert saved(optimizer, parameters) == whole[-1]
        yield steps


@pytest.mark.parametrize("reaction", ["saves", "raises"])
@pytest.mark.parametrize(("taken", "moments"), [(0, 50), (1, 200)])
def test_a_signal_finds_everything_of_one_step(reaction, taken, moments):
    assert set(outcomes(reaction, taken, moments)) == {taken, taken + 1}


def test_that_would_fail_if_handlers_ran_at_once():
    with mock.patch.object(_lifecycle, "signals_deferred", contextlib.nullcontext):
        assert None in outcomes("saves", 1, 200)


@contextlib.contextmanager
def in_the_step(action):
    """Calls `action` when the engine has stepped, and Python has yet to catch up."""
    step = _native.step
    with mock.patch.object(_native, "step", lambda parts: (step(parts), action())[0]):
        yield


def test_every_handler_runs_and_stays_as_it_was(tmp_path):
    (optimizer, _), calls, log = started("cpu", 1), [], tmp_path / "log"

    def record(number, _):
        calls.append(number)

    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGUSR1, record),
        log.open("w") as file,
    ):
        # This handler is written in C, and calls Python's in turn.
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            with (
                in_the_step(lambda: [*map(signal.raise_signal, (signal.SIGINT, signal.SIGUSR1))]),
                pytest.raises(KeyboardInterrupt),
            ):
                optimizer.step()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
        assert signal.getsignal(signal.SIGUSR1) is record
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert calls == [signal.SIGUSR1] * 2
    assert log.read_text().count("Current thread") == 2


def test_another_thread_waits_for_the_step(device):
    (optimizer, parameters), seen = started(device, 1), []
    reader = threading.Thread(target=lambda: seen.append(saved(optimizer, parameters)))

    def read_meanwhile():
        reader.start()
        reader.join(0.2)
        assert reader.is_alive()

    with in_the_step(read_meanwhile):
        optimizer.step()
    reader.join()
    assert seen == [saved(*started(device, 2))]


def test_skipped_steps_are_counted_and_keep_warning():
    parameters = named("cpu", SHAPES)
    optimizer = Muon(parameters)
    feed(parameters, 0)
    parameters[0][1].grad[0, 0] = float("nan")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(1000):
            optimizer.step()
    assert len(caught) == 1000 and "1000 skipped so far" in str(caught[-1].message)
    train(optimizer, parameters, range(3))
    assert optimizer.skipped_steps == 1000 and "has skipped: 1000" in optimizer.summary()
    assert ending(optimizer, parameters) == run("cpu", shapes=SHAPES)
