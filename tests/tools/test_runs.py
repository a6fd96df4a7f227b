import json
import os
import uuid

import numpy as np
import pytest
from click.testing import CliRunner

import tensorkeep as tk
from tensorkeep.tools.cli import app
from tests.support import flip_bit, snapshot

POLICY = tk.StepBasedCheckpoints(1, 3, keep_best=1, best_metric="loss")


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def kept(*arguments):
    return {c["step"]: c["kept"] for c in json.loads(cli(*arguments, "--json"))["checkpoints"]}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Step n is saved at hour n. The second is the best, and the first is pinned."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    step = 0
    with tk.CheckpointManager(tmp_path, POLICY, clock=lambda: 1e9 + 3600 * step) as manager:
        for step in range(1, 7):
            metrics = {"loss": abs(step - 2), "\x1b[2J": float("nan")}
            manager.save(step, np.zeros(256, np.float32), metrics, pin=step == 1)
    return tmp_path


def test_list_shows_step_time_size_metrics_and_reasons(run):
    lines = [" ".join(line.split()) for line in cli("list", run).splitlines()]
    assert lines[0] == "STEP TIME SIZE METRICS KEPT"
    assert lines[2].startswith("2 2001-09-0")
    assert lines[2].endswith(r"1.0 KiB loss=0 \x1b[2J=nan best")
    assert lines[-1] == "Total: 5 checkpoints (5.0 KiB)."
    assert kept("list", run) == {1: ["pinned"], 2: ["best"]} | {n: ["latest"] for n in (4, 5, 6)}


def test_a_dry_run_changes_nothing_and_prune_then_does_as_it_said(run):
    before = snapshot(run)
    assert "Would delete 2 checkpoints" in cli("prune", run, "--keep", 1, "--dry-run")
    assert snapshot(run) == before
    assert "Deleted 2 checkpoints" in cli("prune", run, "--keep", 1)
    assert sorted(p.name for p in run.glob("step-*")) == ["step-1", "step-2", "step-6"]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], [1, 2, 4, 5, 6]),
        (["--keep", 1, "--keep-best", 0], [1, 6]),
        (["--keep", 1, "--keep-best", 2, "--mode", "max"], [1, 5, 6]),
        (["--keep", 1, "--keep-best", 0, "--keep-every-hours", 2], [1, 2, 4, 6]),
    ],
)
def test_flags_change_the_runs_own_policy(run, flags, left):
    cli("prune", run, *flags)
    assert list(kept("list", run)) == left


@pytest.mark.filterwarnings("default::tensorkeep.CheckpointWarning")
def test_prune_keeps_the_newest_checkpoint_that_verifies(run):
    flip_bit(next(run.glob("step-6/*/0/c.0")), 0)
    assert "took step 5" in cli("prune", run, "--keep", 1)
    assert list(kept("list", run)) == [1, 2, 5, 6]
    assert "damaged" in cli("list", run).splitlines()[4]


def test_mistakes_delete_nothing(run):
    assert "'loss'" in cli("prune", run, "--keep", 1, "--metric", "los", status=1)
    cli("prune", run, "--keep", -1, status=2)
    for command in ("list", "prune"):
        assert "not a training run" in cli(command, run / "step-6", status=1)
        assert "not a training run" in cli(command, run / "absent", status=1)
    assert len(kept("list", run)) == 5
    assert not (run / "absent").exists()


@pytest.mark.parametrize("remote", [False, True])
def test_a_run_in_progress_is_listed_but_not_pruned(tmp_path, remote):
    place = f"memory://{uuid.uuid4().hex}" if remote else tmp_path
    with tk.CheckpointManager(place, tk.StepBasedCheckpoints(1)) as manager:
        manager.save(1, 1)
        assert "is writing this run" in cli("prune", place, "--keep", 1, status=1)
        manager.save(2, 2)
        assert kept("prune", place, "--keep", 1, "--dry-run") == {1: [], 2: ["latest"]}
    cli("prune", place, "--keep", 1)
    assert list(kept("list", place)) == [2]
