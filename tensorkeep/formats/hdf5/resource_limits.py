"""Limit the CPU time and the memory of the HDF5 worker. Only the worker may use this module.

The deadline counts CPU time, so a busy machine or a slow network never looks like damage. It kills
the process, because no Python handler runs while the HDF5 library loops.
"""

from __future__ import annotations

import faulthandler
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform != "win32":
    import resource

_STEP_SECONDS = 2.0
#: Well below the speed of the slowest usual filter, bzip2.
_BYTES_PER_SECOND = 2 << 20
#: Windows has only a timer of wall time, which must allow for a busy machine.
_WALL_PER_CPU_SECOND = 15


class Deadline:
    """A watchdog timer that kills the process unless it is renewed in time."""

    def __init__(self) -> None:
        self._until = 0.0
        if sys.platform != "win32":  # A parent's ignored and blocked signals are inherited.
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])

    def renew(self, nbytes: int = 0) -> None:
        """Allow at least the time for one more step, which works on `nbytes`."""
        seconds = _STEP_SECONDS + nbytes / _BYTES_PER_SECOND
        if (until := time.process_time() + seconds) > self._until:
            self._until = until
            _set_timer(seconds)

    def stop(self) -> None:
        self._until = 0.0
        _set_timer(0)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Pause the timer during the block, on Windows, where it counts wall time."""
        if sys.platform == "win32":
            _set_timer(0)
        yield
        if sys.platform == "win32":
            _set_timer(max(self._until - time.process_time(), 1e-6))


def _set_timer(seconds: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds * _WALL_PER_CPU_SECOND, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def forbid_core_files() -> None:
    if sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def memory_allowance(nbytes: int) -> Iterator[bool]:
    """Let the process grow by at most `nbytes` during the block, on Linux.

    Gives False if that limit could not be set, or an inherited limit allows less.
    """
    used = 0
    if sys.platform == "linux":
        with suppress(OSError), open("/proc/self/statm", "rb") as file:
            used = int(file.read().split()[0]) * resource.getpagesize()
    if not used:
        yield False
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = min(used + nbytes, sys.maxsize if soft == resource.RLIM_INFINITY else soft)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield limit == used + nbytes
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
