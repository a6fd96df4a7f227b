"""A named tensor on a device, whose dtype and shape never change."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.regions import Region
from tensorkeep.runtime.devices import Device, place
from tensorkeep.runtime.session import Session, current_session
from tensorkeep.tensors import TensorInfo


class Variable:
    """Holds a copy of `initial_value`, and joins the session that it is made in, if any.

    An array keeps its dtype. Python floats become float32 and Python integers int32 (int64 if they
    need it), as in TensorFlow, so that the same code matches the same checkpoints.
    """

    def __init__(
        self,
        initial_value: ArrayLike,
        *,
        name: str | None = None,
        device: str | Device | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise InvalidTypeError(f"A variable's name must be text and not empty, not {name!r}.")
        self._name = name or "Variable"
        self._value = _own_copy(initial_value, dtype, self._name)
        session = current_session() or Session()
        self._device = place(device, session.list_devices(), self._name)
        self._name = session._adopt(self, name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        """The full name of the device, such as /job:localhost/replica:0/task:0/device:CPU:1."""
        return self._device.name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._value.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._value.dtype

    def numpy(self) -> Array:
        """Return a copy of the value."""
        return self._value.copy()

    def assign(self, value: ArrayLike) -> None:
        """Replace the value with a copy of `value`. An array must have this dtype and shape."""
        plain = not hasattr(value, "dtype") and self.dtype != object
        new = _own_copy(value, self.dtype if plain else None, self._name)
        if (new.dtype, new.shape) != (self.dtype, self.shape):
            raise InvalidArgumentError(
                f"Variable {self._name!r} is {self.dtype} of shape {self.shape}, and cannot take "
                f"{new.dtype} of shape {new.shape}. Cast or reshape the value first."
            )
        self._value = new

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("A variable's value can only be had as a copy.")
        return np.array(self._value, dtype)

    def __repr__(self) -> str:
        return f"<Variable {self._name!r} {self.dtype} {self.shape} on {self.device}>"


def _own_copy(value: Any, dtype: DTypeLike | None, name: str) -> Array:
    """Return `value` as a new array in C order and native byte order."""
    try:
        array = np.asarray(value)
        if dtypes.dtype_name(array.dtype) == dtypes.STRING:
            # Fixed-width strings would lose their trailing NULs.
            return dtypes.as_strings(np.asarray(value, object))
        if dtype is None:
            wanted = array.dtype if hasattr(value, "dtype") else _default_dtype(array)
        elif isinstance(dtype, str) and dtype in dtypes.ITEM_SIZES:
            wanted = dtypes.numpy_dtype(dtype)
        else:
            wanted = np.dtype(dtype)
        kept = dtypes.dtype_name(wanted)
        if kept is None or kept == dtypes.STRING:
            raise ValueError(f"numbers cannot be kept as {wanted}")
        with np.errstate(all="ignore"):
            copy: Array = array.astype(wanted.newbyteorder("="), order="C")
            if copy.dtype != array.dtype and not _survives(array, copy, kept):
                raise ValueError(f"it does not fit in {wanted}")
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(
            f"Variable {name!r} cannot hold this value: {error}. Give it a NumPy array."
        ) from error
    return copy


def _default_dtype(array: Array) -> np.dtype[Any]:
    if array.dtype == np.float64:
        return np.dtype(np.float32)
    if array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
        return np.dtype(np.int32)
    return array.dtype


def _survives(array: Array, cast: Array, dtype: str) -> bool:
    """Tell whether a cast did no more than round to a floating-point type."""
    if "float" in dtype or "complex" in dtype:
        return bool(np.array_equal(np.isfinite(array), np.isfinite(cast)))
    return bool(np.array_equal(array, cast))


class VariableSaveable:
    """A `Variable` as the saver sees it: values change hands without a copy."""

    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        self.info = TensorInfo(str(dtypes.dtype_name(variable.dtype)), variable.shape)
        self.region = Region.whole(variable.shape)
        self.device = variable.device

    def read(self) -> Array:
        return self._variable._value

    def assign(self, value: Array) -> None:
        self._variable._value = value
