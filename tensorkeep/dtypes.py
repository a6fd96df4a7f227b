"""The element types, known by name so that listing a checkpoint never imports ml_dtypes."""

from __future__ import annotations

import string
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkeep.errors import LaterReleaseError
from tensorkeep.lazy import np

if TYPE_CHECKING:
    Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
else:
    Array = Any

STRING = "string"
VARIANT = "variant"
#: Held in memory as object arrays of bytes.
VARIABLE_LENGTH = frozenset({STRING, VARIANT})

#: The types that NumPy has without ml_dtypes.
NUMPY = {
    name: int(name.lstrip(string.ascii_lowercase) or 8) // 8
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_ML_DTYPES = {"bfloat16": 2} | dict.fromkeys(
    (
        *("int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
        *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
        *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    ),
    1,
)
#: Bytes an element, for every fixed-size dtype. Types narrower than a byte take a whole one.
ITEM_SIZES = NUMPY | _ML_DTYPES

#: TensorFlow's quantized types, and the integers that hold them.
QUANTIZED = {
    "qint8": "int8",
    "qint16": "int16",
    "qint32": "int32",
    "quint8": "uint8",
    "quint16": "uint16",
}


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype for one of our names, importing ml_dtypes only if it is needed."""
    if name in VARIABLE_LENGTH:
        return np.dtype(object)
    if name in NUMPY:
        return np.dtype(name)
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise LaterReleaseError(f"This ml_dtypes has no {name}. Upgrade ml_dtypes.")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@cache
def dtype_name(dtype: np.dtype[Any]) -> str | None:
    """Return our name for a NumPy dtype of either byte order, or None if it cannot be stored."""
    if dtype.kind in "OSUT":
        return STRING
    return dtype.name if dtype.name in ITEM_SIZES else None


def is_floating(name: str) -> bool:
    return "float" in name


def cast(array: Array, name: str) -> Array:
    """Return a copy of the dtype `name`. Raises ValueError if a value is more than rounded."""
    dtype = numpy_dtype(name)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"complex numbers do not fit in {name}")
    # The narrow types have no casts among themselves, and few functions. This one is exact.
    wide = array.astype(np.float32) if dtype_name(array.dtype) in _ML_DTYPES else array
    with np.errstate(all="ignore"):
        result: Array = wide.astype(dtype, order="C")
        back = result.astype(np.float32) if name in _ML_DTYPES else result
        if is_floating(name) or dtype.kind == "c":
            wrong = (np.isnan(wide) != np.isnan(back)) | (np.isinf(wide) != np.isinf(back))
            if name in _ML_DTYPES:  # Those without an infinity saturate instead.
                import ml_dtypes

                wrong |= np.isfinite(wide) & (
                    np.abs(wide) > 1.25 * float(ml_dtypes.finfo(dtype).max)
                )
        else:
            wrong = (back != wide) | (back.astype(wide.dtype) != wide)
    if wrong.any():
        raise ValueError(f"the value {wide[wrong].flat[0]} does not fit in {name}")
    return result


def as_strings(array: Array) -> Array:
    """Return an object array of bytes, with text as UTF-8. Raises ValueError for anything else."""
    out = np.empty(array.size, object)
    for position, item in enumerate(array.ravel().tolist()):
        if not isinstance(item, bytes | str):
            raise ValueError(f"it holds a {type(item).__name__} where text or bytes must be")
        out[position] = str.encode(item) if isinstance(item, str) else bytes(item)
    return out.reshape(array.shape)


def byte_view(array: Array) -> memoryview:
    """Return the memory of a C-contiguous array of fixed-size elements, without a copy."""
    assert array.flags.c_contiguous, "reshape would copy, and writes to the copy would be lost"
    return array.reshape(-1).view(np.uint8).data


def swapped(array: Array) -> Array:
    """Return a copy with each number's bytes reversed. Unlike a cast, this keeps a NaN's bits."""
    unit = array.itemsize // (2 if array.dtype.kind == "c" else 1)
    units = np.ascontiguousarray(array).reshape(-1).view(f"u{unit}").byteswap()
    return units.view(array.dtype).reshape(array.shape)


def stored_bytes(array: Array) -> memoryview:
    """Return the elements in C order and little-endian, copying only if they are not already."""
    if (dtype := array.dtype).isbuiltin == 1 and array.size and (view := array.data).c_contiguous:
        return view.cast("B")
    return byte_view(np.ascontiguousarray(array if dtype.isnative else swapped(array)))
