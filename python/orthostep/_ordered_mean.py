"""The mean of the ranks' gradients, added in a tree of neighbouring pairs of ranks.

The collectives here only move bytes, so no choice of NCCL's or gloo's changes a rounding.
Everything is queued on the current stream.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


@torch.no_grad()
def ordered_mean(
    output: Tensor,
    gradients: Tensor,
    shards: ProcessGroup | None,
    replicas: ProcessGroup | None,
    divisor: float | None = None,
) -> None:
    """Writes this rank's shard of the mean to `output`, which may be `gradients` itself.

    Both are flat, and `gradients` has one equal part for each rank of `shards`. Ranks are numbered
    along `shards` first. `divisor` takes the place of their number.
    """
    shard_count, replica_count = (1 if it is None else it.size() for it in (shards, replicas))
    if divisor is None:
        divisor = shard_count * replica_count
    rows = gradients.view(shard_count, -1)
    if shard_count > 1:
        rows = _all_to_all(rows, shards)
    if replica_count == 1:
        _divide_sum(output, rows, divisor)
        return

    # While a replica has an even number of rows, no pair of the tree spans two replicas.
    while len(rows) % 2 == 0:
        rows = _add_pairs(rows)
    length = output.numel()
    part = -(-length // replica_count)
    padding = part * replica_count - length
    if padding:
        rows = torch.nn.functional.pad(rows, (0, padding))
    rows = rows.view(len(rows), replica_count, part).transpose(0, 1).contiguous()
    rows = _all_to_all(rows, replicas).flatten(0, 1)
    own = output.new_empty(part)
    _divide_sum(own, rows, divisor)
    del rows
    whole = output.new_empty(length + padding) if padding else output
    dist.all_gather_into_tensor(whole, own, replicas)
    if padding:
        output.copy_(whole[:length])


def refusal(name: str, cause: str) -> ValueError:
    return ValueError(f"reduce_in_order cannot fix the order of the sum: {name} {cause}")


def _all_to_all(sent: Tensor, group: ProcessGroup | None) -> Tensor:
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _add_pairs(rows: Tensor) -> Tensor:
    """One level of the tree. A last row with no partner goes up as it is. It overwrites `rows`."""
    sums = _widened(rows[::2])
    sums[: len(rows) // 2].add_(rows[1::2])
    return sums


def _divide_sum(output: Tensor, rows: Tensor, divisor: float) -> None:
    while len(rows) > 1:
        rows = _add_pairs(rows)
    total = _widened(rows[0])
    # Given a plain number, CUDA multiplies by its reciprocal, which rounds otherwise than a CPU.
    torch.div(total, total.new_full((), divisor), out=output)
