"""The ordered mean as DDP's communication hook.

Each `changes_to_` function checks a module, and returns what is left to do to it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.distributed import ProcessGroup
from torch.distributed._composable.replicate import DDP, replicate
from torch.nn.parallel import DistributedDataParallel

from ._ordered_mean import ordered_mean, refusal


class _BucketReducer:
    """DDP's communication hook, and its state."""

    def __init__(self, group: ProcessGroup | None) -> None:
        self.group = group
        self.streams: dict[torch.device, torch.cuda.Stream] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of DDP keeps a hook's state but never runs it, and a group cannot be copied.
        return _BucketReducer, (None,)

    def reduce(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        gradients = bucket.buffer()
        if not gradients.is_cuda:
            return self._mean(gradients, torch.futures.Future())
        # On a stream of its own, the reduction runs beside the rest of the backward pass.
        device = gradients.device
        if device not in self.streams:
            self.streams[device] = torch.cuda.Stream(device, priority=-1)
        self.streams[device].wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(self.streams[device]):
            # A future that knows its device records an event there, and DDP's stream waits for it.
            return self._mean(gradients, torch.futures.Future(devices=[device]))

    def _mean(
        self, gradients: Tensor, done: torch.futures.Future[Tensor]
    ) -> torch.futures.Future[Tensor]:
        ordered_mean(gradients, gradients, None, self.group)
        done.set_result(gradients)
        return done


def _check_ddp(name: str, module: nn.Module, delayed: bool, python_reducer: bool) -> None:
    if delayed:
        raise refusal(name, "has delay_all_reduce_named_params, which DDP reduces with no hook")
    if python_reducer:
        raise refusal(name, 'has optimize_ddp="python_reducer", which compiles its own reduction')
    for path, part in module.named_modules():
        is_table = isinstance(part, nn.Embedding | nn.EmbeddingBag)
        if is_table and part.sparse and part.weight.requires_grad:
            raise refusal(name, f"has sparse gradients in {path or 'itself'}; set sparse=False")


def _second_hook(name: str) -> ValueError:
    cause = "has a communication hook already, or mixed_precision, which is one. DDP takes only one"
    return refusal(name, cause)


def changes_to_ddp(
    name: str, module: nn.Module, ddp: DistributedDataParallel
) -> list[Callable[[], None]]:
    _check_ddp(name, module, bool(ddp._delay_all_reduce_params), ddp._use_python_reducer)
    # Only this record has the hooks that are written in C++ too.
    hook = ddp._get_ddp_logging_data().get("comm_hook")
    if hook == _BucketReducer.reduce.__qualname__:
        return []
    if hook:
        raise _second_hook(name)
    reducer = _BucketReducer(ddp.process_group)
    return [partial(ddp.register_comm_hook, reducer, _BucketReducer.reduce)]


def changes_to_replicated(name: str, replicated: DDP) -> list[Callable[[], None]]:
    module = cast(nn.Module, replicated)
    state = replicate.state(module)
    if state.has_initialized:
        return changes_to_ddp(name, module, state._ddp)
    # Its DDP is made in the first forward pass, from these options.
    options = state._init_kwargs
    python_reducer = torch._dynamo.utils.get_optimize_ddp_mode() == "python_reducer"
    _check_ddp(name, module, bool(options.get("delay_all_reduce_named_params")), python_reducer)
    if any(_BucketReducer.reduce in arguments for arguments, _ in state._comm_hook_args):
        return []
    if state._comm_hook_args or options.get("mixed_precision"):
        raise _second_hook(name)
    mesh = options.get("device_mesh")
    group = options.get("process_group") if mesh is None else mesh.get_group(0)
    reducer = _BucketReducer(group or dist.group.WORLD)
    return [partial(replicated.register_comm_hook, reducer, _BucketReducer.reduce)]
