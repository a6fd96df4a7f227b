"""Begin an object-based restore, and tell how much of it has matched."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Self

from tensorkeep.errors import (
    CheckpointWarning,
    RestoreAssertionError,
)
from tensorkeep.executor import bounded
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping.builder import COUNTER
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.runtime import watchers
from tensorkeep.runtime.partitioned import saveable_of
from tensorkeep.saveable import limits_of
from tensorkeep.saver.tf_compat.deferred_restore import ByGraph, DeferredRestore, start
from tensorkeep.saver.tf_compat.module import Leaf, Structure
from tensorkeep.saver.tf_compat.var_list import parts_of
from tensorkeep.text import quoted


class _Reminder:
    """Warns, once, when a variable that a restore passed over is first used."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self) -> None:
        message, self.message = self.message, ""
        if message:
            warnings.warn(message, CheckpointWarning, stacklevel=4)


class RestoreStatus:
    """How much of a checkpoint has been restored so far. Each method returns the status itself.

    If variables were left out, using one of them warns, unless a method here was called first.
    """

    def __init__(self, restore: DeferredRestore | None, reminder: _Reminder) -> None:
        self._restore = restore
        self._reminder = reminder

    def expect_partial(self) -> Self:
        """Say that leaving some variables out is intended. Leaving all of them out still warns."""
        restore, reminded = self._restore, self._reminder.message
        self._reminder.message = ""
        if restore is not None and reminded and not _found_something(restore):
            message = (
                f"Nothing in {restore.reader.path!r} matches these objects, so no variable was "
                "restored. Compare them with `tensorkeep inspect`."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        return self

    def assert_existing_objects_matched(self) -> Self:
        """Raise an AssertionError unless every variable that exists now got a value."""
        restore = self._current()
        if unmatched := restore.unmatched():
            raise _failure(restore, f"it has no values for {_described(unmatched)}", [])
        return self

    def assert_consumed(self) -> Self:
        """Raise an AssertionError unless every variable got a value, and every value was used.

        A name-based checkpoint may have more, as in TensorFlow.
        """
        self.assert_existing_objects_matched()
        restore = self._current()
        if restore.waiting and isinstance(restore, ByGraph):
            unused = quoted(map(object_path, restore.waiting), 20)
            raise _failure(restore, f"no variable has taken {unused}", list(restore.waiting))
        return self

    def assert_nontrivial_match(self) -> Self:
        """Raise an AssertionError if only the root matched. Here `save_counter` does not count."""
        restore = self._current()
        if not isinstance(restore, ByGraph):
            self.assert_existing_objects_matched()
        if not _found_something(restore):
            raise _failure(restore, "nothing in it matches these objects", [])
        return self

    def _current(self) -> DeferredRestore:
        self._reminder.message = ""
        if self._restore is None:
            raise RestoreAssertionError("Nothing was restored, because the path was None.")
        if not self._restore.closed:
            with watchers.quietly():
                self._restore.catch_up()
        return self._restore


def _found_something(restore: DeferredRestore) -> bool:
    if isinstance(restore, ByGraph):
        return restore.found_something()
    return any(key != COUNTER for key in restore.matched.values())


def _described(unmatched: Sequence[tuple[Leaf, str]]) -> str:
    return "the variables at " + quoted((path for _, path in unmatched), 20)


def _failure(restore: DeferredRestore, problem: str, keys: Sequence[str]) -> RestoreAssertionError:
    path = restore.reader.path
    return RestoreAssertionError(f"{problem}. Compare the objects with `tensorkeep inspect`.").at(
        path, keys
    )


def begin_restore(
    structure: Structure, path: PathLike | None, options: StorageOptions
) -> RestoreStatus:
    reminder = _Reminder("")
    if path is None:
        return RestoreStatus(None, reminder)
    limits = limits_of(map(saveable_of, structure.leaves()))
    with bounded(limits, storage_for(path, options)[1], "restore"):
        restore = start(structure, open_reader(path, options))
    left = restore.never_restored()
    if left:
        reminder.message = (
            f"{restore.reader.path!r} has no values for {_described(left)}, which keep their own. "
            "If that is intended, call expect_partial() on the status."
        )
        for leaf, _ in left:
            for part in parts_of(leaf):
                part._buffer.on_read = reminder
    return RestoreStatus(restore, reminder)
