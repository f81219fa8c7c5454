"""One of the eight ranks of test_torchrun.py: ranks.py DEVICE FOLDER [own]."""

import json
import os
import sys
import time
import traceback
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_model import TOKENS, Model, mesh, shard
from support import bits, ending, named, noise, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import orthostep


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_equal(model, optimizer, twin, its_optimizer):
    """Each rank's blocks of the weights and the state, against one process's."""
    optimizer.synchronize()
    for (name, own), other in zip(model.named_parameters(), twin.parameters(), strict=True):
        expected = {"weight": other, **its_optimizer.state[other]}
        found = {"weight": own, **optimizer.state[own]}
        assert found.keys() == expected.keys()
        for key, value in found.items():
            wanted = expected[key]
            if isinstance(value, DTensor):
                place = value.shape, value.device_mesh, value.placements
                sizes, starts = compute_local_shape_and_global_offset(*place)
                wanted = wanted[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]
                value = value.to_local()
                if not value.numel() and not wanted.numel():
                    continue
            assert bits(value) == bits(wanted), f"{key} of {name} differs"


def step_both(model, optimizer, twin, its_optimizer, step, **arguments):
    """A real backward pass, on another batch for each rank. The twin is given its gradients."""
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank() // 2)
    model(torch.randint(TOKENS, (16,), generator=generator).to(DEVICE)).backward()
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.grad = whole(own.grad).to("cpu", copy=True)
        assert other.grad.any()
    optimizer.step(**arguments)
    its_optimizer.step(**arguments)
    optimizer.zero_grad()


def compare(lay_out, chunk_size=2, warmup_step=5, options=(), **shape):
    """The twin is one process on the CPU backend."""
    model, twin = lay_out(Model(DEVICE, **shape)), Model("cpu", **shape)
    options = {"chunk_size": chunk_size, "warmup_step": warmup_step, **dict(options)}
    both = model, Muon(model, lr=0.02, **options), twin, Muon(twin, lr=0.02)
    for step in range(2):
        step_both(*both, step)
    assert_equal(*both)


def sharded(dense, experts=None):
    return lambda model: shard(model, mesh(DEVICE, *dense), experts and mesh(DEVICE, *experts))


def ddp():
    compare(nn.parallel.DistributedDataParallel, options={"process_group": dist.group.WORLD})


def uneven():
    def lay_out(model):
        stacks = {it for name, it in model.named_parameters() if "experts" in name}
        for stack in stacks:
            stack.register_post_accumulate_grad_hook(lambda it: dist.all_reduce(it.grad) and None)
        return shard(model, mesh(DEVICE, 8), ignored_params=stacks)

    compare(lay_out, 1, 0, {"process_group": dist.group.WORLD}, experts=4, rows=(33, 19))


def stages():
    stage = mesh(DEVICE, 2, 2, 2)["b", "c"]
    options = {"guard_group": dist.group.WORLD}
    compare(partial(shard, dense=stage), options=options, first_layer=dist.get_rank() // 4)


def tensor_parallel():
    def lay_out(model):
        grid = mesh(DEVICE, 4, 2)
        plan = {"w1": ColwiseParallel(), "w2": RowwiseParallel()}
        parallelize_module(model.layers["0"], grid["b"], plan, src_data_rank=None)
        return shard(model, grid["a"])

    compare(lay_out)


def resharding(**rules):
    """Saved under one layout and offload mode, and resumed under another."""
    twin, saved = Model("cpu", experts=2 if rules else 8), None
    its_optimizer = Muon(twin, lr=0.02, **rules)
    layouts = [sharded([8], [4, 2]), sharded([2, 4]), sharded([8])]
    for step, (lay_out, offload) in enumerate(
        zip(layouts, ["state", "none", "state"], strict=True)
    ):
        model = lay_out(Model(DEVICE, experts=2 if rules else 8))
        optimizer = Muon(model, lr=9 if saved else 0.02, offload=offload, **rules)
        if saved:
            state = dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))
            dcp.load(state, checkpoint_id=saved)
            set_state_dict(
                model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
            )
        step_both(model, optimizer, twin, its_optimizer, step)
        assert_equal(model, optimizer, twin, its_optimizer)
        if step < 2:
            saved = FOLDER / f"checkpoint-{len(rules)}-{step}"
            state = dict(zip(["model", "optim"], get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=saved)
    # A state that is whole loads too.
    optimizer.state.clear()
    optimizer.load_state_dict(its_optimizer.state_dict())
    assert_equal(model, optimizer, twin, its_optimizer)


def spread(tensor, grid, *placements):
    return distribute_tensor(tensor.to(DEVICE), grid, placements, src_data_rank=None)


def plain_and_sharded():
    """A plain tensor is its rank's own, but a bad gradient on one stops all."""
    rank, grid = dist.get_rank(), mesh(DEVICE, 8)
    shapes = {
        "layers.0.wq.weight": (12, 8),
        "layers.0.wk.weight": (12, 8),
        f"own{rank}": (rank + 1, 8),
    }
    twins, config = named("cpu", shapes), {"head_dim": 4, "threshold": 10}
    weights = [spread(it.detach().clone(), grid, Shard(0)) for _, it in twins[:2]]
    weights = [*map(nn.Parameter, weights), named(DEVICE, shapes)[2][1]]
    optimizer = Muon(list(zip(shapes, weights, strict=True)), clip_config=config)
    alone = Muon(twins, clip_config=config)
    for (name, twin), weight in zip(twins, weights, strict=True):
        twin.grad = noise(twin.shape, name, 1)
        weight.grad = torch.empty_like(weight)
    weights[0].grad = spread(twins[0][1].grad, grid, Shard(0))
    part = twins[1][1].grad.to(DEVICE) * (rank == 3)
    weights[1].grad = DTensor.from_local(part, grid, [Partial()])
    weights[2].grad = twins[2][1].grad.to(DEVICE) / (rank != 5)
    with pytest.warns(RuntimeWarning, match="own5"):
        optimizer.step()
    weights[2].grad = twins[2][1].grad.to(DEVICE)
    optimizer.step(qk_logits={0: torch.tensor([1.0, 10 * rank, 80 - rank], device=DEVICE)})
    alone.step(qk_logits={0: torch.tensor([1.0, 70, 80])})
    assert [bits(whole(it)) for it in weights] == [bits(it) for _, it in twins]

    weights[0].grad = None if rank == 2 else weights[0].grad
    with pytest.raises(RuntimeError, match="rank 2 has no gradient for layers.0.wq.weight"):
        optimizer.step()


def stages_skip_together():
    parameters = named(DEVICE, {f"stage{dist.get_rank()}": (4, 4)})
    optimizer = Muon(parameters, guard_group=dist.group.WORLD)
    train(optimizer, parameters, [0])
    before = ending(optimizer, parameters)
    parameters[0][1].grad /= dist.get_rank() != 6
    with pytest.warns(RuntimeWarning, match="stage6"):
        optimizer.step()
    assert ending(optimizer, parameters) == before


def refusals():
    grid = mesh(DEVICE, 8)
    partial_weight = DTensor.from_local(torch.ones(2, 2, device=DEVICE), grid, [Partial()])
    with pytest.raises(ValueError, match="odd has placement Partial"):
        Muon([("odd", nn.Parameter(partial_weight))])
    weight = nn.Parameter(spread(torch.ones(8, 8), grid, Shard(0)))
    with pytest.raises(RuntimeError, match="ranks disagree.*lr"):
        Muon([("w", weight)], lr=1 + (dist.get_rank() == 4))
    other = spread(torch.ones(8, 8), grid, Replicate())
    with pytest.raises(ValueError, match="of w is sharded otherwise"):
        Muon([("w", weight)]).import_momentum({"w": other}, "sum")
    if DEVICE == "cuda":
        model = shard(Model(DEVICE), grid, offload_policy=CPUOffloadPolicy())
        with pytest.raises(ValueError, match="CPUOffloadPolicy.*offload="):
            Muon(model)


def stage_without_a_group(is_first=False, guarded=False):
    """No group has just this stage's ranks, and none is made. Unguarded, one stage works alone."""
    stage = mesh(DEVICE, 2, 2, 2)["b", "c"]
    if dist.get_rank() >= 4 and not guarded:
        return
    twins = named("cpu", {"w": (9, 8), "v": (8, 12)})
    places = Replicate(), Shard(0)
    weights = [
        (name, nn.Parameter(spread(it.detach().clone(), stage, *places))) for name, it in twins
    ]
    no_group = mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", None)
    with no_group, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        optimizer = Muon(weights, guard_group=dist.group.WORLD if guarded else None)
    falls_back = DEVICE == "cuda" and is_first and not OWN
    assert any("device_id" in str(it.message) for it in said) == falls_back
    path = "a communicator of its own" if OWN or falls_back else "process group default_pg"
    assert f"with 4 ranks over {dist.get_backend()}, on {path}" in optimizer.summary().lower()
    train(Muon(twins), twins, [0])
    for (_, weight), (_, twin) in zip(weights, twins, strict=True):
        weight.grad = spread(twin.grad, stage, *places)
    optimizer.step()
    assert [bits(whole(it)) for _, it in weights] == [bits(it) for _, it in twins]


CASES = {
    # Until the second of these, the default group has not connected.
    "one stage alone, unconnected": partial(stage_without_a_group, is_first=True),
    "guarded stages, unconnected": partial(stage_without_a_group, guarded=True),
    "dp8": ddp,
    "fsdp8": partial(compare, sharded([8])),
    "hsdp2x4": partial(compare, sharded([2, 4])),
    "fsdp8_ep8": partial(compare, sharded([8], [1, 8])),
    "fsdp8_ep2": partial(compare, sharded([8], [4, 2])),
    "fsdp8_ep4": partial(compare, sharded([8], [2, 4])),
    "hsdp_ep2": partial(compare, sharded([2, 4], [2, 2, 2])),
    "two experts, fsdp8_ep2": partial(compare, sharded([8], [4, 2]), experts=2),
    "two experts, hsdp_ep2": partial(compare, sharded([2, 4], [2, 2, 2]), experts=2),
    "uneven": uneven,
    "pp2_hsdp2x2": stages,
    "resharding": resharding,
    "resharding with every rule": partial(
        resharding,
        normuon=True,
        hyperball=True,
        stochastic_rounding=True,
        momentum_dtype=torch.bfloat16,
        max_grad_norm=0.01,
    ),
    "plain and sharded": plain_and_sharded,
    "refusals": refusals,
    "fsdp4_tp2": tensor_parallel,
    "all-gather": partial(compare, sharded([8]), options={"use_distributed_muon": True}),
    "stages skip together": stages_skip_together,
    "one stage alone": stage_without_a_group,
}

if __name__ == "__main__":
    DEVICE, FOLDER, RANK = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
    OWN = sys.argv[3:] == ["own"]
    Muon = partial(orthostep.Muon, own_communicator=True) if OWN else orthostep.Muon
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK % torch.cuda.device_count())
        if torch.cuda.device_count() < 8:
            # NCCL lets ranks share a GPU if each claims a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    with (FOLDER / f"{RANK}.jsonl").open("w") as results:
        for name, case in CASES.items():
            started, result = time.monotonic(), "passed"
            try:
                case()
            except (Exception, pytest.fail.Exception):
                result = traceback.format_exc()
                print(f"rank {RANK}, {name}: {result}", file=sys.stderr, flush=True)
            print(json.dumps([name, result]), file=results, flush=True)
            if RANK == 0:
                print(f"{name}: {time.monotonic() - started:.1f} s", flush=True)
    dist.barrier()
    dist.destroy_process_group()
