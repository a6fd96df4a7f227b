import itertools
import json
import os
import shutil
import signal
import sys
import time
import uuid

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.discovery import ledger
from tensorkeep.saver.training.run_writer import RunWriter
from tensorkeep.saver.training.runs import checkpoints_of
from tests import servers
from tests.support import RUN_FILES, assert_same, case, flip_bit, run_python, snapshot

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs locks and signals")
BEGAN = int(time.time())
EVERY_STEP = tk.StepBasedCheckpoints(1)


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(params=["disk", "url"])
def place(request, tmp_path):
    return tmp_path / "run" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/run"


def state(n):
    return {"w": np.full(3, n, np.float32), "n": n}


def train(directory, steps, policy=EVERY_STEP, minutes=lambda step: 0, metrics=None, **options):
    """Return the steps at which it saved."""
    now, saved = [BEGAN], []
    with tk.CheckpointManager(directory, policy, clock=lambda: now[0], **options) as manager:
        for step in steps:
            now[0] = BEGAN + 60 * minutes(step)
            saved += [step] * manager.save(step, state(step), metrics and metrics(step))
    return saved


def steps_in(directory):
    listed = tk.CheckpointManager(directory).steps()
    if isinstance(directory, os.PathLike):
        assert {p.name for p in directory.glob("step-*")} == {f"step-{n}" for n in listed}
    return listed


def damage(directory, step):
    flip_bit(next(directory.glob(f"step-{step}/*/0/c.0")), 3)


@pytest.mark.parametrize(
    ("policy", "steps", "saved"),
    [
        (tk.StepBasedCheckpoints(10), range(25), [0, 10, 20]),
        (tk.StepBasedCheckpoints(10), range(3, 25), [10, 20]),
        (tk.StepBasedCheckpoints(10), [0, 7, 14, 21, 28, 28], [0, 14, 28]),
        (tk.StepBasedCheckpoints(10), range(1, 25, 2), [11, 21]),
        (tk.TimeBasedCheckpoints(600), range(3, 25), [3, 13, 23]),
        (tk.TimeBasedCheckpoints(0), [1, 1, 2], [1, 2]),
        (tk.NoCheckpoints(), range(5), []),
    ],
)
def test_a_policy_says_when_to_save(tmp_path, policy, steps, saved):
    assert train(tmp_path, steps, policy, minutes=lambda step: step) == saved == steps_in(tmp_path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tk.StepBasedCheckpoints(0),
        lambda: tk.StepBasedCheckpoints(1.5),
        lambda: tk.StepBasedCheckpoints(1, -1),
        lambda: tk.StepBasedCheckpoints(1, 1, 0),
        lambda: tk.StepBasedCheckpoints(keep_best=1),
        lambda: tk.StepBasedCheckpoints(best_metric="loss"),
        lambda: tk.StepBasedCheckpoints(keep_best=1, best_metric="loss", best_mode="low"),
        lambda: tk.TimeBasedCheckpoints(float("nan")),
        lambda: tk.StepBasedSummaries(0),
        lambda: tk.TimeBasedSummaries(-1),
        lambda: tk.TensorBoardConfig("logs", port=70000),
        lambda: tk.CheckpointManager("run", tk.StepBasedCheckpoints),
        lambda: tk.CheckpointManager("run", summaries=EVERY_STEP),
        lambda: tk.CheckpointManager("run", compression="gzip"),
    ],
)
def test_settings_that_make_no_sense_are_refused(make):
    with pytest.raises(tk.InvalidArgumentError):
        make()


@pytest.mark.parametrize(
    "arguments", [(-1, 1), (1.0, 1), (True, 1), ("1", 1), (1, object()), (1, 1, {"loss": "0"})]
)
def test_a_bad_step_state_or_metric_is_refused(tmp_path, arguments):
    with tk.CheckpointManager(tmp_path, EVERY_STEP) as manager:
        with pytest.raises(tk.InvalidArgumentError):
            manager.save(*arguments)
        assert manager.save(tk.Variable(1), 1)


def test_a_run_resumes_on_its_schedule_and_opens_at_its_newest(place):
    policy = tk.StepBasedCheckpoints(10, 2)
    train(place, range(13), policy)
    with tk.CheckpointManager(place, policy) as manager:
        assert manager.save(13, state(13), force=True, metadata={"why": "asked"})
    assert tk.open(place).metadata == {"why": "asked"}
    assert train(place, range(13, 31), policy) == [20, 30] == steps_in(place)
    manager = tk.CheckpointManager(place)
    assert manager.latest_step() == 30
    assert_same([manager.load(), tk.load(place), manager.load(20)], [*map(state, (30, 30, 20))])
    with pytest.raises(tk.CheckpointNotFoundError, match="30, 20"):
        manager.load(10)


def test_a_new_run_has_nothing_to_load_and_reading_makes_nothing(tmp_path):
    with tk.CheckpointManager(tmp_path / "run", tk.NoCheckpoints()) as manager:
        assert (manager.latest_step(), manager.steps(), manager.save(0, 0)) == (None, [], False)
        with pytest.raises(tk.CheckpointNotFoundError, match="latest_step"):
            manager.load()
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize(
    ("minutes", "kept"),
    [(range(40, 281, 40), [80, 160, 240, 280]), (range(300, 307), [300, 306])],
)
def test_one_is_kept_each_hour_as_in_tensorflow_even_across_restarts(tmp_path, minutes, kept):
    for step in minutes:
        train(tmp_path, [step], tk.StepBasedCheckpoints(1, 1, 1), minutes=lambda step: step)
    assert steps_in(tmp_path) == kept


def test_zero_keeps_all_and_a_lower_limit_deletes_the_whole_surplus(tmp_path):
    train(tmp_path / "a", range(7), tk.StepBasedCheckpoints(1, 0))
    assert steps_in(tmp_path / "a") == list(range(7))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    before = snapshot(tmp_path / "a")
    train(tmp_path / "b", [7], tk.StepBasedCheckpoints(1, 2))
    assert (steps_in(tmp_path / "b"), snapshot(tmp_path / "a")) == ([6, 7], before)


@pytest.mark.parametrize(("mode", "best"), [("min", [1, 3]), ("max", [0, 4])])
def test_the_best_stay_beside_the_latest_and_nan_is_never_best(place, mode, best):
    losses = [np.inf, np.float32(1), float("nan"), np.array([2]), 5, 2, 3]
    policy = tk.StepBasedCheckpoints(1, 1, keep_best=2, best_metric="loss", best_mode=mode)
    for steps in (range(4), range(4, 7)):
        train(place, steps, policy, metrics=lambda step: {"loss": losses[step]})
    assert steps_in(place) == [*best, 6]
    assert tk.CheckpointManager(place).best_step() == best[0]


def test_a_misspelt_best_metric_is_pointed_out(tmp_path):
    policy = tk.StepBasedCheckpoints(1, keep_best=1, best_metric="los")
    with pytest.warns(tk.CheckpointWarning, match="'los'.*'loss'"):
        train(tmp_path, [1], policy, metrics=lambda step: {"loss": 1})


def test_pinned_steps_stay_until_unpinned(tmp_path):
    policy = tk.StepBasedCheckpoints(10, 1)
    with tk.CheckpointManager(tmp_path, policy) as manager:
        assert manager.save(3, 3, pin=True)
        manager.save(10, 10)
        manager.pin(10)
    train(tmp_path, [20, 30], policy)
    with tk.CheckpointManager(tmp_path, policy) as manager:
        assert manager.steps() == [3, 10, 30]
        manager.unpin(3)
        manager.save(40, 40)
    assert steps_in(tmp_path) == [10, 40]


@posix_only
def test_only_what_a_manager_wrote_is_deleted_or_replaced(tmp_path):
    run = tmp_path / "run"
    train(run, [1, 2])
    for name in ("best", "step-0", "step-9"):
        tk.save(run / name, "mine")
    (run / "step-1" / "notes.txt").write_text("mine")
    (run / "step-2").rename(tmp_path / "elsewhere")
    (run / "step-2").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(tk.CheckpointExistsError, match="step-9"):
        train(run, [3, 9], tk.StepBasedCheckpoints(1, 1))
    with pytest.warns(tk.CheckpointWarning, match="passed over: 9"):
        assert tk.CheckpointManager(run).steps() == [3]
    assert [tk.load(run / name) for name in ("best", "step-0", "step-9")] == ["mine"] * 3
    assert os.listdir(run / "step-1") == ["notes.txt"]
    assert_same(tk.load(tmp_path / "elsewhere"), state(2))


def test_a_checkpoint_is_no_place_for_a_run_and_another_programs_run_is_pointed_out(tmp_path):
    tk.save(tmp_path / "one", 1)
    with pytest.raises(tk.CheckpointExistsError):
        train(tmp_path / "one", [1])
    theirs = case("tf1-steps-directory").copied_to(tmp_path / "tf").folder / "run"
    with pytest.warns(tk.CheckpointWarning, match="another program's run"):
        train(theirs, [1])


def test_a_lower_step_is_refused_even_when_no_save_is_due(place):
    policy = tk.StepBasedCheckpoints(10)
    train(place, [10, 20], policy)
    with tk.CheckpointManager(place, policy) as manager:
        for options in ({}, {"force": True}):
            with pytest.raises(tk.InvalidArgumentError, match="11 is below the latest, 20"):
                manager.save(11, 0, **options)
        assert not manager.save(20, "ignored")
        assert manager.save(20, "replaced", force=True)
        assert manager.load() == "replaced"
        manager.delete(20)
        assert [manager.save(step, step) for step in (11, 20)] == [False, True]


@posix_only
def test_a_second_writer_is_refused_and_readers_are_not(tmp_path):
    with tk.CheckpointManager(tmp_path, EVERY_STEP) as first:
        first.save(1, 1)
        second = tk.CheckpointManager(tmp_path, EVERY_STEP)
        with pytest.raises(tk.FailedPreconditionError, match="one writer"):
            second.save(2, "second")
        first.save(2, 2)
        assert (second.load(), [c.step for c in checkpoints_of(tmp_path)]) == (2, [1, 2])
    with pytest.raises(tk.FailedPreconditionError, match="closed"):
        first.save(3, 3)
    assert second.save(3, 3)
    del second
    assert train(tmp_path, [4]) == [4]


def test_without_locks_the_older_writer_stops_before_it_changes_anything():
    url, policy = f"memory://{uuid.uuid4().hex}", tk.StepBasedCheckpoints(1, 1)
    with tk.CheckpointManager(url, policy) as older, tk.CheckpointManager(url, policy) as newer:
        older.save(1, "older")
        newer.save(2, "newer")
        with pytest.raises(tk.FailedPreconditionError, match="taken this run over"):
            older.save(2, "older")
        older.close()
        assert newer.load() == "newer"
        assert newer.save(3, "newer")


@pytest.mark.parametrize("ask_first", [False, True])
def test_resuming_passes_over_damage_with_a_warning_and_keeps_the_good(tmp_path, ask_first):
    train(tmp_path, [10, 20, 30])
    damage(tmp_path, 30)
    shutil.rmtree(tmp_path / "step-20")
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1, 2)) as manager:
        assert manager.steps() == [10, 30]
        assert not ask_first or manager.latest_step() == 10
        with pytest.warns(tk.CheckpointWarning, match=r"(?s)took step 10.*30.*checksum.*20"):
            assert_same(manager.load(), state(10))
        assert (manager.latest_step(), manager.steps()) == (10, [10])
        with pytest.raises(tk.CorruptCheckpointError):
            manager.load(30)
        assert manager.save(11, state(11))
    assert [c.step for c in checkpoints_of(tmp_path)] == [10, 11]
    with pytest.warns(tk.CheckpointWarning, match="step 30 is damaged"):
        assert_same(tk.load(tmp_path), state(11))
    assert train(tmp_path, [30], tk.StepBasedCheckpoints(1, 1)) == [30] == steps_in(tmp_path)
    assert_same(tk.load(tmp_path), state(30))


def test_a_run_with_nothing_good_is_never_a_fresh_start(tmp_path):
    for step in train(tmp_path, [1, 2]):
        damage(tmp_path, step)
    with tk.CheckpointManager(tmp_path, EVERY_STEP) as manager:
        assert (manager.latest_step(), manager.steps()) == (2, [1, 2])
        for call in (manager.load, lambda: manager.restore(state(0)), lambda: manager.save(0, 0)):
            with pytest.raises(tk.CorruptCheckpointError, match="none of this run's"):
                call()


def test_a_reader_whose_checkpoint_is_deleted_under_it_takes_the_next(tmp_path, monkeypatch):
    policy, real = tk.StepBasedCheckpoints(1, 1), tk.load
    train(tmp_path, [1], policy)

    def overtaken(path, **options):
        train(tmp_path, [2], policy)
        return real(path, **options)

    monkeypatch.setattr("tensorkeep.saver.training.manager.load", overtaken)
    assert_same(tk.CheckpointManager(tmp_path).load(), state(2))


def reseal(file, **changes):
    run = json.loads(file.read_bytes())["run"]
    body = json.dumps(run | changes).encode() + b"}"
    file.write_bytes(b'{"crc32c":"%08x","run":' % crc32c(body) + body)


@pytest.mark.parametrize(
    "harm",
    [
        os.unlink,
        lambda file: flip_bit(file, 900),
        lambda file: file.write_bytes(b""),
        lambda file: reseal(file, unwanted=[{"step": "../other", "nbytes": 0}]),
    ],
)
def test_a_run_outlives_its_ledger_and_then_deletes_nothing_that_was_there(tmp_path, harm):
    train(tmp_path, [1, 2])
    harm(tmp_path / ledger.LEDGER)
    with pytest.warns(tk.CheckpointWarning, match="taken from its folders"):
        assert_same(tk.CheckpointManager(tmp_path).load(), state(2))
    with pytest.warns(tk.CheckpointWarning, match="taken from its folders"):
        train(tmp_path, [3, 4], tk.StepBasedCheckpoints(1, 1))
    assert steps_in(tmp_path) == [1, 2, 4]


def test_a_newer_ledger_asks_for_an_upgrade(tmp_path):
    train(tmp_path, [1])
    reseal(tmp_path / ledger.LEDGER, version=2)
    with pytest.raises(tk.UnsupportedFormatError, match="Upgrade"):
        train(tmp_path, [2])


@pytest.mark.parametrize("format", RUN_FILES)
def test_a_run_is_kept_in_any_format_that_can_be_written(place, format):
    with tk.CheckpointManager(place, tk.StepBasedCheckpoints(1, 1), format=format) as manager:
        for step in (1, 2, 2):
            manager.save(step, {"vars": {"0": np.full(2, step)}}, force=True)
    assert steps_in(place) == [2]
    with tk.open(place) as checkpoint:
        assert checkpoint.path.rstrip("/").endswith(RUN_FILES[format] or "step-2")
        assert checkpoint.read("vars/0").tolist() == [2, 2]


def test_a_run_is_read_over_http_with_its_token(tmp_path):
    train(tmp_path / "run", [1, 2])
    with servers.serving(tmp_path, listings=False, token="t=secret") as server:
        assert_same(tk.CheckpointManager(f"{server.url}/run?t=secret").load(), state(2))


def test_a_change_of_working_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tk.CheckpointManager("run") as manager:
        monkeypatch.chdir(tmp_path.parent)
        manager.save(1, 1)
        assert manager.load() == tk.load(tmp_path / "run") == 1


@pytest.mark.parametrize("asynchronous", [False, True])
def test_sessions_and_objects_are_saved_and_restored(tmp_path, asynchronous):
    with tk.Session() as session:
        w = tk.Variable(np.ones(4), name="dense/w")
        parts = tk.PartitionedVariable(np.ones(6), parts=2, name="table")
        module = tk.Module()
        module.w, module.parts = w, parts
        for name, model in {"session": session, "objects": tk.Checkpoint(net=module)}.items():
            with tk.CheckpointManager(tmp_path / name, asynchronous=asynchronous) as manager:
                manager.save(1, model)
                w.assign(np.zeros(4))
                next(iter(parts)).assign(np.zeros(3))
                manager.restore(model)
            assert (w.numpy().sum(), parts.numpy().sum()) == (4, 6)
        w.assign(np.zeros(4))
        tk.Saver().restore(session, tmp_path / "session")
        assert w.numpy().sum() == 4
    assert tk.open(tmp_path / "objects").graph is not None


def test_restore_passes_over_damage_but_not_a_mismatch(tmp_path):
    with tk.CheckpointManager(tmp_path, EVERY_STEP) as manager:
        for step, size in ((1, 2), (2, 3), (3, 3)):
            manager.save(step, {"w": np.full(size, step)})
        damage(tmp_path, 3)
        with pytest.raises(tk.MismatchError):
            manager.restore({"w": np.full(2, 0)})
        into = {"w": np.full(3, 0)}
        with pytest.warns(tk.CheckpointWarning, match="took step 2"):
            manager.restore(into)
    assert into["w"].tolist() == [2, 2, 2]


@posix_only
@pytest.mark.parametrize("asynchronous", [False, True])
def test_sigterm_saves_at_the_next_step_and_exits_but_ends_a_worker(tmp_path, asynchronous):
    script = f"""
import multiprocessing, os, signal, time, tensorkeep as tk
policy, options = tk.StepBasedCheckpoints(100), dict(asynchronous={asynchronous})
with tk.CheckpointManager(".", policy, save_on_sigterm=True, **options) as manager:
    worker = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[15])
    worker.start(); worker.join(); print(worker.exitcode)
    for step in range(1, 50):
        if step == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        manager.save(step, step)
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (143, "-15\n", "")
    assert (steps_in(tmp_path), tk.load(tmp_path)) == ([7], 7)


@posix_only
def test_an_earlier_sigterm_handler_runs_after_the_save_and_is_put_back(tmp_path):
    seen = []
    original = signal.signal(signal.SIGTERM, lambda *_: seen.append(steps_in(tmp_path)))
    try:
        with tk.CheckpointManager(tmp_path, tk.NoCheckpoints(), save_on_sigterm=True) as manager:
            signal.raise_signal(signal.SIGTERM)
            assert [manager.save(step, step) for step in (1, 2)] == [True, False]
            signal.raise_signal(signal.SIGTERM)
            assert seen == [[1]]
        signal.raise_signal(signal.SIGTERM)
        assert seen == [[1]] * 3
    finally:
        signal.signal(signal.SIGTERM, original)


def test_summaries_that_cannot_be_written_do_not_stop_a_save(tmp_path, monkeypatch):
    def full(*_):
        raise tk.StorageError("the disk is full")

    monkeypatch.setattr("tensorkeep.saver.training.events.EventWriter.add", full)
    with pytest.warns(tk.CheckpointWarning, match="summaries are lost"):
        assert train(tmp_path, [1, 2], summaries=tk.StepBasedSummaries(1)) == [1, 2]


def test_tensorboard_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(tk.FailedPreconditionError, match=r"tensorkeep\[tensorboard\]"):
        tk.TensorBoardConfig(tmp_path).start()


def test_what_is_not_a_new_run_is_not_quietly_taken_for_one(tmp_path):
    train(tmp_path / "run", [1, 2])
    assert tk.latest_checkpoint(tmp_path / "run") == str(tmp_path / "run" / "step-2")
    with pytest.raises(tk.CheckpointExistsError):
        tk.CheckpointManager(tmp_path / "run" / "step-2").latest_step()
    with pytest.warns(tk.CheckpointWarning, match="another program's run"):
        assert tk.CheckpointManager(case("tf1-steps-directory").path).latest_step() is None


BEST_LATER = tk.StepBasedCheckpoints(1, 1, keep_best=1, best_metric="score", best_mode="max")


def test_an_evaluators_late_metric_counts_for_the_best(tmp_path):
    evaluator = tk.CheckpointManager(tmp_path)
    with tk.CheckpointManager(tmp_path, BEST_LATER) as trainer:
        for step, score in enumerate([0.5, 0.9, float("nan"), 0.7]):
            trainer.save(2 * step, step)
            evaluator.pin(2 * step)
            trainer.save(2 * step + 1, step)
            evaluator.add_metrics(2 * step, {"score": np.float32(score)})
            evaluator.unpin(2 * step)
            assert evaluator.best_step() == trainer.best_step() == min(2 * step, 2)
        trainer.save(8, 8)
        assert trainer.steps() == [2, 8]
        trainer.add_metrics(8, {"score": 1})
        assert evaluator.best_step() == 8
    with pytest.raises(tk.CheckpointNotFoundError):
        evaluator.add_metrics(3, {"score": 2})


def test_a_metric_that_arrives_during_a_save_spares_its_step(tmp_path, monkeypatch):
    evaluator, finish = tk.CheckpointManager(tmp_path), RunWriter.finish

    def late(*arguments):
        evaluator.add_metrics(1, {"score": 1})
        finish(*arguments)

    with tk.CheckpointManager(tmp_path, BEST_LATER) as trainer:
        trainer.save(1, 1)
        monkeypatch.setattr(RunWriter, "finish", late)
        trainer.save(2, 2)
        assert (trainer.steps(), trainer.load(1)) == ([1, 2], 1)


def test_a_metric_of_values_that_have_been_replaced_does_not_count(tmp_path, monkeypatch):
    evaluator, finish = tk.CheckpointManager(tmp_path), RunWriter.finish

    def late(*arguments):
        evaluator.add_metrics(1, {"score": 1})
        finish(*arguments)

    with tk.CheckpointManager(tmp_path, BEST_LATER, clock=itertools.count().__next__) as trainer:
        trainer.save(1, "old")
        monkeypatch.setattr(RunWriter, "finish", late)
        trainer.save(1, "new", force=True)
        assert trainer.best_step() is None


def test_a_save_does_no_more_calls_in_a_long_run_that_keeps_everything(tmp_path, monkeypatch):
    def calls_of(step):
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(event))
        manager.save(step, {"w": np.ones(3)}, {"loss": 1})
        sys.setprofile(None)
        return len(calls)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("tensorkeep.formats.storage.local._SYNC_THREADS", 1)
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1, 0)) as manager:
        counts = [calls_of(step) for step in range(40)]
    assert counts[-1] == pytest.approx(counts[5], abs=30)
    assert tk.CheckpointManager(tmp_path).steps() == list(range(40))
