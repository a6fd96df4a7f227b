"""Take back a change to live objects, whose earlier state waits on disk and not in memory."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorkeep.saver.save import save
from tensorkeep.saver.state.fill_tree import fill_tree


@contextmanager
def undone_on_failure(state: object) -> Iterator[Callable[[], None]]:
    """Save a tree to a temporary folder, and restore it if the block raises, or on request."""
    with tempfile.TemporaryDirectory(prefix="tensorkeep-") as folder:
        save(path := f"{folder}/before", state)

        def undo() -> None:
            fill_tree(path, state, None, False, False, None, in_place=True)

        try:
            yield undo
        except BaseException:
            undo()
            raise
