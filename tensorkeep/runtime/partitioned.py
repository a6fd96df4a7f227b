"""One variable held as several, which may be on different devices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.regions import Region
from tensorkeep.runtime.devices.spec import Device, DeviceSpec
from tensorkeep.runtime.session import current_store
from tensorkeep.runtime.variable import Variable, own_copy
from tensorkeep.saveable import Saveable
from tensorkeep.tensors import TensorInfo


class PartitionedVariable:
    """Cut along `axis` into `parts`: a count (the first get any remainder) or their lengths.

    The parts are variables called `name/part_0` and so on, placed on `devices` in turn. They are
    saved under the one name, and restore from any other partitioning.
    """

    def __init__(
        self,
        initial_value: ArrayLike,
        *,
        name: str,
        parts: int | Sequence[int],
        axis: int = 0,
        devices: Sequence[str | Device | None] = (None,),
    ) -> None:
        value = own_copy(initial_value, None, name)
        self.name = name
        self.shape: tuple[int, ...] = value.shape
        self.dtype: np.dtype[Any] = value.dtype
        lengths = self._lengths(parts, axis)
        self.axis = axis = axis % value.ndim
        if isinstance(devices, str) or not devices:
            raise InvalidArgumentError(f"{name!r}: devices must be a list such as ['/cpu:0'].")
        places = itertools.cycle([str(DeviceSpec.parse(each)) for each in devices])
        made, start = list[Variable](), [0] * value.ndim
        try:
            for number, length in enumerate(lengths):
                sides = (*self.shape[:axis], length, *self.shape[axis + 1 :])
                region = Region(tuple(start), sides)
                label = f"{name}/part_{number}"
                made.append(Variable(region.view(value), name=label, device=next(places)))
                made[-1]._part_of = (self, region)
                start[axis] += length
        except BaseException:
            for part in made:
                part._buffer.reserve(0)
                if (store := current_store()) is not None:
                    store.remove(part)
            raise
        self.parts = tuple(made)

    def _lengths(self, parts: int | Sequence[int], axis: int) -> list[int]:
        if -len(self.shape) <= axis < len(self.shape):
            total = self.shape[axis]
            if isinstance(parts, Sequence):
                lengths = list(parts)
            else:
                lengths = [total // parts + (n < total % parts) for n in range(parts)]
            if lengths and min(lengths) > 0 and sum(lengths) == total:
                return lengths
        raise InvalidArgumentError(
            f"{self.name!r} has shape {self.shape}, which cannot be cut into {parts} along axis "
            f"{axis}. Give a count up to that axis's length, or lengths that add up to it."
        )

    def numpy(self) -> Array:
        """Return a copy of the whole value."""
        return np.concatenate([part._buffer.read() for part in self.parts], self.axis)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.parts)

    def __repr__(self) -> str:
        return f"<PartitionedVariable {self.name!r} {self.shape} in {len(self.parts)} parts>"


def saveable_of(variable: Variable | PartitionedVariable, *, alone: bool = False) -> Saveable:
    """Return a variable as the saver sees it.

    One part of a partitioned variable is a piece of that whole, unless it is to stand `alone`.
    """
    parts = variable.parts if isinstance(variable, PartitionedVariable) else [variable]
    pieces = {}
    for part in parts:
        place = None if alone and part is variable else part._part_of
        whole, region = place or (part, Region.whole(part.shape))
        pieces[region] = part._buffer
    info = TensorInfo(str(dtypes.dtype_name(whole.dtype)), whole.shape)
    return Saveable(info=info, pieces=pieces, identity=id(variable))
