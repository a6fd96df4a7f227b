"""Load tensorstore, which codes Orbax's arrays and database."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from tensorkeep.errors import FailedPreconditionError
from tensorkeep.executor import current_limits

#: The process that first used tensorstore, whose forked children it would abort.
_owner: int | None = None


def tensorstore_for(path: str) -> Any:
    """Return the tensorstore module, held to the intra-op limit, in order to work on `path`."""
    global _owner
    if _owner not in (None, os.getpid()):
        raise FailedPreconditionError(
            "this data needs tensorstore, which cannot run in a process forked after its first "
            "use. Start workers with 'spawn'."
        ).at(path)
    _owner = os.getpid()
    import tensorstore

    threads = current_limits().intra_op
    return _limited(tensorstore, threads) if threads else tensorstore


class _Limited:
    """The module, with pools of `threads` threads in place of its own, which have one a core."""

    def __init__(self, module: Any, threads: int) -> None:
        self._module = module
        pools = ("data_copy_concurrency", "file_io_concurrency")
        self._context = module.Context({pool: {"limit": threads} for pool in pools})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def open(self, spec: Any, **options: Any) -> Any:
        return self._module.open(spec, **{"context": self._context, **options})

    def Context(self, spec: Any) -> Any:
        return self._module.Context(spec, parent=self._context)


_limited = cache(_Limited)


def reason(error: Exception) -> str:
    """Drop the source locations and specs that tensorstore appends in brackets."""
    return str(error).split(" [")[0]
