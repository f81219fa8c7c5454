"""Leaves out PyTorch's wrapper around `step` while it has nothing to do.

That wrapper calls the step's hooks, and labels the step for profilers. The label alone can take
over 0.1 ms of the host's time, even with no profiler running.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from torch.autograd import profiler
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def hooked_when_observed(func: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Stands in for `Optimizer.profile_hook_step`."""
    hooked = Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def step(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        optimizer = cast(Optimizer, args[0])
        is_observed = (
            profiler._is_profiler_enabled
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        return hooked(*args, **kwargs) if is_observed else func(*args, **kwargs)

    return step
