"""Carry torch and JAX arrays to NumPy and back, sharing their memory where they are on the host.

Every function raises ValueError, with a clause that says why, for what cannot be carried exactly.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.lazy import loaded
from tensorkeep.runtime.frameworks import cuda
from tensorkeep.tensors import TensorInfo

#: The types that torch and NumPy cannot hand to each other, and so exchange as integers.
_AS_BITS = {"bfloat16": "int16"} | {name: "uint8" for name in dtypes.ITEM_SIZES if "float8" in name}
SEVERAL_PROCESSES = "it is spread over several processes. Gather it first"


def is_instance(value: object, module: str, name: str) -> bool:
    """Tell whether `value` is a `module.name`, which it cannot be unless the module is loaded."""
    kind = loaded(module, name)
    return kind is not None and isinstance(value, kind)


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_jax(value: object) -> bool:
    return is_instance(value, "jax", "Array")


def torch_dtype_name(dtype: Any) -> str | None:
    """Return our name for a torch dtype, or None if it cannot be stored."""
    name = str(dtype).removeprefix("torch.")
    return name if name in dtypes.NUMPY or name in _AS_BITS else None


def torch_info(tensor: Any) -> TensorInfo:
    """Return the dtype and shape of a dense tensor, without touching its values."""
    torch = sys.modules["torch"]
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        raise ValueError(SEVERAL_PROCESSES)
    if is_instance(tensor, "torch.distributed._tensor", "DTensor"):
        # Its placements do not say in which order two mesh axes have cut one axis.
        raise ValueError("it is a DTensor of torch 2.4. Upgrade to torch 2.5, or gather it first")
    if is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        raise ValueError(
            "it is a ShardedTensor. Give FSDP a device mesh, so that it makes DTensors"
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("it is a lazy parameter with no shape yet. Call the model once first")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError("it is a sparse or nested tensor. Make it dense first")
    if (name := torch_dtype_name(tensor.dtype)) is None:
        raise ValueError(f"its dtype is {tensor.dtype}. Cast or dequantize it first")
    return TensorInfo(name, tuple(tensor.shape))


def from_torch(tensor: Any) -> Array:
    """Return the values: a view, in any strides, of a CPU tensor, and otherwise a copy."""
    info = torch_info(tensor)
    if tensor.is_meta:
        raise ValueError("it is on the meta device, and has no values. Give it a real device")
    host = tensor.detach()
    host = (host if host.is_cpu else cuda.moved(host, "cpu")).resolve_conj().resolve_neg()
    if info.dtype in _AS_BITS:
        host = host.view(getattr(sys.modules["torch"], _AS_BITS[info.dtype]))
    array: Array = host.numpy().view(info.numpy_dtype)
    return array


def to_torch(array: Array, device: Any = None) -> Any:
    """Return a tensor on `device`. On the CPU it shares the memory of a plain, writable array."""
    torch = sys.modules["torch"]
    name = str(dtypes.dtype_name(array.dtype))
    if (name not in dtypes.NUMPY and name not in _AS_BITS) or not hasattr(torch, name):
        raise ValueError(f"torch has no dtype for {array.dtype}")
    array = np.require(array, dtypes.numpy_dtype(name), ["C", "W", "A"])
    if min(array.strides, default=0) < 0:  # A flipped axis of length 1 still counts as contiguous.
        array = array.copy()
    tensor = torch.from_numpy(array.view(_AS_BITS.get(name, name))).view(getattr(torch, name))
    return tensor if device is None else cuda.moved(tensor, device)


def from_jax(array: Any) -> Array:
    """Return the values, read-only: a view of an array on one CPU device, and otherwise a copy."""
    if array.is_deleted():
        raise ValueError("its buffer was deleted or donated. Use the array that replaced it")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise ValueError(SEVERAL_PROCESSES)
    if all(device.platform == "cpu" for device in array.devices()) and array.is_fully_replicated:
        return np.asarray(array)
    values = np.empty(array.shape, array.dtype)
    seen = set()
    for shard in array.addressable_shards:
        if (where := str(shard.index)) not in seen:
            seen.add(where)
            values[shard.index] = from_jax_shard(shard.data)
    return values


def from_jax_shard(data: Any) -> Array:
    """Return the values of an array on one device, in whichever of its memories."""
    # JAX keeps a copy on the host for as long as the array that was read lives, so a twin is read.
    make = sys.modules["jax"].make_array_from_single_device_arrays
    return np.asarray(make(data.shape, data.sharding, [data]))


def to_jax(array: Array, placement: Any = None) -> Any:
    """Return an array on a device or sharding. It may share `array`, which must then not change."""
    jax = sys.modules["jax"]
    name = str(dtypes.dtype_name(array.dtype))
    if name not in dtypes.ITEM_SIZES:
        raise ValueError(f"JAX has no dtype for {array.dtype}")
    dtype = dtypes.numpy_dtype(name)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"JAX would narrow {name} to 32 bits. Turn on jax_enable_x64, or cast it")
    return jax.device_put(array.astype(dtype, copy=False), placement)
