"""When the engines are built, and when they are built anew or let go."""

import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ._checks import check_settings
from ._clip import Logits
from ._engines import EngineConfig, Engines, State
from ._options import Group
from ._router import Member, Router
from ._signals import signals_deferred
from ._state import PER_LINE
from ._tensors import is_trained

# More than the state of any one element takes.
_STATE_BYTES_BOUND = 16


class Lifecycle:
    """Owns the engines and `state`. Until it builds the engines, it holds no parameter."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.engines: Engines | None = None
        self.state: State = defaultdict(dict)
        # Whether some parameter still waits for its engine.
        self.is_pending = True
        # Those that trained when they were added. Freezing one since does not cancel its state.
        self.promised: set[str] = set()
        # Whether the state was stepped or loaded, so that it would be missed.
        self.has_history = False
        # By name, the parameters that `state` was made for.
        self.owners: dict[str, Tensor] = {}
        # The last step's verdict and the number of skipped steps, as far as the host knows.
        self.skipped: str | None = None
        self.skipped_steps = 0
        self._lock = threading.RLock()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """No other thread and no signal handler sees what happens inside half done."""
        with signals_deferred(), self._lock, torch.set_grad_enabled(False):
            yield

    @property
    def is_blank(self) -> bool:
        return (self.engines is None or self.is_deferred) and not self.state

    @property
    def is_deferred(self) -> bool:
        """Whether the engines are built, but have yet to allocate their state."""
        return self.engines is not None and not self.engines.has_state

    def allocate_deferred(self) -> None:
        """Builds nothing, so one rank may call it alone."""
        if self.engines is not None:
            self.engines.allocate_state(self.state)

    def members(self, groups: Sequence[Group]) -> list[Member]:
        """Builds nothing, so one rank may call it alone."""
        if self.engines is not None and self.engines.has_parameters(groups):
            return self.engines.members
        return list(self.config.router.members(groups))

    def is_on_meta(self, groups: Sequence[Group]) -> bool:
        return any(it.is_meta and is_trained(it) for group in groups for it in group["params"])

    def build(self, groups: Sequence[Group], defers_state: bool = False) -> Engines:
        """The engines, built anew if the parameters are no longer those that they had."""
        if self.engines is None or not self.engines.fits(groups):
            self.synchronize()
            self._drop_swapped(groups)
            self.adopt(
                Engines(self.config, groups, self.state, self.promised, defers_state), groups
            )
        assert self.engines is not None
        if defers_state:
            # A later build must find the same, whether or not this rank has read its state by then.
            self.promised.update(it.name for it in self.engines.states)
        self.is_pending = False
        return self.engines

    def current(self, groups: Sequence[Group]) -> Engines:
        """The engines, once they have taken in what the caller did to weights and `state`."""
        engines = self.build(groups)
        engines.catch_up(self.state)
        return engines

    def adopt(self, engines: Engines | None, groups: Sequence[Group]) -> None:
        self._warn_of_graphs()
        self.engines, self.owners = engines, _by_name(groups)
        self.is_pending &= engines is None
        if engines is not None:
            # At exit this comes just before they close.
            weakref.finalize(engines, _catch_up_at_exit, weakref.ref(self), weakref.ref(engines))

    def note_added(self, added: Sequence[Member], groups: Sequence[Group]) -> None:
        """Builds the engines now if ranks share parameters, and else leaves that for later.

        Building is collective. All ranks are here, but a later reader of the state may be alone.
        Allocating the state is not, so that waits in either case.
        """
        config, weights = self.config, [it.parameter for it in added]
        is_shared = (
            config.process_group is not None
            or config.guard_group is not None
            or any(isinstance(it, DTensor) and it.device_mesh.size() > 1 for it in weights)
            or (self.engines is not None and self.engines.is_shared)
        )
        if is_shared and not self.is_on_meta(groups):
            self.build(groups, defers_state=True)
        else:
            self.is_pending = True
        self.promised.update(it.name for it in added if is_trained(it.parameter))

    def reroute(self, groups: list[Group], new_groups: Sequence[Group], router: Router) -> None:
        """Puts the same parameters in `groups` anew. Those that stay on their side keep state."""
        self.synchronize()
        before = {it.parameter: it for it in self.members(groups)}
        for member in router.members(new_groups):
            if member.uses_muon != before[member.parameter].uses_muon:
                self.state.pop(member.parameter, None)
            elif member.route != before[member.parameter].route:
                # Another route gives the matrices other lines.
                entry = self.state.get(member.parameter, {})
                for key in [it for it in entry if it.startswith(PER_LINE)]:
                    del entry[key]
        was_shared = self.engines is not None and self.engines.is_shared
        self._warn_of_graphs()
        self.config, groups[:] = replace(self.config, router=router), new_groups
        self.engines, self.is_pending = None, True
        if was_shared:
            self.build(groups, defers_state=True)

    def try_building(self, groups: Sequence[Group]) -> None:
        """Where building may well fail, finds that out now, and keeps nothing.

        That is with edited kernels, or a nearly full GPU, unless the model may yet be sharded.
        """
        if dist.is_initialized() or self.is_on_meta(groups):
            return
        needs: dict[torch.device, int] = defaultdict(int)
        for weight in (it for group in groups for it in group["params"] if is_trained(it)):
            if weight.is_cuda and self.offload == "none":
                needs[weight.device] += _STATE_BYTES_BOUND * weight.numel()
        may_not_fit = any(size > _room_on(device) for device, size in needs.items())
        if may_not_fit or self.config.settings.kernel_dir is not None:
            Engines(self.config, groups, {}, ()).close()

    @property
    def offload(self) -> str:
        return self.config.settings.offload

    def set_offload(self, mode: str, groups: Sequence[Group]) -> None:
        settings = replace(self.config.settings, offload=mode)
        if self.engines is None:
            check_settings(settings)
        else:
            engines = (
                self.build(groups, defers_state=True) if self.is_blank else self.current(groups)
            )
            if mode != self.offload:
                self._warn_of_graphs()
            try:
                engines.set_offload(mode, self.state)
            except BaseException:
                engines.set_offload(self.offload, self.state)
                raise
        self.config = replace(self.config, settings=settings)

    def synchronize(self) -> None:
        if self.engines is not None:
            self.read_back()
            self.engines.synchronize()

    def read_back(self) -> None:
        """Waits for what only the device knows of capturable steps."""
        if self.engines is not None and (read := self.engines.read_back(self.state)):
            self.skipped = read[0]
            self.skipped_steps += read[1]

    def step(self, groups: Sequence[Group], logits: Logits | None) -> Engines:
        engines = self.build(groups)
        if engines.capturable is None:
            self.skipped = engines.step(groups, self.state, logits)
            self.skipped_steps += self.skipped is not None
        else:
            engines.queue_step(groups, self.state, logits)
        self.has_history = True
        return engines

    def _warn_of_graphs(self) -> None:
        if self.engines is not None and self.engines.is_in_a_graph:
            self.engines.is_in_a_graph = False
            warnings.warn(
                "the optimizer's memory has moved, so CUDA graphs of its step must not be "
                "replayed; take a step, and capture it again",
                stacklevel=2,
            )

    def _drop_swapped(self, groups: Sequence[Group]) -> None:
        """A parameter whose name has gone to another loses its state, before any new is made."""
        now = _by_name(groups)
        kept = set(now.values())
        swapped = {name: it for name, it in self.owners.items() if name in now and it not in kept}
        if not swapped:
            return
        self._warn_of_graphs()
        self.engines, self.owners, self.is_pending = None, {}, True
        dropped = [name for name, old in swapped.items() if self.state.pop(old, None)]
        lost = [name for name in dropped if not self.state.get(now[name])]
        if lost and self.has_history:
            warnings.warn(
                f"{len(lost)} parameters, such as {lost[0]}, were replaced, and their state starts "
                "again from zero; load a saved state after sharding, not before",
                stacklevel=2,
            )


def _catch_up_at_exit(owner: weakref.ref[Lifecycle], built: weakref.ref[Engines]) -> None:
    """A later handler may still save the state, from what the host has of it."""
    lifecycle, engines = owner(), built()
    if lifecycle is not None and engines is not None and engines.is_ahead_of_the_host:
        with suppress(RuntimeError, ValueError), lifecycle.exclusive():
            lifecycle.synchronize()


def _by_name(groups: Sequence[Group]) -> dict[str, Tensor]:
    return {
        name: parameter
        for group in groups
        for name, parameter in zip(group["param_names"], group["params"], strict=False)
    }


def _room_on(device: torch.device) -> int:
    """The bytes that PyTorch's allocator can still hand out."""
    free, total = torch.cuda.mem_get_info(device)
    limit = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(limit, free + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(
        device
    )
