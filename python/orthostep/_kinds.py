"""What each parameter of a model is, from its module. The library turns that into a route."""

from collections.abc import Iterator

from torch import Tensor, nn

# A name that python/src/model.rs knows, or the rows of each expert where two axes hold them all.
Kind = str | int

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "moe_num_experts", "n_experts")
_CLASS_COUNTS = ("num_labels", "num_classes", "vocab_size")


def kinds_of(model: nn.Module) -> dict[str, Kind]:
    """By name, for the parameters that have two or more axes."""
    kinds: dict[Tensor, Kind] = {}
    for module, key, parameter in _owned(model):
        if parameter.ndim > 1:
            kind = _kind(module, key, parameter)
            if parameter not in kinds or kind == "embedding":
                kinds[parameter] = kind
    last = next((it for it in reversed(kinds) if kinds[it] not in ("embedding", "norm")), None)
    if last is not None and kinds[last] == "linear" and last not in _in_repeated_layers(model):
        kinds[last] = "last linear"
    kinds |= dict.fromkeys(list(_heads(model, kinds)), "embedding")
    return {name: kinds[it] for name, it in model.named_parameters() if it in kinds}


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
    """The parameters of the modules that a list holds, or that a Sequential holds as blocks."""
    found: set[Tensor] = set()
    for module in model.modules():
        for key, child in module.named_children():
            is_block = next(child.children(), None) is not None
            if key.isdecimal() and (is_block or not isinstance(module, nn.Sequential)):
                found.update(child.parameters())
    return found


def _heads(model: nn.Module, kinds: dict[Tensor, Kind]) -> Iterator[Tensor]:
    """Those that the model declares, and the layers that give a score for each token or class."""
    tables, classes = set(), set()
    for module in model.modules():
        for getter in ("get_output_embeddings", "get_classifier"):
            try:
                head = getattr(module, getter)()
            except (AttributeError, NotImplementedError, TypeError):
                continue
            if isinstance(head, nn.Module):
                yield from (it for it in head.parameters() if it in kinds)
        if isinstance(module, nn.Embedding):
            tables.add((module.num_embeddings, module.embedding_dim))
            classes.add(module.num_embeddings)
    for holder in (model, getattr(model, "config", None)):
        classes |= {it for key in _CLASS_COUNTS if isinstance(it := getattr(holder, key, 0), int)}
    inputs = {it.shape[1] for it, kind in kinds.items() if kind in ("linear", "last linear")}
    repeated = _in_repeated_layers(model)
    for weight, kind in kinds.items():
        rows, columns = weight.shape[:2]
        if kind == "last linear" and rows != columns and rows in classes:
            yield weight
        is_like_a_table = (rows, columns) in tables and rows not in inputs
        if kind == "linear" and is_like_a_table and weight not in repeated:
            yield weight
