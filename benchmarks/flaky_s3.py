"""Keep a run on MinIO behind a gateway that fails, delays or cuts one request in ten.

    TENSORKEEP_MINIO=/path/to/minio python benchmarks/flaky_s3.py --saves 200

After each save, a reader that goes straight to MinIO checks the steps that should be kept.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import tensorkeep as tk

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import servers

KEEP = 2
SAVES_PER_MANAGER = 25


def state(step: int) -> dict[str, np.ndarray]:
    return {"large": np.full(100_000, step), "small": np.full(3, step)}


def is_whole(run: str, step: int, options: dict) -> bool:
    try:
        found = tk.CheckpointManager(run, storage_options=options).load(step)
    except tk.CheckpointError:
        return False
    return all(np.array_equal(found[key], values) for key, values in state(step).items())


def trial(run: str, format: str, saves: int, flaky: dict, direct: dict) -> Counter[str]:
    counts, acknowledged = Counter[str](), []
    policy = tk.StepBasedCheckpoints(1, KEEP)
    for first in range(1, saves + 1, SAVES_PER_MANAGER):
        with tk.CheckpointManager(run, policy, format=format, storage_options=flaky) as manager:
            for step in range(first, min(first + SAVES_PER_MANAGER, saves + 1)):
                try:
                    manager.save(step, state(step))
                except tk.CheckpointError as error:
                    counts["failed"] += 1
                    print(error)
                else:
                    acknowledged.append(step)
                due = [each for each in acknowledged[-KEEP:] if each > step - KEEP]
                counts["lost"] += sum(not is_whole(run, each, direct) for each in due)
    counts["acknowledged"] = len(acknowledged)
    return counts


def main() -> None:
    import s3fs

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("formats", nargs="*", default=["native", "tf-bundle", "safetensors"])
    options = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as folder, servers.minio(Path(folder)) as port:
        direct = servers.s3_options(port)
        (bucket := s3fs.S3FileSystem(**direct, use_listings_cache=False)).mkdir("runs")
        for format in options.formats:
            with servers.gateway(port, servers.unreliable(options.seed)) as gateway:
                run, flaky = f"s3://runs/{format}", servers.s3_options(gateway.server_port)
                counts = trial(run, format, options.saves, flaky, direct)
            time.sleep(2)  # The last requests that were held up arrive.
            counts["lost"] += not is_whole(run, options.saves, direct)
            steps = {file.split("/")[2] for file in bucket.find(run) if "/step-" in file}
            print(f"{format}: {dict(counts)}, {len(gateway.requests)} requests, {len(steps)} steps")


if __name__ == "__main__":
    main()
