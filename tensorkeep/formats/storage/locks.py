"""Lock a local directory for as long as this process lives, by a file in it.

NFS carries only the locks on regular files that are open for writing, and Windows has no others.
The holder deletes the file as it leaves, so whoever waited checks that it has the present one.

A lock lasts until every copy of its descriptor is closed. A data loader that outlived a killed
trainer would otherwise hold the trainer's locks, and one that exited could release them.
"""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.retries import once_free

LOCK_FILE = ".tensorkeep.lock"

_open: set[int] = set()
#: Keeps a fork from falling between the opening or closing of a descriptor and the note of it.
_changing = threading.RLock()


@contextmanager
def locked(directory: str, *, wait: bool) -> Iterator[bool]:
    """Hold the lock of `directory`, and give False if it is taken or cannot be had there."""
    with ExitStack() as stack:
        held = False
        with suppress(OSError):
            _lock_directory_itself(stack, directory, wait)
            while not held:
                held = _lock_file(stack, paths.join(directory, LOCK_FILE), wait)
        if not held:
            stack.close()
        yield held


def _lock_directory_itself(stack: ExitStack, directory: str, wait: bool) -> None:
    """Keep out the first release on this machine, which knows no other lock."""
    if sys.platform != "win32":
        descriptor = stack.enter_context(_unshared(directory, os.O_RDONLY | os.O_DIRECTORY))
        try:
            stack.enter_context(_holding(descriptor, wait))
        except BlockingIOError:
            raise
        except OSError:
            pass


def _lock_file(stack: ExitStack, file: str, wait: bool) -> bool:
    """Lock `file` until `stack` closes. Return False if its last holder has just deleted it."""
    with ExitStack() as attempt:
        if sys.platform == "win32":  # There only a file that nobody has open can be deleted.
            attempt.callback(_delete, file)
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        # On Windows a file cannot be opened while it is being deleted.
        descriptor = once_free(
            lambda: attempt.enter_context(_unshared(file, flags)),
            may_be_held=sys.platform == "win32",
        )
        try:
            attempt.enter_context(_holding(descriptor, wait))
        except OSError as error:
            if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):  # Nobody can hold it.
                _delete(file)
            raise
        try:
            if not os.path.samestat(status := os.fstat(descriptor), os.stat(file)):
                return False
        except FileNotFoundError:
            return False
        if sys.platform != "win32":
            owner = os.getpid()  # A forked child that leaves must not take its parent's file.
            attempt.callback(lambda: _delete(file) if os.getpid() == owner else None)
            with suppress(OSError):  # After a kill, the next holder may be another user.
                folder = os.stat(os.path.dirname(file))
                is_shared = folder.st_mode & 0o022 or folder.st_uid != status.st_uid
                if is_shared and not status.st_size and status.st_nlink == 1:
                    os.fchmod(descriptor, 0o666)
        stack.push(attempt.pop_all())
        return True


def _delete(file: str) -> None:
    with suppress(OSError):
        os.unlink(file)


@contextmanager
def _holding(descriptor: int, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":
        import msvcrt

        while True:  # Windows' own waiting gives up after ten seconds.
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                break
            except PermissionError:
                if not wait:
                    raise
                time.sleep(0.02)
        try:
            yield
        finally:
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:  # Closing would not release it while a child that was just forked has it too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _unshared(path: str, flags: int) -> Iterator[int]:
    with _changing:
        descriptor = os.open(path, flags, 0o600)
        _open.add(descriptor)
    try:
        yield descriptor
    finally:
        with _changing:
            _open.discard(descriptor)
            os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Drop a forked child's inherited locks. Their descriptors stay open, for it to close."""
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
        after_in_child=_drop_inherited_locks,
    )
