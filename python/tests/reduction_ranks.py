"""The eight ranks of test_reduce_in_order.py: reduction_ranks.py DEVICE FOLDER."""

import copy
import functools
import os
import pickle
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launching import run_cases
from support import bits, noise
from torch import nn
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parallel import DistributedDataParallel

from orthostep import reduce_in_order

RANKS = 8
# No number of shards divides all the rows, and each divides the columns.
SHAPES = {"first": (13, 24), "second": (1, 24), "root": (37,)}
F32, BF16 = torch.float32, torch.bfloat16


@torch.compiler.disable
def gradient(name, rank, batch):
    """Values of many sizes, so that another order of the sum gives other bits."""
    values = noise(SHAPES[name], name, rank, batch) * noise(SHAPES[name], rank, batch).exp()
    # A sum keeps this sign only if nothing but the ranks' own values is added.
    values.view(-1)[0] = -0.0
    return values


class Weight(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.weight = name, nn.Parameter(torch.zeros(SHAPES[name]))

    def forward(self, total, batch):
        weight = self.weight
        own = gradient(self.name, dist.get_rank(), batch).to(weight.device, weight.dtype)
        if isinstance(weight, DTensor):
            weight = weight.to_local()
            own = own[:, : weight.shape[1]]
        return total + (weight * own).sum()


class Model(Weight):
    """Its gradients are exactly those of `gradient`, in the type of its weights."""

    def __init__(self, dtype=F32):
        super().__init__("root")
        self.first, self.second = Weight("first"), Weight("second")
        self.to(DEVICE, dtype)

    def forward(self, batch, with_second=True):
        total = self.first(super().forward(0, batch), batch)
        return self.second(total, batch) if with_second else total


def tree(values):
    """The sum as docs/training.md defines it, which is not how the package goes about it."""
    if len(values) == 1:
        return values[0]
    half = 1 << ((len(values) - 1).bit_length() - 1)
    return tree(values[:half]) + tree(values[half:])


def mean(values, divisor=None):
    dtype = values[0].dtype
    wide = [it.numpy() if dtype == torch.float64 else it.float().numpy() for it in values]
    return torch.from_numpy(tree(wide) / np.float32(divisor or len(values))).to(dtype)


def mean_of(ranks, batch=0, dtype=F32, divisor=None):
    return lambda name: mean([gradient(name, it, batch).to(dtype) for it in ranks], divisor)


def differing(model, expected):
    """The weights whose gradients, in this rank's part, are not the expected ones."""
    names = []
    weights = [it for it in model.modules() if isinstance(it, Weight)]
    assert len(weights) == len(SHAPES)
    for module in weights:
        found, wanted = module.weight.grad, expected(module.name)
        if isinstance(found, DTensor):
            place = found.shape, found.device_mesh, found.placements
            sizes, starts = compute_local_shape_and_global_offset(*place)
            wanted = wanted[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]
            found, wanted = found.to_local().flatten(), wanted.flatten()
        if bits(found) != bits(wanted):
            names.append(module.name)
    return names


def check(model, expected, batch=0, **arguments):
    model.zero_grad()
    model(batch, **arguments).backward()
    assert not differing(model, expected)


@functools.cache
def mesh(*sizes, first=0):
    """Every rank must ask for it, whether it is in it or not."""
    ranks = first + torch.arange(np.prod(sizes)).view(sizes)
    return DeviceMesh(DEVICE, ranks, mesh_dim_names=("a", "b", "c")[: len(sizes)])


def shard(model, grid, **options):
    for module in (model.first, model.second, model):
        fully_shard(module, mesh=grid, **options)
    return model


def ordered(model):
    reduce_in_order(model)
    return model


def ddp(dtype=F32, **options):
    return DistributedDataParallel(Model(dtype), **options)


def each_layout(*sizes, dtype=F32, first=0, **options):
    """Yields a model for each size of mesh that this rank is in. A plain number stands for DDP."""
    for size in sizes:
        grid = mesh(*np.atleast_1d(size).tolist(), first=first)
        if grid.get_coordinate() is None:
            continue
        if isinstance(size, int):
            yield ordered(ddp(dtype, process_group=grid.get_group()))
        else:
            yield ordered(shard(Model(dtype), grid, **options))


def the_usual_reduction_differs():
    """Otherwise these gradients would prove nothing."""
    model = ddp()
    model(0).backward()
    assert "first" in differing(model, mean_of(range(8)))


def eight_ranks():
    for model in each_layout(8, [8], [2, 4], [4, 2], [8, 1], [1, 8]):
        for batch in range(2):
            check(model, mean_of(range(8), batch), batch)


def six_ranks_of_the_eight():
    for model in each_layout(6, [6], [2, 3], [3, 2], first=2):
        check(model, mean_of(range(2, 8)))


def odd_numbers_of_ranks():
    for count in (1, 3, 7):
        for model in each_layout(count, [count]):
            check(model, mean_of(range(count)))


def column_shards():
    def columns(weight):
        return Shard(weight.ndim - 1)

    for model in each_layout([8], [4, 2], shard_placement_fn=columns):
        check(model, mean_of(range(8)))


def options_of_ddp():
    names = ["gradient_as_bucket_view", "static_graph", "find_unused_parameters"]
    for options in [{"bucket_cap_mb": 1e-5}, *({name: True} for name in names)]:
        model = ordered(ddp(**options))
        # DDP makes new buckets after one pass, or after two for a static graph.
        for batch in range(3):
            check(model, mean_of(range(8), batch), batch)


def an_unused_weight_counts_as_zeros():
    def expected(name):
        values = [gradient(name, rank, 0) for rank in range(8)]
        if name == "second":
            values[5] = torch.zeros(SHAPES[name])
        return mean(values)

    check(ordered(ddp(find_unused_parameters=True)), expected, with_second=dist.get_rank() != 5)


def a_rank_that_has_joined_counts_as_zeros():
    def expected(name):
        return mean([*(gradient(name, rank, 1) for rank in range(7)), torch.zeros(SHAPES[name])])

    model = ordered(ddp())
    with model.join():
        check(model, mean_of(range(8)))
        if dist.get_rank() < 7:
            check(model, expected, batch=1)


def options_of_fsdp():
    offload = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    for options in ({"reshard_after_forward": False}, {"offload_policy": offload}):
        for model in each_layout([4, 2], **options):
            check(model, mean_of(range(8)))
    check(ordered(shard(Model(), mesh(8), reshard_after_forward=2)), mean_of(range(8)))
    model = Model()
    fully_shard([model.first, model.second], mesh=mesh(4, 2))
    check(ordered(fully_shard(model, mesh=mesh(8))), mean_of(range(8)))


def both_kinds_of_replicate():
    expected = mean_of(range(8))
    check(ordered(ordered(replicate(Model()))), expected)
    check(ordered(replicate_with_fsdp.replicate(Model(), mesh=mesh(8))), expected)
    rows = mesh(2, 4)["b"]
    for options in ({"device_mesh": rows}, {"process_group": rows.get_group()}):
        check(ordered(replicate(Model(), **options)), mean_of(rows.mesh.tolist()))


def tensor_parallelism():
    model, grid = Model(), mesh(2, 2, 2)
    weight = distribute_tensor(model.first.weight, grid["c"], [Shard(1)], src_data_rank=None)
    model.first.weight = nn.Parameter(weight)
    ordered(shard(model, grid["a", "b"]))

    def expected(name):
        whole = mean_of(range(dist.get_rank() % 2, 8, 2))(name)
        return whole[:, :12].repeat(1, 2) if name == "first" else whole

    check(model, expected)


def late_and_repeated_calls():
    for model in (ddp(), replicate(Model()), shard(Model(), mesh(4, 2))):
        model(1).backward()
        check(ordered(ordered(model)), mean_of(range(8)))


def compiled_models():
    # Compiling is slow, so few ranks do it.
    grid = mesh(3)
    if grid.get_coordinate() is not None:
        for model in (ddp(process_group=grid.get_group()), shard(Model(), grid)):
            check(ordered(torch.compile(model, backend="eager")), mean_of(range(3)))


def copies_of_ddp():
    model = ordered(ddp())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        check(ordered(twin), mean_of(range(8)))


def other_types_of_weights():
    for dtype in (BF16, torch.float16, torch.float64):
        for model in each_layout(6, [6], [2, 3], [3, 2], dtype=dtype, first=2):
            check(model, mean_of(range(2, 8), dtype=dtype))


def mixed_precision():
    def expected(weights, reduced, name):
        values = [gradient(name, rank, 0).to(BF16).to(reduced) for rank in range(8)]
        return mean(values).to(weights)

    for weights, reduced in ((F32, F32), (F32, BF16), (BF16, F32)):
        policy = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=reduced)
        for model in each_layout([8], [4, 2], [8, 1], dtype=weights, mp_policy=policy):
            check(model, partial(expected, weights, reduced))


def a_divide_factor_set_before_or_after():
    for grid in (mesh(8), mesh(4, 2), mesh(8, 1)):
        model = shard(Model(), grid)
        model.first.set_gradient_divide_factor(3.0)
        reduce_in_order(model)
        model.second.set_gradient_divide_factor(1.0)
        divisors = {"first": 3, "second": 1, "root": 8}
        for _ in range(2):
            check(model, lambda name, by=divisors: mean_of(range(8), divisor=by[name])(name))


def accumulation_with_one_reduction():
    def expected(name):
        own = [[gradient(name, rank, batch) for batch in range(3)] for rank in range(8)]
        return mean([a + b + c for a, b, c in own])

    for model in each_layout(8, [8], [4, 2], [8, 1]):
        is_ddp = isinstance(model, DistributedDataParallel)
        for batch in range(3):
            if not is_ddp:
                model.set_requires_gradient_sync(batch == 2)
            with model.no_sync() if is_ddp and batch < 2 else nullcontext():
                model(batch).backward()
        assert not differing(model, expected)


def accumulation_with_a_reduction_each_time():
    first, second = mean_of(range(8), 0), mean_of(range(8), 1)
    for skips_all_reduce in (False, True):
        for model in each_layout([8], [4, 2], [8, 1]):
            for batch in range(2):
                model.set_requires_all_reduce(batch == 1 or not skips_all_reduce)
                model(batch).backward()
            assert not differing(model, lambda name: first(name) + second(name))

    def under_ddp(name):
        return mean([first(name) + gradient(name, rank, 1) for rank in range(8)])

    model = ordered(ddp())
    for batch in range(2):
        model(batch).backward()
    assert not differing(model, under_ddp)


def refuses(model, words):
    with pytest.raises(ValueError, match=words):
        reduce_in_order(model)


def refusals_of_what_is_not_wrapped():
    refuses(Model(), "the model is not under DistributedDataParallel")
    refuses(ddp().module, "the model is not under")
    model = Model()
    fully_shard(model.first, mesh=mesh(8))
    refuses(model, "parameter weight is not under")
    with pytest.raises(TypeError, match="takes a module, not a list"):
        reduce_in_order([model])


def refusals_of_ddp():
    for model in (ddp(), replicate(Model())):
        model.register_comm_hook(None, allreduce_hook)
        refuses(model, "the model has a communication hook already")
    model = ddp()
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    refuses(model, "communication hook already")
    with pytest.raises(RuntimeError, match="only be called once"):
        ordered(ddp()).register_comm_hook(None, allreduce_hook)
    table = nn.Sequential(nn.Embedding(4, 4, sparse=True, device=DEVICE))
    refuses(DistributedDataParallel(table), "sparse gradients in module.0")
    model = Model()
    delayed = {"delay_all_reduce_named_params": [("weight", model.weight)]}
    delayed |= {"param_to_hook_all_reduce": model.weight}
    devices = [torch.cuda.current_device()] if DEVICE == "cuda" else None
    refuses(DistributedDataParallel(model, devices, **delayed), "delay_all_reduce_named_params")
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        refuses(replicate(Model()), "python_reducer")


def refusals_of_fsdp():
    class Own(DefaultReduceScatter):
        pass

    for setter, value in (("set_custom_reduce_scatter", Own()), ("set_all_reduce_hook", id)):
        model = shard(Model(), mesh(4, 2))
        getattr(model.second, setter)(value)
        refuses(model, f"module second has a reduction of its own, from {setter}")
        # The modules that passed their checks still reduce as they did.
        twin = shard(Model(), mesh(4, 2))
        for it in (model, twin):
            it(0).backward()
        assert bits(model.first.weight.grad.to_local()) == bits(twin.first.weight.grad.to_local())
        model = ordered(shard(Model(), mesh(4, 2)))
        getattr(model.second, setter)(value)
        with pytest.raises(ValueError, match=setter):
            model(0).backward()
    columns = DeviceMesh(DEVICE, torch.arange(8).view(2, 4).T, mesh_dim_names=("a", "b"))
    refuses(shard(Model(), columns), r"ranks do not ascend: \[0, 4, 1, 5")


def late_gradients_and_no_host_wait():
    """On a GPU, the host queues the whole reduction before the gradients have been computed."""

    def delay(gradient):
        if DEVICE == "cuda":
            torch.cuda._sleep(50_000_000)
        return gradient.clone()

    for model in each_layout(8, [8], [4, 2], [8, 1]):
        for batch in range(3):
            model.zero_grad()
            loss = model(batch)
            loss.register_hook(delay)
            if DEVICE == "cuda" and batch == 2:
                torch.cuda.set_sync_debug_mode("error")
            try:
                loss.backward()
            finally:
                if DEVICE == "cuda":
                    torch.cuda.set_sync_debug_mode("default")
            assert not differing(model, mean_of(range(8), batch))


CASES = [
    the_usual_reduction_differs,
    eight_ranks,
    six_ranks_of_the_eight,
    odd_numbers_of_ranks,
    column_shards,
    options_of_ddp,
    an_unused_weight_counts_as_zeros,
    a_rank_that_has_joined_counts_as_zeros,
    options_of_fsdp,
    both_kinds_of_replicate,
    tensor_parallelism,
    late_and_repeated_calls,
    compiled_models,
    copies_of_ddp,
    other_types_of_weights,
    mixed_precision,
    a_divide_factor_set_before_or_after,
    accumulation_with_one_reduction,
    accumulation_with_a_reduction_each_time,
    late_gradients_and_no_host_wait,
    refusals_of_what_is_not_wrapped,
    refusals_of_ddp,
    refusals_of_fsdp,
]


def run_rank(rank, folder):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < RANKS:
            # NCCL lets ranks share a GPU if each claims a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=RANKS)
    run_cases(CASES, folder)


DEVICE = sys.argv[1] if __name__ in ("__main__", "__mp_main__") else None

if __name__ == "__main__":
    # Forked ranks need not each import PyTorch, but CUDA does not survive a fork.
    method = "spawn" if DEVICE == "cuda" else "fork"
    if method == "fork":
        # The first compilation imports much more.
        torch.compile(lambda it: it + 1, backend="eager")(torch.ones(1))
    torch.multiprocessing.start_processes(run_rank, [Path(sys.argv[2])], RANKS, start_method=method)
