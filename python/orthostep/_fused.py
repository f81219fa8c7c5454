"""Weights that seem to hold several projections, and the routes that would cut them apart."""

from collections.abc import Mapping

from ._router import Member, name_parts

# Whether each has its rows in groups of some query heads, a key head and a value head.
QKV_IS_GROUPED = {
    **dict.fromkeys(("qkv", "qkv_proj", "wqkv", "Wqkv", "to_qkv", "c_attn"), False),
    "in_proj_weight": False,
    "query_key_value": True,
    "linear_qkv": True,
}
_GATE_AND_UP = ("gate_up_proj", "w13", "w12")
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "wo", "proj", "dense", "to_out", "linear_proj")


def owner_and_label(name: str) -> tuple[tuple[str, ...], str]:
    """The module that holds a projection, and what it calls the projection."""
    parts = name_parts(name)
    parts = parts[:-1] if parts[1:] and parts[-1] == "weight" else parts
    # An output projection often shares a Sequential with its dropout.
    *owner, label = (parts[:-1] if parts[-2:] == ["to_out", "0"] else parts) or [""]
    return tuple(owner), label


def outputs_and_inputs(member: Member) -> tuple[int, int]:
    *_, rows, columns = member.parameter.shape
    return (columns, rows) if is_transposed(member) else (rows, columns)


def is_transposed(member: Member) -> bool:
    return "transposed" in member.route.split(":")


def query_rows(siblings: Mapping[str, Member]) -> int | None:
    """As many as the output projection has inputs, if there is one."""
    found = (siblings[it] for it in _OUTPUTS if it in siblings)
    return next((outputs_and_inputs(it)[1] for it in found if it.parameter.ndim == 2), None)


def suggested_route(member: Member, siblings: Mapping[str, Member]) -> str | None:
    """For a fused weight that is orthogonalised whole. `siblings` are by label."""
    route, label = member.route, owner_and_label(member.name)[1]
    whole = route.removesuffix(":transposed")
    if whole != "stack" and (whole != "matrix" or member.parameter.ndim != 2):
        return None
    outputs, inputs = outputs_and_inputs(member)
    if label in _GATE_AND_UP and outputs % 2 == 0:
        # gpt-oss's experts, which are known by their biases, alternate gate and up.
        if f"{label}_bias" in siblings and is_transposed(member):
            return f"{route}:interleaved=1,1"
        return f"{route}:{outputs // 2},{outputs // 2}"
    if label not in QKV_IS_GROUPED:
        return None
    if QKV_IS_GROUPED[label]:
        return f"{route}:interleaved=Q,K,V"
    queries = query_rows(siblings) or inputs
    keys, odd = divmod(outputs - queries, 2)
    return f"{route}:Q,K,V" if odd or keys < 1 else f"{route}:{queries},{keys},{keys}"


def by_owner(members: list[Member]) -> dict[tuple[str, ...], dict[str, Member]]:
    owners: dict[tuple[str, ...], dict[str, Member]] = {}
    for member in members:
        owner, label = owner_and_label(member.name)
        owners.setdefault(owner, {})[label] = member
    return owners
