"""The optimizer."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from . import _loading, _native, _saved_routes
from ._clip import Clip, Logits
from ._devices import Settings, outside_graphs
from ._engines import Engines, Recipe, State
from ._groups import KINDS_KEY, Grouping, Params, as_groups, name_all, with_parameters
from ._legacy_routes import from_legacy_pickle
from ._options import Group, check_keys, defaults_of, options_of, steps_of, type_name
from ._ranks import Sharding
from ._router import Router
from ._summary import summary
from ._warnings import UNNAMED, WarnOnce

Offload = Literal["none", "state", "all"]
Loss = TypeVar("Loss")


class Muon(torch.optim.Optimizer):
    """Muon for matrices and AdamW for the rest, in place on PyTorch's tensors.

    `params` is a model, which is routed by its modules, or its parameters, or a list of groups.
    An option that is None takes the `preset`'s value. With `preset="torch"`, the first nine
    arguments mean what they do in `torch.optim.Muon`. docs/pytorch.md describes them all.

    Ranks that share a parameter must build the optimizer together, and step together.
    """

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
    ) -> None:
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
            adamw_betas=adamw_betas,
            adamw_eps=adamw_eps,
            momentum_dtype=type_name(momentum_dtype),
            master_weights=master_weights,
            none_grad=none_grad,
            expert_keys=expert_keys,
            inexact=inexact,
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
        )
        if time_limit is not None and not 0.001 <= time_limit < math.inf:
            raise ValueError(f"option time_limit: must be 0.001 seconds or more, not {time_limit}")
        adamw = {"lr": adamw_lr, "weight_decay": adamw_weight_decay}
        own = {name: value for name, value in adamw.items() if value is not None}
        self._grouping, self._advice = Grouping(own, decay_norms_and_biases, ns_steps), WarnOnce()
        router = Router(list((routes or {}).items()), strict=preset == "torch")
        groups, routed = as_groups(params, router, defaults, self._grouping)
        self._recipe = Recipe(routed, settings, clip_config, process_group, guard_group, time_limit)
        self._engines: Engines | None = None
        #: The tensor whose gradient made the guard skip the last step, or None if it was taken.
        self.skipped: str | None = None
        super().__init__(groups, defaults)
        members = self._current().members
        router.warn_of_unused(members)
        if routed.kinds and not isinstance(params, torch.nn.Module):
            self._advice.give(UNNAMED)
        self._advice.check_types(members, self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, as several if its parameters need different rates or decays.

        This builds the engine anew, and briefly holds the state twice.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"a group must be a dict, not a {type(param_group).__name__}")
        recipe, index, given = self._recipe, len(self.param_groups), dict(param_group)
        check_keys(given, index)
        named, by_shape = name_all(given, index, recipe.router, self.defaults)
        router = recipe.router
        if kinds := {**given.pop(KINDS_KEY, {}), **by_shape}:
            router = replace(router, kinds={**router.kinds, **kinds})
        if "momentum_dtype" in given:
            given["momentum_dtype"] = type_name(given["momentum_dtype"])
        if "ns_coefficients" in given and self._grouping.ns_steps is None:
            given.setdefault("ns_steps", steps_of(given["ns_coefficients"]))
        groups = self._grouping.divide(with_parameters(given, named), router, self.defaults)
        try:
            self._recipe = replace(recipe, router=router)
            for position, group in enumerate(groups):
                rate = group.get("lr", self.defaults["lr"])
                is_adamw = group.get("use_muon") is False and "lr" not in group
                if isinstance(rate, Tensor) and (position or is_adamw):
                    # Schedulers write to a tensor in place, once for each group.
                    group["lr"] = rate.clone()
                _native.check_options(options_of(self.defaults | group))
                super().add_param_group(group)
            if by_shape:
                self._advice.give(UNNAMED)
            if self._engines is not None:
                self._advice.check_types(self._current().members, self.param_groups)
        except BaseException:
            del self.param_groups[index:]
            self._recipe = recipe
            raise

    @overload
    def step(self, closure: None = None, qk_logits: Logits | None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss], qk_logits: Logits | None = None) -> Loss: ...
    def step(
        self, closure: Callable[[], Loss] | None = None, qk_logits: Logits | None = None
    ) -> Loss | None:
        """Takes one step, and then applies QK-clip if each layer's largest logits are given.

        If a gradient on any rank is not finite, all ranks skip the step and warn.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._step(qk_logits)
        return loss

    @outside_graphs
    @torch.no_grad()
    def _step(self, logits: Logits | None) -> None:
        engines = self._current()
        if logits is not None and len(logits) and not any(part.clip for part in engines.partitions):
            if self._recipe.clip_config:
                # Says why, if fused weights are there but cannot be clipped.
                Clip.find_fused(self._recipe.clip_config, engines.members)
            raise ValueError(
                "qk_logits need a clip_config, and parameters named as layers.0.wq.weight, "
                "layers.0.q_proj.weight or layers.0.qkv_proj.weight is"
            )
        self._advice.check_betas(engines.members, self.param_groups)
        self.skipped = engines.step(self.param_groups, self.state, logits)
        for group in self.param_groups:
            for parameter in group["params"] if group["none_grad"] else ():
                parameter.grad = None
        if self.skipped is not None:
            cause = f"a gradient or logit of {self.skipped} is not finite, or is huge"
            warnings.warn(f"the step was skipped: {cause}", RuntimeWarning, stacklevel=1)

    @property
    def offload(self) -> str:
        """What is kept in pinned host memory. It can be set between any two steps."""
        return self._recipe.settings.offload

    @offload.setter
    def offload(self, mode: Offload) -> None:
        engines = self._current()
        try:
            engines.set_offload(str(mode), self.state)
        except BaseException:
            engines.set_offload(self.offload, self.state)
            raise
        self._recipe = replace(self._recipe, settings=replace(self._recipe.settings, offload=mode))

    def turn_on_cpu_offload(self) -> None:
        """Sets `offload` to "state", unless it is on already."""
        if self.offload == "none":
            self.offload = "state"

    def turn_off_cpu_offload(self) -> None:
        """Sets `offload` to "none"."""
        self.offload = "none"

    def synchronize(self) -> None:
        """Waits for the steps so far. Call it before reading offloaded tensors in `state`."""
        if self._engines is not None:
            self._engines.synchronize()

    @torch.no_grad()
    def refresh_masters(self) -> None:
        """Call it after writing through `.data` to weights that have master copies.

        Other writes are noticed without it.
        """
        engines = self._current()
        engines.follow_masters(engines.mastered)

    def summary(self) -> str:
        """Routes and their reasons, shares, what to check, and backends, kernels and memory."""
        return summary(self._current())

    def state_dict(self) -> dict[str, Any]:
        """As in PyTorch, the tensors are the state itself, and the next step changes them."""
        engines = self._current()
        engines.synchronize()
        _saved_routes.record(self.param_groups, engines.members)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes our state, `torch.optim.Muon`'s or Motif's. One that is refused changes nothing."""
        # The inherited method would round f32 state to the weights' type, and move it to them.
        saved = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            changed = before(self, saved)
            saved = saved if changed is None else changed
        with torch.no_grad():
            self._load(saved)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _load(self, saved: Mapping[str, Any]) -> None:
        engines, recipe, theirs = self._current(), self._recipe, _loading.saved_groups(saved)
        restored = _saved_routes.restore(theirs, self.param_groups, engines.members, recipe.router)
        rebuilds = restored is not None
        if recipe.guard_group is not None and engines.members:
            # Building is collective, so if one pipeline stage must, all do.
            votes = torch.tensor([int(rebuilds)], device=engines.members[0].parameter.device)
            rebuilds = bool(Sharding.over(recipe.guard_group).all_reduce_max(votes))
        if not rebuilds:
            _loading.load(saved, engines, self.param_groups, self.state)
            return
        groups, router = restored or (self.param_groups, recipe.router)
        recipe = replace(recipe, router=router)
        state: State = {}
        self.synchronize()
        engines = Engines(recipe, groups, state)
        _loading.load(saved, engines, groups, state)
        self._recipe, self._engines, self.param_groups[:] = recipe, engines, groups
        self.state.clear()
        self.state.update(state)

    @torch.no_grad()
    def import_momentum(
        self,
        source: torch.optim.Optimizer | Mapping[str, Tensor],
        form: Literal["sum", "average"] | None = None,
    ) -> list[str]:
        """Takes momentum from another Muon over the same parameters, or from tensors by name.

        `form` says how the source kept it, and is known for PyTorch's, Motif's and our own.
        Returns the names of the parameters that got some.
        """
        return _loading.import_momentum(
            source, form, self._current(), self.param_groups, self.state
        )

    @torch.no_grad()
    def _current(self) -> Engines:
        """The engines, built anew if the parameters are no longer those that they had."""
        if self._engines is None or not self._engines.follow(self.param_groups, self.state):
            self.synchronize()
            self._engines = Engines(self._recipe, self.param_groups, self.state)
        return self._engines

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()
        own = {"_recipe": self._recipe, "_grouping": self._grouping, "skipped": self.skipped}
        return {**super().__getstate__(), **own, "_advice": self._advice, "_engines": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_adamw" in state:
            state = from_legacy_pickle(state)
        super().__setstate__(state)
