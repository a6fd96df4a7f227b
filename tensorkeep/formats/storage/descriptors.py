"""Descriptors to lock, which a forked child does not keep.

A lock lasts until every copy of its descriptor is closed. A data loader that outlived a killed
trainer would otherwise hold the trainer's locks, and one that exited could release them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_open: set[int] = set()
#: Keeps a fork from falling between the opening or closing of a descriptor and the note of it.
_changing = threading.RLock()


@contextmanager
def unshared_directory(path: str) -> Iterator[int]:
    with _changing:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        _open.add(descriptor)
    try:
        yield descriptor
    finally:
        with _changing:
            _open.discard(descriptor)
            os.close(descriptor)


def _let_go() -> None:
    """Each number stays taken, since the child may yet close it as it unwinds."""
    global _changing
    _changing = threading.RLock()
    if _open:
        nothing = os.open(os.devnull, os.O_RDONLY)
        for descriptor in _open:
            os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _changing.acquire(),
        after_in_parent=lambda: _changing.release(),
        after_in_child=_let_go,
    )
