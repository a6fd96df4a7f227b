"""Compute a quantized tensor's weights from its stored numbers, a region at a time."""

from __future__ import annotations

from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.lazy import np, require
from tensorkeep.quantization import Quantization
from tensorkeep.regions import Region, Shape


def check_affine(how: Quantization, shape: Shape, numbers: Shape) -> None:
    """Raise ValueError unless scales or zero points of the shape `numbers` fit the tensor."""
    if numbers in ((), (1,)):
        return
    if -len(shape) <= how.axis < len(shape) and how.block >= 0:
        wanted = list(shape if how.block else [shape[how.axis]])
        if how.block:
            wanted[how.axis] = -(-shape[how.axis] // how.block)
        if list(numbers) == wanted:
            return
    raise ValueError(f"its scales or zero points, of shape {numbers}, do not fit its shape {shape}")


def affine(how: Quantization, region: Region, stored: Array, scale: Array, zero: Array) -> Array:
    """Return (stored - zero) * scale in float32, for one region."""

    def spread(numbers: Array) -> Array:
        if numbers.size == 1:
            return numbers.reshape(())
        axis = how.axis % stored.ndim
        at = np.arange(region.start[axis], region.stop[axis])
        if not how.block:
            return numbers[at].reshape(-1, *[1] * (stored.ndim - axis - 1))
        index: list[Any] = list(map(slice, region.start, region.stop))
        index[axis] = at // how.block
        return np.asarray(numbers[tuple(index)])

    wide = np.float64 if stored.itemsize > 2 else np.float32  # The difference is then exact.
    centred = (stored.astype(wide) - spread(zero).astype(wide)).astype(np.float32)
    return np.asarray(centred * spread(scale).astype(np.float32))


def ggml_type(name: str, stored: Shape, shape: Shape) -> Any:
    """Return the gguf library's type of this name. Raises ValueError if it cannot be decoded."""
    gguf = require("gguf", "Dequantizing GGUF")
    try:
        kind = gguf.GGMLQuantizationType[name]
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (KeyError, NotImplementedError) as error:
        raise ValueError(f"the gguf package cannot dequantize {name}") from error
    if gguf.quant_shape_to_byte_shape(shape, kind) != stored:
        raise ValueError(f"its shape {stored} is not that of {name} blocks for {shape}")
    return kind


def ggml(kind: Any, rows: Array) -> Array:
    """Return the weights of whole rows of blocks."""
    import gguf

    return np.asarray(gguf.dequantize(np.ascontiguousarray(rows), kind), np.float32)
