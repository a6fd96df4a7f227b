"""When a failed request is sent again: the one policy for every service.

Until a service has answered, the address may be wrong, so it gets a few quick tries. After that a
failure that may pass is retried with back-off until the time is up. Whatever follows such a
defeat is impatient again, so that clearing up does not wait as long for each file.
"""

from __future__ import annotations

import errno
import math
import os
import random
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.executor import pause

_T = TypeVar("_T")

OPTION = "retry_seconds"
_VARIABLE = "TENSORKEEP_RETRY_SECONDS"
DEFAULT_SECONDS = 60.0
#: How long a service has for its first answer.
CONTACT_SECONDS = 10.0
_QUICK_TRIES = 3
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 5.0
_HELD_SECONDS = 10.0
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)

#: The services that have answered this process.
_reached: set[Hashable] = set()
#: Not the global generator, whose state belongs to the training job.
_jitter = random.SystemRandom()


class Setback(NamedTuple):
    """A failure that may pass."""

    #: Whether the service itself reported it, rather than the connection.
    answered: bool
    #: How long the service asked us to wait.
    after_seconds: float = 0.0


def setback_of(status: int | None, headers: Mapping[str, str] | None = None) -> Setback | None:
    """Return the setback that an HTTP answer stands for, if it is one."""
    if status not in _PASSING_STATUSES:
        return None
    text = {name.lower(): x for name, x in (headers or {}).items()}.get("retry-after", "")
    with suppress(ValueError):
        from email.utils import mktime_tz, parsedate_tz

        date = parsedate_tz(text)
        return Setback(True, mktime_tz(date) - time.time() if date else max(0, float(text)))
    return Setback(True)


def seconds_in(options: Mapping[str, object]) -> float | None:
    """Return the time for retries that the user has set, if any."""
    name = OPTION if OPTION in options else _VARIABLE
    if (given := options.get(OPTION, os.environ.get(_VARIABLE))) in (None, ""):
        return None
    with suppress(ValueError):
        if (seconds := float(str(given))) >= 0:
            return seconds
    raise InvalidArgumentError(f"{name} is {given!r:.60}. Give a number of seconds, 0 or more.")


class Retries:
    """Sends the requests to one service. `setback` tells which failures may pass."""

    def __init__(
        self, setback: Callable[[Exception], Setback | None], *, seconds: float | None
    ) -> None:
        self._setback = setback
        self._seconds = seconds
        self._impatient_until = 0.0
        #: What tells the service from others, so that its first contact is made only once.
        self.service: Hashable = None
        #: A limit on the tries of one request. It takes the place of the default time.
        self.attempts: int | None = None

    def timeout(self) -> float | None:
        """Return how long a request may take, if it is the first contact."""
        return None if self.service in _reached else CONTACT_SECONDS

    def call(self, request: Callable[[], _T]) -> _T:
        """Return what `request` returns, or raise its last failure."""
        began, failures = time.monotonic(), list[float]()
        while True:
            try:
                result = request()
            except Exception as error:
                if isinstance(error, FileNotFoundError | PermissionError):  # An answer, too.
                    _reached.add(self.service)
                if not self._wait(error, began, failures):
                    raise
            else:
                _reached.add(self.service)
                self._impatient_until = 0.0
                return result

    def _wait(self, error: Exception, began: float, failures: list[float]) -> bool:
        """Note a failure, and wait for the next try if there is to be one."""
        if (setback := self._setback(error)) is None:
            return False
        if setback.answered:
            _reached.add(self.service)
        failures.append(now := time.monotonic())
        default = math.inf if self.attempts else DEFAULT_SECONDS
        left = failures[0] + (default if self._seconds is None else self._seconds) - now
        tries = self.attempts or math.inf
        if self.service not in _reached or began < self._impatient_until:
            left, tries = min(left, began + CONTACT_SECONDS - now), min(tries, _QUICK_TRIES)
        longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(len(failures), 20), _LONGEST_PAUSE_SECONDS)
        wait = max(min(longest * _jitter.uniform(0.5, 1), left), setback.after_seconds)
        goes_on = False
        try:
            goes_on = 0 < wait <= left and len(failures) < tries and pause(wait)
        finally:
            if not goes_on:
                self._impatient_until = time.monotonic() + CONTACT_SECONDS
        return goes_on


def once_free(action: Callable[[], _T], *, may_be_held: bool) -> _T:
    """Repeat `action` while another has its file open, which Windows and SMB shares refuse.

    A busy reader lets go only for moments, so this does not back off.
    """
    until = time.monotonic() + _HELD_SECONDS
    while True:
        try:
            return action()
        except OSError as error:
            is_held = may_be_held and error.errno in (errno.EACCES, errno.EBUSY)
            if not (is_held and time.monotonic() < until and pause(_jitter.uniform(0, 0.01))):
                raise
