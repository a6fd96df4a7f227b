"""Limit the threads of every save, load and conversion in the process. 0 means automatic."""

from __future__ import annotations

from dataclasses import replace

from tensorkeep import validate
from tensorkeep.executor import process_limits, set_process_limits
from tensorkeep.runtime.config import settings

__all__ = [
    "get_inter_op_parallelism_threads",
    "get_intra_op_parallelism_threads",
    "set_inter_op_parallelism_threads",
    "set_intra_op_parallelism_threads",
]


def get_inter_op_parallelism_threads() -> int:
    """Return the most tensors that may be in flight at once."""
    return process_limits().inter_op


def get_intra_op_parallelism_threads() -> int:
    """Return the most threads that may work on one tensor."""
    return process_limits().intra_op


def set_inter_op_parallelism_threads(num_threads: int | None) -> None:
    """Bound the tensors that are in flight at once. None is 0."""
    _set("inter_op", 0 if num_threads is None else num_threads)


def set_intra_op_parallelism_threads(num_threads: int) -> None:
    """Bound the threads that work on one tensor, tensorstore's included."""
    _set("intra_op", num_threads)


def _set(name: str, count: int) -> None:
    setting = f"{name}_parallelism_threads"
    count = validate.integer(setting, count, 0, validate.MAX_COUNT)
    with settings.changing(setting, getattr(process_limits(), name), count):
        set_process_limits(replace(process_limits(), **{name: count}))
