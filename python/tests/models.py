"""Small models with the modules that names and shapes alone get wrong."""

import torch
from support import noise
from torch import nn


class Conv1D(nn.Module):
    """As GPT-2's."""

    def __init__(self, outputs, inputs):
        super().__init__()
        self.nf, self.weight = outputs, nn.Parameter(torch.empty(inputs, outputs))


def holder(**contents):
    module = nn.Module()
    for key, it in contents.items():
        setattr(module, key, nn.Parameter(torch.empty(it)) if isinstance(it, tuple) else it)
    return module


def filled(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(0.1 * noise(parameter.shape, name))
    return model


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rerouted():
    """Since the first release, its weights have moved to Muon, to AdamW and to other routes."""
    block = holder(
        attention=holder(output=linear(8, 8)),
        mlp=holder(c_fc=Conv1D(16, 8), input_linear=holder(weight=(2, 12, 8))),
        conv=nn.Conv1d(8, 8, 4, groups=8),
    )
    return filled(
        holder(table=nn.Embedding(10, 8), blocks=nn.ModuleList([block]), head=linear(8, 10))
    )


def recut():
    """Only Muon's routes have changed."""
    return filled(holder(c_fc=Conv1D(16, 8), bank=holder(weight=(2, 12, 8)), norm=nn.LayerNorm(8)))


def matrices():
    return filled(holder(up=linear(8, 16), down=linear(16, 8)))
