"""Run tensorkeep beside its peers, and print each figure against its target.

    python benchmarks/run.py [PART ...] [--runs 7] [--directory DIR] [--chart FILE]

All parts together need some 12 GB of memory, 25 GB of disk and MinIO (see docs/performance.md).
The exit status is 1 if a target is missed.
"""

import argparse
import compileall
import itertools
import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import peers
from chart import chart
from resuming import compressed, incremental, restore, restore_small
from timing import MB, Contest, Results, child, show, take_turns, timed

import tensorkeep as tk


def command(*arguments: object) -> tuple[float, float, str]:
    return child("from tensorkeep.tools.cli import main; main()", *arguments)


def large(folder: Path, options: argparse.Namespace) -> Results:
    contest = Contest(peers.LIBRARIES, peers.gpt2_weights(), folder)
    jobs = {
        "Durable save": contest.save,
        "Warm load": contest.warm_load,
        "Cold load": contest.cold_load,
    }
    times = {title: contest.run(job, options.runs) for title, job in jobs.items()}
    found = {title: show(title, each) for title, each in times.items()}
    if options.chart:
        Path(options.chart).write_text(chart(found))
    loads = found["Warm load"]
    yield "warm load, of readinto", loads["tensorkeep"] / loads["write, readinto"], 1.25
    saves, cold = found["Durable save"], times["Cold load"]
    yield "durable save, of safetensors", saves["tensorkeep"] / saves["safetensors"], 0.9
    best = min(cold["tensorkeep"]) / min(cold["write, readinto"])
    yield "cold load, best run, of readinto's", best, 1.1


def warm(folder: Path, options: argparse.Namespace) -> Results:
    """Load in processes of their own, since other libraries change how the allocator behaves."""
    script = f"""
import sys; sys.path.append({str(Path(__file__).parent)!r})
import pathlib, peers, timing
libraries = {{name: peers.LIBRARIES[name] for name in ("tensorkeep", "safetensors")}}
contest = timing.Contest(libraries, peers.gpt2_weights(), pathlib.Path(sys.argv[1]))
contest.run(contest.save, 0)
timing.FRESH_PAGES = sys.argv[2] == "fresh"
times = contest.run(contest.warm_load, {options.runs})
ours, theirs = timing.show(f"Warm load into {{sys.argv[2]}} pages", times).values()
print("Ratio", ours / theirs)
"""
    keeping = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
    for pages, variables in (("fresh", {}), ("reused", keeping)):
        shown, _, rest = child(script, folder, pages, **variables)[2].partition("Ratio")
        print(shown, end="")
        if pages == "fresh":
            yield "warm load into fresh pages, of safetensors", float(rest.split()[0]), 0.5


def small(folder: Path, options: argparse.Namespace) -> Results:
    libraries = {name: peers.LIBRARIES[name] for name in ("tensorkeep", "safetensors")}
    contest = Contest(libraries, peers.small_weights(10_000), folder)
    for title, job, target in (("save", contest.save, 1), ("load", contest.warm_load, 0.7)):
        ours, theirs = show(f"10,000 tensors: {title}", contest.run(job, 3 * options.runs)).values()
        yield f"10,000 tensors, {title}, of safetensors", ours / theirs, target


def foreign(folder: Path, options: argparse.Namespace) -> Results:
    for name, target in (("TensorFlow", 0.6), ("safetensors", 0.7)):
        libraries = {
            "tensorkeep": peers.reading(peers.LIBRARIES[name]),
            name: peers.LIBRARIES[name],
        }
        contest = Contest(libraries, peers.gpt2_weights(), folder)
        for each in libraries:
            contest.save(each)
        ours, theirs = show(
            f"Reading {name}'s file", contest.run(contest.warm_load, options.runs)
        ).values()
        yield f"reading {name}'s file, of {name}", ours / theirs, target


def regions(folder: Path, options: argparse.Namespace) -> Results:
    def read_bytes() -> int:
        return int(Path("/proc/self/io").read_text().split()[1])

    weights = peers.gpt2_weights()
    tk.save(folder / "w", weights)
    tk.open(folder / "w").read("wpe")  # Imports read files too.
    index = (folder / "w" / "tensorkeep.json").stat().st_size + (16 << 10)
    reads = {
        "one small tensor": ("ln_f.bias", ..., 0),
        "1% of the rows": ("wte", np.s_[:502], 8 << 20),
    }
    for title, (key, region, chunks) in reads.items():
        before = read_bytes()
        values = tk.open(folder / "w").read(key, region)
        count = read_bytes() - before
        assert np.array_equal(values, weights[key][region])
        yield f"{title}, MB read", count / MB, (index + chunks) / MB


def inspect(folder: Path, options: argparse.Namespace) -> Results:
    compileall.compile_dir(Path(tk.__file__).parent, quiet=1)  # As installing does, for both.
    for name in ("w", "w.ckpt"):
        tk.save(folder / name, peers.gpt2_weights())
    theirs = "import sys, tensorflow as tf; print(tf.train.list_variables(sys.argv[1]))"
    jobs = {
        "native": lambda: command("inspect", folder / "w")[0],
        "bundle": lambda: command("inspect", folder / "w.ckpt")[0],
        "TensorFlow": lambda: child(theirs, folder / "w.ckpt")[0],
    }
    medians = show("A process that lists the tensors", take_turns(jobs, options.runs))
    for name, path in (("native", "w"), ("bundle", "w.ckpt")):
        yield f"inspect of {name}, of TensorFlow", medians[name] / medians["TensorFlow"], 1 / 15
        yield f"inspect of {name}, MB", command("inspect", folder / path)[1], 80


def minio(folder: Path, options: argparse.Namespace) -> Results:
    import s3fs
    from safetensors.numpy import load, save

    sys.path.append(str(Path(__file__).parent.parent))
    from tests import servers

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    weights = peers.gpt2_weights()
    with servers.minio(folder) as port:
        given = servers.s3_options(port)
        store = s3fs.S3FileSystem(**given)
        store.mkdir("bench")

        def afresh(path: str, action: object) -> float:
            store.invalidate_cache()
            if store.exists(path):
                store.rm(path, recursive=True)
            os.sync()
            return timed(action)

        saves = {
            "tensorkeep": lambda: afresh(
                "bench/a", lambda: tk.save("s3://bench/a", weights, storage_options=given)
            ),
            "safetensors": lambda: afresh("bench/b", lambda: store.pipe("bench/b", save(weights))),
        }
        loads = {
            "tensorkeep": lambda: timed(
                lambda: tk.load("s3://bench/a", storage_options=given), weights
            ),
            "safetensors": lambda: timed(lambda: load(store.cat_file("bench/b")), weights),
        }
        for title, jobs in (("save", saves), ("load", loads)):
            ours, theirs = show(f"MinIO: {title}", take_turns(jobs, options.runs)).values()
            yield f"MinIO {title}, of safetensors through s3fs", ours / theirs, 1


def memory(folder: Path, options: argparse.Namespace) -> Results:
    script = f"""
import sys; sys.path.append({str(Path(__file__).parent)!r})
import peers, tensorkeep as tk
weights = peers.gpt2_weights()
tk.save(sys.argv[1] + "0", {{"a": weights["wpe"]}})
open("/proc/self/clear_refs", "w").write("5")
print(open("/proc/self/status").read().replace("VmRSS", "Before"))
tk.save(sys.argv[1], weights)
"""
    _, peak, text = child(script, folder / "w")
    yield (
        "synchronous save, extra MB",
        peak - int(re.findall(r"Before:\s*(\d+)", text)[0]) * 1024 / MB,
        128,
    )

    row = np.random.default_rng(0).standard_normal(50_000, np.float32)
    weights = {
        f"w{n}": np.broadcast_to(row + n, (1_000 if n else 10_000, 50_000)) for n in range(16)
    }
    names = ["a.ckpt", "b", "c.safetensors", "d.ckpt", "e.safetensors", "f", "g.ckpt"]
    paths, peaks = [folder / name / name for name in names], []
    tk.save(paths[0], weights)
    for source, target in itertools.pairwise(paths):
        peaks.append(command("convert", source, target)[1])
        shutil.rmtree(source.parent)
    assert np.array_equal(tk.open(paths[-1]).read("w0", np.s_[-9:]), weights["w0"][-9:])
    print("\nConverting 5 GB, peak MB:", *(f"{peak:.0f}" for peak in peaks))
    yield "converting 5 GB, peak MB", max(peaks), 400


def transpose(folder: Path, options: argparse.Namespace) -> Results:
    rows = np.random.default_rng(0).standard_normal(60_000, np.float32)
    weights = np.lib.stride_tricks.sliding_window_view(rows, 50_000)[:10_000]
    tk.save(folder / "a", {"w": weights})
    script = "import sys, tensorkeep as tk; tk.convert(*sys.argv[1:], rules=[{}tk.Cast('float16')])"
    alone = child(script.format(""), folder / "a", folder / "b")
    seconds, peak, _ = child(script.format("tk.Transpose('w'), "), folder / "a", folder / "c")
    found = tk.open(folder / "c").read("w", np.s_[::4999])
    assert np.array_equal(found, weights.T[::4999].astype(np.float16))
    print(f"\nTranspose and cast of 2 GB: {seconds:.1f} s, and the cast alone {alone[0]:.1f} s")
    yield "transpose and cast of 2 GB, peak MB", peak, 400


def targets(folder: Path, options: argparse.Namespace) -> Results:
    """Convert a Keras model of 5 GB, with a kernel of 2 GB, to each other library's format."""
    script = """
import sys, keras
sides = [50_000, 4_000, 40_000, 4_000, 57_500]
model = keras.Sequential([keras.Input((10_000,)), *map(keras.layers.Dense, sides)])
model.save(sys.argv[1])
"""
    child(script, model := folder / "model.keras")
    (folder / "config.json").write_text("{}")
    with tk.open(model) as opened:
        key, size = "layers/dense/vars/0", sum(map(opened.nbytes, opened.tensors))
        expected = opened.read(key, np.s_[-9:])
    command("convert", model, source := folder / "native", "--rename", "re:/=.")
    ways = {
        "torch": [source],
        "huggingface": [source],
        "orbax": [source],
        "keras-zip": [model, "--like", model],
    }
    print(f"\nConverting {size / 1e9:.1f} GB")
    for format, (given, *more) in ways.items():
        peak = command("convert", given, target := folder / "out" / "a", "--format", format, *more)[
            1
        ]
        written = tk.open(target).read(key if given == model else key.replace("/", "."), np.s_[-9:])
        assert np.array_equal(written, expected)
        shutil.rmtree(target.parent)
        yield f"converting to {format}, peak MB", peak, 400


def scaling(folder: Path, options: argparse.Namespace) -> Results:
    base = peers.gpt2_weights()
    tenfold = {f"{n}.{key}": value.copy() for n in range(10) for key, value in base.items()}
    sizes = {
        "bytes": (tenfold, base),
        "tensors": (peers.small_weights(100_000), peers.small_weights(10_000)),
    }
    for what, pair in sizes.items():
        contests = [Contest({"": peers.tensorkeep}, w, folder / str(n)) for n, w in enumerate(pair)]
        for title, job in (("save", Contest.save), ("load", Contest.warm_load)):
            jobs = {
                n: lambda c=c, job=job: job(c, "")
                for n, c in zip(("ten times", "once"), contests, strict=True)
            }
            more, fewer = show(f"Ten times the {what}: {title}", take_turns(jobs, 3)).values()
            yield f"ten times the {what}, {title}", more / fewer, 12


PARTS = {
    f.__name__: f
    for f in (
        *(large, warm, small, restore, restore_small, incremental, compressed, foreign),
        *(regions, inspect, minio, memory, transpose, targets, scaling),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--directory", help="a folder on the disk to measure (default: temporary)")
    parser.add_argument("--chart", help="an SVG file in which to draw the part `large`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}")
    results = []
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.directory) as folder:
            results += PARTS[name](Path(folder), options)
    print("\n| Work | Measured | At most | |\n| --- | --- | --- | --- |")
    for title, value, limit in results:
        print(f"| {title} | {value:.3g} | {limit:.3g} | {'met' if value <= limit else 'MISSED'} |")
    return int(any(value > limit for _, value, limit in results))


if __name__ == "__main__":
    sys.exit(main())
