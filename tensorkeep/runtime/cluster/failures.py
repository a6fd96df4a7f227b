"""Carry an exception from one process to another."""

from __future__ import annotations

import pickle
from contextlib import suppress

from tensorkeep.errors import CheckpointError, FailedPreconditionError
from tensorkeep.text import printable


def portable(error: BaseException) -> Exception:
    """Return a copy that another process can unpickle, and raise without exiting."""
    with suppress(Exception):
        if isinstance(copy := pickle.loads(pickle.dumps(error)), Exception):
            return copy
    return FailedPreconditionError(f"{type(error).__name__}: {error}")


def arisen_in(process: str, error: Exception) -> Exception:
    note = f"This happened in {printable(process)}."
    if isinstance(error, CheckpointError):
        error.args = (f"{error}\n{note}",)
    else:
        error.add_note(note)
    return error
