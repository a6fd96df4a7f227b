"""Pause Python's collector of cycles while many small objects are made."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the collector of cycles, which would take a third of the time and find nothing.

    Only the main thread pauses it. Otherwise a data loader could fork during a background save's
    pause, and its workers would never collect.
    """
    was_enabled = gc.isenabled() and threading.current_thread() is threading.main_thread()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
