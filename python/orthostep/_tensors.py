"""Checks PyTorch's tensors, and describes them to the engine and back."""

import ctypes
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from . import _native

TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}

# The storage, its address and its bytes; then the type, offset, shape and strides.
View = tuple[torch.UntypedStorage, int, int, str, int, Sequence[int], Sequence[int]]


def local(tensor: Tensor) -> Tensor:
    """This rank's block. DTensor.to_local would make a new tensor at each call."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def view(tensor: Tensor) -> View:
    """Of a tensor that `require_plain` has passed."""
    storage, dtype = tensor.untyped_storage(), TYPE_NAMES.get(tensor.dtype, "")
    if not tensor.numel():
        # An empty shard's address is arbitrary, and must not make it look tied to another.
        return storage, 0, 0, dtype, 0, tensor.shape, tensor.stride()
    where = storage, storage.data_ptr(), storage.nbytes()
    return *where, dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()


def require_dense(what: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else f"sparse ({tensor.layout})"
        raise TypeError(f"{what} is {kind}, but must be dense")


def require_plain(what: str, tensor: Tensor) -> None:
    """Raises unless the tensor's values are floats that lie in memory as its strides say."""
    require_dense(what, tensor)
    if tensor.dtype not in TYPE_NAMES:
        raise TypeError(f"{what} is {tensor.dtype}, which is not supported")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{what} is a {type(tensor).__name__}, but must be a Tensor or a DTensor")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{what} is on {tensor.device}, but must be on cpu or cuda")


def require_weight(name: str, weight: Tensor) -> None:
    what, block = f"parameter {name}", local(weight)
    if weight.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"{what} is {weight.dtype}, but must be float32 or bfloat16")
    require_plain(what, block)
    if block.is_neg():
        raise ValueError(f"{what} is a negated view, which cannot be updated")
    if hasattr(weight, "_fsdp_flattened") or hasattr(weight, "ds_id"):
        raise TypeError(
            f"{what} is flattened by FSDP1 or DeepSpeed, which hides its shape; use fully_shard"
        )
    if isinstance(weight, DTensor) and block.device.type != weight.device_mesh.device_type:
        raise ValueError(
            f"{what} is on {block.device} under a {weight.device_mesh.device_type} mesh, as with "
            "CPUOffloadPolicy; leave parameters on the GPU, and give the optimizer offload="
        )
    if weight.grad is not None:
        require_plain(f"the gradient of {name}", local(weight.grad))


def gradient_view(name: str, weight: Tensor, block: Tensor) -> View | None:
    """This rank's part of the gradient, where `block` is its part of the weight."""
    gradient = weight.grad
    if gradient is None:
        return None
    if isinstance(weight, DTensor):
        if not isinstance(gradient, DTensor) or gradient.device_mesh != weight.device_mesh:
            raise TypeError(f"the gradient of {name} must be a DTensor on its parameter's mesh")
        if gradient.placements != weight.placements:
            # Tensor parallelism leaves some gradients partial.
            gradient = gradient.redistribute(placements=weight.placements)
        gradient = local(gradient)
    if isinstance(gradient, AsyncCollectiveTensor):
        gradient = gradient.wait()
    require_plain(f"the gradient of {name}", gradient)
    if gradient.device != block.device:
        raise ValueError(f"the gradient of {name} is on {gradient.device}, not {block.device}")
    # Empty shards of one tensor do not always have the same shape.
    return view(gradient.resolve_neg() if gradient.numel() or block.numel() else block)


class _DeviceBytes:
    def __init__(self, owner: _native.StateBuffer, size: int) -> None:
        self.owner = owner
        interface = {"shape": (size,), "typestr": "|u1", "data": (owner.address, False)}
        self.__cuda_array_interface__ = {**interface, "version": 2}


@torch.inference_mode(False)
def adopt(buffer: _native.StateBuffer, weight: Tensor) -> Tensor:
    """A tensor like the weight over the engine's memory, which it keeps alive.

    Each has a storage of its own, so that saving or copying one does not take the others along.
    """
    block, dtype = local(weight), TYPES[buffer.dtype]
    device = torch.device("cpu") if buffer.pinned else block.device
    size = block.numel() * dtype.itemsize
    if size == 0:
        flat = torch.empty(0, dtype=dtype, device=device)
    elif device.type == "cuda":
        flat = torch.as_tensor(_DeviceBytes(buffer, size), device=device).view(dtype)
    else:
        array = (ctypes.c_char * size).from_address(buffer.address)
        vars(array)["owner"] = buffer
        flat = torch.frombuffer(array, dtype=dtype)
    if not isinstance(weight, DTensor):
        return flat.view(block.shape)
    # DTensor.from_local would move offloaded state to the mesh's device.
    assert weight._spec.tensor_meta is not None
    strides = torch.empty(weight.shape, device="meta").stride()
    meta = weight._spec.tensor_meta._replace(dtype=dtype, stride=strides)
    spec = dataclasses.replace(weight._spec, tensor_meta=meta)
    return DTensor(flat.view(block.shape), spec, requires_grad=False)
