"""The backends that store a variable's value: NumPy, torch and JAX.

A backend finds its hardware, and moves values between NumPy and its own arrays. Below, `unit` is
its handle for a device, such as a `torch.device`, and `held` is one of its arrays. Both are opaque
to the rest of the runtime.
"""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

import numpy as np

from tensorkeep import dtypes, validate
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.lazy import require
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks import arrays, cuda

Blocks = Iterable[tuple[Region, Array]]


class Backend(ABC):
    """The interface to one kind of array, and to the devices that can store it."""

    name: str
    #: Whether `fill` overwrites what is held, and so needs no room for a second copy.
    in_place = False
    #: Whether the values, strings too, are in another process.
    remote = False

    def cpus(self, count: int) -> list[Any]:
        """Return the handles of `count` CPU devices, or raise if there cannot be so many."""
        return [None] * count

    def gpus(self) -> list[tuple[Any, int]]:
        """Return each GPU's handle, and its memory in bytes."""
        return []

    def prepare(self, unit: Any, *, growth: bool, reserve_bytes: int, unified: bool) -> None:
        """Apply a GPU's settings, or raise for one that cannot be honoured."""

    def refusal(self, dtype: np.dtype[Any]) -> str | None:
        """Return why it cannot hold numbers of this dtype, if it cannot."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    @abstractmethod
    def put(self, array: Array, unit: Any) -> Any:
        """Return a backend array with the values of `array`, which the caller will not reuse."""

    @abstractmethod
    def get(self, held: Any) -> Array:
        """Return the values as a NumPy array that nothing will change."""

    @abstractmethod
    def fill(self, held: Any, blocks: Blocks, unit: Any) -> Any:
        """Return a backend array to replace `held`, with the values of `blocks` in C order."""

    def wait(self, held: Any) -> None:
        """Finish the work that this thread has queued on the device of `held`."""

    def lend(self, held: Any) -> Any:
        """Return the array for `Variable.value`, without copying it."""
        return held


class _NumPy(Backend):
    name = "numpy"

    def put(self, array: Array, unit: Any) -> Array:
        return array

    def get(self, held: Array) -> Array:
        return held

    def fill(self, held: Any, blocks: Blocks, unit: Any) -> Array:
        ((_, whole),) = blocks  # Values that are already on the host are not streamed.
        return whole

    def lend(self, held: Array) -> Array:
        view = held.view()
        view.flags.writeable = False
        return view


class _Framework(Backend):
    #: Converts a NumPy array, or raises ValueError for a dtype that the framework lacks.
    _convert: Callable[[Array], Any]

    def __init__(self, module: Any) -> None:
        self._module = module

    def refusal(self, dtype: np.dtype[Any]) -> str | None:
        try:
            self._convert(np.zeros(1, dtype))
        except ValueError as error:
            return str(error)
        return None


class _Torch(_Framework):
    name = "torch"
    _convert = staticmethod(arrays.to_torch)
    in_place = True

    def cpus(self, count: int) -> list[Any]:
        return [self._module.device("cpu")] * count

    def gpus(self) -> list[tuple[Any, int]]:
        module = self._module.cuda
        return [
            (self._module.device("cuda", n), module.get_device_properties(n).total_memory)
            for n in range(module.device_count() if module.is_available() else 0)
        ]

    def prepare(self, unit: Any, *, growth: bool, reserve_bytes: int, unified: bool) -> None:
        if unified:
            raise InvalidArgumentError(
                "torch has no unified memory. Turn use_unified_memory off and keep the memory "
                "fraction at most 1, or use backend='jax'."
            )
        # torch's allocator keeps what has been freed, so this takes the memory from the driver.
        self._module.empty(reserve_bytes, dtype=self._module.uint8, device=unit)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError | self._module.cuda.OutOfMemoryError)

    def put(self, array: Array, unit: Any) -> Any:
        # A tensor that was made in inference mode could never be assigned outside it.
        with self._module.inference_mode(False):
            return arrays.to_torch(array, unit)

    def get(self, held: Any) -> Array:
        array = arrays.from_torch(held)
        return array.copy() if held.device.type == "cpu" else array

    def fill(self, held: Any, blocks: Blocks, unit: Any) -> Any:
        for region, values in blocks:
            cuda.copy(region.view(held.detach()), arrays.to_torch(values))
        return held

    def wait(self, held: Any) -> None:
        cuda.wait(held)


class _Jax(_Framework):
    name = "jax"
    _convert = staticmethod(arrays.to_jax)

    def cpus(self, count: int) -> list[Any]:
        found: list[Any] = self._module.local_devices(backend="cpu")
        if len(found) < count:
            raise InvalidArgumentError(
                f"{count} CPU devices are wanted, and JAX has {len(found)}. Before JAX starts, "
                f"call jax.config.update('jax_num_cpu_devices', {count})."
            )
        return found[:count]

    def gpus(self) -> list[tuple[Any, int]]:
        found = (each for each in self._module.local_devices() if each.platform == "gpu")
        return [(each, (each.memory_stats() or {}).get("bytes_limit", 1 << 62)) for each in found]

    def prepare(self, unit: Any, *, growth: bool, reserve_bytes: int, unified: bool) -> None:
        for wanted, setting, variable, values in (
            (growth, "memory growth", "XLA_PYTHON_CLIENT_PREALLOCATE", ("false", "False", "0")),
            (unified, "unified memory", "TF_FORCE_UNIFIED_MEMORY", ("true", "1")),
        ):
            if wanted and os.environ.get(variable) not in values:
                raise InvalidArgumentError(
                    f"JAX cannot turn on {setting} once it has started. Set {variable}={values[0]} "
                    "in the environment."
                )

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)

    def put(self, array: Array, unit: Any) -> Any:
        return arrays.to_jax(array, unit)

    def get(self, held: Any) -> Array:
        return arrays.from_jax(held)

    @cached_property
    def _update(self) -> Any:
        return self._module.jit(self._module.lax.dynamic_update_slice, donate_argnums=0)

    @cached_property
    def _recast(self) -> Any:
        recast = self._module.lax.bitcast_convert_type
        return self._module.jit(recast, static_argnums=1)

    def fill(self, held: Any, blocks: Blocks, unit: Any) -> Any:
        # XLA may widen narrow floats to move them, which alters NaNs, so they move as integers.
        name, size = str(dtypes.dtype_name(held.dtype)), held.dtype.itemsize
        as_bits = "float16" in name or "float8" in name
        moved = np.dtype(f"u{size}") if as_bits else held.dtype
        on_device = (as_bits or name in dtypes.NUMPY) and max(held.shape, default=0) < 2**31
        new: Any = None
        for region, values in blocks:
            if region.shape == held.shape:
                new = self.put(values, unit)
            elif on_device:
                # The old array may have been lent, so only the new one is donated.
                if new is None:
                    new = self._module.numpy.zeros(held.shape, moved, device=unit)
                slab = self.put(values.view(moved), unit)
                new = self._update(new, slab, region.start).block_until_ready()
            else:
                new = np.empty(held.shape, held.dtype) if new is None else new
                region.view(new)[...] = values
        if isinstance(new, np.ndarray):
            return self.put(new, unit)
        return new if new.dtype == held.dtype else self._recast(new, held.dtype)


NUMPY = _NumPy()
_FRAMEWORKS: dict[str, type[_Framework]] = {"torch": _Torch, "jax": _Jax}


def backend_named(name: str) -> Backend:
    validate.choice("backend", name, ("numpy", *_FRAMEWORKS))
    return NUMPY if name == "numpy" else _loaded(name)


@cache
def _loaded(name: str) -> Backend:
    return _FRAMEWORKS[name](require(name, "This backend"))


@cache
def gpu_backend() -> Backend:
    """Return the first backend that has a GPU, or NumPy. With no driver, import no framework."""
    if _has_gpu_driver():
        for name in _FRAMEWORKS:
            if importlib.util.find_spec(name) is not None and (found := _loaded(name)).gpus():
                return found
    return NUMPY


def _has_gpu_driver() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")  # AMD's, which torch also calls "cuda".
    return True
