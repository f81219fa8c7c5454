"""A model of equal layers, whose activations outweigh its state on a GPU."""

import torch
from support import noise
from torch import nn
from torch.utils.checkpoint import checkpoint

LAYERS = 4
# The width, and the rows of a batch.
SIZES = {"cpu": (16, 8), "cuda": (256, 8192)}


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Layered(nn.Module):
    def __init__(self, device, dtype=torch.bfloat16):
        super().__init__()
        width, rows = SIZES[device]
        self.layers = nn.ModuleList(Layer(width) for _ in range(LAYERS))
        self.register_buffer("inputs", noise((rows, width), "inputs"))
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                parameter.copy_(noise(parameter.shape, name) / width**0.5)
        self.to(device, dtype)

    def forward(self, seed, unused=None, reentrant=None):
        x = (self.inputs * (1 + seed / 8)).requires_grad_()
        for layer in (it for n, it in enumerate(self.layers) if n != unused):
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return x.float().square().mean()


def hidden_share(optimizer):
    """Of the offloaded state, what the last step found on the device, by `summary`."""
    hidden, _, total = optimizer.summary().partition("the last step had ")[2].split()[:3]
    return int(hidden.replace(",", "")) / int(total.replace(",", ""))
