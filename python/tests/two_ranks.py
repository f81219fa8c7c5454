"""A rank of test_two_ranks.py, under accelerate with DDP: two_ranks.py DEVICE FOLDER."""

import random
import signal
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import test_trainer
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from launching import run_cases, share_the_device
from layered import Layered, hidden_share
from recipes import HALFWAY, STEPS, batch, final_bits, fresh_model, own_block
from replays import history
from sharded_model import Model, mesh, shard
from spies import state_allocations
from support import bits, ending, feed, named, noise, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import orthostep
from orthostep import Muon
from orthostep._partition import Partition


def take_steps(model, optimizer, steps):
    for step in steps:
        model(batch(step, dist.get_rank()).to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(model):
    return shard(model, mesh(DEVICE, 2))


def accelerate_with_ddp_resumes():
    def run(resumes):
        model = fresh_model(resumes).to(accelerator.device)
        optimizer = orthostep.Muon(model, lr=1e-3, offload="state", process_group=dist.group.WORLD)
        model, optimizer = accelerator.prepare(model, optimizer)
        assert isinstance(model, nn.parallel.DistributedDataParallel)
        if resumes:
            accelerator.load_state(FOLDER / "ddp", map_location="cpu")
        else:
            take_steps(model, optimizer, range(HALFWAY))
            accelerator.save_state(FOLDER / "ddp")
        take_steps(model, optimizer, range(HALFWAY, STEPS))
        found = final_bits(model, optimizer)
        accelerator.free_memory()
        accelerator.wait_for_everyone()
        return found

    assert run(resumes=False) == run(resumes=True)


def torchtitans_container_resumes():
    from torchtitan.components.optimizer import OptimizersContainer

    def run(resumes):
        model = sharded(fresh_model(resumes).to(DEVICE))
        model_parts = [model]
        parts = iter(model_parts)
        optimizers = OptimizersContainer(
            model_parts,
            lambda _, **options: orthostep.Muon(next(parts), **options),
            {"lr": 5 if resumes else 1e-3, "offload": "state"},
        )
        if not resumes:
            take_steps(model, optimizers, range(HALFWAY))
        state = {"model": model.state_dict(), "optimizer": optimizers}
        (dcp.load if resumes else dcp.save)(state, checkpoint_id=FOLDER / "titan")
        take_steps(model, optimizers, range(HALFWAY, STEPS))
        return final_bits(model, optimizers.optimizers[0])

    assert run(resumes=False) == run(resumes=True)


def torchaos_float8_weights_are_stepped():
    """The twin has plain weights, and is given the gradients of a real float8 pass."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def make():
        # With biases among the weights, FSDP2 gathers bytes. gloo cannot gather float8.
        model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32))
        model.load_state_dict({key: noise(it.shape, key) for key, it in model.state_dict().items()})
        return model.to(DEVICE)

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = fully_shard(convert_to_float8_training(make(), config=config), mesh=mesh(DEVICE, 2))
    twin = fully_shard(make(), mesh=mesh(DEVICE, 2))
    assert all(type(it.weight._local_tensor) is not torch.Tensor for it in model)
    optimizer, its_optimizer, start = Muon(model, offload="state"), Muon(twin), make()
    for step in range(2):
        model(noise((16, 32), step, dist.get_rank()).to(DEVICE)).square().mean().backward()
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = own.grad.clone()
        optimizer.step()
        its_optimizer.step()
        optimizer.zero_grad()
    for own, other, first in zip(*(it.parameters() for it in (model, twin, start)), strict=True):
        assert bits(getattr(own._local_tensor, "_tensor", own._local_tensor)) == bits(
            other.to_local()
        )
        assert not torch.equal(other.full_tensor(), first)


def built_before_sharding_or_on_meta():
    def run(way):
        model = Model("meta" if way == "on meta" else DEVICE)
        optimizer = None if way == "after" else Muon(model, offload="state")
        sharded(model)
        if way == "on meta":
            model.to_empty(device=DEVICE).load_state_dict(sharded(Model(DEVICE)).state_dict())
        optimizer = optimizer or Muon(model, offload="state")
        take_steps(model, optimizer, range(2))
        return final_bits(model, optimizer, 2)

    with state_allocations() as sizes:
        assert run("after") == run("before") == run("on meta")
    assert sizes == [sizes[0]] * 3


def gathered_parameters_are_not_taken_for_new_ones():
    """After a forward pass with no backward, the model shows those of its root gathered."""
    model = sharded(Model(DEVICE))
    optimizer, shards = Muon(model, offload="state"), set(model.parameters())
    with torch.no_grad():
        model(batch(0).to(DEVICE))
    assert not shards & set(model.parameters())
    optimizer.state_dict()
    assert set(optimizer.state) == shards


def one_rank_alone_may_read_a_new_optimizer():
    optimizer = Muon(sharded(Model(DEVICE)), time_limit=20)
    if dist.get_rank() == 0:
        assert len(optimizer.state) == len(optimizer.state_dict()["state"]) == 8
        assert "with 2 ranks" in optimizer.summary()
    dist.barrier()


def shared_parameters_have_no_state_until_one_rank_needs_it():
    world = dist.group.WORLD
    for ranks in ({}, {"process_group": world}, {"guard_group": world}):
        endings = []
        for reader in (None, 0):
            model = Model(DEVICE).bfloat16() if ranks else sharded(Model(DEVICE).bfloat16())
            first, *rest = model.named_parameters()
            with state_allocations() as sizes:
                optimizer = Muon(rest, master_weights=True, time_limit=20, **ranks)
                optimizer.add_param_group({"params": [first]})
                optimizer.turn_on_cpu_offload()
                optimizer.refresh_masters()
                assert "allocated when first needed" in optimizer.summary()
                assert sizes == []
                if dist.get_rank() == reader:
                    master = optimizer.state[first[1]]["master_weight"]
                    assert bits(own_block(master)) == bits(own_block(first[1]).float())
                assert len(sizes) == (dist.get_rank() == reader)
                dist.barrier()
                take_steps(model, optimizer, [0])
            assert len(sizes) == 1
            entries = optimizer.state_dict()["state"].values()
            endings.append([bits(own_block(it)) for own in entries for it in own.values()])
        assert endings[0] == endings[1]


def one_rank_alone_may_read_after_the_weights_have_changed():
    for change in (torch.neg, torch.Tensor.bfloat16):
        parameters, twins = named(DEVICE, SHAPES), named("cpu", SHAPES)
        optimizer = Muon(parameters, process_group=dist.group.WORLD, time_limit=20)
        for _, weight in parameters + twins:
            weight.data = change(weight.data)
        if dist.get_rank() == 0:
            assert len(optimizer.state) == len(SHAPES)
        dist.barrier()
        train(optimizer, parameters, [0])
        train(alone := Muon(twins), twins, [0])
        assert ending(optimizer, parameters) == ending(alone, twins)


def no_room_for_state_on_one_rank_raises_on_all_and_a_retry_works():
    parameters, twins = named(DEVICE, SHAPES), named("cpu", SHAPES)
    optimizer = Muon(parameters, process_group=dist.group.WORLD, time_limit=20)
    full = mock.patch.object(Partition, "allocate_state", side_effect=MemoryError("no room"))
    refused = pytest.raises((MemoryError, RuntimeError), match="no room")
    with full if dist.get_rank() else nullcontext(), refused:
        train(optimizer, parameters, [0])
    train(optimizer, parameters, [0])
    train(alone := Muon(twins), twins, [0])
    assert ending(optimizer, parameters) == ending(alone, twins)


def shards_resume_with_the_routes_that_they_were_saved_under():
    def run(resumes):
        model = sharded(fresh_model(resumes).to(DEVICE))
        routes = {} if resumes else {"w1.weight": "adamw"}
        optimizer = Muon(model, routes=routes, offload="state", time_limit=20)
        if resumes:
            with state_allocations() as sizes:
                optimizer.load_routes(FOLDER / "rerouted")
            assert sizes == []
            if dist.get_rank() == 0:
                assert len(optimizer.state) == len(list(model.parameters()))
        else:
            take_steps(model, optimizer, range(HALFWAY))
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        (dcp.load if resumes else dcp.save)(state, checkpoint_id=FOLDER / "rerouted")
        set_optimizer_state_dict(model, optimizer, state["optim"])
        take_steps(model, optimizer, range(HALFWAY, STEPS))
        return final_bits(model, optimizer)

    assert run(resumes=False) == run(resumes=True)


def trainer_with_ddp_resumes_with_its_state_on_the_host():
    folder, devices = FOLDER / "trainer", []

    def watched(model):
        def note(_, saved):
            entries = saved["state"].values()
            devices.append({it.device.type for own in entries for it in tensors_of(own)})

        optimizer = Muon(model, lr=1e-3, offload="state")
        optimizer.register_load_state_dict_pre_hook(note)
        return {"optimizers": (optimizer, None)}

    def tensors_of(entry):
        return [it for it in entry.values() if isinstance(it, torch.Tensor)]

    with mock.patch.dict(test_trainer.WAYS, watched=watched):
        unbroken = test_trainer.train(DEVICE, "watched", folder)
        dist.barrier()
        checkpoint = str(folder / f"checkpoint-{HALFWAY}")
        assert test_trainer.train(DEVICE, "watched", FOLDER / "resumed", checkpoint) == unbroken
    assert devices[-1] == {"cpu"}


def loaded_weights_outrank_their_master_copies():
    model, other = (sharded(fresh_model(it).to(DEVICE, torch.bfloat16)) for it in (False, True))
    optimizer = Muon(model, master_weights=True, offload="all")
    take_steps(model, optimizer, [0])
    dcp.save(other.state_dict(), checkpoint_id=FOLDER / "weights")
    dcp.load(model.state_dict(), checkpoint_id=FOLDER / "weights")
    for group in optimizer.param_groups:
        group["lr"] = 0
    take_steps(model, optimizer, [1])
    found, expected = ([bits(own_block(it)) for it in own.parameters()] for own in (model, other))
    assert found == expected


SHAPES = {"layers.0.wq.weight": (8, 4), "layers.0.wk.weight": (8, 4), "bias": (4,)}


def bad_input_on_one_rank_raises_on_all_and_a_retry_works():
    """Each optimizer has one engine that the ranks share, and one of the rank's own."""
    rank, grid = dist.get_rank(), mesh(DEVICE, 2)
    twins, config = named("cpu", SHAPES), {"head_dim": 4}

    def split(tensor):
        return distribute_tensor(tensor.to(DEVICE, copy=True), grid, [Shard(0)], src_data_rank=None)

    weights = [nn.Parameter(split(it.detach())) for _, it in twins[:2]]
    weights.append(named(DEVICE, SHAPES)[2][1])
    optimizer = Muon(list(zip(SHAPES, weights, strict=True)), clip_config=config, time_limit=30)
    alone, group, logits = Muon(twins, clip_config=config), optimizer.param_groups[0], {}

    def give_sparse():
        weights[2].grad = weights[2].grad.to_sparse()

    faults = [
        (lambda: group.update(lr=float("nan")), "option lr"),
        (lambda: group.update(lr="fast"), "option lr"),
        (give_sparse, "gradient of bias is sparse"),
        (lambda: weights[2].grad.untyped_storage().resize_(0), "bias.*reaches past"),
        (lambda: logits.update({0: torch.ones(3)}), "qk_logits"),
    ]
    for step, (spoil, words) in enumerate(faults):
        feed(twins, step)
        for is_spoiled in (True, False):
            group["lr"], logits[0] = 1e-3, torch.tensor([400.0, 1])
            for index, (_, twin) in enumerate(twins):
                weights[index].grad = (
                    split(twin.grad) if index < 2 else twin.grad.to(DEVICE, copy=True)
                )
            if not is_spoiled:
                optimizer.step(qk_logits=logits)
                continue
            if rank == 1:
                spoil()
            with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
                optimizer.step(qk_logits=logits)
        alone.step(qk_logits=logits)
    found = [it.full_tensor() for it in weights[:2]] + weights[2:]
    assert [bits(it) for it in found] == [bits(it) for _, it in twins]


def a_bad_rate_on_one_rank_raises_on_all_while_they_build():
    parameters = named(DEVICE, SHAPES)
    parameters[0][1].requires_grad_(False)
    optimizer = Muon(parameters, process_group=dist.group.WORLD, time_limit=30)
    parameters[0][1].requires_grad_(True)
    optimizer.param_groups[0]["lr"] = float("nan") if dist.get_rank() else 1e-3
    with pytest.raises((ValueError, RuntimeError), match="option lr"):
        train(optimizer, parameters, [0])
    optimizer.param_groups[0]["lr"] = 1e-3
    train(optimizer, parameters, [0])
    twins = named("cpu", SHAPES)
    train(alone := Muon(twins), twins, [0])
    assert ending(optimizer, parameters) == ending(alone, twins)


def signals_between_exchanges_find_everything_of_one_step():
    """A timer's signals, which also arrive while the ranks exchange through Python's callbacks."""
    parameters, twins, seen = named(DEVICE, SHAPES), named("cpu", SHAPES), []
    optimizer, alone = Muon(parameters, process_group=dist.group.WORLD), Muon(twins)
    signal.signal(signal.SIGALRM, lambda *_: seen.append(ending(optimizer, parameters)))
    moments, seconds = random.Random(dist.get_rank()), 0.01
    for step in range(50):
        before = ending(alone, twins)
        train(alone, twins, [step])
        feed(parameters, step)
        started = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + seconds * moments.random())
        optimizer.step()
        seconds = min(seconds, time.monotonic() - started)
        while not seen:
            time.sleep(1e-4)
        assert seen.pop() in (before, ending(alone, twins))


def a_function_gives_one_ranks_bits_and_its_failure_reaches_all():
    def function(directions):
        if fails and dist.get_rank() == 1:
            raise ZeroDivisionError("planted")
        return directions.sign() * directions.abs().amax((1, 2), keepdim=True).rsqrt()

    for shares in ("process_group", "guard_group"):
        parameters, twins, fails = named(DEVICE), named(DEVICE), False
        optimizer = Muon(parameters, orthogonalizer=function, **{shares: dist.group.WORLD})
        alone = Muon(twins, orthogonalizer=function)
        train(optimizer, parameters, range(2))
        train(alone, twins, range(2))
        assert ending(optimizer, parameters) == ending(alone, twins)
        fails = True
        with pytest.raises(RuntimeError, match=r"orthogonalizer .* ZeroDivisionError: planted"):
            train(optimizer, parameters, [2])

    only_here = function if dist.get_rank() else None
    with pytest.raises(RuntimeError, match="ranks disagree"):
        Muon(named(DEVICE), orthogonalizer=only_here, guard_group=dist.group.WORLD)


def a_stage_that_trains_nothing_of_a_clipped_group_keeps_in_step():
    for is_frozen in (False, True):
        parameters = named(DEVICE, {"w": (4, 4), "norm": (4,)})
        (_, matrix), (_, vector) = parameters
        matrix.requires_grad_(dist.get_rank() == 1)
        vector.requires_grad_(dist.get_rank() == 1 or not is_frozen)
        groups = [{"params": parameters[:1], "max_grad_norm": 1.0}, {"params": parameters[1:]}]
        optimizer = Muon(groups, guard_group=dist.group.WORLD)
        for step in range(2):
            train(optimizer, [it for it in parameters if it[1].requires_grad], [step])
            torch.testing.assert_close(optimizer.grad_norm.cpu(), noise((4, 4), "w", step).norm())


def overlapped_offload_under_fsdp2_changes_no_bit():
    def run(overlaps):
        model = Layered(DEVICE, torch.float32)
        for part in (*model.layers, model):
            fully_shard(part, mesh=mesh(DEVICE, 2))
        optimizer = Muon(model, lr=0.01, offload="state")
        if overlaps:
            # The ranks need not agree on how much they fetch.
            optimizer.overlap_offload(model, budget_bytes=[1 << 30, 4000][dist.get_rank()])
        for step in range(4):
            model(step + dist.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        if overlaps:
            assert 0 < hidden_share(optimizer) <= 1 - dist.get_rank() / 100
        return final_bits(model, optimizer, 4)

    assert run(overlaps=True) == run(overlaps=False)


def capturable_steps_equal_plain_ones():
    def run(mode, steps, **options):
        place = partial(distribute_tensor, device_mesh=mesh(DEVICE, 2), placements=[Shard(0)])
        parameters = [(name, nn.Parameter(place(it.detach()))) for name, it in named(DEVICE)]
        return history(parameters, mode, steps, **options)

    rules = {"normuon": True, "hyperball": True, "max_grad_norm": 30.0, "offload": "state"}
    rules |= {"clip_config": {"head_dim": 4}, "logits": [99.0, 200.0 + dist.get_rank(), 0, 1]}
    assert run("queued", 6, **rules) == run("plain", 6, **rules)
    if DEVICE == "cuda":
        assert run("replayed", 6, **rules) == run("plain", 6, **rules)
        assert run("replayed", 100, max_grad_norm=30.0) == run("plain", 100, max_grad_norm=30.0)
        for name, value in {"time_limit": 60, "own_communicator": True}.items():
            with pytest.raises(RuntimeError, match=f"{name} cannot be captured"):
                run("replayed", 6, **{name: value})


CASES = [
    accelerate_with_ddp_resumes,
    torchtitans_container_resumes,
    built_before_sharding_or_on_meta,
    gathered_parameters_are_not_taken_for_new_ones,
    one_rank_alone_may_read_a_new_optimizer,
    shared_parameters_have_no_state_until_one_rank_needs_it,
    one_rank_alone_may_read_after_the_weights_have_changed,
    no_room_for_state_on_one_rank_raises_on_all_and_a_retry_works,
    shards_resume_with_the_routes_that_they_were_saved_under,
    loaded_weights_outrank_their_master_copies,
    torchaos_float8_weights_are_stepped,
    bad_input_on_one_rank_raises_on_all_and_a_retry_works,
    a_bad_rate_on_one_rank_raises_on_all_while_they_build,
    signals_between_exchanges_find_everything_of_one_step,
    a_function_gives_one_ranks_bits_and_its_failure_reaches_all,
    a_stage_that_trains_nothing_of_a_clipped_group_keeps_in_step,
    overlapped_offload_under_fsdp2_changes_no_bit,
    capturable_steps_equal_plain_ones,
    # Last, as `Trainer` sets accelerate up anew.
    trainer_with_ddp_resumes_with_its_state_on_the_host,
]

if __name__ == "__main__":
    from accelerate import Accelerator

    DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
    share_the_device(DEVICE)
    accelerator = Accelerator(cpu=DEVICE == "cpu")
    run_cases(CASES, FOLDER)
