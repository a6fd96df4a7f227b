"""Account for the memory of a session's devices."""

from __future__ import annotations

import gc
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointError, ResourceExhaustedError
from tensorkeep.executor import Limits
from tensorkeep.runtime.devices.backends import NUMPY, Backend
from tensorkeep.runtime.devices.spec import Device
from tensorkeep.text import byte_size, quoted

#: TensorFlow's "MB".
MB = 1 << 20


def size_of(value: Array) -> int:
    """Return an array's size in bytes. A string counts as its bytes and the pointer to them."""
    return value.nbytes + (sum(map(len, value.flat)) if value.dtype == object else 0)


@dataclass(eq=False)
class Site:
    """One device of one session, with its backend and the memory in use."""

    device: Device
    backend: Backend = NUMPY
    unit: Any = None
    #: Among devices that would do, the lowest number that has room is chosen.
    priority: int = 0
    #: Its session's bounds on saves and restores. None leaves them to the process.
    limits: Limits | None = None
    _used: int = 0
    #: The collector can free a variable in the middle of anything, so it only appends here.
    _freed: deque[int] = field(default_factory=deque)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def used_bytes(self) -> int:
        with self._lock:
            while self._freed:
                self._used -= self._freed.popleft()
            return self._used

    @property
    def free_bytes(self) -> float:
        limit = self.device.memory_limit_bytes
        return float("inf") if limit is None else limit - self.used_bytes

    def require(self, names: list[str], nbytes: int) -> None:
        if nbytes > self.free_bytes:
            gc.collect()  # A variable that nobody can reach may be waiting in a cycle.
        if nbytes > self.free_bytes:
            limit = self.device.memory_limit_bytes or 0
            raise self._exhausted(
                names, nbytes, f"its limit is {_size(limit)} with {_size(self.used_bytes)} in use"
            )

    def take(self, name: str, nbytes: int) -> None:
        with self._lock:
            self.require([name], nbytes)
            self._used = self.used_bytes + nbytes

    def release(self, nbytes: int) -> None:
        self._freed.append(nbytes)

    @contextmanager
    def allocating(self, name: str, nbytes: int) -> Iterator[None]:
        """Report the backend's own lack of memory, which others may have used up, as ours."""
        try:
            yield
        except Exception as error:
            if isinstance(error, CheckpointError) or not self.backend.is_out_of_memory(error):
                raise
            raise self._exhausted([name], nbytes, "it has run out of memory") from error

    def _exhausted(self, names: list[str], nbytes: int, cause: str) -> ResourceExhaustedError:
        return ResourceExhaustedError(
            f"{self.device} needs {_size(nbytes)} for {quoted(dict.fromkeys(names))}, but {cause}. "
            "Raise the limit, use another device, or partition the variable.",
            keys=names,
            device=self.device.name,
            needed_bytes=nbytes,
            limit_bytes=self.device.memory_limit_bytes,
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # It means nothing in another process, and is unpickled as False.


def _size(nbytes: int) -> str:
    return f"{nbytes} bytes" if nbytes < 1024 else f"{nbytes:,} bytes ({byte_size(nbytes)})"
