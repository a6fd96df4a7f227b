"""Time a durable save and a verified load of GPT-2-shaped weights, beside safetensors.

    python benchmarks/save_load.py [--runs 15] [--directory DIR]

The libraries take turns in one process, and swap places each run. Every save goes to a new path
and ends with the data synced. Every load is from the page cache, ends with the bytes in private
memory, and is compared with the input. The exit status is 1 if a target is missed.
"""

import argparse
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

import tensorkeep as tk

#: The most that tensorkeep may take, as a share of safetensors' time.
TARGETS = {"save": 1.1, "load": 0.6}

Weights = dict[str, np.ndarray]


def gpt2_weights(width: int = 768) -> Weights:
    shapes = {"wte": (50257, width), "wpe": (1024, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for layer in range(12):
        for name, shape in block.items():
            shapes[f"h.{layer}.{name}.weight"] = shape
            shapes[f"h.{layer}.{name}.bias"] = shape[-1:]
    random = np.random.default_rng(0)
    return {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}


def save_safetensors(path: Path, weights: Weights) -> None:
    safetensors.numpy.save_file(weights, path)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


LIBRARIES = {
    "tensorkeep": (tk.save, tk.load),
    "safetensors": (save_safetensors, safetensors.numpy.load_file),
}


def time_save(library: str, path: Path, weights: Weights) -> float:
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir()
    os.sync()  # No library pays for a deletion.
    began = time.perf_counter()
    LIBRARIES[library][0](path, weights)
    return time.perf_counter() - began


def time_load(library: str, path: Path, weights: Weights) -> float:
    began = time.perf_counter()
    result = LIBRARIES[library][1](path)
    seconds = time.perf_counter() - began
    if result.keys() != weights.keys() or not all(
        np.array_equal(result[key], value) for key, value in weights.items()
    ):
        sys.exit(f"{library} loaded other values than it saved")
    return seconds


def report(work: str, times: dict[str, list[float]]) -> bool:
    """Print the figures, and return whether the target is met."""
    for library, seconds in times.items():
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
        print(f"{work}  {library:12} {statistics.median(seconds):.3f} s  ({spread})")
    ratio = statistics.median(times["tensorkeep"]) / statistics.median(times["safetensors"])
    print(f"{work}  {'ratio':12} {ratio:.2f}     (target: at most {TARGETS[work]})")
    return ratio <= TARGETS[work]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--directory", help="a folder on the disk to measure (default: temporary)")
    arguments = parser.parse_args()

    weights = gpt2_weights()
    megabytes = sum(value.nbytes for value in weights.values()) / 1e6
    print(f"{len(weights)} tensors, {megabytes:.0f} MB; {os.cpu_count()} cores", end="; ")
    print(f"Python {platform.python_version()}, safetensors {safetensors.__version__}")
    met = True
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        for work, measure in (("save", time_save), ("load", time_load)):
            times: dict[str, list[float]] = {library: [] for library in LIBRARIES}
            for run in range(arguments.runs + 1):
                for library in list(LIBRARIES)[:: 1 if run % 2 else -1]:
                    seconds = measure(library, Path(folder, library, "weights"), weights)
                    if run:  # The first run pays for imports.
                        times[library].append(seconds)
            met &= report(work, times)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
