"""Tries the kernels of a `kernel_dir` for exactness."""

import warnings
from collections.abc import Sequence

import torch

from . import _native
from ._devices import DeviceContext, Settings
from ._options import Group, options_of


def changes_the_bits(device: torch.device, groups: Sequence[Group], settings: Settings) -> bool:
    """Warns if so. Groups that are all marked `inexact` are taken at their word."""
    if settings.kernel_dir is None:
        return False
    if all(group.get("inexact") for group in groups):
        return True
    context = DeviceContext(device)
    try:
        findings = (_native.try_kernels(context.native, options_of(it), settings) for it in groups)
        finding = next(filter(None, findings), None)
    except (OSError, ValueError, RuntimeError):
        # Building the engine fails alike, and tells the other ranks too.
        return False
    if finding:
        warnings.warn(f"{finding}, so the results are inexact", stacklevel=2)
    return finding is not None
