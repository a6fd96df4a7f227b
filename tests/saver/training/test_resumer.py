"""A run tells damage from a later release's work, and nobody who reads it stops its trainer."""

import json
import os
import random
import threading
import uuid
import warnings
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Storage
from tensorkeep.formats.bundle import entries
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.discovery import ledger
from tensorkeep.formats.registry import get_format
from tensorkeep.saver.training.prune import prune
from tensorkeep.saver.training.runs import checkpoints_of
from tests.saver.training.test_manager import posix_only, reseal
from tests.support import RUN_FILES, flip_bit, run_python, snapshot

KEEP_ONE, KEEP_ALL = tk.StepBasedCheckpoints(1, 1), tk.StepBasedCheckpoints(1, 0)
SEALED = ["safetensors", "npz", "hdf5", "keras-weights-h5"]


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def state(step):
    return {"vars/0": np.full(40, step, np.float32), "vars/1": np.full(3, step)}


def step_of(tree):
    assert tree.keys() == state(0).keys()
    (step,) = set(np.concatenate(list(tree.values())).tolist())
    return step


def train(directory, steps, policy=KEEP_ALL, **options):
    with tk.CheckpointManager(directory, policy, **options) as manager:
        for step in steps:
            manager.save(step, state(step), force=True)


def harms(size, seed):
    chance = random.Random(seed)
    yield os.unlink
    for length in (0, size - 1, *chance.sample(range(size), 3)):
        yield lambda file, length=length: os.truncate(file, length)
    for bit in (0, 8 * size - 1, *chance.sample(range(8 * size), 6)):
        yield lambda file, bit=bit: flip_bit(file, bit)


@pytest.mark.parametrize(
    "options", [*({"format": name} for name in RUN_FILES), {"compression": "zstd"}], ids=str
)
@pytest.mark.slow
def test_any_damage_to_a_step_gives_the_step_before_it_or_does_no_harm(tmp_path, options):
    train(tmp_path, [1, 2], **options)
    for file in sorted(p for p in (tmp_path / "step-2").rglob("*") if p.is_file()):
        whole = file.read_bytes()
        for number, harm in enumerate(harms(len(whole), file.name)):
            harm(file)
            with warnings.catch_warnings(record=True, action="always") as shown:
                step = step_of(tk.CheckpointManager(tmp_path).load())
                latest = tk.CheckpointManager(tmp_path).latest_step()
            assert (step == 1) == any("took step 1" in str(each.message) for each in shown)
            assert latest == step, (file, number)
            assert number > 1 or latest == 1 or file.name == "zarr.json"
            file.write_bytes(whole)


STAND_INS = {
    "folder": os.mkdir,
    "pipe": getattr(os, "mkfifo", None),
    "broken link": lambda file: os.symlink("gone", file),
}


@posix_only
@pytest.mark.parametrize("format", RUN_FILES)
@pytest.mark.parametrize("stand_in", STAND_INS)
@pytest.mark.parametrize("size", [3, 300_000])
@pytest.mark.slow
def test_what_is_no_file_in_a_files_place_gives_the_step_before(tmp_path, format, stand_in, size):
    run = tmp_path / "run"
    with tk.CheckpointManager(run, KEEP_ALL, format=format) as manager:
        for step in (1, 2):
            manager.save(step, state(step) | {"vars/1": np.full(size, step)})
    for file in sorted(p for p in (run / "step-2").rglob("*") if p.is_file()):
        if file.name != "zarr.json":
            file.rename(tmp_path / "whole")
            STAND_INS[stand_in](file)
            with pytest.warns(tk.CheckpointWarning, match="took step 1"):
                assert step_of(tk.CheckpointManager(run).load()) == 1
            file.rename(tmp_path / uuid.uuid4().hex)
            (tmp_path / "whole").rename(file)


@pytest.mark.parametrize("format", RUN_FILES)
@pytest.mark.parametrize("harm", [os.unlink, lambda file: file.write_bytes(b"junk" * 30)])
def test_a_trainer_saves_a_damaged_step_again(tmp_path, format, harm):
    train(tmp_path, [1, 2], format=format)
    harm(
        Path(
            get_format(format).commit_file(
                ledger.path_of(Storage(), str(tmp_path), ledger.Entry(step=2, format=format))
            )
        )
    )
    with tk.CheckpointManager(tmp_path, KEEP_ONE, format=format) as manager:
        into = state(0)
        with pytest.warns(tk.CheckpointWarning, match="took step 1"):
            manager.restore(into)
        assert step_of(into) == 1
        assert manager.save(2, state(7))
    assert step_of(tk.load(tmp_path)) == 7
    assert [each.name for each in tmp_path.glob("step-*")] == ["step-2"]


def edit_manifest(run, step, old, new):
    file = run / f"step-{step}" / "tensorkeep.json"
    body = file.read_bytes()[43:].replace(old, new)
    file.write_bytes(b'{"format":"tensorkeep","crc32c":"%08x",' % crc32c(body) + body)


MANIFEST_EDITS = {
    "version": (b'"version":1', b'"version":3'),
    "codec": (b'"compression":null', b'"compression":"lz5"'),
    "dtype": (b'"float32"', b'"float3"'),
    "layout": (b'"packed"', b'"inline"'),
}


def train_with_a_later_step(run, kind, later):
    """Save the steps 1 and 2, of which `later` is as a later release might have written it."""
    if kind in MANIFEST_EDITS:
        train(run, [1, 2])
        return edit_manifest(run, later, *MANIFEST_EDITS[kind])
    train(run, [1, 2], format=kind)
    (file := run / f"step-{later}" / RUN_FILES[kind]).unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorkeep.formats.singlefile.seal.VERSION", 2)
        return tk.save(file, state(later))


@pytest.mark.parametrize("kind", ["version", "codec", "npz"])
@pytest.mark.parametrize("pruning", [False, True])
def test_retention_spares_an_older_step_of_a_later_release(tmp_path, kind, pruning):
    train_with_a_later_step(tmp_path, kind, later=1)
    before = snapshot(tmp_path / "step-1")
    with pytest.warns(tk.CheckpointWarning, match="Step 1 is pinned.*Upgrade"):
        prune(tmp_path, {"max_checkpoints_to_keep": 1}) if pruning else train(
            tmp_path, [3], KEEP_ONE
        )
    train(tmp_path, [4], KEEP_ONE)
    assert tk.CheckpointManager(tmp_path).steps() == [1, 4]
    assert snapshot(tmp_path / "step-1") == before


@pytest.mark.parametrize("kind", [*MANIFEST_EDITS, *SEALED])
@pytest.mark.parametrize("has_ledger", [True, False])
@pytest.mark.filterwarnings("ignore:.*taken from its folders")
def test_a_later_releases_step_is_neither_passed_over_nor_replaced(tmp_path, kind, has_ledger):
    train_with_a_later_step(tmp_path, kind, later=2)
    if not has_ledger:
        (tmp_path / ledger.LEDGER).unlink()
    before = [snapshot(tmp_path / f"step-{step}") for step in (1, 2)]
    for call in (
        lambda manager: manager.latest_step(),
        lambda manager: manager.load(),
        lambda manager: manager.restore(state(0)),
        lambda manager: manager.save(1, state(0), force=True),
        lambda manager: manager.save(2, state(0), force=True),
        lambda manager: manager.save(3, state(0)),
        lambda manager: prune(tmp_path, {"max_checkpoints_to_keep": 1}),
    ):
        with tk.CheckpointManager(tmp_path, KEEP_ONE) as manager:
            for _ in range(2):  # A loop that catches the error must not get through next time.
                with pytest.raises(tk.UnsupportedFormatError, match=r"(?i)upgrade"):
                    call(manager)
    assert [snapshot(tmp_path / f"step-{step}") for step in (1, 2)] == before


@pytest.mark.parametrize("change", ["version", "format"])
def test_a_later_releases_ledger_is_not_rebuilt(tmp_path, change):
    train(tmp_path, [1])
    file = tmp_path / ledger.LEDGER
    (entry,) = json.loads(file.read_bytes())["run"]["entries"]
    edits = {"version": {"version": 2}, "format": {"entries": [entry | {"format": "new"}]}}
    reseal(file, **edits[change])
    before, manager = snapshot(tmp_path), tk.CheckpointManager(tmp_path)
    for call in (
        manager.load,
        lambda: train(tmp_path, [1]),
        lambda: tk.latest_checkpoint(tmp_path),
    ):
        with pytest.raises(tk.UnsupportedFormatError, match="Upgrade"):
            call()
    assert snapshot(tmp_path) == before


def test_steps_that_are_newer_than_the_ledger_are_named(tmp_path):
    train(tmp_path, [1])
    stale = (tmp_path / ledger.LEDGER).read_bytes()
    train(tmp_path, [2, 10])
    (tmp_path / ledger.LEDGER).write_bytes(stale)
    manager = tk.CheckpointManager(tmp_path)
    for call in (
        manager.latest_step,
        lambda: step_of(manager.load()),
        lambda: step_of(tk.load(tmp_path)),
        lambda: int(tk.latest_checkpoint(tmp_path)[-1]),
        lambda: checkpoints_of(tmp_path)[-1].step,
        lambda: manager.steps()[-1],
    ):
        with pytest.warns(tk.CheckpointWarning, match=r"newer than its ledger.*10, 2\."):
            assert call() == 1
    (tmp_path / ledger.LEDGER).unlink()  # As the warning advises.
    with pytest.warns(tk.CheckpointWarning, match="taken from its folders"):
        assert step_of(manager.load()) == 10


@pytest.mark.parametrize("harm", [os.unlink, lambda file: reseal(file, entries=[])])
def test_latest_checkpoint_warns_of_steps_that_no_ledger_lists(tmp_path, harm):
    assert tk.latest_checkpoint(tmp_path) is None
    train(tmp_path, [1, 2])
    harm(tmp_path / ledger.LEDGER)
    with pytest.warns(tk.CheckpointWarning, match="2, 1"):
        assert tk.latest_checkpoint(tmp_path) is None


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_an_evaluators_pin_is_honoured_and_the_trainer_goes_on(tmp_path, scheme):
    run = f"{scheme}{tmp_path}/{uuid.uuid4().hex}"
    evaluator = tk.CheckpointManager(run)
    with tk.CheckpointManager(run, KEEP_ONE) as trainer:
        trainer.save(1, state(1))
        evaluator.pin(1)
        assert "pinned" in checkpoints_of(run)[0].kept
        trainer.save(2, state(2))
        trainer.save(3, state(3))
        assert evaluator.steps() == [1, 3]
        with pytest.raises(tk.CheckpointNotFoundError, match="step 2"):
            evaluator.pin(2)
    evaluator.pin(3)  # Between two trainers.
    evaluator.unpin(1)
    train(run, [4], KEEP_ONE)
    assert (evaluator.steps(), step_of(evaluator.load(3))) == ([3, 4], 3)


def test_a_pin_at_any_moment_of_a_save_is_either_honoured_or_refused(tmp_path, monkeypatch):
    real, outcomes = ledger.write, []
    for moment in range(6):
        run, calls = tmp_path / str(moment), iter(range(99))

        def tick(run=run, calls=calls, moment=moment):
            if next(calls) == moment:
                try:
                    tk.CheckpointManager(run).pin(1)
                    outcomes.append([1, 2])
                except tk.CheckpointNotFoundError:
                    outcomes.append([2])

        with tk.CheckpointManager(run, KEEP_ONE) as trainer:
            trainer.save(1, state(1))
            with monkeypatch.context() as patch:
                patch.setattr(ledger, "write", lambda *all, t=tick: (t(), real(*all), t()))
                trainer.save(2, state(2))
            assert [step_of(trainer.load(n)) for n in trainer.steps()] == outcomes[moment]
    assert outcomes == [[1, 2]] * 3 + [[2]] * 3


@pytest.mark.parametrize("format", RUN_FILES)
@pytest.mark.slow
def test_a_reader_gets_one_whole_save_while_the_trainer_replaces_it(tmp_path, format):
    with tk.CheckpointManager(tmp_path, KEEP_ONE, format=format) as trainer:
        trainer.save(1, state(0))
        saves = (trainer.save(1, state(n), force=True) for n in range(1, 15))
        thread, seen = threading.Thread(target=list, args=[saves]), []
        thread.start()
        try:
            while thread.is_alive():
                reader = tk.CheckpointManager(tmp_path)
                seen += [step_of(reader.load()), step_of(reader.load(1))]
                assert reader.latest_step() == 1
        finally:
            thread.join()
        assert seen == sorted(seen)
        assert step_of(trainer.load()) == 14


LOOPS = {
    "with": "with manager:\n manager.save(2, BIG)",
    "finally": "try:\n manager.save(2, BIG)\nfinally:\n manager.close()",
    "caught": "with manager, suppress(OSError):\n manager.save(2, BIG)",
    "caught, not closed": "with suppress(OSError):\n manager.save(2, BIG)\nmanager.close()",
}


@posix_only
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.slow
def test_a_failed_save_during_a_preemption_has_another_exit_status(tmp_path, loop, asynchronous):
    script = f"""
import resource, signal, numpy as np, tensorkeep as tk
from contextlib import suppress
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
BIG, policy = np.ones(100_000), tk.StepBasedCheckpoints(100)
manager = tk.CheckpointManager(".", policy, save_on_sigterm=True, asynchronous={asynchronous})
manager.save(1, 1, force=True)
signal.raise_signal(signal.SIGTERM)
{LOOPS[loop]}
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert (result.returncode, "StorageError" in result.stderr) == (1, True), result.stderr
    assert tk.load(tmp_path) == 1


def test_a_bundle_with_a_dtype_of_a_later_release_is_not_passed_over(tmp_path, monkeypatch):
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1), format="tf-bundle") as manager:
        manager.save(1, {"w": np.ones(2, np.float32)})
        manager.save(2, {"w": np.ones(2, np.float64)})
    monkeypatch.delitem(entries.DTYPES, 2)
    with pytest.raises(tk.UnsupportedFormatError, match="Upgrade"):
        tk.CheckpointManager(tmp_path).latest_step()


def test_the_folder_for_pins_is_as_open_as_the_run(tmp_path):
    train(tmp_path, [1])
    tmp_path.chmod(0o775)
    tk.CheckpointManager(tmp_path).pin(1)
    assert (tmp_path / ".tensorkeep-pins").stat().st_mode & 0o777 == 0o775


def test_a_damaged_step_is_saved_again_after_the_format_has_changed(tmp_path):
    train(tmp_path, [1, 2], format="npz")
    (tmp_path / "step-2" / RUN_FILES["npz"]).write_bytes(b"PK")
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1), compression="zstd") as manager:
        assert manager.latest_step() == 1
        manager.save(2, state(7))
    assert step_of(tk.load(tmp_path)) == 7
