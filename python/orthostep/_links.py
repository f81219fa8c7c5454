"""Carries an engine's exchanges over one of the caller's process groups."""

import atexit
import ctypes
import functools
import hashlib
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.distributed import ProcessGroup

from . import _native

# A peer, and where in the buffer its bytes start and end.
Message = tuple[int, int, int]

# Over gloo, this keeps our messages apart from those of the caller's pipeline.
TAG = 0x4D75
# How long a process that is ending waits for an abort, which a frozen peer can hold up.
_ABORT_SECONDS = 10
# PyTorch's watchdog needs Python to report a failure, and aborts the process if that is shutting
# down. Nothing says when it is done, so a process that is ending waits this long for it.
_REPORT_SECONDS = 3

# PyTorch keeps no record of an abort, and several links may share a group.
_aborted: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


class Link:
    """Messages between pairs, so that the group's other ranks, if it has any, take no part.

    As it stands it is for gloo, whose calls block.
    """

    def __init__(self, group: ProcessGroup, ranks: Sequence[int], time_limit: float) -> None:
        self.group, self.limit = group, timedelta(seconds=time_limit)
        self.peers = [dist.get_group_rank(group, rank) for rank in ranks]

    def exchange(
        self,
        buffer: _native.ExchangeBuffer,
        stream: int | None,
        sends: Sequence[Message],
        receives: Sequence[Message],
    ) -> None:
        array = (ctypes.c_char * buffer.size).from_address(buffer.address)
        # After a failure, gloo may go on using the bytes.
        vars(array)["owner"] = buffer
        if sends or receives:
            for work in self._start(torch.frombuffer(array, dtype=torch.uint8), sends, receives):
                work.wait(self.limit)

    def check(self) -> None:
        """Raises if an exchange has failed since it was queued."""

    def abort(self) -> None:
        """Ends the exchanges that are queued. Any thread may call it."""

    def _start(
        self, data: Tensor, sends: Sequence[Message], receives: Sequence[Message]
    ) -> list[dist.Work]:
        # Outside a batch, PyTorch would make an NCCL communicator for each pair of ranks.
        return dist.batch_isend_irecv(
            [
                dist.P2POp(call, data[start:end], None, self.group, TAG, self.peers[peer])
                for call, messages in ((dist.irecv, receives), (dist.isend, sends))
                for peer, start, end in messages
            ]
        )


class NcclLink(Link):
    """Queues each exchange in the order of its stream. The host does not wait.

    `stream` is the engine's own. Work of the `related` groups can hold it up, as FSDP's does.
    """

    def __init__(
        self,
        group: ProcessGroup,
        ranks: Sequence[int],
        time_limit: float,
        stream: torch.cuda.Stream,
        related: Sequence[ProcessGroup],
    ) -> None:
        super().__init__(group, ranks, time_limit)
        self.stream, self.related, self.has_met = stream, related, False
        self.backend = _nccl_of(group, stream.device)

    def exchange(
        self,
        buffer: _native.ExchangeBuffer,
        stream: int | None,
        sends: Sequence[Message],
        receives: Sequence[Message],
    ) -> None:
        if not self.has_met:
            # In the first exchange all ranks connect, and nothing limits how long that blocks.
            meet(self.group.get_group_store(), self.peers, self.limit)
            self.has_met = True
        if not (sends or receives):
            return
        current = self.stream
        # The default stream is 0, which an ExternalStream would take as a request for a new one.
        if stream != current.cuda_stream:
            current = torch.cuda.ExternalStream(stream, current.device)
        interface = {"shape": (buffer.size,), "typestr": "|u1", "data": (buffer.address, False)}
        wrapped = SimpleNamespace(__cuda_array_interface__={**interface, "version": 2})
        with torch.cuda.stream(current):
            data = torch.as_tensor(wrapped, device=self.stream.device)
            for work in self._start(data, sends, receives):
                # With no time limit, only the stream waits.
                work.wait()

    def check(self) -> None:
        if self.group in _aborted:
            raise RuntimeError("the process group was aborted after an earlier failure")
        if (error := self.backend.get_error().name) != "SUCCESS":
            _wait_for_the_report_at_exit()
            raise RuntimeError(f"the process group reports {error}")

    def abort(self) -> None:
        _wait_for_the_report_at_exit()
        # An abort ends the kernels at once, and then may block, so each has a thread.
        for group in (self.group, *self.related):
            if group not in _aborted:
                _aborted.add(group)
                thread = threading.Thread(target=group.abort, name="orthostep-abort", daemon=True)
                atexit.register(thread.join, _ABORT_SECONDS)
                thread.start()


@functools.cache
def _wait_for_the_report_at_exit() -> None:
    atexit.register(time.sleep, _REPORT_SECONDS)


def meet(store: Store, ranks: Sequence[int], limit: timedelta) -> None:
    """Waits until each of these ranks has called this once."""
    key = f"orthostep/{hashlib.sha256(repr(sorted(ranks)).encode()).hexdigest()}"
    if store.add(f"{key}/count", 1) >= len(ranks):
        store.set(f"{key}/all", "1")
    try:
        store.wait([f"{key}/all"], limit)
    except RuntimeError as error:
        seconds = limit.total_seconds()
        raise RuntimeError(f"not all ranks built the optimizer within {seconds:g} s") from error


def is_connected(group: ProcessGroup, device: torch.device) -> bool:
    """Whether the group has its NCCL communicator. If not, its next call needs all its ranks."""
    with torch.cuda.device(device):
        return bool(_nccl_of(group, device)._comm_ptr())


def connect_group(group: ProcessGroup, device: torch.device, time_limit: float | None) -> None:
    """Has PyTorch make the group's NCCL communicator, if it is missing. All its ranks call this."""
    is_nccl = device.type == "cuda" and "cuda:nccl" in dist.get_backend_config(group)
    if is_nccl and not is_connected(group, device):
        limit = timedelta(seconds=time_limit or time_limit_of(group))
        meet(group.get_group_store(), range(group.size()), limit)
        dist.all_reduce(torch.zeros(1, device=device), group=group)


def time_limit_of(group: ProcessGroup) -> float:
    """The group's timeout in seconds, or PyTorch's default if its backend does not tell."""
    pairs = (it.split(":") for it in dist.get_backend_config(group).split(","))
    backends = [group._get_backend(torch.device(on)) for on, it in pairs if it in ("nccl", "gloo")]
    limits = [it.options._timeout for it in backends]
    return max(limits, default=dist.default_pg_timeout).total_seconds()


def _nccl_of(group: ProcessGroup, device: torch.device) -> Any:  # noqa: ANN401
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return getattr(backend, "wrapped_pg", backend)
