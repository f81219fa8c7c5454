"""Checks PyTorch's tensors, and makes tensors over the engine's memory."""

import ctypes
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from . import _native

TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


def is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def local(tensor: Tensor) -> Tensor:
    """This rank's block. DTensor.to_local would make a new tensor at each call."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def unwrapped(tensor: Tensor) -> Tensor:
    """This rank's block, from inside any wrapper subclass, such as torchao's float8 weights.

    A wrapper that does not hold exactly one tensor like itself is returned as it is.
    """
    if type(tensor) in PLAIN_TYPES:
        return tensor
    block = local(tensor)
    while _is_wrapper(block):
        # `__tensor_flatten__` comes second, as torchao's waits for the GPU.
        inner = _tensors_like(block, list(vars(block)))
        if not inner and hasattr(block, "__tensor_flatten__"):
            inner = _tensors_like(block, block.__tensor_flatten__()[0])
        if len(inner) != 1:
            break
        block = inner[0]
    return block


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _tensors_like(wrapper: Tensor, attributes: Sequence[str]) -> list[Tensor]:
    kind = wrapper.shape, wrapper.dtype, wrapper.device
    values = (getattr(wrapper, name) for name in attributes)
    return [
        it for it in values if isinstance(it, Tensor) and (it.shape, it.dtype, it.device) == kind
    ]


def require_dense(what: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise TypeError(f"{what} is {kind}, but must be dense")


def require_plain(what: str, tensor: Tensor, may_be_meta: bool = False) -> None:
    """Raises unless the tensor's values are floats that lie in memory as its strides say."""
    require_dense(what, tensor)
    if tensor.dtype not in TYPE_NAMES:
        raise TypeError(f"{what} is {tensor.dtype}, which is not supported")
    if _is_wrapper(tensor):
        raise TypeError(f"{what} is a {type(tensor).__name__}, but must be a Tensor or a DTensor")
    if not (tensor.is_cuda or tensor.is_cpu or (may_be_meta and tensor.is_meta)):
        raise ValueError(f"{what} is on {tensor.device}, but must be on cpu or cuda")


def require_weight(name: str, weight: Tensor, may_be_meta: bool = False) -> None:
    what, block = f"parameter {name}", unwrapped(weight)
    if weight.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{what} is {weight.dtype}, but must be float32 or bfloat16")
    if block.is_meta and not may_be_meta:
        raise ValueError(
            f"{what} is still on meta; give it memory, as to_empty does, and put the new "
            "parameter in the optimizer's group unless the optimizer was built from the model"
        )
    require_plain(what, block, may_be_meta)
    if block is not local(weight) and not block.is_meta:
        _require_same_values(what, local(weight), block)
    if block.numel() and any(
        size > 1 and not step for size, step in zip(block.shape, block.stride(), strict=True)
    ):
        raise ValueError(f"{what} is an expanded view, whose elements overlap")
    if block.is_neg():
        raise ValueError(f"{what} is a negated view, which cannot be updated")
    if hasattr(weight, "_fsdp_flattened") or hasattr(weight, "ds_id"):
        raise TypeError(
            f"{what} is flattened by FSDP1 or DeepSpeed, which hides its shape; use fully_shard"
        )
    if isinstance(weight, DTensor) and block.device.type not in (
        "meta",
        weight.device_mesh.device_type,
    ):
        raise ValueError(
            f"{what} is on {block.device} under a {weight.device_mesh.device_type} mesh, as with "
            "CPUOffloadPolicy; leave parameters on the GPU, and give the optimizer offload="
        )


def _require_same_values(what: str, wrapper: Tensor, inner: Tensor) -> None:
    """The step writes to the inner tensor, which is wrong for a wrapper that, say, scales it."""
    with torch.no_grad():
        values = torch.empty_like(inner)
        values.copy_(wrapper)
        if not torch.allclose(values, inner, rtol=0, atol=0, equal_nan=True):
            raise TypeError(
                f"{what} is a {type(wrapper).__name__} whose values are not those of the tensor "
                "that it wraps, so it cannot be stepped in place"
            )


class _DeviceBytes:
    def __init__(self, owner: _native.StateBuffer, size: int) -> None:
        self.owner = owner
        interface = {"shape": (size,), "typestr": "|u1", "data": (owner.address, False)}
        self.__cuda_array_interface__ = {**interface, "version": 2}


def _flat(buffer: _native.StateBuffer, count: int, device: torch.device) -> Tensor:
    dtype = TYPES[buffer.dtype]
    size = count * dtype.itemsize
    if size == 0:
        return torch.empty(0, dtype=dtype, device=device)
    if device.type == "cuda":
        return torch.as_tensor(_DeviceBytes(buffer, size), device=device).view(dtype)
    array = (ctypes.c_char * size).from_address(buffer.address)
    vars(array)["owner"] = buffer
    return torch.frombuffer(array, dtype=dtype)


def borrow(buffer: _native.StateBuffer, device: torch.device) -> Tensor:
    """A tensor over a part of the engine's workspace, whose rows may have gaps between them."""
    shape, strides = buffer.shape, buffer.strides
    if strides is None:
        return _flat(buffer, torch.Size(shape).numel(), device).view(shape)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return _flat(buffer, last + 1, device).as_strided(shape, strides)


@torch.inference_mode(False)
def adopt(buffer: _native.StateBuffer, weight: Tensor, per_line: bool = False) -> Tensor:
    """A tensor like the weight over the engine's memory, which it keeps alive.

    Each has a storage of its own, so that saving or copying one does not take the others along.
    One with a value `per_line` has only a stack's axes in common with the weight.
    """
    block, dtype = local(weight), TYPES[buffer.dtype]
    device = torch.device("cpu") if buffer.pinned else block.device
    shape = torch.Size(buffer.shape) if per_line else block.shape
    flat = _flat(buffer, shape.numel(), device)
    if not isinstance(weight, DTensor):
        return flat.view(shape)
    whole, placements = weight.shape, weight.placements
    if per_line:
        stack = len(shape) - 1
        whole = whole[:stack] + shape[stack:]
        placements = tuple(
            it if getattr(it, "dim", -1) % weight.ndim < stack else Replicate() for it in placements
        )
    # DTensor.from_local would move offloaded state to the mesh's device.
    meta = TensorMeta(whole, torch.empty(whole, device="meta").stride(), dtype)
    if placements == weight.placements:
        spec = dataclasses.replace(weight._spec, tensor_meta=meta)
    else:
        spec = DTensorSpec(weight.device_mesh, placements, meta)
    return DTensor(flat.view(shape), spec, requires_grad=False)
