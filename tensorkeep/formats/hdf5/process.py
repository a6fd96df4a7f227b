"""Start the HDF5 worker, send it requests, and turn its death into an error.

One worker serves the whole process, one request at a time. It starts on first use, and ends when it
is idle or its pipe closes. It opens no file: it asks the reader for the bytes that it needs.
"""

from __future__ import annotations

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, cast

from tensorkeep.errors import (
    CheckpointError,
    FailedPreconditionError,
    ResourceExhaustedError,
    UnsupportedFormatError,
)
from tensorkeep.formats.hdf5 import frames
from tensorkeep.formats.hdf5.frames import Message
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import ByteSource

Deliver = Callable[[Message, memoryview], None]

# The worker must run this copy of tensorkeep, whatever else its path offers.
_MAIN = """
import json, sys
root, path, plugins = json.loads(sys.argv[1])
sys.path[:] = [root, *path]
import tensorkeep
del sys.path[0]
from tensorkeep.formats.hdf5.worker import main
main(plugins)
"""
_ROOT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))  # noqa: TID251
#: Modules that add filters to the HDF5 library when they are imported.
_PLUGINS = ("hdf5plugin",)
_PIPE_BYTES = 1 << 20
#: An idle worker ends, so that a program which waits for all of its children does not hang.
_IDLE_SECONDS = 3

if sys.platform == "win32":
    _HUNG, _CRASHED = 1, range(0xC0000000, 1 << 32)
else:
    _HUNG = -signal.SIGPROF
    _CRASHED = (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL, -signal.SIGABRT)


class _Worker:
    """A running child process and its pipes."""

    def __init__(self, process: subprocess.Popen[bytes], plugins: list[str]) -> None:
        self.process = process
        self.plugins = plugins
        self.requests = cast(IO[bytes], process.stdin)
        self.replies = cast(IO[bytes], process.stdout)
        self.is_new = True

    def wait_until_ready(self, path: str) -> None:
        output = b""
        while not output.endswith(frames.READY):
            if not (more := self.replies.read(4096)):
                last = output.decode(errors="replace").strip().rpartition("\n")[2]
                raise _cannot_start(path, last or f"exit status {self.process.wait()}")
            output += more
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):
                for pipe in (self.requests, self.replies):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def exchange(self, source: ByteSource, request: Message, deliver: Deliver) -> Message | None:
        """Serve the reads of one request. Return its last message, or None if the worker died."""
        with suppress(BrokenPipeError):
            frames.send(self.requests, request)
            while True:
                message, payload = frames.receive(self.replies)
                if "outcome" in message:
                    return message
                if "read" in message:
                    offset, nbytes = message["read"]
                    source.read_into(offset, data := memoryview(bytearray(nbytes)))
                    frames.write(self.requests, data)
                else:
                    deliver(message, payload)
        return None

    def close(self) -> int:
        """End the worker and return its exit status, which a worker that was dying keeps."""
        self.process.kill()
        self.requests.close()
        self.replies.close()
        _running.discard(self)
        return self.process.wait()


# Re-entrant, because a signal handler may read a file. It finds no idle worker, and starts one.
_lock = threading.RLock()
_idle: list[_Worker] = []
_running: set[_Worker] = set()


def ask(source: ByteSource, request: Message, deliver: Deliver) -> None:
    """Send the worker a `request` about `source`, and pass each result to `deliver`.

    If the worker dies the request may be repeated, so `deliver` may be given a result twice.
    """
    request = {**request, "path": source.path, "size": source.size, "idle": _IDLE_SECONDS}
    with _lock:
        while True:
            worker = _take_worker(source.path)
            try:
                if worker.is_new:
                    worker.wait_until_ready(source.path)
                last = worker.exchange(source, request, deliver)
            except BaseException:
                worker.close()  # Its next message would belong to this request.
                raise
            if last is not None:
                break
            status = worker.close()
            # An earlier file may have corrupted the memory of a worker that was used before.
            if worker.is_new or status == _HUNG:
                raise _exit_error(source.path, status)
        worker.is_new = False
        close()
        _idle.append(worker)
    if last["outcome"] != "done":
        raise _reported_error(source.path, last)


@atexit.register
def close() -> None:
    """End the worker if it is idle. The next request starts another."""
    with suppress(IndexError):
        _idle.pop().close()


def _take_worker(path: str) -> _Worker:
    """Return the idle worker if it is still usable, or else start one."""
    plugins = [name for name in _PLUGINS if sys.modules.get(name)]
    with suppress(IndexError):
        worker = _idle.pop()
        if worker.plugins == plugins and worker.process.poll() is None:
            return worker
        worker.close()
    if not sys.executable or getattr(sys, "frozen", False):
        raise _cannot_start(path, "this program has no separate interpreter")
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, json.dumps([_ROOT, _import_path(), plugins])],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for this process to handle.
        )
    except OSError as error:
        raise _cannot_start(path, str(error)) from error
    _running.add(worker := _Worker(process, plugins))
    return worker


def _import_path() -> list[str]:
    """Return `sys.path` as absolute paths.

    Relative entries come last, since the working directory may have changed.
    """
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    found = [entry for entry in entries if os.path.isabs(entry)]
    with suppress(OSError):
        found += [os.path.abspath(entry) for entry in entries if not os.path.isabs(entry)]
    return found


def _forget_workers() -> None:
    """Close a forked child's pipes to the workers, which stay the parent's."""
    global _lock
    _lock = threading.RLock()
    for worker in _running:
        worker.process.returncode = 0  # So that nothing here signals it or waits for it.
        worker.requests.close()
        worker.replies.close()
    _running.clear()
    _idle.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_workers)


def _cannot_start(path: str, cause: str) -> CheckpointError:
    return FailedPreconditionError(
        f"HDF5 is parsed in a child process, which could not be started ({cause:.300}). Check "
        f"that sys.executable, {sys.executable!r}, is a Python that can import h5py."
    ).at(path)


def _exit_error(path: str, status: int) -> CheckpointError:
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    if status == _HUNG:
        return damage(path, "this HDF5 file is damaged (the HDF5 library hung on it)")
    if status in _CRASHED:
        return damage(path, f"this HDF5 file is damaged (the HDF5 library crashed on it: {how})")
    return FailedPreconditionError(
        f"the child process that was parsing it was ended from outside ({how}), perhaps for lack "
        "of memory. The file may well be whole: try again."
    ).at(path)


def _reported_error(path: str, last: Message) -> CheckpointError:
    text = last["text"]
    if last["outcome"] == "unsupported":
        return UnsupportedFormatError(text, path=path, keys=last["keys"])
    if last["outcome"] == "memory":
        return ResourceExhaustedError(
            f"there is not enough memory to parse it ({text}). Raise the limit on this process's "
            "address space (ulimit -v)."
        ).at(path)
    cause = "cut short" if "truncated file" in text else "damaged"
    return damage(path, f"this HDF5 file is {cause} ({text})")
