"""What every cloud's store must do when requests fail, get lost or come late."""

import threading
from functools import partial

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.storage import storage_for
from tensorkeep.saver.training.runs import checkpoints_of
from tests.formats.stores import begin, every_commit, files_under
from tests.servers import CUT, Answer, first, lose_answer
from tests.support import assert_same, random_tensor

ARRAYS = {"b": np.arange(3), "w": random_tensor("float32", (300, 500))}
#: Three chunks, and more than one part of an upload.
LARGE = {"b": np.arange(4), "w": random_tensor("float32", (6000, 1000))}
COMMIT_FILES = {"native": "native/tensorkeep.json", "m.ckpt": "m.ckpt.index"}
LEDGER = "tensorkeep-run.json"
KEEP_ONE = tk.StepBasedCheckpoints(1, 1)
#: aiohttp remarks on how gcsfs and Azure's client call it.
large_bodies = pytest.mark.filterwarnings("ignore:Sending a large body directly")


def state(step):
    return {"w": np.full(3, step)}


def steps_of(run):
    return [each.step for each in checkpoints_of(run)]


class CloudConformance:
    """Needs the fixtures `root`, an empty bucket, and `proxy`, the gateway that leads to it."""

    def written(self, request):
        """Return the name of the object that a request makes, or ""."""
        raise NotImplementedError

    def writes(self, name):
        return lambda request: self.written(request).endswith(COMMIT_FILES.get(name, name))

    def test_the_service_copies_the_chunks_that_have_not_changed(self, root, proxy):
        def note(request):
            answer = request.forward()
            sizes.append(len(request.body) + len(answer.body))
            return answer

        sizes, frozen = [], np.arange(200_000)
        tk.save(f"{root}/a é#", {"frozen": frozen, "w": np.zeros(3)})
        proxy.reset(note)
        tk.save(f"{root}/b", changed := {"frozen": frozen, "w": np.ones(3)}, base=f"{root}/a é#")
        assert sum(sizes) < frozen.nbytes / 10
        tk.save(f"{root}/a é#", {}, overwrite=True)
        assert_same(tk.load(f"{root}/b"), changed)

    def test_throttling_is_ridden_out(self, root, proxy):
        proxy.reset(first(3, self.written, lambda _: Answer(503)))
        tk.save(f"{root}/m", ARRAYS)
        proxy.reset(first(2, lambda request: "/c." in request.path, lambda _: Answer(500)))
        assert_same(tk.load(f"{root}/m"), ARRAYS)

    @every_commit
    def test_an_answer_that_is_cut_short_is_asked_for_again(self, root, proxy, name):
        def cut(request):
            answer = request.forward()
            answer.is_cut = len(answer.body) > 500_000 and not cuts.append(1) and len(cuts) == 1
            return answer

        tk.save(f"{root}/{name}", ARRAYS)
        cuts = []
        proxy.reset(cut)
        assert_same(tk.load(f"{root}/{name}"), ARRAYS)
        assert len(cuts) == 2

    @every_commit
    @pytest.mark.parametrize("overwrite", [False, True])
    def test_a_commit_whose_answer_is_lost_has_succeeded(self, root, proxy, name, overwrite):
        url = f"{root}/{name}"
        if overwrite:
            tk.save(url, state(1))
        proxy.reset(first(1, self.writes(name), lose_answer))
        tk.save(url, state(2), overwrite=overwrite)
        assert sum(map(self.writes(name), proxy.requests)) > 1
        assert_same(tk.load(url), state(2))
        assert len(files_under(root)) <= 4

    def test_a_large_file_goes_in_parts_and_is_found_after_a_lost_answer(self, root, proxy):
        proxy.reset(first(1, self.writes("m.safetensors"), lose_answer))
        tk.save(f"{root}/m.safetensors", LARGE)
        assert_same(tk.load(f"{root}/m.safetensors"), LARGE)

    @every_commit
    def test_a_rivals_file_is_not_replaced_at_the_last_moment(self, root, proxy, name):
        url = f"{root}/{name}"
        overwriting = name == "m.ckpt"  # A bundle's rival has to get past the claim.
        rival = partial(tk.save, url, state(1), overwrite=overwriting)
        proxy.reset(first(1, self.writes(name), lambda _: rival() and None))
        with pytest.raises(tk.CheckpointExistsError):
            tk.save(url, state(2))
        assert_same(tk.load(url), state(1))

    @pytest.mark.parametrize("size", [1, 20 << 20])
    def test_an_exclusive_create_is_left_to_the_server(self, root, tmp_path, size):
        storage, path = storage_for(f"{root}/file")
        storage.replace_file(path, b"first")
        (tmp_path / "second").write_bytes(bytes(size))
        with pytest.raises(FileExistsError):
            storage._objects.put(storage._key(path), tmp_path / "second", None)
        assert storage.read(path, 100) == b"first"

    @every_commit
    def test_a_commit_that_comes_late_undoes_nothing(self, root, proxy, name):
        url, held = f"{root}/{name}", []
        tk.save(url, state(1))
        proxy.reset(first(1, self.writes(name), lambda request: held.append(request) or CUT))
        for step in (2, 3, 4):
            tk.save(url, state(step), overwrite=True)
        assert held[0].forward().status == 412
        assert_same(tk.load(url), state(4))

    def test_a_slow_old_trainer_cannot_drop_a_new_ones_step(self, root, proxy):
        def overtake(_):
            with tk.CheckpointManager(run, tk.StepBasedCheckpoints(1, 9)) as new:
                new.save(100, state(100))

        for late in range(3):  # Each of the writes of the ledger that a save makes.
            run, seen = f"{root}/run{late}", []
            old = tk.CheckpointManager(run, KEEP_ONE)
            old.save(1, state(1))

            def is_late(request, seen=seen, late=late):
                return self.writes(LEDGER)(request) and not seen.append(1) and len(seen) == late + 1

            proxy.reset(first(1, is_late, overtake))
            with pytest.raises(tk.FailedPreconditionError, match="taken this run over"):
                old.save(2, state(2)), old.save(3, state(3))
            old.close()
            assert steps_of(run)[-1] == 100
            assert_same(tk.load(run), state(100))

    def test_a_killed_saves_data_goes_once_it_is_stale(self, root, monkeypatch):
        url = f"{root}/m"
        killed = begin(url, 1, overwrite=True)
        tk.save(url, state(2))
        assert len(files_under(url)) == 6
        monkeypatch.setattr("tensorkeep.formats.storage.remote.STALE_SECONDS", -60)
        tk.save(url, state(3), overwrite=True)
        assert len(files_under(url)) == 3
        with killed, pytest.raises(tk.StorageError, match="cleared away"):
            killed.commit()
        assert_same(tk.load(url), state(3))

    def test_a_deleted_step_can_be_saved_again(self, root):
        with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
            manager.save(1, state(0))
            manager.delete(1)
            manager.save(1, state(1))
        assert_same(tk.load(f"{root}/run"), state(1))

    @pytest.mark.parametrize("status", [401, 403])
    def test_a_refusal_is_never_a_fresh_start(self, root, proxy, status):
        with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
            manager.save(1, state(1))
        evaluator = tk.CheckpointManager(f"{root}/run")
        assert evaluator.latest_step() == 1
        proxy.reset(lambda _: self.refusal(status))
        for ask in (evaluator.latest_step, partial(tk.latest_checkpoint, f"{root}/run")):
            with pytest.raises(tk.StorageError):
                ask()

    def refusal(self, status):
        return Answer(status)

    def test_a_missing_bucket_is_named(self, root):
        with pytest.raises(tk.StorageError, match=r"no (bucket|container) 'absent'"):
            tk.latest_checkpoint(f"{root.partition(':')[0]}://absent/run")

    def test_an_evaluator_reads_while_a_trainer_saves(self, root):
        def train():
            for step in range(2, 6):
                trainer.save(step, state(step))

        with tk.CheckpointManager(f"{root}/run", tk.StepBasedCheckpoints(1, 5)) as trainer:
            trainer.save(1, state(1))
            thread = threading.Thread(target=train)
            thread.start()
            while thread.is_alive():
                assert len(set(tk.CheckpointManager(f"{root}/run").load()["w"])) == 1
        assert steps_of(f"{root}/run") == [1, 2, 3, 4, 5]
