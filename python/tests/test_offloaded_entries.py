"""Frameworks that move the state to the GPU never have all of an offloaded one there."""

import gc
import io
from contextlib import contextmanager

import pytest
import torch
from support import ending, named, run, train
from torch.overrides import TorchFunctionMode

from orthostep import Muon

SHAPES = {
    f"{kind}{it}": shape for it in range(8) for kind, shape in [("w", (64, 64)), ("b", (2048,))]
}
# Of one parameter's moments, and of all.
ENTRY_BYTES = 16 << 10
STATE_BYTES = len(SHAPES) * ENTRY_BYTES


class OnGpu(torch.Tensor):
    """Stands in for a copy on a GPU, and counts the bytes of those that are alive."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True
    alive = peak = 0

    def to(self, _):
        return self.as_subclass(torch.Tensor).clone()

    def __del__(self):
        OnGpu.alive -= self.nbytes


class PretendedGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.to or str(args[1]) != "cuda":
            return function(*args, **(kwargs or {}))
        OnGpu.alive += args[0].nbytes
        OnGpu.peak = max(OnGpu.peak, OnGpu.alive)
        return args[0].clone().as_subclass(OnGpu)


@contextmanager
def peak_on_gpu(device):
    """A list, which at the end has the most bytes that were added at one time."""
    found = []
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield found
        found.append(torch.cuda.max_memory_allocated() - before)
    else:
        OnGpu.peak = before = OnGpu.alive
        with PretendedGpu():
            yield found
        found.append(OnGpu.peak - before)


def as_accelerate_does(optimizer):
    from accelerate.optimizer import move_to_device

    optimizer.load_state_dict(move_to_device(optimizer.state_dict(), torch.device("cuda")))


def as_lightning_does(optimizer):
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    _optimizer_to_device(optimizer, torch.device("cuda"))


@pytest.mark.parametrize("move", [as_accelerate_does, as_lightning_does])
@pytest.mark.parametrize("offload", ["state", "all"])
def test_only_one_parameters_state_is_on_the_gpu_at_a_time(device, move, offload):
    parameters = named(device, SHAPES)
    optimizer = Muon(parameters, offload=offload)
    train(optimizer, parameters, [0, 1])
    with peak_on_gpu(device) as peak:
        move(optimizer)
    assert 0 < peak[0] <= 2 * ENTRY_BYTES
    train(optimizer, parameters, [2])
    assert ending(optimizer, parameters) == run(device, shapes=SHAPES)

    # Ordinary entries do go there whole, and the measure shows it.
    optimizer.state.update({key: dict(entry) for key, entry in optimizer.state.items()})
    with peak_on_gpu(device) as peak:
        move(optimizer)
    assert peak[0] >= STATE_BYTES


def test_they_are_saved_and_mapped_as_ordinary_dicts():
    saved, file = Muon(named("cpu"), offload="all").state_dict(), io.BytesIO()
    torch.save(saved, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["state"][5].keys() == {"step", "exp_avg", "exp_avg_sq"}
    shapes = torch.utils._pytree.tree_map_only(torch.Tensor, lambda it: it.numel(), saved["state"])
    assert shapes[5] == {"step": 0, "exp_avg": 16, "exp_avg_sq": 16}
