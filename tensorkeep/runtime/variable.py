"""A named tensor on a device, whose dtype and shape never change."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.executor import Limits
from tensorkeep.regions import Region
from tensorkeep.runtime import watchers
from tensorkeep.runtime.devices.backends import NUMPY, Backend
from tensorkeep.runtime.devices.memory import Lease, Site, size_of
from tensorkeep.runtime.devices.spec import Device
from tensorkeep.runtime.frameworks import arrays
from tensorkeep.runtime.placement import Request, requested_device
from tensorkeep.runtime.session import current_layout, current_session
from tensorkeep.saveable import Fill, Need, Resident
from tensorkeep.tensors import TensorInfo

if TYPE_CHECKING:
    from tensorkeep.runtime.partitioned import PartitionedVariable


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
        #: For one part of a partitioned variable: the whole one, and this part's region of it.
        self._part_of: tuple[PartitionedVariable, Region] | None = None
        #: Called at the first read, unless an assignment comes before it.
        self._on_read: Callable[[], None] | None = None
        session = current_session()
        if session is not None:
            session._require_open()
        layout = current_layout()
        spec = requested_device(device, Request(self._name, value.shape, value.dtype))
        self._settle(layout.choose(spec, value, self._name), value)
        if session is not None:
            self._name = session._adopt(self, name)
        layout.announce(self._name, value, self._site.device)

    @classmethod
    def _at(cls, site: Site, value: Array) -> Variable:
        """Make what a task holds for a variable of another process."""
        made = cls.__new__(cls)
        made._name, made._part_of, made._on_read = "Variable", None, None
        made._settle(site, value)
        return made

    def _settle(self, site: Site, value: Array) -> None:
        self._site = site
        self._shape: tuple[int, ...] = value.shape
        self._dtype: np.dtype[Any] = value.dtype
        # No framework has tensors of strings.
        on_host = value.dtype == object and not site.backend.remote
        self._backend: Backend = NUMPY if on_host else site.backend
        self._lease = Lease(site, self._name, size_of(value))
        try:
            with site.allocating(self._name, value.nbytes):
                self._held = self._backend.put(value, site.unit)
        except BaseException:
            self._lease.resize(0)
            raise

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        """The full name of the device, such as /job:localhost/replica:0/task:0/device:CPU:1."""
        return self._site.device.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def numpy(self) -> Array:
        """Return a copy of the value."""
        return self._read().copy()

    def value(self) -> Any:
        """Return the backend's own array, on its device and without a copy.

        A torch tensor stays the same one, and changes with the variable. A NumPy array, which is
        read-only, and a JAX array keep the value that they had. A task's value is a NumPy copy.
        """
        self._before_read()
        return self._backend.lend(self._held)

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
        self._write(new)

    def _before_read(self) -> None:
        watchers.notify(self)
        if self._on_read is not None:
            action = self._on_read
            self._on_read = None
            action()

    def _read(self) -> Array:
        """Return the value in an array that will never change, and so can be lent safely."""
        self._before_read()
        return self._backend.get(self._held)

    def _write(self, value: Array) -> None:
        watchers.notify(self)
        if value.dtype == object:
            self._lease.resize(size_of(value))
        self._fill([(Region.whole(value.shape), value)])

    def _fill(self, blocks: Iterable[tuple[Region, Array]]) -> None:
        """Take a new value. The caller has told the watchers."""
        with self._site.allocating(self._name, self._lease.nbytes):
            self._held = self._backend.fill(self._held, blocks, self._site.unit)
        self._on_read = None

    def __getstate__(self) -> dict[str, Any]:
        watchers.notify(self)
        state = {k: v for k, v in vars(self).items() if k not in ("_backend", "_lease", "_held")}
        value = self._backend.get(self._held)
        return {**state, "_on_read": None, "_value": value, "_device": self._site.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy takes room on the same device. What is unpickled is NumPy's, with no limit."""
        vars(self).update(state)
        device, value = vars(self).pop("_device"), vars(self).pop("_value")
        if device.device_type != "CPU" or device.job != "localhost":
            device = Device("CPU", 0)
        site = state.get("_site") or Site(replace(device, memory_limit_bytes=None))
        self._settle(site, value if site.backend is NUMPY else value.copy())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgumentError("A variable's value can only be had as a copy.")
        return np.array(self._read(), dtype)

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


class VariableSaveable(Resident):
    """A `Variable` as the saver sees it: values change hands without a copy."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        whole, self.region = variable._part_of or (variable, Region.whole(variable.shape))
        self.info = TensorInfo(str(dtypes.dtype_name(variable.dtype)), whole.shape)
        self.name = whole.name.removesuffix(":0")
        self.device = variable.device
        #: Whether it lives in a task, which then does its saving and restoring.
        self.remote = variable._backend.remote

    def read(self) -> Array:
        return self.variable._read()

    def lend(self) -> Array | Callable[[], Array]:
        """As `read`, but where that may copy the value, return a function that does so later."""
        variable = self.variable
        if variable._backend is NUMPY:
            return self.read()
        variable._before_read()
        return partial(variable._backend.get, variable._held)

    def assign(self, value: Array) -> None:
        self.variable._write(value)

    def limits(self) -> Limits | None:
        return self.variable._site.limits()

    def needs(self, value: Array | None) -> list[Need]:
        variable = self.variable
        lease = variable._lease
        if value is not None and value.dtype == object:
            return [Need(variable._site, self.name, max(size_of(value) - lease.nbytes, 0))]
        # On a CPU the passing copy is the host's, like any other buffer of the restore.
        copied = not variable._backend.in_place and variable._site.device.device_type != "CPU"
        return [Need(variable._site, self.name, lease.nbytes, passing=True)] if copied else []

    def streams(self) -> bool:
        return self.variable._backend is not NUMPY

    def filler(self) -> Fill:
        watchers.notify(self.variable)
        return self.variable._fill

    def on_first_read(self, action: Callable[[], None]) -> None:
        """Call `action` if the variable is read before it is next assigned."""
        self.variable._on_read = action
