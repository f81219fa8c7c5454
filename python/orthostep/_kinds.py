"""What each parameter of a model is, from its module. The library turns that into a route."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from os.path import commonprefix

from torch import Tensor, nn

# A name that python/src/model.rs knows, or the rows of each expert where two axes hold them all.
Kind = str | int

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "moe_num_experts", "n_experts")
_CLASS_COUNTS = ("num_labels", "num_classes", "vocab_size")
_BIAS = re.compile(r"b(\d|_|$)|.*bias")
# No head gives a score for each row of these tables, and no head lies in these sublayers.
_POSITIONS = re.compile(r"(^|[._])(pos|wpe)[^.]*$")
_SUBLAYER = re.compile(r"attn|attention|qkv|mlp|ffn")
_IN_HEAD = re.compile(r"(.*(?:classifier|head))\.\d+\.weight")


def kinds_of(model: nn.Module) -> dict[str, Kind]:
    """By name, for the parameters that have two or more axes."""
    kinds: dict[Tensor, Kind] = {}
    for module, key, parameter in _owned(model):
        if parameter.ndim > 1:
            kind = _kind(module, key, parameter)
            if parameter not in kinds or kind == "embedding":
                kinds[parameter] = kind
    repeated = _in_repeated_layers(model)
    for weight in _inner_layers(model, kinds):
        if kinds.get(weight) == "linear":
            kinds[weight] = "inner linear"
    for weight in _last_layers(model, kinds):
        if kinds[weight] == "linear" and weight not in repeated:
            kinds[weight] = "last linear"
    kinds |= dict(_heads_by_shape(model, kinds, repeated))
    for weight in _declared_heads(model):
        if kinds.get(weight) not in (None, "inner linear"):
            kinds[weight] = "embedding"
    return {name: kinds[it] for name, it in model.named_parameters() if it in kinds}


def kinds_by_name(named: Sequence[tuple[str, Tensor]]) -> dict[str, Kind]:
    """Without a model: the numbered layers of a head whose outputs the next one takes."""
    found = [(m, it) for name, it in named if it.ndim == 2 and (m := _IN_HEAD.fullmatch(name))]
    return {
        name[0]: "inner linear"
        for (name, weight), (later, its_weight) in pairwise(found)
        if name[1] == later[1] and weight.shape[0] == its_weight.shape[1]
    }


def refuse_sparse(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_table and module.sparse and module.weight.requires_grad:
            weight = f"{name}.weight".lstrip(".")
            raise TypeError(f"parameter {weight} gets sparse gradients; set sparse=False")


def _owned(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """A parametrised weight belongs to the layer that computes with it."""
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False):
            yield module, key, parameter
        if nn.utils.parametrize.is_parametrized(module):
            for key, originals in module.get_submodule("parametrizations").named_children():
                yield from ((module, key, it) for it in originals.parameters(recurse=False))


def _kind(module: nn.Module, key: str, parameter: Tensor) -> Kind:
    shape, is_weight, title = parameter.shape, key.startswith("weight"), type(module).__name__
    if is_weight and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if is_weight and isinstance(module, nn.modules.conv._ConvNd):
        return "depthwise" if 1 < module.groups == module.in_channels else "convolution"
    if isinstance(module, nn.LayerNorm | nn.RMSNorm) or (is_weight and title.endswith("Norm")):
        return "norm"
    counts = [it for name in _EXPERT_COUNTS if isinstance(it := getattr(module, name, 0), int)]
    if len(shape) > 2:
        if "Expert" not in title and (len(shape) > 3 or shape[0] not in counts):
            return "bare"
        return "transposed stack" if _is_transposed(module, parameter) else "stack"
    if is_weight and isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase):
        return "linear"
    if is_weight and any(it.__name__ == "Conv1D" for it in type(module).__mro__):
        return "transposed linear" if getattr(module, "nf", None) == shape[1] else "bare"
    if title.endswith(("Convolution", "Conv1d")) and min(shape) < 8:
        return "depthwise"
    stacks = (it.shape for it in module.parameters(recurse=False) if it.ndim == 3)
    if _BIAS.match(key) and any(shape[0] == it[0] and shape[1] in it[1:] for it in stacks):
        return "stack"
    rows = getattr(module, "ffn_hidden_size", None)
    if isinstance(rows, int) and any(count > 1 and count * rows == shape[0] for count in counts):
        return rows
    return "bare"


def _is_transposed(experts: nn.Module, stack: Tensor) -> bool:
    """Whether each expert is stored as (inputs, outputs), as far as the module shows it."""
    if isinstance(declared := getattr(experts, "is_transposed", None), bool):
        return declared
    up, down = getattr(experts, "gate_up_proj", None), getattr(experts, "down_proj", None)
    if isinstance(up, Tensor) and isinstance(down, Tensor) and up.ndim == down.ndim == 3:
        return up.shape[1:] == (down.shape[2], 2 * down.shape[1])
    return stack.shape[-2] == getattr(experts, "in_features", None) != stack.shape[-1]


def _in_repeated_layers(model: nn.Module) -> set[Tensor]:
    """The parameters of the blocks that lists hold. A list may also hold a head, or a model."""
    found: set[Tensor] = set()
    total = len(list(model.parameters()))
    for module in model.modules():
        items = [it for key, it in module.named_children() if key.isdecimal()]
        blocks = [it for it in items if next(it.children(), None) is not None]
        makes = Counter(map(_make, blocks))
        for block in blocks:
            own, is_chain = list(block.parameters()), isinstance(block, nn.Sequential)
            has_several = sum(it.ndim > 1 for it in own) > 1
            if makes[_make(block)] > 1:
                is_layer = has_several or not is_chain
            else:
                has_table = any(isinstance(it, nn.Embedding) for it in block.modules())
                is_layer = has_several and not (is_chain or has_table or len(own) == total)
            found.update(own if is_layer else ())
    return found


def _make(block: nn.Module) -> tuple[type, ...]:
    """What a block has in common with its repeats."""
    return (*map(type, block),) if isinstance(block, nn.Sequential) else (type(block),)


def _inner_layers(model: nn.Module, kinds: dict[Tensor, Kind]) -> Iterator[Tensor]:
    """The weights of the layers that a Sequential runs before another one."""
    for chain in (it for it in model.modules() if isinstance(it, nn.Sequential)):
        layers = [
            it for it in chain if any(kinds.get(p, "norm") != "norm" for p in it.parameters())
        ]
        for layer in layers[:-1]:
            yield from layer.parameters() if isinstance(layer, nn.Linear) else ()


def _last_layers(model: nn.Module, kinds: dict[Tensor, Kind]) -> Sequence[Tensor]:
    """The last weight, or all of its list if none of those could feed another."""
    last = next((it for it in reversed(kinds) if kinds[it] not in ("embedding", "norm")), None)
    if last is None:
        return []
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            own = [it for it in module.parameters() if kinds.get(it, "norm") != "norm"]
            are_parallel = all(it.shape[0] != it.shape[1] == last.shape[1] for it in own)
            if are_parallel and any(it is last for it in own):
                return own
    return [last]


def _declared_heads(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        for getter in ("get_output_embeddings", "get_classifier"):
            try:
                head = getattr(module, getter)()
            except (AttributeError, NotImplementedError, TypeError):
                continue
            if isinstance(head, nn.Module):
                yield from head.parameters()


def _heads_by_shape(
    model: nn.Module, kinds: dict[Tensor, Kind], repeated: set[Tensor]
) -> Iterator[tuple[Tensor, Kind]]:
    """The layers that give a score for each token or class."""
    tables = {
        (it.num_embeddings, it.embedding_dim)
        for name, it in model.named_modules()
        if isinstance(it, nn.Embedding) and not _POSITIONS.search(name)
    }
    classes = {rows for rows, _ in tables}
    for holder in (model, getattr(model, "config", None)):
        classes |= {it for key in _CLASS_COUNTS if isinstance(it := getattr(holder, key, 0), int)}
    linear = ("linear", "inner linear", "last linear")
    layers = {name: it for name, it in model.named_parameters() if kinds.get(it) in linear}
    for name, weight in layers.items():
        kind, (rows, columns) = kinds[weight], weight.shape[:2]
        if kind == "last linear" and rows != columns and rows in classes:
            yield weight, "embedding"
        is_like_a_table = (rows, columns) in tables and rows != columns
        is_outside = weight not in repeated and not _SUBLAYER.search(name)
        if kind == "linear" and is_like_a_table and is_outside:
            yield weight, _head_or_hidden(name, layers)


def _head_or_hidden(name: str, layers: Mapping[str, Tensor]) -> Kind:
    """For a layer with an output for each token: an MLP may be just as wide.

    A layer with that many inputs is taken to be fed from the smallest module around it that has a
    layer with that many outputs.
    """
    width, inputs = layers[name].shape[:2]
    givers = [key for key, it in layers.items() if it.shape[0] == width]
    feeders = [_nearest(key, givers) for key, it in layers.items() if it.shape[1] == width]
    if own := [it for it in feeders if name in it]:
        # With more layers that could feed than are fed, one of them may be the head.
        return "linear" if len(own) >= min(map(len, own)) else "likely inner"
    # Unless the others widen what this one reads, it may be what gives them their input.
    are_mlps = all(any(layers[key].shape[1] == inputs for key in it) for it in feeders)
    return "likely head" if are_mlps else "likely inner"


def _nearest(name: str, others: Sequence[str]) -> list[str]:
    """Those whose paths have most in common with this one's."""
    parts = name.split(".")
    shared = {it: len(commonprefix([parts, it.split(".")])) for it in others if it != name}
    most = max(shared.values(), default=0)
    return [it for it, count in shared.items() if count == most]
