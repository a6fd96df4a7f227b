"""Describe torch tensors, plain and sharded, as saveables."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks import arrays, cuda, dtensor
from tensorkeep.saveable import Memory, Piece, Saveable
from tensorkeep.tensors import TensorInfo, shared_info


def is_module(node: object) -> bool:
    return arrays.is_instance(node, "torch.nn", "Module")


def is_optimizer(node: object) -> bool:
    return arrays.is_instance(node, "torch.optim", "Optimizer")


def is_lazy(node: object) -> bool:
    return arrays.is_instance(node, "torch.nn.parameter", "UninitializedTensorMixin")


class TensorPiece(Piece):
    """A tensor that is not sharded, on any device."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.copies = tensor, not tensor.is_cpu

    def read(self) -> Array:
        return arrays.from_torch(self._tensor)

    def assign(self, values: Array) -> None:
        _store(self._tensor, values)

    def wait(self) -> None:
        if self.copies:
            cuda.wait(self._tensor)

    def buffer(self) -> Array | None:
        tensor = self._tensor
        if (found := host_memory(tensor)) is None:
            return None
        info, address = found
        steps = zip(info.shape, tensor.stride(), strict=True)
        size = 1 + sum((side - 1) * step for side, step in steps)
        strides = [step * tensor.element_size() for step in tensor.stride()]
        return _overwritable(tensor, info, address, size, strides)


class ContiguousPiece(TensorPiece):
    """A contiguous tensor of which `host_memory` has just given the rest."""

    def __init__(self, tensor: Any, info: TensorInfo, address: int) -> None:
        self._tensor, self._info, self._address = tensor, info, address

    def buffer(self) -> Array | None:
        return _overwritable(self._tensor, self._info, self._address, self._info.size, None)


def _overwritable(tensor: Any, info: TensorInfo, address: int, size: int, strides: Any) -> Array:
    """View the `size` elements at an address. `tensor.numpy()` would forbid resizing for good."""
    if not tensor.is_inference():  # Autograd then refuses a backward pass over the old values.
        _increment_version()(tensor)
    dtype = dtypes.numpy_dtype(info.dtype)
    memory = _bytes_type(size * dtype.itemsize).from_address(address)
    return np.ndarray(info.shape, dtype, memory, 0, strides)


@cache
def _increment_version() -> Any:
    return sys.modules["torch"].autograd.graph.increment_version


@lru_cache(maxsize=1024)
def _bytes_type(size: int) -> Any:
    return ctypes.c_char * size


def host_memory(tensor: Any) -> tuple[TensorInfo, int] | None:
    """Describe a tensor and give its address, if it is plain memory on the host."""
    if "torch" not in sys.modules or type(tensor) not in _plain_types() or not tensor.is_cpu:
        return None
    try:
        address = tensor.untyped_storage().nbytes() and tensor.data_ptr()  # FSDP frees storages.
        info = _info_of(tensor.dtype, tensor.shape)
    except RuntimeError:  # It is sparse, nested or a wrapper.
        return None
    is_lazy_view = tensor.is_conj() or tensor.is_neg()
    return (info, address) if address and info and info.size and not is_lazy_view else None


@cache
def _plain_types() -> tuple[type, type]:
    return sys.modules["torch"].Tensor, sys.modules["torch.nn"].Parameter


@lru_cache(maxsize=4096)
def _info_of(dtype: Any, shape: Any) -> TensorInfo | None:
    name = arrays.torch_dtype_name(dtype)
    return None if name is None else shared_info(name, tuple(shape), None)


def saveable_of(tensor: Any) -> Saveable:
    return _sharded(tensor) if dtensor.is_dtensor(tensor) else _plain(tensor)


def _plain(tensor: Any) -> Saveable:
    found = host_memory(tensor)
    info, memory = found[0] if found else arrays.torch_info(tensor), _memory(tensor)
    read, on_host = partial(arrays.from_torch, tensor), tensor.is_cpu
    cannot_read = cannot_assign = ""
    if tensor.is_meta:
        cannot_read = "it is on the meta device, and has no values. Call to_empty(device=...)"
        cannot_assign = cannot_read
    elif cuda.is_subclass(tensor) or (info.size and not memory and on_host):
        zeros = np.zeros(info.shape, info.numpy_dtype)
        cannot_read = _failure(tensor, read)
        cannot_assign = _failure(tensor, lambda: _store(tensor.detach().clone(), zeros))
    elif any(n > 1 and not step for n, step in zip(info.shape, tensor.stride(), strict=True)):
        cannot_assign = "it is expanded, so its elements share memory. Give a contiguous copy"
    return Saveable.whole(
        info,
        TensorPiece(tensor),
        make=partial(_like, tensor),
        cannot_read=cannot_read,
        cannot_assign=cannot_assign,
        identity=_identity(tensor, memory),
        memory=memory,
        framework="torch",
    )


def _sharded(tensor: Any) -> Saveable:
    region, local = dtensor.region_of(tensor), dtensor.local(tensor)
    own = _plain(local)

    def make(values: Array) -> Any:
        device = tensor.device_mesh.device_type if local.is_meta else local.device
        shard = arrays.to_torch(values, device)
        return _as_trainable(tensor, dtensor.around(shard, tensor))

    own.info = TensorInfo(own.info.dtype, tuple(tensor.shape))
    own.pieces = dict(zip([region], own.pieces.values(), strict=True))
    own.make, own.identity = make, _identity(tensor, own.memory)
    own.is_sharded, own.owner = True, dtensor.ranks_of(tensor.device_mesh)
    return own


def identity(tensor: Any) -> Hashable:
    """Return what is equal for tensors that are the same elements of the same storage."""
    return _identity(
        tensor, _memory(dtensor.local(tensor) if dtensor.is_dtensor(tensor) else tensor)
    )


def _identity(tensor: Any, memory: Memory | None) -> Hashable:
    if dtensor.is_dtensor(tensor):  # An empty shard has no address.
        return memory or id(tensor), tensor.dtype, tensor.shape, tensor.placements
    return (memory, tensor.dtype, tensor.is_conj(), tensor.is_neg()) if memory else id(tensor)


def _memory(tensor: Any) -> Memory | None:
    """Return where a tensor's elements lie, or None for lazy and XLA tensors and wrappers."""
    try:
        if is_lazy(tensor) or not tensor.numel() or not tensor.untyped_storage().data_ptr():
            return None
    except RuntimeError:
        return None
    size = tensor.element_size()
    strides = tuple(step * size for step in tensor.stride())
    return Memory(str(tensor.device), tensor.data_ptr(), tuple(tensor.shape), strides, size)


def _failure(tensor: Any, attempt: Callable[[], object]) -> str:
    """Say why a tensor that is not plain memory cannot do what `attempt` tries, if it cannot."""
    try:
        attempt()
    except Exception as error:  # A subclass may raise anything.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"this {type(tensor).__name__} is no plain tensor ({cause:.200}). Unwrap it first"
    return ""


def _store(tensor: Any, values: Array) -> None:
    overwrite(tensor, arrays.to_torch(values))


def overwrite(tensor: Any, values: Any) -> None:
    torch = sys.modules["torch"]
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        cuda.copy(tensor, values)


def _like(tensor: Any, values: Array) -> Any:
    return _as_trainable(tensor, arrays.to_torch(values, None if tensor.is_meta else tensor.device))


def _as_trainable(tensor: Any, made: Any) -> Any:
    if arrays.is_instance(tensor, "torch.nn", "Parameter"):
        return sys.modules["torch.nn"].Parameter(made, tensor.requires_grad)
    return made.requires_grad_(tensor.requires_grad)
