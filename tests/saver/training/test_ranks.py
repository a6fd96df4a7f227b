"""What the ranks of a job decide together. They are real processes, joined by pipes."""

import os
import signal
import time
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.native.chunks import Chunks
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.saver.training.runs import checkpoints_of
from tests.forks import FORK, piped
from tests.saver.state.test_views import Stateful
from tests.support import assert_same

pytestmark = [
    pytest.mark.skipif(FORK is None, reason="the ranks are forked"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
EVERY_STEP = tk.StepBasedCheckpoints(1)
BOTH_WAYS = pytest.mark.parametrize("asynchronous", [False, True])


def on_ranks(size, statuses=None):
    def run(work):
        assert piped(size, work) == (statuses or [0] * size)

    return run


def sharded(group, row, owner=None):
    """Return a matrix of which each rank has one row."""
    piece = Piece(lambda: row[None], lambda values: np.copyto(row, values[0]))
    return Saveable(
        info=tk.TensorInfo(row.dtype.name, (group.size, len(row))),
        pieces={tk.Region((group.rank, 0), (1, len(row))): piece},
        is_sharded=True,
        owner=owner,
    )


def fail_to_write():
    Chunks.write = lambda *_: 1 / 0


@BOTH_WAYS
def test_the_first_ranks_clock_and_metrics_count_for_all(tmp_path, asynchronous):
    @on_ranks(3)
    def _(group):
        row, step = np.zeros(4), 0
        options = {"clock": lambda: step * (1 + 7 * group.rank), "asynchronous": asynchronous}
        policy = tk.TimeBasedCheckpoints(3, 2, keep_best=1, best_metric="loss")
        with tk.CheckpointManager(tmp_path, policy, group=group, **options) as manager:
            assert manager.latest_step() is None
            saved = []
            for step in range(1, 12):
                row[:] = 10 * step + group.rank
                loss = {"loss": -step if group.rank else step}
                forced = step == 11 and group.rank == 2
                saved += [step] * manager.save(step, sharded(group, row), loss, force=forced)
                row[:] = -1
            assert saved == [1, 4, 7, 10, 11]
            if group.rank == 1:  # Once they have saved, one rank can ask alone.
                assert (manager.steps(), manager.latest_step()) == ([1, 10, 11], 11)
            manager.delete(10)
            assert manager.steps() == [1, 11]

    assert tk.load(tmp_path)[:, 0].tolist() == [110, 111, 112]
    assert [each.nbytes for each in checkpoints_of(tmp_path)] == [96, 96]


@pytest.mark.parametrize("asks_first", [False, True])
@pytest.mark.parametrize("seer", [0, 1])
@pytest.mark.parametrize("shared_above", [0, 1 << 30])
@pytest.mark.slow
def test_damage_that_one_rank_alone_sees_sends_all_back(
    tmp_path, monkeypatch, seer, asks_first, shared_above
):
    monkeypatch.setattr("tensorkeep.saver.analysis.verify._SHARED_ABOVE_BYTES", shared_above)
    with tk.CheckpointManager(tmp_path, EVERY_STEP) as manager:
        for step in (1, 2):
            manager.save(step, {name: np.full((2, 50_000), 1.0 * step) for name in "ab"})

    @on_ranks(2)
    def _(group):
        read = Chunks.read
        if group.rank == seer:
            Chunks.read = lambda self, *a: read(self, *a) + ("step-2" in self.folder)
        with tk.CheckpointManager(tmp_path, EVERY_STEP, group=group) as manager:
            assert not asks_first or manager.latest_step() == 1
            with pytest.warns(tk.CheckpointWarning, match="took step 1"):
                manager.restore({"a": sharded(group, row := np.zeros(50_000))})
            assert (row[0], manager.latest_step()) == (1, 1)
            assert manager.save(2, {"a": sharded(group, row + 5)})

    assert tk.load(tmp_path)["a"].min() == 6


@BOTH_WAYS
@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_is_raised_once_on_every_rank_and_the_run_goes_on(
    tmp_path, failing, asynchronous
):
    @on_ranks(2)
    def _(group):
        state, write, failures = sharded(group, np.ones(3)), Chunks.write, []
        options = {"group": group, "asynchronous": asynchronous}
        with tk.CheckpointManager(tmp_path, tk.NoCheckpoints(), **options) as manager:
            if group.rank == failing:
                fail_to_write()
            for step in range(1, 30):
                try:
                    manager.save(step, state, force=step == 1)
                except ZeroDivisionError:
                    failures.append(step)
                while step == 5 and not failures and manager._background.busy:
                    time.sleep(0.01)
            assert len(failures) == 1
            assert group.broadcast("", lambda: failures) == failures
            Chunks.write = write
            with pytest.raises(tk.InvalidTypeError, match="cannot be stored"):
                manager.save(30, [state, object() if group.rank == failing else 0], force=True)
            with pytest.raises(tk.InvalidArgumentError, match="process 1 at step 31"):
                manager.save(30 + group.rank, state)
            with pytest.raises(tk.FailedPreconditionError, match="the same calls"):
                manager.save(30, state) if group.rank else manager.delete(1)
            assert manager.save(30, state, force=True)

    assert sorted(each.name for each in tmp_path.glob("step-*")) == ["step-30"]


@BOTH_WAYS
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_rank_that_dies_in_a_save_leaves_the_step_before(tmp_path, victim, asynchronous):
    @on_ranks(3, [9 * (rank == victim) for rank in range(3)])
    def _(group):
        policy = tk.StepBasedCheckpoints(1, 1)
        manager = tk.CheckpointManager(tmp_path, policy, group=group, asynchronous=asynchronous)
        manager.save(1, sharded(group, np.ones(3)))
        manager.wait()
        if group.rank == victim:
            Chunks.write = lambda *_: os._exit(9)
        with pytest.raises(tk.FailedPreconditionError, match=f"Process {victim} .* has died"):
            [manager.save(2, sharded(group, np.zeros(3))), manager.wait()]

    assert_same(tk.CheckpointManager(tmp_path).load(), np.ones((3, 3)))


@BOTH_WAYS
@pytest.mark.parametrize("signalled", [0, 2])
def test_sigterm_to_one_rank_stops_all_at_one_step(tmp_path, signalled, asynchronous):
    @on_ranks(3, [143] * 3)
    def _(group):
        options = {"group": group, "asynchronous": asynchronous, "save_on_sigterm": True}
        with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(100), **options) as manager:
            for step in count(1):
                if (step, group.rank) == (7, signalled):
                    signal.raise_signal(signal.SIGTERM)
                manager.save(step, sharded(group, np.full(1, step)))

    assert tk.CheckpointManager(tmp_path).steps() == [7]
    assert tk.load(tmp_path).tolist() == [[7]] * 3


@pytest.mark.slow
def test_background_saves_of_several_managers_go_on_beside_other_calls(tmp_path):
    @on_ranks(2)
    def _(group):
        options = {"group": group, "asynchronous": True}
        managers = [tk.CheckpointManager(tmp_path / n, EVERY_STEP, **options) for n in "ab"]
        state = sharded(group, row := np.zeros(1))
        for step in range(10):
            row[:] = step + group.rank
            for manager in managers:
                manager.save(step, state)
            future = tk.save_async(tmp_path / "c", state, group=group, overwrite=True)
            tk.save(tmp_path / "d", state, group=group, overwrite=True)
        assert [future.result(), *(each.close() for each in managers)] == [None] * 3

    assert [tk.load(tmp_path / name).tolist() for name in "abcd"] == [[[9], [10]]] * 4


@pytest.mark.parametrize("name", ["c", "c.ckpt"])
def test_many_small_shards_are_stored_whole_and_take_few_files(tmp_path, name):
    @on_ranks(3)
    def _(group):
        rows = [np.full(n + 1, 100.0 * n + group.rank) for n in range(40)]
        state = {f"w{n}": sharded(group, row) for n, row in enumerate(rows)}
        tk.save_async(tmp_path / name, state, group=group).result()

    stored = tk.load(tmp_path / name)
    for n in range(40):
        assert_same(stored[f"w{n}"], np.repeat(100.0 * n + np.arange(3)[:, None], n + 1, 1))
    assert len([each for each in tmp_path.rglob("*") if each.is_file()]) < 10


@dataclass
class Reading:
    position: object
    rng: object


def reading(seed):
    rng = np.random.default_rng(seed)
    return {"w": np.full(2, seed > 9), "data": Reading(tk.PerRank(seed), tk.PerRank(rng))}


def test_each_rank_gets_its_own_back_and_other_sizes_are_told_what_to_do(tmp_path):
    @on_ranks(2)
    def _(group):
        state = reading(10 + group.rank) | {"rest": tk.PerRank(Stateful(x=np.ones(group.rank)))}
        state["own"] = tk.PerRank(np.random.RandomState(group.rank))
        tk.save(tmp_path, state | {"shared": Stateful(b=(1, 2), a={3})}, group=group)
        into = reading(0) | {"rest": tk.PerRank(rest := Stateful(x=np.ones(5)))}
        into |= {"own": tk.PerRank(np.random.RandomState()), "shared": Stateful()}
        assert tk.restore(tmp_path, into, group=group).unused == ()
        assert (into["data"].position.value, len(rest.state["x"])) == (10 + group.rank, group.rank)
        assert_same(into["shared"].state, {"b": (1, 2), "a": {3}})
        assert into["data"].rng.value.random() == state["data"].rng.value.random()

    def on_another_number(group):
        with pytest.raises(tk.MismatchError, match=r"saved by 2 ranks.*partial=True"):
            tk.restore(tmp_path, into := reading(0), group=group)
        assert not into["w"].any()
        report = tk.restore(tmp_path, into, group=group, partial=True)
        assert (into["w"].all(), into["data"].position.value) == (True, 0)
        assert list(report.kept) == ["data/position", "data/rng"]

    on_ranks(3)(on_another_number)
    on_another_number(None)
    assert tk.load(tmp_path)["data"].position == {"rank-0-of-2": 10, "rank-1-of-2": 11}


def test_the_checkpoint_is_the_union_and_a_weight_needs_a_place_on_one_rank(tmp_path):
    def stage(names, value):
        return {
            "params": {n: np.full(2, value * ord(n), float) if n in names else None for n in "abc"}
        }

    @on_ranks(2)
    def _(group):
        tk.save(tmp_path, stage(["ab", "c"][group.rank], 1) | {group.rank: "own"}, group=group)
        names = ["a", "bc"][group.rank]
        report = tk.restore(tmp_path, into := stage(names, 0), group=group)
        assert_same([into, report.unused], [stage(names, 1), ("0", "1")])
        with pytest.raises(tk.MismatchError, match="'params/c' is stored, and the model lacks"):
            tk.restore(tmp_path, {"params": {"ab"[group.rank]: np.zeros(2)}}, group=group)

    assert_same(tk.load(tmp_path), stage("abc", 1) | {0: "own", 1: "own"})


@pytest.mark.parametrize("size", [1, 3_000_000])
@pytest.mark.parametrize("save", [tk.save, lambda *a, **k: tk.save_async(*a, **k).result()])
def test_copies_that_differ_warn_and_the_first_ranks_are_stored(tmp_path, size, save):
    @on_ranks(2)
    def _(group):
        state = {"same": np.ones(size), "w": np.zeros(size), "n": group.rank}
        state["w"][-1] = group.rank
        state["text"] = np.array([b"x" * group.rank], object)
        with pytest.warns(tk.CheckpointWarning, match="'n', 'w', 'text' differ.*PerRank"):
            save(tmp_path, state, group=group)

    stored = tk.load(tmp_path)
    assert (stored["w"].any(), stored["n"], stored["text"].tolist()) == (False, 0, [b""])


def test_one_key_with_two_owners_is_refused(tmp_path):
    @on_ranks(2)
    def _(group):
        rank = group.rank
        whole = Saveable.whole(tk.TensorInfo("int64", (1,)), Piece.of(np.full(1, rank)))
        whole.is_sharded, whole.owner = True, frozenset([rank])
        for state, cause in (
            (np.ones(1 + rank), "different shapes"),
            (whole, "different values"),
            (sharded(group, np.ones(2)) if rank else np.ones((2, 2)), "different ways"),
            ({"y": np.ones(1)} if rank else np.ones(1), "different kinds"),
            (tk.PerRank(sharded(group, np.ones(2))), "only part"),
        ):
            with pytest.raises(tk.InvalidArgumentError, match=f"'x.*{cause}|{cause}.*'x"):
                tk.save(tmp_path / "c", {"x": state}, group=group)

    assert not list(tmp_path.iterdir())


def test_a_group_must_be_one_and_its_job_running(tmp_path):
    with pytest.raises(tk.InvalidTypeError, match="group must be"):
        tk.save(tmp_path, 1, group=-100)
    with pytest.raises(tk.FailedPreconditionError, match="no job is running"):
        tk.CheckpointManager(tmp_path, group="world")


@BOTH_WAYS
def test_each_rank_shares_its_chunks_that_have_not_changed(tmp_path, asynchronous):
    @on_ranks(3)
    def _(group):
        row, options = (
            np.full(100, 1.0 * group.rank),
            {"asynchronous": asynchronous, "group": group},
        )
        with tk.CheckpointManager(tmp_path, EVERY_STEP, incremental=True, **options) as manager:
            for step in (1, 2):
                row[0] += group.rank == 1
                manager.save(step, sharded(group, row))

    assert sorted(file.stat().st_nlink for file in tmp_path.glob("step-2/*/*/c.*")) == [1, 2, 2]
    assert tk.load(tmp_path)[:, :2].tolist() == [[0, 0], [3, 1], [2, 2]]
