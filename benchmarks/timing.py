"""Let several libraries take turns at one job, and print what they took."""

import ctypes
import gc
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from peers import Peer, Weights, files_in

Times = dict[str, list[float]]
#: Whether freed memory goes back to the kernel before each run, as if it were in a new process.
FRESH_PAGES = True
#: What was measured, its value, and the most that it may be.
Results = Iterator[tuple[str, float, float]]
MB = 1e6
#: The kernel's count of peak memory starts from the parent's, so a child reports its own.
PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()));"


def child(code: str, *arguments: object, **variables: str) -> tuple[float, float, str]:
    """Return the seconds, the peak memory in MB and the output of a new process."""
    began = time.perf_counter()
    command = [sys.executable, "-c", PEAK + code, *map(str, arguments)]
    text = subprocess.check_output(command, text=True, env=os.environ | variables)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", text)[-1]) * 1024 / MB
    return time.perf_counter() - began, peak, text


def take_turns(jobs: Mapping[str, Callable[[], float]], runs: int) -> Times:
    """The order rotates, and a first round that pays for imports is not counted."""
    times: Times = {name: [] for name in jobs}
    names = list(jobs)
    for run in range(runs + 1):
        for name in names[run % len(names) :] + names[: run % len(names)]:
            times[name].append(jobs[name]())
    return {name: found[1:] for name, found in times.items()}


def timed(action: Callable[[], Any], expected: Weights | None = None) -> float:
    gc.collect()
    if FRESH_PAGES:
        ctypes.CDLL(None).malloc_trim(0)
    began = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - began
    if expected is not None:
        same = result.keys() == expected.keys()
        if not same or not all(np.array_equal(result[k], v) for k, v in expected.items()):
            sys.exit("A library loaded other values than it saved.")
    return seconds


class Contest:
    def __init__(
        self,
        libraries: Mapping[str, Callable[[Path, Weights], Peer]],
        weights: Weights,
        folder: Path,
    ) -> None:
        self._weights = weights
        self._folders = {name: folder / str(n) for n, name in enumerate(libraries)}
        self._peers = {n: make(self._folders[n], weights) for n, make in libraries.items()}

    def save(self, name: str) -> float:
        shutil.rmtree(self._folders[name], ignore_errors=True)
        self._folders[name].mkdir(parents=True)
        os.sync()  # No library pays for a deletion.
        return timed(self._peers[name][0])

    def warm_load(self, name: str) -> float:
        return timed(self._peers[name][1], self._weights)

    def cold_load(self, name: str) -> float:
        for path in files_in(self._folders[name]):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self.warm_load(name)

    def run(self, job: Callable[[str], float], runs: int) -> Times:
        return take_turns({name: lambda name=name: job(name) for name in self._peers}, runs)


def show(title: str, times: Times) -> dict[str, float]:
    medians = {name: statistics.median(found) for name, found in times.items()}
    print(f"\n{title}")
    for name, found in times.items():
        spread, ratio = (
            f"{min(found):.3f} to {max(found):.3f}",
            next(iter(medians.values())) / medians[name],
        )
        print(
            f"  {name:16} {medians[name]:7.3f} s  ({spread})  the first takes {ratio:.2f} of this",
            flush=True,
        )
    return medians
