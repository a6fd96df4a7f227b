"""Training runs against the real torch, TensorFlow and TensorBoard. Servers stay on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from urllib.parse import urlencode

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch

import tensorkeep as tk
from tensorkeep.saver.training.events import histogram
from tests.support import ROOT, assert_same


def test_the_example_killed_and_resumed_ends_with_the_bits_of_an_unbroken_run(tmp_path):
    def start(name):
        command = [sys.executable, ROOT / "examples/train.py", tmp_path / name, "--steps", "1000"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)

    with start("unbroken") as unbroken:
        with start("broken") as killed:
            assert any(line.startswith("Step 300") for line in killed.stdout)
            killed.kill()
        with start("broken") as resumed:
            assert resumed.communicate()[0].startswith("Resumed from step")
        unbroken.communicate()
    assert [each.returncode for each in (unbroken, killed, resumed)] == [0, -signal.SIGKILL, 0]
    assert tk.CheckpointManager(tmp_path / "broken").latest_step() == 1000
    assert_same(tk.load(tmp_path / "broken"), tk.load(tmp_path / "unbroken"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_tied_model_is_saved_in_the_background_while_data_loaders_fork(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, dtype=torch.bfloat16) for _ in "ab"))
    model[1].weight = model[0].weight
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1), asynchronous=True) as manager:
        for epoch in range(3):
            torch.nn.init.constant_(model[0].weight, epoch)
            manager.save(torch.tensor(epoch), model)
            torch.nn.init.constant_(model[0].weight, -1)
            assert [int(item) for item in loader] == [0, 1, 2, 3]
        for epoch in range(3):
            manager.restore(model, epoch)
            assert model[1].weight.unique().tolist() == [epoch]


def events_in(folder):
    """Return {tag: {step: value}}, as TensorFlow reads it."""
    found = {}
    for file in folder.glob("*tfevents*"):
        first, *rest = tf.compat.v1.train.summary_iterator(str(file))
        assert first.file_version == "brain.Event:2"
        for event, value in ((each, x) for each in rest for x in each.summary.value):
            assert event.step not in found.setdefault(value.tag, {})
            found[value.tag][event.step] = getattr(value, value.WhichOneof("value"))
    return found


@pytest.mark.parametrize(
    ("summaries", "steps"),
    [
        (tk.StepBasedSummaries(3), [3, 5, 6]),
        (tk.TimeBasedSummaries(3), [1, 4, 5, 7]),
        (tk.NoSummaries(), []),
    ],
)
def test_tensorflow_reads_the_scalars_of_the_steps_that_were_due_or_saved(
    tmp_path, summaries, steps
):
    step, policy = 0, tk.StepBasedCheckpoints(5)
    with tk.CheckpointManager(tmp_path, policy, summaries=summaries, clock=lambda: step) as manager:
        for step in range(1, 8):
            manager.summarize(step, {"rate": tf.constant(0.0), "loss": -step})
            manager.save(step, np.zeros(4), {"loss": torch.tensor(-1.0 * step, requires_grad=True)})
    found = events_in(tmp_path)
    if steps:
        assert found["loss"] == {step: -step for step in steps}
        assert found["rate"] == {step: 0 for step in steps if step != 5}
        assert (found["checkpoint/bytes"], list(found["checkpoint/seconds"])) == ({5: 32}, [5])
    assert len(found) == (4 if steps else 0)


@pytest.mark.parametrize("values", [[0.0], [-3, 0, 1e-13, 1, 1, 1e30], np.linspace(-2, 5, 999)])
def test_histograms_are_tensorflows(values):
    values = np.array(values, float)
    stored = tf.raw_ops.HistogramSummary(tag="h", values=values).numpy()
    theirs = tf.compat.v1.Summary.FromString(stored).value[0].histo
    ours = histogram([values[:1], np.array([np.nan, np.inf]), values[1:]])
    assert (ours.bucket_limit, ours.bucket) == (list(theirs.bucket_limit), list(theirs.bucket))
    for name in ("min", "max", "num", "sum", "sum_squares"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))


def served(url, route, count, **query):
    """Ask until TensorBoard has loaded `count` points."""
    for _ in range(300):
        address = f"{url}data/plugin/{route}?{urlencode({'run': 'run', **query})}"
        with suppress(OSError), urllib.request.urlopen(address) as answer:
            if len(points := json.load(answer)) == count:
                return {step: value for _, step, value in points}
        time.sleep(0.1)
    pytest.fail(f"TensorBoard does not serve {query}")


def test_a_real_tensorboard_serves_what_was_written_and_stops(tmp_path):
    with tk.CheckpointManager(
        tmp_path / "run",
        tk.StepBasedCheckpoints(2),
        summaries=tk.StepBasedSummaries(1, histograms=True),
        tensorboard=tk.TensorBoardConfig(tmp_path, "127.0.0.1", 0, reload_interval=1),
    ) as manager:
        url = manager.tensorboard_url
        for step in (1, 2):
            w = np.arange(10 * step).astype(ml_dtypes.bfloat16)
            manager.save(step, {"w": w, "count": np.arange(2)}, {"loss": 1 / step})
        assert served(url, "scalars/scalars", 2, tag="loss") == {1: 1, 2: 0.5}
        assert served(url, "scalars/scalars", 1, tag="checkpoint/bytes") == {2: 56}
        for step, buckets in served(url, "histograms/histograms", 2, tag="histograms/w").items():
            assert sum(count for _, _, count in buckets) == 10 * step
            assert (buckets[0][0], buckets[-1][1]) == (0, 10 * step - 1)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(url.rstrip("/").rpartition(":")[2])))
