"""A rank of test_accelerate_fsdp2.py: accelerate_ranks.py DEVICE FOLDER."""

import gc
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from launching import run_cases, share_the_device
from recipes import HALFWAY, STEPS, batch, final_bits, fresh_model
from spies import state_allocations
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

import orthostep


def make_accelerator():
    accelerator = Accelerator(cpu=DEVICE == "cpu")
    if DEVICE == "cpu":
        # accelerate turns FSDP on for GPUs only, though its code for it runs on CPUs too.
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin()
    assert accelerator.is_fsdp2 and accelerator.device.type == DEVICE
    return accelerator


def are_freed(storages):
    """accelerate broadcasts the weights, and gloo's thread may hold the last ones a moment more."""
    gc.collect()
    for _ in range(1000):
        if all(it.expired() for it in storages):
            return True
        time.sleep(0.01)
    return False


def train(resumes):
    model = fresh_model(resumes)
    unsharded = [StorageWeakRef(it.untyped_storage()) for it in model.parameters()]
    optimizer = orthostep.Muon(model, lr=1e-3, offload="state")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    assert are_freed(unsharded), "the unsharded weights are still held"
    assert all(isinstance(it, DTensor) for it in model.parameters())
    if accelerator.is_main_process:
        assert "matrix" in optimizer.optimizer.summary()
    if resumes:
        accelerator.load_state(FOLDER / "saved")
    for step in range(HALFWAY if resumes else 0, STEPS):
        accelerator.backward(model(batch(step, dist.get_rank()).to(accelerator.device)))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step + 1 == HALFWAY:
            accelerator.save_state(FOLDER / "saved")
    found = final_bits(model, optimizer)
    accelerator.free_memory()
    return found


def fsdp2_resumes_and_never_holds_the_unsharded_state():
    with state_allocations() as whole:
        orthostep.Muon(fresh_model(False), offload="state").state  # noqa: B018
    with state_allocations() as sizes:
        assert train(resumes=False) == train(resumes=True)
    print(f"rank {dist.get_rank()}: allocated {sizes} bytes of state; unsharded, {whole[0]}")
    assert len(sizes) == 2 and max(sizes) < 0.6 * whole[0]


CASES = [fsdp2_resumes_and_never_holds_the_unsharded_state]

if __name__ == "__main__":
    DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
    share_the_device(DEVICE)
    accelerator = make_accelerator()
    run_cases(CASES, FOLDER)
