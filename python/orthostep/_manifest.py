"""Describes a model to the command, which has no PyTorch to ask."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import nn

from . import _native
from ._kinds import kinds_of
from ._router import Router


def write_manifest(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    routes: Mapping[str, str] | None = None,
    expert_keys: Sequence[str] | None = None,
) -> None:
    """Writes each trainable parameter's shape, type and route, as a file for `orthostep --model`.

    The routes are those of `Muon(model, routes=routes, expert_keys=expert_keys)`. No value is
    read, so the model may be on `meta`. Floats narrower than f32 count as bf16.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"a manifest is of a torch.nn.Module, not a {type(model).__name__}")
    if Path(path).suffix.lower() != ".json":
        raise ValueError(f"the command knows a manifest by its .json, which {path} lacks")
    router = Router(list((routes or {}).items()), kinds=kinds_of(model))
    group = {"expert_keys": expert_keys}
    named = model.named_parameters()
    members = [router.member(name, it, group) for name, it in named if it.requires_grad]
    if not members:
        raise ValueError("the model has no trainable parameter")
    router.warn_of_unused(members)
    lines = []
    for member in members:
        shape, dtype = list(member.parameter.shape), member.parameter.dtype
        if not dtype.is_floating_point:
            raise TypeError(f"parameter {member.name} is {dtype}, which cannot be stepped")
        _native.check_route(member.name, shape, member.route)
        type_name = "f32" if dtype.itemsize >= 4 else "bf16"
        entry = {"shape": shape, "dtype": type_name, "route": member.route}
        lines.append(f"  {json.dumps(member.name)}: {json.dumps(entry)}")
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
