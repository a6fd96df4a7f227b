"""Pause the garbage collector: while a large index is built, and while h5py waits for fsspec.

An index is many small containers and no cycles, over which the collector would pass many times.

h5py holds a global lock while it reads a file object. Should a collection on the thread that serves
the read free any h5py object, that would wait for the same lock, for ever.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_pauses: set[object] = set()


@contextmanager
def collection_paused() -> Iterator[None]:
    """Pauses may nest and overlap. What falls due meanwhile is collected on the caller's thread."""
    token = object()
    with _lock:
        if _pauses or gc.isenabled():
            _pauses.add(token)
            gc.disable()
    try:
        yield
    finally:
        try:
            if token in _pauses and gc.get_count()[0] > gc.get_threshold()[0] // 2:
                gc.collect(1)
        finally:
            with _lock:
                if _pauses == {token}:
                    gc.enable()
                _pauses.discard(token)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
