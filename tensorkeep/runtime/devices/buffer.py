"""A variable's value on its device, which is also the piece that the saver reads and assigns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.regions import Region
from tensorkeep.runtime import watchers
from tensorkeep.runtime.devices.backends import NUMPY, Backend
from tensorkeep.runtime.devices.memory import Site, size_of
from tensorkeep.saveable import MemoryNeed, Piece


class Buffer(Piece):
    """Holds a value, and a share of its device's memory that goes back when it is freed."""

    keeps = True

    def __init__(self, site: Site, name: str, backend: Backend) -> None:
        self.site, self.name, self.backend = site, name, backend
        self.device, self.limits = site.device.name, site.limits
        self.copies = self.streams = backend is not NUMPY
        self.nbytes = 0
        #: Called at the first read, unless an assignment comes before it.
        self.on_read: Callable[[], None] | None = None
        self._held: Any = None

    @classmethod
    def holding(cls, values: Array, site: Site, name: str) -> Buffer:
        """Put `values`, which the caller will not use again, on a device."""
        on_host = values.dtype == object and not site.backend.remote  # No framework has strings.
        buffer = cls(site, name, NUMPY if on_host else site.backend)
        buffer.reserve(size_of(values))
        try:
            with site.allocating(name, values.nbytes):
                buffer._held = buffer.backend.put(values, site.unit)
        except BaseException:
            buffer.reserve(0)
            raise
        buffer.handle = buffer._held if site.backend.remote else None
        return buffer

    def reserve(self, nbytes: int) -> None:
        """Change its share of the device's memory, or raise ResourceExhaustedError."""
        self.site.take(self.name, nbytes - self.nbytes)
        self.nbytes = nbytes

    def __del__(self) -> None:
        self.site.release(self.nbytes)

    def _before_read(self) -> None:
        watchers.notify(self)
        if (action := self.on_read) is not None:
            self.on_read = None
            action()

    def read(self, *, announce: bool = True) -> Array:
        """Return the values, in an array that will never change."""
        if announce:
            self._before_read()
        return self.backend.get(self._held)

    def native(self) -> Any:
        """Return the backend's own array."""
        self._before_read()
        return self.backend.lend(self._held)

    def wait(self) -> None:
        self.backend.wait(self._held)

    def lend(self) -> Piece:
        self._before_read()
        self.wait()
        if self.handle:
            return self
        piece = Piece(partial(self.backend.get, self._held), copies=self.copies)
        piece.device = self.device
        return piece

    def assign(self, values: Array) -> None:
        watchers.notify(self)
        if values.dtype == object:
            self.reserve(size_of(values))
        self._store([(Region.whole(values.shape), values)])

    def fill(self, slabs: Iterable[tuple[Region, Array]]) -> None:
        watchers.notify(self)
        self._store(slabs)

    def _store(self, slabs: Iterable[tuple[Region, Array]]) -> None:
        with self.site.allocating(self.name, self.nbytes):
            self._held = self.backend.fill(self._held, slabs, self.site.unit)
        self.on_read = None

    def needs(self, values: Array | None) -> list[MemoryNeed]:
        if values is not None and values.dtype == object:
            return [MemoryNeed(self.site, max(size_of(values) - self.nbytes, 0))]
        # On a CPU the temporary copy is the host's, like any other buffer of the restore.
        copied = not self.backend.in_place and self.site.device.device_type != "CPU"
        return [MemoryNeed(self.site, self.nbytes, is_temporary=True)] if copied else []
