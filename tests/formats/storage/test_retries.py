import threading
import time
import uuid
from types import SimpleNamespace

import pytest

import tensorkeep as tk
from tensorkeep.executor import Executor, Limits, Task, limited
from tensorkeep.formats.storage import retries
from tensorkeep.formats.storage.retries import Retries, Setback


@pytest.fixture
def waits(monkeypatch):
    """Note each wait, and let the clock run ahead instead."""
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    monkeypatch.setattr(retries, "pause", lambda seconds: not waits.append(seconds))
    return waits


def policy(*, answered, seconds=None):
    made = Retries(lambda _: Setback(answered), seconds=seconds)
    made.service = uuid.uuid4()
    return made


def fail():
    raise ConnectionError


def fails(policy):
    with pytest.raises(ConnectionError):
        policy.call(fail)


def test_only_the_first_contact_is_impatient(waits):
    fails(first := policy(answered=False))
    assert (len(waits), first.timeout()) == (2, 10)
    first.call(int)
    later = policy(answered=False)
    later.service, waits[:] = first.service, []
    fails(later)
    assert (sum(waits), later.timeout()) == (pytest.approx(60), None)
    assert waits[0] < 0.2 < 2.4 < waits[-2] <= 5


@pytest.mark.parametrize("seconds", [0, 3, 600])
def test_the_user_sets_the_time(waits, seconds):
    fails(policy(answered=True, seconds=seconds))
    assert sum(waits) == pytest.approx(seconds)


def test_clearing_up_after_a_defeat_is_quick(waits):
    fails(throttled := policy(answered=True))
    fails(throttled)
    assert sum(waits) < 61
    waits.append(3600)
    fails(throttled)
    assert sum(waits) > 3720


def test_the_time_comes_from_the_options_or_the_environment(monkeypatch):
    monkeypatch.setenv("TENSORKEEP_RETRY_SECONDS", "7")
    assert (retries.seconds_in({}), retries.seconds_in({"retry_seconds": "0.5"})) == (7, 0.5)
    for wrong in ("soon", -1, "nan"):
        with pytest.raises(tk.InvalidArgumentError, match="retry_seconds"):
            tk.load("memory://m", storage_options={"retry_seconds": wrong})


def patiently(waiting):
    def request():
        waiting.set()
        raise ConnectionError

    return lambda: Retries(lambda _: Setback(True, 3600), seconds=1e9).call(request)


def test_an_interrupt_does_not_wait_for_other_threads_retries():
    def interrupt():
        waiting.wait()
        raise KeyboardInterrupt

    waiting = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        Executor(threads=2).run([Task.of(patiently(waiting)), Task.of(interrupt)])


def test_a_sessions_deadline_ends_the_retries():
    with (
        limited(Limits(timeout_ms=50, started=time.monotonic())),
        pytest.raises(tk.DeadlineExceededError),
    ):
        Executor(timed=True).run([Task.of(patiently(threading.Event()))])
