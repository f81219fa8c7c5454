"""Tries a new preconditioner in Muon, and checks it under sharded layouts."""

import torch
from torch import Tensor

import orthostep


def balance(directions: Tensor) -> Tensor:
    """Gives each matrix's rows and columns one length, and then orthogonalises it."""
    balanced = []
    # One matrix at a time, so that no sum depends on the size of the batch.
    for x in directions.float():
        for axis in (0, 1, 0, 1):
            x = x / x.norm(dim=axis, keepdim=True).clamp_min(1e-30)
        balanced.append(x)
    return orthostep.orthogonalize(torch.stack(balanced))


if __name__ == "__main__":
    orthostep.compare_orthogonalizer(balance, [(8, 64, 256)])
    report = orthostep.check_layouts(
        lambda named: orthostep.Muon(named, lr=0.02, orthogonalizer=balance),
        layouts=["fsdp4", "hsdp2x2"],
    )
    print(report)
    raise SystemExit(report.verdict != "equal")
