"""Let a deferred restore catch up just before a variable is used.

A variable can be attached to a model by `list.append`, which nothing can observe without
replacing the user's list with a wrapper. So instead every use of a variable is announced here.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Watcher(Protocol):
    def before_use(self, buffer: object) -> None: ...


_WATCHERS: list[weakref.ref[Watcher]] = []
_LOCK = threading.RLock()
_THREAD = threading.local()


def watch(watcher: Watcher) -> None:
    """Notify `watcher`, ahead of older ones, for as long as something else keeps it alive."""
    with _LOCK:
        _WATCHERS.insert(0, weakref.ref(watcher))


def unwatch(watcher: Watcher) -> None:
    with _LOCK:
        _WATCHERS[:] = [ref for ref in _WATCHERS if ref() is not watcher]


@contextmanager
def quietly() -> Iterator[None]:
    """Keep other watchers out, and let this thread use variables without announcing it."""
    with _LOCK:
        before, _THREAD.quiet = is_quiet(), True
        try:
            yield
        finally:
            _THREAD.quiet = before


def is_quiet() -> bool:
    return getattr(_THREAD, "quiet", False)


def notify(buffer: object) -> None:
    if _WATCHERS and not is_quiet():
        with quietly():
            _WATCHERS[:] = [ref for ref in _WATCHERS if ref() is not None]
            for watcher in [ref() for ref in _WATCHERS]:
                if watcher is not None:
                    watcher.before_use(buffer)
