"""Run saves in the background, one at a time, so that none fails unseen."""

from __future__ import annotations

import atexit
import concurrent.futures
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from tensorkeep.formats import Reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.runtime.cluster.process_groups import ProcessGroup, is_relayed
from tensorkeep.saver.distributed.ranks import group_of
from tensorkeep.saver.engine.snapshot import Snapshots
from tensorkeep.saver.engine.write import Target, WriteGroup, write
from tensorkeep.saver.state.prepare import prepare


class _Save(concurrent.futures.Future[None]):
    """The future of a background save, which knows whether anyone has seen how it ended."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self.set_running_or_notify_cancel()
        _unreported.add(self)

    def outcome(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.outcome(timeout)
        _unreported.discard(self)
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error


Write = Callable[[Reader, WriteGroup], object]

_unreported: set[_Save] = set()
_last_of_job: weakref.WeakKeyDictionary[ProcessGroup, _Save] = weakref.WeakKeyDictionary()
_backgrounds: weakref.WeakSet[Background] = weakref.WeakSet()


class Background:
    """Runs background saves. It holds one snapshot, so a save first waits for the one before it."""

    def __init__(self) -> None:
        self.reset()
        _backgrounds.add(self)

    def reset(self) -> None:
        self._snapshots = Snapshots()
        self._last: _Save | None = None
        self._lock = threading.RLock()

    @property
    def busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def wait(self) -> None:
        """Wait for the last save, and raise its failure unless that has been seen already."""
        with self._lock:
            if (last := self._last) is None:
                return
            error, self._last = last.outcome(), None
            if error is not None and last in _unreported:
                error.add_note(f"This comes from the earlier background save of {last.label}.")
                last.result()

    @contextmanager
    def together(self, processes: ProcessGroup) -> Iterator[None]:
        """Share a failure in the block among the ranks, so that each raises once for one cause.

        A failed save fails on every rank, but one may notice it in this call and another not yet.
        """
        try:
            with processes:
                yield
        except Exception as error:
            if is_relayed(error):
                self.wait()
            raise

    def submit(
        self, reader: Reader, write: Write, label: str, group: WriteGroup
    ) -> concurrent.futures.Future[None]:
        """Copy the reader's values, and then give the copy to `write` on another thread."""
        with self._lock:
            self.wait()
            snapshot = [self._snapshots.take(reader, label, group)]
            group.processes.round("a background save")
            save = self._last = _Save(label)
            # A job's ranks have one channel for all their background saves, which take turns.
            before = _last_of_job.get(group.processes)
            if group.processes.size > 1:
                _last_of_job[group.processes] = save

            def work() -> None:
                try:
                    if before is not None:
                        before.outcome()
                    write(snapshot.pop(), group.in_background())
                except BaseException as error:
                    save.set_exception(error)
                else:
                    _unreported.discard(save)
                    save.set_result(None)

            try:
                if not threading.main_thread().is_alive():
                    raise RuntimeError("the interpreter is exiting, and would not wait")
                threading.Thread(target=work, name="tensorkeep-save", daemon=False).start()
            except RuntimeError:
                work()
                self.wait()
            return save


def _wait_for_all() -> None:
    for save in list(_unreported):
        if (error := save.outcome()) is not None and save in _unreported:
            _unreported.discard(save)
            print(f"error: the background save of {save.label} failed: {error}", file=sys.stderr)


def _forget_parent() -> None:
    """Reset a forked child, which has none of its parent's threads and must not wait for them."""
    _unreported.clear()
    for each in _backgrounds:
        each.reset()


# Remote storage uses thread pools, which refuse work once their own exit hook has run. Plain exit
# hooks come after it, but of this kind the last to be registered runs first.
with suppress(RuntimeError):  # The interpreter is exiting already.
    importlib.import_module("concurrent.futures.thread")
    getattr(threading, "_register_atexit", atexit.register)(_wait_for_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)

_SHARED = Background()


def save_async(
    path: PathLike,
    tree: object,
    *,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    max_shard_size: int | str | None = None,
    base: PathLike | None = None,
    group: object = None,
    storage_options: StorageOptions = None,
) -> concurrent.futures.Future[None]:
    """Save as `save` does, but return once the values are copied, so that they may be changed.

    The future is done when the checkpoint is durable. A call first waits for the save before it,
    whose memory it reuses, and raises that one's failure if nobody has asked its future. The
    interpreter waits for the save before it exits. On many ranks, each copies only its own shards.
    """
    writers = group_of(tree, group)
    with _SHARED.together(writers.processes):
        target = Target.at(path, format, storage_options, overwrite, compression, max_shard_size)
        reader = prepare(tree, metadata, target.path, target.format, writers)
        _SHARED.wait()
        target = target.based_on(base, storage_options)  # It may be the save that has just ended.
        if not target.storage.remote and writers.processes.rank == 0:
            target.check(reader.index)
        return _SHARED.submit(
            reader, lambda copy, among: write(copy, target, group=among), target.path, writers
        )
