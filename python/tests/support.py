import zlib

import torch
from torch import nn

from orthostep import Muon

SHAPES = {
    "wte.weight": (20, 16),
    "layers.0.wq.weight": (16, 16),
    "layers.0.wk.weight": (8, 16),
    "layers.0.experts.w1": (2, 24, 16),
    "layers.0.conv.weight": (6, 2, 3, 3),
    "norm.weight": (16,),
}


def noise(shape, *key):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randn(shape, generator=generator)


def named(device, shapes=SHAPES, dtype=torch.float32):
    return [
        (name, nn.Parameter((0.1 * noise(shape, name)).to(device, dtype)))
        for name, shape in shapes.items()
    ]


def feed(parameters, step):
    for name, parameter in parameters:
        parameter.grad = noise(parameter.shape, name, step).to(parameter)


def train(optimizer, parameters, steps):
    for step in steps:
        feed(parameters, step)
        optimizer.step()


def bits(value):
    if not isinstance(value, torch.Tensor):
        return value
    flat = value.detach().cpu().contiguous().flatten()
    return value.dtype, tuple(value.shape), bytes(flat.view(torch.uint8).tolist())


def ending(optimizer, parameters):
    """Every weight and all state, in a form that compares bit for bit."""
    optimizer.synchronize()
    return {
        (name, key): bits(value)
        for name, parameter in parameters
        for key, value in {"weight": parameter, **optimizer.state.get(parameter, {})}.items()
    }


def run(device, steps=3, shapes=SHAPES, dtype=torch.float32, **options):
    parameters = named(device, shapes, dtype)
    optimizer = Muon(parameters, **options)
    train(optimizer, parameters, range(steps))
    return ending(optimizer, parameters)


def distance(found, expected, start=0):
    return float((found - expected).norm() / (expected - start).norm())
