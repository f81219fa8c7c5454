"""QK-clip, as Motif's optimizer describes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ._groups import Member

# Each layer's largest logit for each head, by the layer's number.
Logits = Mapping[int, Tensor] | Sequence[Tensor] | Tensor
# The names of a query and a key weight. Then the listed heads of each and a head's rows; or for
# latent attention, the heads and each one's plain, rotary and value rows.
Layer = tuple[str, str, tuple[list[int], list[int], int] | tuple[int, int, int, int]]

_KEY_OF = {"wq": "wk", "q_proj": "k_proj"}
_LATENT_KEY_OF = {"wq_b": "wkv_b", "wq": "wkv_b", "q_b_proj": "kv_b_proj", "q_proj": "kv_b_proj"}
_LATENT_ROWS = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_KEYS = ("q_indices", "k_indices", "head_dim", "threshold", "is_mla", *_LATENT_ROWS)


@dataclass(frozen=True)
class Clip:
    """The attention layers among some parameters."""

    threshold: float
    layers: list[Layer]
    # Each layer's number, and how many logits it has.
    sources: list[tuple[int, int]]

    @staticmethod
    def find(config: Mapping[str, Any], members: Sequence[Member]) -> "Clip":
        for other in config.keys() - _KEYS:
            raise ValueError(f"option clip_config: {other!r} is not one of {', '.join(_KEYS)}")
        clip, latent = Clip(float(config.get("threshold", 100)), [], []), config.get("is_mla")
        rows = {it.name: it.parameter.shape[0] for it in members if it.parameter.ndim == 2}
        by_parts = {("", *_parts(name)): name for name in rows}
        for (*module, kind, last), name in (it for it in by_parts.items() if len(it[0]) > 1):
            key_kind = (_LATENT_KEY_OF if latent else _KEY_OF).get(kind)
            numbers = [int(part) for part in module if part.isdecimal()]
            if key_kind is None or not numbers:
                continue
            key = by_parts.get((*module, key_kind, last))
            if key is None:
                raise ValueError(
                    f"QK-clip needs {key_kind}.{last} beside {name}, trainable, on the same ranks"
                )
            if latent:
                plain, rotary, value = (_size(config, part) for part in _LATENT_ROWS)
                count = _heads(name, rows[name], plain + rotary)
                clip.layers.append((name, key, (count, plain, rotary, value)))
            else:
                size = _size(config, "head_dim")
                heads = _heads(name, rows[name], size), _heads(key, rows[key], size)
                queries, keys = _listed(config, *heads)
                clip.layers.append((name, key, (queries, keys, size)))
                count = max(len(queries), len(keys))
            clip.sources.append((numbers[-1], count))
        return clip

    def pick(self, logits: Logits, device: torch.device) -> Tensor:
        """The layers' logits, end to end. A layer that has none is left alone."""
        given = logits if isinstance(logits, Mapping) else dict(enumerate(logits))
        for key in (key for key in given if not isinstance(key, Integral)):
            raise TypeError(f"qk_logits must be keyed by the layer's number, not by {key!r}")
        picked = []
        for (number, count), (name, _, _) in zip(self.sources, self.layers, strict=True):
            values = given.get(number) if count else None
            values = values.full_tensor() if isinstance(values, DTensor) else values
            values = torch.zeros(count) if values is None else torch.as_tensor(values)
            if values.shape != (count,):
                raise ValueError(
                    f"qk_logits[{number}] has shape {tuple(values.shape)}, "
                    f"but {name} needs ({count},)"
                )
            picked.append(values.to(device, torch.float32))
        # Either makes the guard skip the step, but only infinity is sure to win a maximum.
        return torch.cat(picked).nan_to_num(nan=math.inf, posinf=math.inf)

    def split(self, values: Tensor) -> list[list[float]]:
        return [it.tolist() for it in torch.split(values.cpu(), [n for _, n in self.sources])]


def _parts(name: str) -> list[str]:
    return [it for it in name.split(".") if it not in ("_orig_mod", "_checkpoint_wrapped_module")]


def _size(config: Mapping[str, Any], key: str) -> int:
    size = config.get(key)
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"option clip_config: {key} must be a whole number from 1, not {size!r}")
    return size


def _heads(name: str, rows: int, size: int) -> int:
    if rows % size or not rows:
        raise ValueError(f"QK-clip: the {rows} rows of {name} are not heads of {size}")
    return rows // size


def _listed(config: Mapping[str, Any], query_heads: int, key_heads: int) -> list[list[int]]:
    """By default every query head, with consecutive ones sharing a key head."""
    queries = [int(head) for head in config.get("q_indices", range(query_heads))]
    if "k_indices" not in config and query_heads % key_heads:
        raise ValueError(
            f"option clip_config: {query_heads} query heads over {key_heads} key heads "
            "need k_indices"
        )
    shared = (head * key_heads // query_heads for head in queries)
    keys = [int(head) for head in config.get("k_indices", shared)]
    if min(queries + keys, default=0) < 0:
        raise ValueError("option clip_config: indices must be at least 0")
    return [queries, keys]
