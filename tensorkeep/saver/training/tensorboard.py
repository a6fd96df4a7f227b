"""Run TensorBoard as a child process that does not outlive its parent."""

from __future__ import annotations

import atexit
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from tensorkeep.errors import FailedPreconditionError
from tensorkeep.formats.storage import PathLike, storage_for
from tensorkeep.text import install_hint

_START_SECONDS = 180

# The child exits when its parent dies. Otherwise, after a trainer was killed, it would hold the
# port that the resumed trainer needs.
_PROGRAM = """
import os, threading, time
def watch(parent):
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()
from tensorboard.main import run_main
run_main()
"""


class TensorBoard:
    """A running TensorBoard, at `url`."""

    def __init__(self, url: str, stop: Callable[[], None]) -> None:
        self.url = url
        self._stop = stop

    @classmethod
    def start(cls, log_dir: PathLike, host: str, port: int, reload_interval: float) -> Self:
        """Start the process, and return once it is serving."""
        if importlib.util.find_spec("tensorboard") is None:
            raise FailedPreconditionError(
                f"TensorBoard is not installed. {install_hint('tensorboard')}"
            )
        storage, path = storage_for(log_dir)
        flags = [f"--logdir={storage.absolute(path)}", f"--host={host}", f"--port={port}"]
        flags.append(f"--reload_interval={reload_interval:g}")
        descriptor, log = tempfile.mkstemp(prefix="tensorboard-", suffix=".log")
        with os.fdopen(descriptor, "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *flags],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        stop = atexit.register(partial(_terminate, process, log, os.getpid()))
        try:
            return cls(_wait_for_url(process, Path(log), f"{host}:{port}"), stop)
        except BaseException:
            stop()
            atexit.unregister(stop)
            raise

    def stop(self) -> None:
        """End the process, and wait until its port is free."""
        self._stop()
        atexit.unregister(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _wait_for_url(process: subprocess.Popen[bytes], log: Path, address: str) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        ended = process.poll() is not None
        text = log.read_text("utf-8", "replace")
        if not ended and (found := re.search(r"TensorBoard \S+ at (http\S+)\s", text)):
            return found[1]
        if ended or time.monotonic() > deadline:
            tail = "\n".join(text.splitlines()[-5:])
            raise FailedPreconditionError(
                f"TensorBoard did not start at {address}. If the port is taken, choose another "
                f"or 0. Its last words were:\n{tail}"
            )
        time.sleep(0.05)


def _terminate(process: subprocess.Popen[bytes], log: str, parent: int) -> None:
    if os.getpid() == parent:  # A forked child leaves it running.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()
        with suppress(OSError):
            os.unlink(log)
