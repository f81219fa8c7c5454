"""QK-clip, as Motif's optimizer describes it."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import _native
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
_LAYER_LISTS = ("h", "layer", "layers", "block", "blocks")
_CROSS_ATTENTION = re.compile(r"cross|multihead_attn|encoder_attn|xattn")
_UNKNOWN_HEADS = (
    "; no output projection beside it shows where its queries end, so list all its heads in "
    "clip_config's q_indices and k_indices"
)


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
    # Those of them whose rows take all of a head's factor, where the engine gives its square root.
    squared: set[int] = field(default_factory=set)
    # The fused weights whose number of query heads only the number of logits can confirm.
    unconfirmed: set[str] = field(default_factory=set)
    # Each layer's number, the name of one of its weights, and how many logits it has.
    counts: list[tuple[int, str, int]] = field(default_factory=list)

    @staticmethod
    def _empty(config: Mapping[str, Any], members: Sequence[Member]) -> "Clip":
        for other in config.keys() - _KEYS:
            raise ValueError(f"option clip_config: {other!r} is not one of {', '.join(_KEYS)}")
        vectors = {it.name for it in members if it.parameter.ndim == 1}
        return Clip(float(config.get("threshold", 100)), vectors)

    @staticmethod
    def find(
        config: Mapping[str, Any], members: Sequence[Member], everyone: Sequence[Member]
    ) -> "Clip":
        """Only `members` are clipped. The frozen ones in `everyone` help to show shapes."""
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
                return Clip.find_fused(config, members, everyone)
        return clip

    @staticmethod
    def find_fused(
        config: Mapping[str, Any], members: Sequence[Member], everyone: Sequence[Member]
    ) -> "Clip":
        clip, names = Clip._empty(config, members), {it.name for it in members}
        for owner, siblings in by_owner(list(everyone)).items():
            number = _layer_number(owner)
            if number is None or _CROSS_ATTENTION.search(".".join(owner)):
                continue
            for label, it in siblings.items():
                if label in QKV_IS_GROUPED and it.parameter.ndim == 2 and it.name in names:
                    grouped = config.get("qkv_grouped", QKV_IS_GROUPED[label])
                    clip._add_fused(config, number, it, siblings, grouped)
        if clip.layers:
            shapes = [(it.name, it.parameter.shape) for it in members]
            _native.check_clip(clip.threshold, clip.layers, shapes)
        return clip

    def _add_fused(
        self,
        config: Mapping[str, Any],
        number: int,
        member: Member,
        siblings: Mapping[str, Member],
        grouped: bool,
    ) -> None:
        name, size = member.name, _size(config, "head_dim")
        for other in (it[1] for it in self.counts if it[0] == number):
            raise ValueError(f"QK-clip: {other} and {name} would both take qk_logits[{number}]")
        query_heads, key_heads = self._fused_heads(config, member, query_rows(siblings))
        queries, keys = _listed(config, query_heads, key_heads)
        if max(queries, default=0) >= query_heads or max(keys, default=0) >= key_heads:
            raise ValueError(
                f"option clip_config: the indices go beyond the {query_heads} query heads "
                f"and {key_heads} key heads of {name}"
            )
        self.counts.append((number, name, max(len(queries), len(keys))))
        if not grouped:
            self._add((name, 0), (name, query_heads * size), (queries, keys, size), 0)
        elif config.keys() & {"q_indices", "k_indices"}:
            raise ValueError(f"option clip_config: the grouped rows of {name} take no indices")
        sharing = query_heads // key_heads
        for group in range(key_heads if grouped else 0):
            start, heads = group * (sharing + 2) * size, (list(range(sharing)), [0] * sharing, size)
            self._add((name, start), (name, start + sharing * size), heads, group * sharing)
        for label, listed in (("q_bias", queries), ("k_bias", keys)):
            if label in siblings and siblings[label].name in self.vectors:
                self._add_alone((siblings[label].name, 0), listed, size, 0)

    def _fused_heads(
        self, config: Mapping[str, Any], member: Member, rows: int | None
    ) -> tuple[int, int]:
        """Its query heads and key heads. `rows` are the queries', if those are known."""
        name, size, (outputs, inputs) = member.name, config["head_dim"], member.parameter.shape
        if is_transposed(member) or outputs <= (rows or 0):
            raise ValueError(
                f"QK-clip scales rows, but {name} is stored as (inputs, outputs), with its heads "
                "in columns; make that layer an nn.Linear"
            )
        total, lists = _heads(name, outputs, size), ("q_indices", "k_indices")
        queries, keys = (int(max(config.get(it, ()), default=-1)) + 1 for it in lists)
        if queries and keys and queries + 2 * keys == total:
            return queries, keys
        if rows is None and config.keys() & lists:
            raise ValueError(f"QK-clip: the indices are not the heads of {name}{_UNKNOWN_HEADS}")
        if rows is None:
            self.unconfirmed.add(name)
        queries, rest = divmod(rows or inputs, size)
        keys, odd = divmod(total - queries, 2)
        if rest or odd or keys < 1:
            raise ValueError(
                f"QK-clip: {name} is not {rows or inputs} rows of queries, then keys and values, "
                f"in heads of {size}{self._advice(name)}"
            )
        return queries, keys

    def _advice(self, name: str) -> str:
        return _UNKNOWN_HEADS if name in self.unconfirmed else ""

    def _add(self, query: Rows, key: Rows, heads: Heads, first_logit: int) -> None:
        """A bias is part of its projection, so it takes the factors of the weight's rows."""
        self._place((query, key, heads), first_logit)
        query_bias, key_bias = self._bias_of(query), self._bias_of(key)
        bias = query_bias or key_bias
        if query_bias and key_bias:
            self._place((query_bias, key_bias, heads), first_logit)
        elif bias and len(heads) == 3:
            self._add_alone(bias, heads[0] if query_bias else heads[1], heads[2], first_logit)
        elif bias and len(heads) == 4:
            count, plain, rotary, value = heads
            for head in range(count):
                start = head * (plain + (rotary if query_bias else value))
                self._add_alone((bias[0], start), [0], plain, head)
                if query_bias:
                    self.squared.add(len(self.layers))
                    self._add_alone((bias[0], start + plain), [0], rotary, head)

    def _add_alone(self, bias: Rows, listed: list[int], size: int, first_logit: int) -> None:
        self._place((bias, bias, (listed, [], size)), first_logit)

    def _place(self, layer: Layer, first_logit: int) -> None:
        heads = layer[2]
        count = max(len(heads[0]), len(heads[1])) if len(heads) == 3 else heads[0]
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
            values = (
                torch.zeros(count, device=device) if values is None else torch.as_tensor(values)
            )
            if values.shape != (count,):
                raise ValueError(
                    f"qk_logits[{number}] has shape {tuple(values.shape)}, "
                    f"but {name} needs ({count},){self._advice(name)}"
                )
            picked.append(values.to(device, torch.float32))
        # Either makes the guard skip the step, but only infinity is sure to win a maximum.
        return torch.cat(picked).nan_to_num(nan=math.inf, posinf=math.inf)

    def split(self, values: Tensor) -> list[list[float]]:
        logits = values.tolist()
        split = [logits[place] for place in self.places]
        for index in self.squared:
            split[index] = [it * max(it / self.threshold, 1) for it in split[index]]
        return split

    def split_on_device(self, values: Tensor) -> Tensor:
        """The same numbers end to end, with no wait for the device."""
        split = [values[place] for place in self.places]
        for index in self.squared:
            wide = split[index].double()
            # A GPU would multiply by a plain number's inverse, which rounds twice.
            excess = wide / torch.full_like(wide, self.threshold)
            split[index] = (wide * excess.clamp(min=1)).float()
        return torch.cat(split)


def _layer_number(owner: Sequence[str]) -> int | None:
    """The last that follows a word such as `layers`, or else any word: 1 in `layers.1.0`."""
    pairs = zip(("", *owner), owner, strict=False)
    found = [(word, int(it)) for word, it in pairs if it.isdecimal() and not word.isdecimal()]
    found = [it for it in found if it[0] in _LAYER_LISTS] or found
    return found[-1][1] if found else None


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
