import threading

import pytest

from tensorkeep.executor import Executor, Task


def test_tasks_run_side_by_side():
    barrier, arrived = threading.Barrier(3, timeout=30), []
    Executor(threads=3).run(Task.of(lambda: arrived.append(barrier.wait())) for _ in range(3))
    assert sorted(arrived) == [0, 1, 2]


def test_the_memory_budget_holds_and_a_larger_task_runs_alone():
    running, seen = [], []

    def task(size):
        def steps():
            running.append(size)
            threading.Event().wait(0.002)
            seen.append(list(running))
            running.remove(size)
            yield 0

        return Task(steps(), memory_bytes=size)

    Executor(threads=4, memory_bytes=10).run(map(task, [4, 4, 4, 50, 4, 6, 6]))
    assert len(seen) == 7
    assert all(sum(sizes) <= 10 or sizes == [50] for sizes in seen)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_stops_running_tasks_and_starts_no_more(error):
    events, started = [], threading.Event()

    def endless():
        try:
            while True:
                started.set()
                yield 0
        finally:
            events.append("stopped")

    def fail():
        started.wait(30)
        raise error

    with pytest.raises(error):
        Executor(threads=2).run([Task(endless()), Task.of(fail), Task.of(lambda: events.append(1))])
    assert events == ["stopped"]
