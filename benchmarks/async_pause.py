"""Time the pause of an asynchronous save, beside a plain copy of the same GPT-2-shaped weights.

    python benchmarks/async_pause.py [--runs 15] [--directory DIR]

The plain copy is `numpy.copyto` into arrays that exist already, the fastest that a caller could do
by hand. Each save has ended before the next timing. The exit status is 1 if the target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import gpt2_weights

import tensorkeep as tk

#: The longest that the caller may wait, as a multiple of the plain copy.
TARGET = 1.3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--directory", help="a folder on the disk to save to (default: temporary)")
    arguments = parser.parse_args()

    weights = gpt2_weights()
    copies = {key: np.empty_like(value) for key, value in weights.items()}
    print(f"{len(weights)} tensors, {sum(x.nbytes for x in weights.values()) / 1e6:.0f} MB")
    policy = tk.StepBasedCheckpoints(1, max_checkpoints_to_keep=1)
    with (
        tempfile.TemporaryDirectory(dir=arguments.directory) as folder,
        tk.CheckpointManager(Path(folder, "run"), policy, asynchronous=True) as manager,
    ):

        def copy(run: int) -> object:
            for key, value in weights.items():
                np.copyto(copies[key], value)
            return lambda: None

        # Each returns a function that waits for the rest of its work.
        ways = {
            "plain copy": copy,
            "save_async": lambda _: tk.save_async(f"{folder}/one", weights, overwrite=True).result,
            "manager": lambda run: manager.save(run, weights) and manager.wait,
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for run in range(arguments.runs + 1):
            for name, way in ways.items():
                began = time.perf_counter()
                finish = way(run)
                times[name].append(time.perf_counter() - began)
                finish()
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    for name, (first, *rest) in times.items():
        ratio, spread = medians[name] / medians["plain copy"], f"{min(rest):.3f} to {max(rest):.3f}"
        print(f"{name:11} {medians[name]:.3f} s ({spread}; first {first:.3f})  ratio {ratio:.2f}")
    print(f"target: a ratio of at most {TARGET}")
    return 0 if max(medians.values()) <= TARGET * medians["plain copy"] else 1


if __name__ == "__main__":
    sys.exit(main())
