"""What the saver needs of a variable, whoever owns it."""

from __future__ import annotations

from typing import Protocol

from tensorkeep.dtypes import Array
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo


class Saveable(Protocol):
    """Holds `region` of the tensor that `info` describes: all of it, unless it is a partition."""

    @property
    def info(self) -> TensorInfo: ...

    @property
    def region(self) -> Region: ...

    @property
    def device(self) -> str: ...

    def read(self) -> Array:
        """Return the value, which the caller will not change."""

    def assign(self, value: Array) -> None:
        """Take `value`, of the right dtype and shape, which the caller will not use again."""
