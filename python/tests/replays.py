"""A run with a schedule and two bad gradients, in plain steps or in capturable ones."""

import gc
import math
import warnings

import torch
from support import bits, noise
from torch.distributed.tensor import DTensor, distribute_tensor

from orthostep import Muon


def block(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def history(parameters, mode, steps, logits=None, **options):
    """Each step's verdict and norm, and all bits at the end. `mode` is plain, queued or replayed.

    `logits` is the largest of each of layer 0's heads in the first step.
    """
    device = block(parameters[0][1]).device
    rate = torch.tensor(0.02, device=device)
    optimizer = Muon(parameters, lr=rate, capturable=mode != "plain", **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps + 1))
    given = None if logits is None else {0: torch.tensor(logits, device=device)}
    first = {name: like(it, noise(it.shape, name)) for name, it in parameters}
    for _, parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    graph, seen = None, []
    for step in range(steps + 1):
        for name, parameter in parameters:
            block(parameter.grad).copy_(block(first[name]).roll(step) * (1 + step % 3))
        # On one rank only.
        if step in (2, steps - 1) and block(parameters[1][1]).numel() and is_last_rank():
            block(parameters[1][1].grad).view(-1)[-1] = math.nan
        if given is not None:
            given[0].mul_(1.03125)
        if mode == "replayed" and step == 1:
            # Freeing an earlier optimizer's pinned memory would end the capture.
            gc.collect()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step(qk_logits=given)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore" if mode == "plain" else "error", RuntimeWarning)
            optimizer.step(qk_logits=given) if graph is None else graph.replay()
        schedule.step()
        if step < 5 or step > steps - 3:
            norm = optimizer.grad_norm
            seen.append(
                (optimizer.skipped, optimizer.skipped_steps, norm is None or repr(norm.item()))
            )
    assert optimizer.skipped_steps == 2
    entries = optimizer.state_dict()["state"].values()
    state = [(key, bits(block(it))) for entry in entries for key, it in entry.items()]
    return seen, state, [bits(block(it)) for _, it in parameters]


def like(parameter, values):
    values = values.to(block(parameter))
    if isinstance(parameter, DTensor):
        return distribute_tensor(
            values, parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    return values


def is_last_rank():
    distributed = torch.distributed
    return (
        not distributed.is_initialized()
        or distributed.get_rank() == distributed.get_world_size() - 1
    )
