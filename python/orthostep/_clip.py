"""QK-clip, as Motif's optimizer describes it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ._fused import QKV_IS_GROUPED, by_owner, is_transposed, query_rows
from ._router import Member, name_parts

# Each layer's largest logit for each head, by the layer's number.
Logits = Mapping[int, Tensor] | Sequence[Tensor] | Tensor
# A tensor's name, and the first row of a projection in it.
Rows = tuple[str, int]
# The listed query and key heads, and a head's rows; or for latent attention, the heads and each
# one's plain, rotary and value rows.
Heads = tuple[list[int], list[int], int] | tuple[int, int, int, int]
Layer = tuple[Rows, Rows, Heads]

_KEY_OF = {"wq": "wk", "q_proj": "k_proj"}
_LATENT_KEY_OF = {"wq_b": "wkv_b", "wq": "wkv_b", "q_b_proj": "kv_b_proj", "q_proj": "kv_b_proj"}
_LATENT_ROWS = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_KEYS = ("q_indices", "k_indices", "head_dim", "threshold", "is_mla", *_LATENT_ROWS, "qkv_grouped")


@dataclass(frozen=True)
class Clip:
    """The attention layers among some parameters."""

    threshold: float
    # The parameters that have one axis, among which are the biases.
    vectors: set[str]
    # What the engine clips. A layer has several of these if it has biases, or grouped rows.
    layers: list[Layer] = field(default_factory=list)
    # For each of them, where its logits are in what `pick` returns.
    places: list[slice] = field(default_factory=list)
    # Each layer's number, the name of one of its weights, and how many logits it has.
    counts: list[tuple[int, str, int]] = field(default_factory=list)

    @staticmethod
    def _empty(config: Mapping[str, Any], members: Sequence[Member]) -> "Clip":
        for other in config.keys() - _KEYS:
            raise ValueError(f"option clip_config: {other!r} is not one of {', '.join(_KEYS)}")
        vectors = {it.name for it in members if it.parameter.ndim == 1}
        return Clip(float(config.get("threshold", 100)), vectors)

    @staticmethod
    def find(config: Mapping[str, Any], members: Sequence[Member]) -> "Clip":
        clip, latent = Clip._empty(config, members), config.get("is_mla")
        rows = {it.name: it.parameter.shape[0] for it in members if it.parameter.ndim == 2}
        by_parts = {("", *name_parts(name)): name for name in rows}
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
            heads: Heads
            if latent:
                plain, rotary, value = (_size(config, part) for part in _LATENT_ROWS)
                count = _heads(name, rows[name], plain + rotary)
                heads = count, plain, rotary, value
            else:
                size = _size(config, "head_dim")
                queries, keys = _listed(config, *(_heads(it, rows[it], size) for it in (name, key)))
                heads, count = (queries, keys, size), max(len(queries), len(keys))
            clip.counts.append((numbers[-1], name, count))
            clip._add((name, 0), (key, 0), heads, 0)
        # Beside separate projections, fused ones are another tower's, with the same numbers.
        if not clip.layers and not latent:
            # The optimizer raises this if it is ever given logits.
            with suppress(ValueError):
                return Clip.find_fused(config, members)
        return clip

    @staticmethod
    def find_fused(config: Mapping[str, Any], members: Sequence[Member]) -> "Clip":
        clip = Clip._empty(config, members)
        for owner, siblings in by_owner(list(members)).items():
            numbers = [int(part) for part in owner if part.isdecimal()]
            for label, it in siblings.items():
                if numbers and label in QKV_IS_GROUPED and it.parameter.ndim == 2:
                    grouped = config.get("qkv_grouped", QKV_IS_GROUPED[label])
                    clip._add_fused(config, numbers[-1], it, query_rows(it, siblings), grouped)
        return clip

    def _add_fused(
        self, config: Mapping[str, Any], number: int, member: Member, rows: int, grouped: bool
    ) -> None:
        name, size = member.name, _size(config, "head_dim")
        if is_transposed(member) or member.parameter.shape[0] <= rows:
            raise ValueError(
                f"QK-clip scales rows, but {name} is stored as (inputs, outputs), with its heads "
                "in columns; make that layer an nn.Linear"
            )
        query_heads = _heads(name, rows, size)
        key_heads, odd = divmod(_heads(name, member.parameter.shape[0], size) - query_heads, 2)
        if odd or not key_heads:
            raise ValueError(f"QK-clip: {name} is not {query_heads} query heads, keys and values")
        queries, keys = _listed(config, query_heads, key_heads)
        self.counts.append((number, name, max(len(queries), len(keys))))
        if not grouped:
            self._add((name, 0), (name, rows), (queries, keys, size), 0)
            return
        if config.keys() & {"q_indices", "k_indices"}:
            raise ValueError(f"option clip_config: the grouped rows of {name} take no indices")
        sharing = query_heads // key_heads
        for group in range(key_heads):
            start, heads = group * (sharing + 2) * size, (list(range(sharing)), [0] * sharing, size)
            self._add((name, start), (name, start + sharing * size), heads, group * sharing)

    def _add(self, query: Rows, key: Rows, heads: Heads, first_logit: int) -> None:
        """A bias is part of its projection, so it takes the factors of the weight's rows."""
        layers: list[Layer] = [(query, key, heads)]
        query_bias, key_bias = self._bias_of(query), self._bias_of(key)
        if query_bias and key_bias:
            layers.append((query_bias, key_bias, heads))
        elif bias := query_bias or key_bias:
            if len(heads) != 3:
                raise ValueError(f"QK-clip: latent attention needs a partner for {bias[0]}")
            layers.append((bias, bias, (heads[0] if query_bias else heads[1], [], heads[2])))
        for layer in layers:
            own = layer[2]
            count = max(len(own[0]), len(own[1])) if len(own) == 3 else own[0]
            start = sum(it[2] for it in self.counts[:-1]) + first_logit
            self.layers.append(layer)
            self.places.append(slice(start, start + count))

    def _bias_of(self, rows: Rows) -> Rows | None:
        name = rows[0].removesuffix("weight") + "bias"
        return (name, rows[1]) if name in self.vectors else None

    def pick(self, logits: Logits, device: torch.device) -> Tensor:
        """The layers' logits, end to end. A layer that has none is left alone."""
        given = logits if isinstance(logits, Mapping) else dict(enumerate(logits))
        for key in (key for key in given if not isinstance(key, Integral)):
            raise TypeError(f"qk_logits must be keyed by the layer's number, not by {key!r}")
        picked = []
        for number, name, count in self.counts:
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
        logits = values.tolist()
        return [logits[place] for place in self.places]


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
