"""An optimizer that was given a model follows it through `to_empty` and `fully_shard`."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from models import filled, holder, linear
from support import bits, ending, feed, noise, train
from torch import nn
from torch.distributed.fsdp import fully_shard

from orthostep import Muon


def chain(device):
    with torch.device(device):
        return nn.Sequential(linear(8, 8), linear(8, 8))


def tied(device):
    with torch.device(device):
        model = holder(table=nn.Embedding(10, 8), mix=linear(8, 8), head=linear(8, 10))
    model.head.weight = model.table.weight
    return model


def materialised(model):
    return filled(model.to_empty(device="cpu"))


def skip_a_batch_and_clip(model, optimizer):
    model(noise((4, 8), 0)).sum().backward()
    optimizer.zero_grad()
    model(noise((4, 8), 1)).sum().backward()
    nn.utils.clip_grad_norm_([it for own in optimizer.param_groups for it in own["params"]], 0.1)
    optimizer.step()


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(noise((4, 8))).sum()).backward()
    scaler.step(optimizer)


def add_a_group(model, optimizer):
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [("again", model[0].weight)]})
    optimizer.add_param_group({"params": [("late", nn.Parameter(torch.ones(2, 2)))]})
    scale(model, optimizer)


@pytest.mark.parametrize("use", [skip_a_batch_and_clip, scale, add_a_group])
@pytest.mark.parametrize("copied", ["never", "before", "after"])
def test_every_reader_of_the_groups_finds_the_new_parameters(use, copied):
    endings = []
    for device in ("meta", "cpu"):
        model = chain(device)
        optimizer = Muon(model)
        if copied == "before":
            model, optimizer = copy.deepcopy((model, optimizer))
        materialised(model)
        if copied == "after":
            model, optimizer = copy.deepcopy((model, optimizer))
        use(model, optimizer)
        endings.append(ending(optimizer, list(model.named_parameters())))
    assert endings[0] == endings[1]


def test_a_pickle_has_the_new_parameters():
    optimizer = Muon(model := chain("meta"))
    materialised(model)
    pickle.loads(pickle.dumps(optimizer)).step()


def test_sharding_is_followed_but_not_in_an_entry_that_the_caller_replaced():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        optimizer = Muon(model := chain("cpu"))
        optimizer.param_groups[0]["params"][1] = placeholder = torch.empty(1)
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        model(noise((4, 8))).sum().backward()
        optimizer.zero_grad()
        assert model[0].weight.grad is None
        assert optimizer.param_groups[0]["params"][1] is placeholder
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kept", ["table", "head"])
def test_a_weight_that_lost_its_tie_is_refused_until_it_is_tied_again(kept):
    model, twin = tied("meta"), filled(tied("cpu"))
    optimizer = Muon(model)
    materialised(model)
    optimizer.summary()
    assert optimizer.state
    feed(model.named_parameters(), 0)
    with pytest.raises(ValueError, match="head.weight was tied to table.weight.*tie them again"):
        optimizer.step()
    model.table.weight = model.head.weight = getattr(model, kept).weight
    train(optimizer, list(filled(model).named_parameters()), [0])
    train(Muon(twin), list(twin.named_parameters()), [0])
    assert bits(model.head.weight) == bits(twin.head.weight)
