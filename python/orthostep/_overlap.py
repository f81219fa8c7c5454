"""The hooks that move offloaded state beside a model's forward and backward."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ._capturable import refusal
from ._devices import is_capturing
from ._layers import Hook, hook_gradient, is_recomputing, layers_of
from ._lifecycle import Lifecycle
from ._pacer import Pacer


class OffloadOverlap:
    """What `Muon.overlap_offload` returns."""

    def __init__(self, lifecycle: Lifecycle, model: nn.Module, budget_bytes: int | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"overlap_offload needs the model, not a {type(model).__name__}")
        if budget_bytes is not None and not (isinstance(budget_bytes, int) and budget_bytes >= 0):
            raise ValueError(f"budget_bytes must be a whole number from 0, not {budget_bytes!r}")
        if lifecycle.offload == "none":
            warnings.warn("overlap_offload has no effect until offload is set", stacklevel=3)
        self._lifecycle, self._budget_bytes = lifecycle, budget_bytes
        self._pacer: Pacer | None = None
        layers = layers_of(model)
        self._layer_count, self._backward_hook = len(layers), Hook(self._in_backward)
        self._hooks = [it.register_forward_pre_hook(Hook(self._before_layer)) for it in layers]
        self._hooks += [it.register_forward_hook(Hook(self._after_layer)) for it in layers]
        self._hooks.append(model.register_forward_hook(Hook(self._after_model)))
        self._start_anew()

    def remove(self) -> None:
        """Takes the hooks off the model, and the state off the device."""
        with self._lifecycle.exclusive():
            if self._hooks and self._lifecycle.engines is not None:
                self._lifecycle.engines.write_back()
            for hook in self._hooks:
                hook.remove()
            self._hooks, self._pacer = [], None

    def _before_layer(self, layer: nn.Module, _: object) -> None:
        if not is_recomputing():
            is_training = torch.is_grad_enabled()
            with self._pacing() as pacer:
                if pacer is not None:
                    pacer.before_layer(id(layer), is_training)

    def _after_layer(self, _layer: nn.Module, _inputs: object, output: object) -> None:
        hook_gradient(output, self._backward_hook)
        if not is_recomputing():
            with self._pacing() as pacer:
                if pacer is not None:
                    pacer.after_layer()

    def _after_model(self, *_: object) -> None:
        is_training = torch.is_grad_enabled()
        with self._pacing() as pacer:
            if pacer is not None and not is_recomputing():
                pacer.after_model(is_training)

    def _in_backward(self, _: object) -> None:
        with self._pacing() as pacer:
            if pacer is not None:
                pacer.in_backward()

    @contextmanager
    def _pacing(self) -> Iterator[Pacer | None]:
        with self._lifecycle.exclusive():
            if self._pacer is not None and not self._pacer.is_for(self._lifecycle):
                self._pacer = None
            if self._pacer is not None and is_capturing(self._pacer.device):
                raise refusal("overlap_offload", "remove it first")
            yield self._pacer

    @contextmanager
    def _around_step(self) -> Iterator[None]:
        with self._pacing() as pacer:
            if pacer is not None:
                pacer.before_step()
        yield
        if self._pacer is not None and self._pacer.is_for(self._lifecycle):
            self._pacer.after_step()
        else:
            self._start_anew()

    def _start_anew(self) -> None:
        """What was measured holds only for the engines and the mode that it was measured with."""
        engines, self._pacer = self._lifecycle.engines, None
        if self._hooks and engines and engines.has_state and engines.offload != "none":
            has_any = bool(engines.partitions)
            self._pacer = Pacer(engines, self._layer_count, self._budget_bytes) if has_any else None

    def _summary(self) -> str:
        pacer = self._pacer
        if not self._hooks or self._lifecycle.offload == "none":
            return ""
        if pacer is None or not pacer.is_for(self._lifecycle) or not pacer.limit:
            return "\noverlap: nothing is hidden yet"
        hidden, total = pacer.hidden_bytes, pacer.total_bytes
        line = f"\noverlap: the last step had {hidden:,} of {total:,} bytes fetched ahead"
        return (
            line
            if hidden == total
            else f"{line}, and the rest went through the ring: {pacer.limit}"
        )
