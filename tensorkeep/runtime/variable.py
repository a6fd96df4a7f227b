"""A named tensor on a device, whose dtype and shape never change."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.regions import Region
from tensorkeep.runtime import watchers
from tensorkeep.runtime.devices.backends import NUMPY
from tensorkeep.runtime.devices.buffer import Buffer
from tensorkeep.runtime.devices.memory import Site
from tensorkeep.runtime.devices.spec import Device
from tensorkeep.runtime.frameworks import arrays
from tensorkeep.runtime.layout import DeviceLayout
from tensorkeep.runtime.placement import Request, requested_device
from tensorkeep.runtime.session import current_store


class Variable:
    """Holds a copy of `initial_value`, and joins the session that it is made in, if any.

    An array keeps its dtype. Python floats become float32 and Python integers int32 (int64 if they
    need it), as in TensorFlow, so that the same code matches the same checkpoints.

    Whatever `device` leaves open is filled in by the `tk.device` blocks around it.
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
        value = own_copy(initial_value, dtype, self._name)
        self._shape: tuple[int, ...] = value.shape
        self._dtype: np.dtype[Any] = value.dtype
        #: For one part of a partitioned variable: the whole one, and this part's region of it.
        self._part_of: tuple[Any, Region] | None = None
        store = current_store()
        layout = DeviceLayout.of_process("a Variable was made") if store is None else store.layout
        spec = requested_device(device, Request(self._name, value.shape, value.dtype))
        self._buffer = Buffer.holding(value, layout.choose(spec, value, self._name), self._name)
        if store is not None:
            self._name = store.add(self, name)
        layout.announce(self._name, value, self._buffer.site.device)

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        """The full name of the device, such as /job:localhost/replica:0/task:0/device:CPU:1."""
        return self._buffer.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def numpy(self) -> Array:
        """Return a copy of the value."""
        return self._buffer.read().copy()

    def value(self) -> Any:
        """Return the backend's own array, on its device and without a copy.

        A torch tensor stays the same one, and changes with the variable. A NumPy array, which is
        read-only, and a JAX array keep the value that they had. A task's value is a NumPy copy.
        """
        return self._buffer.native()

    def assign(self, value: ArrayLike) -> None:
        """Replace the value with a copy of `value`. An array must have this dtype and shape."""
        # NumPy 1 widens scalars in arithmetic, so their dtype is no more binding than a number's.
        plain = isinstance(value, np.generic) or not hasattr(value, "dtype")
        new = own_copy(value, self.dtype if plain and self.dtype != object else None, self._name)
        if (new.dtype, new.shape) != (self.dtype, self.shape):
            raise InvalidArgumentError(
                f"Variable {self._name!r} is {self.dtype} of shape {self.shape}, and cannot take "
                f"{new.dtype} of shape {new.shape}. Cast or reshape the value first."
            )
        self._buffer.assign(new)

    def __getstate__(self) -> dict[str, Any]:
        watchers.notify(self._buffer)
        state, site = dict(vars(self)), self._buffer.site
        value = state.pop("_buffer").read(announce=False)
        return {**state, "_site": site, "_value": value, "_device": site.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Place a copy on the same device, and what is unpickled in NumPy's memory, unlimited."""
        vars(self).update(state)
        device, value, site = map(vars(self).pop, ("_device", "_value", "_site"))
        if device.device_type != "CPU" or device.job != "localhost":
            device = Device("CPU", 0)
        site = site or Site(replace(device, memory_limit_bytes=None))
        self._buffer = Buffer.holding(
            value if site.backend is NUMPY else value.copy(), site, self.name
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("A variable's value can only be had as a copy.")
        return np.array(self._buffer.read(), dtype)

    def __repr__(self) -> str:
        return f"<Variable {self._name!r} {self.dtype} {self.shape} on {self.device}>"


def own_copy(value: Any, dtype: DTypeLike | None, name: str) -> Array:
    """Return `value` as a new array in C order and native byte order."""
    try:
        array = arrays.from_torch(value) if arrays.is_torch(value) else np.asarray(value)
        if dtypes.dtype_name(array.dtype) == dtypes.STRING:
            if dtype is not None and np.dtype(dtype).kind not in "OSU":
                raise ValueError(f"text cannot be kept as {dtype}")
            # Fixed-width strings would lose their trailing NULs.
            return dtypes.as_strings(np.asarray(value, object))
        if dtype is None:
            wanted = array.dtype if _has_dtype(value) else _default_dtype(array)
        elif isinstance(dtype, str) and dtype in dtypes.ITEM_SIZES:
            wanted = dtypes.numpy_dtype(dtype)
        else:
            wanted = np.dtype(dtype)
        kept = dtypes.dtype_name(wanted)
        if kept is None or kept == dtypes.STRING:
            raise ValueError(f"numbers cannot be kept as {wanted}")
        same = dtypes.dtype_name(array.dtype) == kept
        copy = (
            array.astype(wanted.newbyteorder("="), order="C") if same else dtypes.cast(array, kept)
        )
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(
            f"Variable {name!r} cannot hold this value: {error}. Give it a NumPy array."
        ) from error
    return copy


def _has_dtype(value: Any) -> bool:
    nested = isinstance(value, list | tuple) and len(value) > 0
    return _has_dtype(value[0]) if nested else hasattr(value, "dtype")


def _default_dtype(array: Array) -> np.dtype[Any]:
    if array.dtype == np.float64:
        return np.dtype(np.float32)
    if array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32)):
        return np.dtype(np.int32)
    return array.dtype
