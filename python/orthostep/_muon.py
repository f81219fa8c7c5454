"""The optimizer."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from . import _loading, _native, _restoring, _saved_routes
from ._checkpoint_routes import Checkpoint, restore_from
from ._checks import Taken, check_added, check_settings
from ._clip import Logits
from ._deferred import DeferredState, awaits_accelerate
from ._devices import Settings, outside_graphs
from ._empty_groups import as_the_caller_needs
from ._engines import EngineConfig, State
from ._following import Follower
from ._function import Function, FunctionHolder, require_function
from ._groups import (
    KINDS_KEY,
    Grouping,
    Params,
    as_groups,
    give_own_lr,
    name_all,
    with_parameters,
)
from ._kinds import kinds_by_name
from ._legacy_routes import from_legacy_pickle
from ._lifecycle import Lifecycle
from ._options import Group, check_keys, defaults_of, operand_name, options_of, type_name
from ._overlap import OffloadOverlap
from ._router import Router
from ._step_hooks import hooked_when_observed
from ._summary import summary
from ._warnings import UNNAMED, WarnOnce

Offload = Literal["none", "state", "all"]
Loss = TypeVar("Loss")


class Muon(torch.optim.Optimizer):
    """Muon for matrices and AdamW for the rest, in place on PyTorch's tensors.

    `params` is a model, which is routed by its modules, or its parameters, or a list of groups.
    An option that is None takes the `preset`'s value. With `preset="torch"`, the first nine
    arguments mean what they do in `torch.optim.Muon`. docs/pytorch.md describes them all.

    It can be built before sharding, or on `meta`: the state is allocated when first needed.
    Ranks that share a parameter must build the optimizer together, and step together.
    """

    profile_hook_step = staticmethod(hooked_when_observed)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        nesterov: bool | None = None,
        ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]] | None = None,
        eps: float | None = None,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = None,
        *,
        preset: str = "default",
        momentum_form: Literal["sum", "average"] | None = None,
        ns_method: Literal["auto", "standard", "gram"] | None = None,
        adamw_lr: float | None = None,
        adamw_weight_decay: float | None = None,
        adamw_betas: tuple[float, float] | None = None,
        adamw_eps: float | None = None,
        momentum_dtype: torch.dtype = torch.float32,
        master_weights: bool = False,
        none_grad: bool = False,
        expert_keys: Sequence[str] | None = None,
        routes: Mapping[str, str] | None = None,
        clip_config: Mapping[str, Any] | None = None,
        guard: bool = True,
        offload: Offload = "none",
        workspace_bytes: int | None = None,
        staging_bytes: int | None = None,
        process_group: ProcessGroup | None = None,
        guard_group: ProcessGroup | None = None,
        chunk_size: int = -1,
        warmup_step: int = -1,
        use_distributed_muon: bool = False,
        time_limit: float | None = None,
        tuning: str | os.PathLike[str] | None = None,
        kernel_dir: str | os.PathLike[str] | None = None,
        inexact: bool = False,
        decay_norms_and_biases: bool = True,
        ns_restarts: Sequence[int] | None = None,
        ns_operand: torch.dtype | None = None,
        normuon: bool | None = None,
        normuon_beta2: float | None = None,
        normuon_axis: Literal["rows", "long"] | None = None,
        cautious_weight_decay: bool | None = None,
        hyperball: bool | None = None,
        stochastic_rounding: bool | None = None,
        rounding_seed: int | None = None,
        max_grad_norm: float | None = None,
        own_communicator: bool = False,
        orthogonalizer: Function | None = None,
        capturable: bool = False,
    ) -> None:
        if orthogonalizer is not None:
            require_function(orthogonalizer)
        for name, given in {"orthogonalizer": orthogonalizer, "guard_group": guard_group}.items():
            if capturable and given is not None:
                raise ValueError(f"option capturable: it cannot go with {name}, which waits")
        defaults = defaults_of(
            preset,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            momentum_form=momentum_form,
            ns_method=ns_method,
            ns_restarts=ns_restarts,
            ns_operand=operand_name(ns_operand),
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
            momentum_dtype=type_name(momentum_dtype),
            master_weights=master_weights,
            none_grad=none_grad,
            expert_keys=expert_keys,
            inexact=inexact or orthogonalizer is not None,
            normuon=normuon,
            normuon_beta2=normuon_beta2,
            normuon_axis=normuon_axis,
            cautious_weight_decay=cautious_weight_decay,
            hyperball=hyperball,
            stochastic_rounding=stochastic_rounding,
            rounding_seed=rounding_seed,
            max_grad_norm=max_grad_norm,
        )
        defaults[_saved_routes.FORMAT_KEY] = _saved_routes.FORMAT
        settings = Settings(
            workspace_bytes=workspace_bytes,
            guard=guard,
            mode="all-gather" if use_distributed_muon else "pipeline",
            chunk_size=None if chunk_size == -1 else chunk_size,
            warmup_step=None if warmup_step == -1 else warmup_step,
            offload=str(offload),
            staging_bytes=staging_bytes,
            tuning=tuning,
            kernel_dir=kernel_dir,
            capturable=bool(capturable),
        )
        if time_limit is not None and not 0.001 <= time_limit < math.inf:
            raise ValueError(f"option time_limit: must be 0.001 seconds or more, not {time_limit}")
        adamw = {"lr": adamw_lr, "weight_decay": adamw_weight_decay}
        own = {name: value for name, value in adamw.items() if value is not None}
        self._grouping = Grouping(own, decay_norms_and_biases, ns_steps)
        self._warnings, self._taken = WarnOnce(), Taken()
        router = Router(list((routes or {}).items()), strict=preset == "torch")
        groups, router = as_groups(params, router, defaults, self._grouping)
        config = EngineConfig(
            router,
            settings,
            clip_config,
            process_group,
            guard_group,
            time_limit,
            own_communicator,
            None if orthogonalizer is None else FunctionHolder(orthogonalizer),
        )
        model = params if isinstance(params, torch.nn.Module) else None
        self._lifecycle = Lifecycle(config)
        self._follower = Follower()
        self._overlap: OffloadOverlap | None = None
        # The inherited constructor adds the groups one at a time. They are checked together.
        self._is_constructed = False
        super().__init__(groups, defaults)
        check_settings(settings)
        self._admit(0)
        self._lifecycle.try_building(self.param_groups)
        self._is_constructed = True
        router.warn_of_unused(self._lifecycle.members(self.param_groups))
        self._warnings.check_idle(self.param_groups)
        self._follower = Follower(model)
        if "bare" in router.kinds.values() and model is None:
            self._warnings.give(UNNAMED)

    @property  # type: ignore[override]
    def state(self) -> State:
        """Each parameter's state. The first read allocates it, unless they are on `meta`."""
        lifecycle = self._lifecycle
        if lifecycle.is_pending or lifecycle.is_deferred:
            self._allocate()
        if self._overlap is not None or lifecycle.config.settings.capturable:
            self._catch_up_with_the_device()
        return lifecycle.state

    @state.setter
    def state(self, state: State) -> None:
        # Wrappers that copy an optimizer's attributes look for it there.
        vars(self)["state"] = self._lifecycle.state = state

    @property
    def param_groups(self) -> list[Group]:
        """Until the first step, they take what `to_empty` or `fully_shard` puts in the model."""
        self._follow_model()
        return as_the_caller_needs(self._groups)

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        vars(self)["param_groups"] = groups

    @property
    def _groups(self) -> list[Group]:
        """`param_groups` without its look at each group, which would make adding quadratic."""
        groups: list[Group] = vars(self)["param_groups"]
        return groups

    def _follow_model(self) -> None:
        if self._follower.follow(self._groups):
            self._taken = Taken(self._groups)

    @outside_graphs
    def _allocate(self) -> None:
        lifecycle = self._lifecycle
        with lifecycle.exclusive():
            if lifecycle.is_pending and not lifecycle.is_on_meta(self.param_groups):
                lifecycle.build(self.param_groups)
            lifecycle.allocate_deferred()

    @outside_graphs
    def _catch_up_with_the_device(self) -> None:
        lifecycle = self._lifecycle
        with lifecycle.exclusive():
            if lifecycle.engines is not None and lifecycle.engines.is_ahead_of_the_host:
                lifecycle.synchronize()

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as several if its parameters need different rates or decays.

        If there is state already, it is briefly held twice when it is next needed.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"a group must be a dict, not a {type(param_group).__name__}")
        lifecycle = self._lifecycle
        with lifecycle.exclusive():
            self._follow_model()
            config, index = lifecycle.config, len(self._groups)
            try:
                self._append(dict(param_group))
                if self._is_constructed:
                    self._admit(index)
            except BaseException:
                del self._groups[index:]
                lifecycle.config = config
                raise

    def _append(self, given: Group) -> None:
        config, index = self._lifecycle.config, len(self._groups)
        check_keys(given, index)
        router = config.router
        named, by_shape = name_all(given, index, router, self.defaults)
        by_name = {
            name: it for name, it in kinds_by_name(named).items() if name not in router.kinds
        }
        if kinds := {**by_name, **given.pop(KINDS_KEY, {}), **by_shape}:
            router = replace(router, kinds={**router.kinds, **kinds})
            self._lifecycle.config = replace(config, router=router)
        if config.function is not None:
            given["inexact"] = True
        given = self._grouping.normalized(given)
        groups = self._grouping.divide(with_parameters(given, named), router, self.defaults)
        for position, group in enumerate(groups):
            give_own_lr(group, position == 0, self.defaults["lr"], config.settings.capturable)
            _native.check_options(options_of(self.defaults | group))
            # The inherited method would search every earlier group, which `Taken` spares it.
            earlier, self.param_groups = self._groups, []
            try:
                super().add_param_group(group)
                earlier += self._groups
            finally:
                self.param_groups = earlier
        if by_shape:
            self._warnings.give(UNNAMED)

    def _admit(self, first: int) -> None:
        """Checks the groups from this one on, and sees to their state."""
        config, groups = self._lifecycle.config, self._groups
        added = list(config.router.members(groups[first:], first))
        self._taken.add(added, itertools.islice(groups, first))
        check_added(config, added, groups)
        self._lifecycle.note_added(added, groups)
        self._warnings.check_types(added, groups)

    @overload
    def step(self, closure: None = None, qk_logits: Logits | None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss], qk_logits: Logits | None = None) -> Loss: ...
    def step(
        self, closure: Callable[[], Loss] | None = None, qk_logits: Logits | None = None
    ) -> Loss | None:
        """Takes one step, and then applies QK-clip if each layer's largest logits are given.

        If a gradient on any rank is not finite, all ranks skip the step, and unless it is
        `capturable` they warn.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step(qk_logits)
        return loss

    @outside_graphs
    def _step(self, logits: Logits | None) -> None:
        lifecycle = self._lifecycle
        with lifecycle.exclusive():
            groups = self.param_groups
            self._follower.require_ties(groups)
            with nullcontext() if self._overlap is None else self._overlap._around_step():
                engines = lifecycle.step(groups, logits)
            self._follower = Follower()
            for group in groups:
                for parameter in group["params"] if group["none_grad"] else ():
                    parameter.grad = None
        self._warnings.check_betas(engines.members, groups)
        self._warnings.check_zeros(engines.members, groups)
        if lifecycle.skipped is not None and engines.capturable is None:
            # The count makes each text new. Python shows the same text only once.
            warnings.warn(
                f"the step was skipped: a gradient or logit of {lifecycle.skipped} is not finite, "
                f"or is huge ({lifecycle.skipped_steps} skipped so far)",
                RuntimeWarning,
                stacklevel=1,
            )

    @property
    def skipped(self) -> str | None:
        """The tensor whose gradient made the guard skip the last step, or None if it was taken.

        With `capturable`, reading this waits for that step.
        """
        return self._read_back().skipped

    @skipped.setter
    def skipped(self, name: str | None) -> None:
        self._read_back().skipped = name

    @property
    def skipped_steps(self) -> int:
        """How many steps the guard has skipped since this optimizer was made."""
        return self._read_back().skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._read_back().skipped_steps = count

    @outside_graphs
    def _read_back(self) -> Lifecycle:
        with self._lifecycle.exclusive():
            self._lifecycle.read_back()
        return self._lifecycle

    @property
    def grad_norm(self) -> Tensor | None:
        """The global norm of the last step's gradients, before clipping, and the same on all ranks.

        It is None unless a group had `max_grad_norm`.
        """
        with self._lifecycle.exclusive():
            engines = self._lifecycle.engines
            return None if engines is None else engines.grad_norm()

    @property
    def offload(self) -> str:
        """What is kept in pinned host memory. It can be set between any two steps."""
        return self._lifecycle.offload

    @offload.setter
    def offload(self, mode: Offload) -> None:
        with self._lifecycle.exclusive():
            self._lifecycle.set_offload(str(mode), self.param_groups)

    def overlap_offload(
        self, model: torch.nn.Module, budget_bytes: int | None = None
    ) -> OffloadOverlap:
        """Lets offloaded state leave during the model's forward, and return during its backward.

        It takes as much as fits under the training step's peak, and as backward has time for. With
        `budget_bytes` it takes that much instead. The result's `remove`, or another call, ends it.
        """
        with self._lifecycle.exclusive():
            earlier, self._overlap = (
                self._overlap,
                OffloadOverlap(self._lifecycle, model, budget_bytes),
            )
            if earlier is not None:
                earlier.remove()
            return self._overlap

    def turn_on_cpu_offload(self) -> None:
        """Sets `offload` to "state", unless it is on already."""
        if self.offload == "none":
            self.offload = "state"

    def turn_off_cpu_offload(self) -> None:
        """Sets `offload` to "none"."""
        self.offload = "none"

    def synchronize(self) -> None:
        """Waits for the steps so far. Call it before reading offloaded tensors in `state`."""
        with self._lifecycle.exclusive():
            self._lifecycle.synchronize()

    def refresh_masters(self) -> None:
        """Carries writes to weights over to their master copies now. A step does so by itself."""
        with self._lifecycle.exclusive():
            if not self._lifecycle.is_blank:
                self._lifecycle.current(self.param_groups).refresh_masters()

    def summary(self) -> str:
        """Routes and their reasons, shares, what to check, and backends, kernels and memory."""
        with self._lifecycle.exclusive():
            members = self._lifecycle.members(self.param_groups)
            lines = summary(members, self._lifecycle, self.skipped_steps)
            return lines if self._overlap is None else lines + self._overlap._summary()

    @outside_graphs
    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, the tensors are the state itself, and the next step changes them."""
        # The inherited method would allocate the state in every case.
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        lifecycle, groups, positions = self._lifecycle, self.param_groups, itertools.count()
        with lifecycle.exclusive():
            state: Mapping[Any, Any]
            if lifecycle.is_blank and lifecycle.is_on_meta(groups):
                state = {}
            elif lifecycle.is_blank and awaits_accelerate(groups):
                state = DeferredState.of(self._state_by_position)
            else:
                state = self._state_by_position()
            _saved_routes.record(groups, lifecycle.members(groups))
            packed = [it | {"params": [next(positions) for _ in it["params"]]} for it in groups]
        saved = {"state": state, "param_groups": packed}
        for after in self._optimizer_state_dict_post_hooks.values():
            changed = after(self, saved)
            saved = saved if changed is None else changed
        return saved

    def _state_by_position(self) -> dict[Any, Any]:
        with self._lifecycle.exclusive():
            engines = self._lifecycle.current(self.param_groups)
            self._lifecycle.synchronize()
            positions = {it.parameter: position for position, it in enumerate(engines.members)}
            return {
                positions.get(key, key): entry
                for key, entry in self._lifecycle.state.items()
                if key in positions or not isinstance(key, Tensor)
            }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes our state, `torch.optim.Muon`'s or Motif's. One that is refused changes nothing."""
        # The inherited method would round f32 state to the weights' type, and move it to them.
        saved = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            changed = before(self, saved)
            saved = saved if changed is None else changed
        with self._lifecycle.exclusive():
            _restoring.restore(self._lifecycle, self.param_groups, saved, self._state_by_position)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def load_routes(self, checkpoint: Checkpoint, key: str | None = None) -> None:
        """Takes the routes and groups of a torch.distributed.checkpoint, so that it can be loaded.

        Call it on all ranks before that load, with the checkpoint's folder or a `StorageReader`.
        `key` is where the optimizer was saved, as in "app.optim", if several have its parameters.
        A parameter that changes between Muon and AdamW loses any state that it had.
        """
        lifecycle = self._lifecycle
        with lifecycle.exclusive():
            own, router = self.param_groups, lifecycle.config.router
            restored = restore_from(checkpoint, key, own, lifecycle.members(own), router)
            # Building is collective, so if one pipeline stage may have to, all do.
            if restored is not None or lifecycle.config.guard_group is not None:
                groups, router = restored or (own, router)
                lifecycle.reroute(own, groups, router)

    def import_momentum(
        self,
        source: torch.optim.Optimizer | Mapping[str, Tensor],
        form: Literal["sum", "average"] | None = None,
    ) -> list[str]:
        """Takes momentum from another Muon over the same parameters, or from tensors by name.

        `form` says how the source kept it, and is known for PyTorch's, Motif's and our own.
        Returns the names of the parameters that got some.
        """
        lifecycle, groups = self._lifecycle, self.param_groups
        with lifecycle.exclusive():
            lifecycle.read_back()
            engines = lifecycle.current(groups)
            names = _loading.import_momentum(source, form, engines, groups, lifecycle.state)
            lifecycle.has_history = True
            return names

    def __getstate__(self) -> dict[str, Any]:
        with self._lifecycle.exclusive():
            # A copy has no engines, so one rank alone could not allocate its state later.
            self._lifecycle.allocate_deferred()
        self.synchronize()
        lifecycle, own = self._lifecycle, ("_grouping", "_warnings", "skipped", "skipped_steps")
        return {
            **{name: getattr(self, name) for name in ("defaults", "param_groups", *own)},
            # After the groups, since its copy looks for theirs.
            "_follower": self._follower,
            "state": lifecycle.state,
            "_config": lifecycle.config,
            "_is_pending": lifecycle.is_pending,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = from_legacy_pickle(state) if "_adamw" in state else dict(state)
        # The inherited `load_state_dict` also calls this, with only the state and the groups.
        if "_config" in state:
            self._follower = state.pop("_follower", Follower())
            self._lifecycle = Lifecycle(state.pop("_config"))
            self._lifecycle.is_pending = state.pop("_is_pending")
            if state["state"]:
                self._lifecycle.adopt(None, state["param_groups"])
                self._lifecycle.has_history = True
            self._taken, self._is_constructed = Taken(state["param_groups"]), True
            self._overlap, self.skipped = None, state.pop("skipped", None)
            self.skipped_steps = state.pop("skipped_steps", 0)
        self.state = state.pop("state")
        super().__setstate__(state)
