"""What every remote storage that can be written must do, beyond the suites of the formats."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Block, Index, WriteOptions
from tensorkeep.formats.registry import format_for_target
from tensorkeep.formats.storage import storage_for
from tests.support import assert_same, flip_bit, random_tensor

every_commit = pytest.mark.parametrize("name", ["native", "m.ckpt", "m.safetensors"])
unguaranteed = pytest.mark.filterwarnings("ignore:.*not known to have all that a commit needs")


def begin(url, value, *, overwrite):
    """Return a writer that has only to commit."""
    storage, path = storage_for(url)
    index, options = Index({"w": tk.TensorInfo("int8", ())}), WriteOptions(overwrite=overwrite)
    writer = format_for_target(path).create(storage, path, index, options)
    writer.write([Block("w", tk.Region.whole(()), np.array(value, np.int8))])
    return writer


def files_under(url):
    storage, path = storage_for(url)
    if storage.kind(path) == "file":
        return [path]
    return [file for name in storage.names(path) for file in files_under(f"{path}/{name}")]


class StoreConformance:
    """Needs a fixture `root`: the URL of an empty place that takes no options."""

    @every_commit
    @pytest.mark.parametrize("overwrite", [False, True])
    def test_a_save_in_progress_survives_another_that_finishes_first(self, root, name, overwrite):
        url = f"{root}/{name}"
        with begin(url, 1, overwrite=overwrite) as slow:
            for _ in range(2):
                tk.save(url, {"w": np.array(2, np.int8)}, overwrite=True)
            if overwrite:
                slow.commit()
            else:
                with pytest.raises(tk.CheckpointExistsError):
                    slow.commit()
        assert tk.load(url) == {"w": 1 if overwrite else 2}

    @pytest.mark.parametrize(("name", "last"), [("native", "publish"), ("m.ckpt", "take")])
    def test_data_that_awaits_its_commit_is_not_swept(self, root, name, last, monkeypatch):
        url = f"{root}/{name}"
        tk.save(url, {"w": np.array(0, np.int8)})
        with begin(url, 1, overwrite=True) as slow:
            real = getattr(slow._storage, last)

            def overtaken(staged, path, **how):
                for _ in range(3 if path.endswith((".json", ".index")) else 0):
                    tk.save(url, {"w": np.array(2, np.int8)}, overwrite=True)
                real(staged, path, **how)

            monkeypatch.setattr(slow._storage, last, overtaken)
            slow.commit()
        assert tk.load(url) == {"w": 1}

    @every_commit
    def test_racing_writers_leave_one_whole_checkpoint(self, root, name):
        def keep_saving(n):
            for _ in range(4):
                arrays = {"a": np.full(40_000, n), "b": np.full(2, n)}
                with suppress(() if is_promised else tk.StorageError):
                    tk.save(url, arrays, overwrite=True)
                    saved.append(n)

        url, saved = f"{root}/{name}", []
        # With no compare-and-swap, bundles may delete each other's data, but never give a mixture.
        is_promised = name != "m.ckpt" or storage_for(url)[0]._objects.guarantees.compare_and_swap
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(keep_saving, range(3)))
        assert saved
        with suppress(() if is_promised else tk.CorruptCheckpointError):
            assert len(np.unique(np.concatenate(list(tk.load(url).values())))) == 1

    @every_commit
    def test_a_reader_that_was_overtaken_never_gives_the_new_values(self, root, name):
        url = f"{root}/{name}"
        tk.save(url, {"w": np.zeros(100_000)})
        with tk.open(url) as checkpoint:
            for _ in range(2):
                tk.save(url, {"w": np.ones(100_000)}, overwrite=True)
            with pytest.raises(tk.CorruptCheckpointError):
                checkpoint.read("w", np.s_[70_000:70_010])

    @pytest.mark.parametrize("compression", [None, "zstd"])
    def test_native_files_are_those_of_a_disk(self, root, tmp_path, compression):
        arrays = {"w": random_tensor("float32", (701, 100)), "b": np.arange(3)}
        tk.save(f"{root}/m", arrays, compression=compression)
        storage, _ = storage_for(root)
        for file in files_under(root):
            copy = tmp_path / file.removeprefix(f"{root}/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(storage.read(file, 1 << 30))
        assert_same(tk.load(tmp_path / "m"), arrays)

    @pytest.mark.parametrize("name", ["a b/é+#%41.ckpt", "x[1]*/m", "a//m.ckpt", "d/m/"])
    def test_odd_paths_are_taken_literally(self, root, name):
        for value in range(3):
            tk.save(f"{root}/{name}", {"w": np.array(value)}, overwrite=True)
            assert tk.load(f"{root}/{name}") == {"w": value}

    @pytest.mark.filterwarnings("ignore:.*was written in full")
    def test_a_base_that_came_from_a_disk_is_compared_by_its_bytes(self, root, tmp_path):
        tk.save(tmp_path, arrays := {"a": np.arange(40_000), "b": np.ones(40_000)})
        flip_bit(next(tmp_path.glob("*/0/c.0")), 9)
        storage, _ = storage_for(root)
        for file in filter(Path.is_file, tmp_path.rglob("*")):
            storage.replace_file(
                f"{root}/a/{file.relative_to(tmp_path).as_posix()}", file.read_bytes()
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*could not be read back")
            tk.save(f"{root}/b", arrays, base=f"{root}/a")
        assert_same(tk.load(f"{root}/b"), arrays)

    def test_a_run_keeps_its_latest_checkpoints(self, root):
        with tk.Session() as session:
            variable = tk.Variable(np.zeros(2), name="w")
            saver = tk.Saver(max_to_keep=2)
            for step in range(3):
                variable.assign(np.full(2, step, float))
                saver.save(session, f"{root}/run/model.ckpt", global_step=step)
        assert tk.latest_checkpoint(f"{root}/run") == f"{root}/run/model.ckpt-2"
        assert_same(tk.load(f"{root}/run"), {"w": np.full(2, 2.0)})
        assert len(files_under(root)) == 5

    def test_nothing_there_is_told_apart(self, root):
        assert tk.latest_checkpoint(f"{root}/run") is None
        with pytest.raises(tk.CheckpointNotFoundError):
            tk.open(f"{root}/run")
