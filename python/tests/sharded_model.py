"""A small mixture of experts, and PyTorch's own ways to shard it."""

import functools

import torch
from support import noise
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn import functional

WIDTH, TOKENS = 64, 40


class Experts(nn.Module):
    def __init__(self, count, rows):
        super().__init__()
        self.w1 = nn.Parameter(torch.empty(count, rows, WIDTH))
        self.w2 = nn.Parameter(torch.empty(count, WIDTH, rows))

    def forward(self, x, shares):
        # Gathering the experts stands in for sending them their tokens.
        w1, w2 = (
            it.full_tensor(grad_placements=[Partial()]) if isinstance(it, DTensor) else it
            for it in (self.w1, self.w2)
        )
        return ((x @ w1.mT).relu() @ w2.mT * shares.T[..., None]).sum(0)


class Layer(nn.Module):
    def __init__(self, experts, rows):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.w1, self.w2 = nn.Linear(WIDTH, rows, bias=False), nn.Linear(rows, WIDTH, bias=False)
        self.router, self.experts = nn.Linear(WIDTH, experts, bias=False), Experts(experts, rows)

    def forward(self, x):
        x = x + self.w2(self.w1(self.norm(x)).relu())
        return x + self.experts(x, self.router(x).softmax(-1))


class Model(nn.Module):
    def __init__(self, device, experts=8, rows=(96,), first_layer=0):
        super().__init__()
        self.tok_embeddings = nn.Embedding(TOKENS, WIDTH)
        layers = enumerate(rows, first_layer)
        self.layers = nn.ModuleDict({str(index): Layer(experts, it) for index, it in layers})
        self.output = nn.Linear(WIDTH, TOKENS, bias=False)
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.copy_(0.1 * noise(parameter.shape, name))
        self.to(device)

    def forward(self, tokens):
        x = self.tok_embeddings(tokens)
        for layer in self.layers.values():
            x = layer(x)
        return functional.cross_entropy(self.output(x), tokens.roll(1))


@functools.cache
def mesh(device, *sizes):
    return init_device_mesh(device, sizes, mesh_dim_names=("a", "b", "c")[: len(sizes)])


def shard(model, dense, experts=None, **options):
    """`experts` is a mesh whose last axis is for expert parallelism, as in torchtitan."""
    for layer in model.layers.values() if experts else ():
        *outer, inner = experts.mesh_dim_names
        stacks = layer.experts
        for name, weight in list(stacks.named_parameters()):
            placed = distribute_tensor(weight, experts[inner], [Shard(0)], src_data_rank=None)
            setattr(stacks, name, nn.Parameter(placed))
        dimension = int(experts[outer[-1]].size() * experts[inner].size() > len(weight))
        along = functools.partial(lambda dimension, _: Shard(dimension), dimension)
        fully_shard(stacks, mesh=experts[tuple(outer)], shard_placement_fn=along)
    return fully_shard(model, mesh=dense, **options)
