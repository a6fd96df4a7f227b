"""Hold back SIGTERM until the training loop is between two steps."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType

from tensorkeep.errors import FailedPreconditionError


class Preemption:
    def __init__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise FailedPreconditionError(
                "Only the main thread can catch SIGTERM. Make the manager there, or leave "
                "save_on_sigterm off."
            )
        self.pending = False
        self._process: int | None = os.getpid()
        previous = signal.signal(signal.SIGTERM, self._note)
        self._previous = signal.SIG_DFL if previous is None else previous

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._process:
            self.pending = True
        elif callable(self._previous):
            self._previous(number, frame)
        else:  # A forked worker must still end when it is told to.
            signal.signal(number, self._previous)
            signal.raise_signal(number)

    def deliver(self) -> None:
        """Pass a held signal to the earlier handler or, if there was none, exit as if by it."""
        if self.pending:
            self.pending = False
            if not callable(self._previous):
                raise SystemExit(128 + signal.SIGTERM)
            self._previous(signal.SIGTERM, None)

    def close(self) -> None:
        self._process = None
        ours = signal.getsignal(signal.SIGTERM) == self._note
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._previous)
