"""What the formats that use tensorstore share."""

from __future__ import annotations

import os
from typing import Any

from tensorkeep.errors import FailedPreconditionError

#: The process that first used tensorstore, whose forked children it would abort.
_owner: int | None = None


def tensorstore_usable() -> bool:
    return _owner in (None, os.getpid())


def tensorstore_for(path: str) -> Any:
    """Return the tensorstore module, in order to work on `path`."""
    global _owner
    if not tensorstore_usable():
        raise FailedPreconditionError(
            f"{path}: this data needs tensorstore, which cannot run in a process forked after its "
            "first use. Start workers with 'spawn'.",
            path=path,
        )
    _owner = os.getpid()
    import tensorstore

    return tensorstore


def reason(error: Exception) -> str:
    """Drop the source locations and specs that tensorstore appends in brackets."""
    return str(error).split(" [")[0]
