"""HDF5: what a file lacks, what it may declare, and the child process that parses it."""

import os
import signal
import struct
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.hdf5 import process
from tensorkeep.formats.singlefile.sources import PinnedFile
from tests.support import assert_same, assert_tensors, case, flip_bit, random_tensor, run_python

W = np.arange(1, 301, dtype=np.int32)
#: In a node of a chunk index of rank 1: where its count of entries lies, and its first entry.
COUNT_AT, ENTRY_AT = 6, 24
#: size, skipped filters, start, 0, address
ENTRY = struct.Struct("<IIQQQ")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.h5"


def chunked(path, **options):
    with h5py.File(path, "w", libver="earliest") as file:
        file.create_dataset("w", data=W, chunks=(100,), **options)
    return path


def by_h5py(path):
    with h5py.File(path) as file:
        return {key: file[key][...] for key in file}


def edit_index(path, at, new):
    data = bytearray(path.read_bytes())
    at += data.index(b"TREE\x01")
    data[at : at + len(new)] = new
    path.write_bytes(data)


def entry(path, number):
    data = path.read_bytes()
    return ENTRY.unpack_from(data, data.index(b"TREE\x01") + ENTRY_AT + number * ENTRY.size)


def assert_named(path, match):
    """The values are h5py's, but they come with a warning and do not count as checked."""
    with pytest.warns(tk.CheckpointWarning, match=match):
        assert_same(tk.load(path), by_h5py(path))
    with pytest.warns(tk.CheckpointWarning, match=match):
        report = tk.verify(path)
    assert not report.checksummed
    assert "'w'" in report.unchecked[0]


class TestWhatIsStored:
    @pytest.mark.parametrize("libver", ["earliest", "latest"])
    @pytest.mark.parametrize("maxshape", [None, (None, 7), (None, None)])
    @pytest.mark.parametrize("compression", [None, "gzip", "lzf"])
    def test_a_whole_index_of_any_kind_gives_no_warning(self, path, libver, maxshape, compression):
        values = random_tensor("float32", (9, 7))
        options = {"maxshape": maxshape, "compression": compression, "fletcher32": True}
        with h5py.File(path, "w", libver=libver) as file:
            file.create_dataset("w", data=values, chunks=(4, 3), shuffle=True, **options)
            file.create_dataset("one", data=values, chunks=(9, 7), **options)
            file.create_dataset("shrunk", data=values, chunks=(2, 2), **options).resize((3, 7))
        assert_same(tk.load(path), by_h5py(path))
        assert tk.verify(path).checksummed

    def test_chunks_that_the_index_lost_are_named(self, path):
        edit_index(chunked(path, fletcher32=True), COUNT_AT, b"\2")
        assert not by_h5py(path)["w"][200:].any()
        assert_named(path, "does not store.*'w'")

    def test_a_chunk_that_a_search_cannot_find_is_named(self, path):
        edit_index(chunked(path, fletcher32=True), ENTRY_AT + ENTRY.size + 8, b"\0")
        assert not np.array_equal(by_h5py(path)["w"], W)
        assert_named(path, "does not store.*'w'")

    @pytest.mark.parametrize("chunks", [None, (100,)])
    def test_values_that_were_never_written_are_named(self, path, chunks):
        with h5py.File(path, "w") as file:
            file.create_dataset("w", (300,), "i4", chunks=chunks, fillvalue=7)
        assert_named(path, "does not store.*'w'")

    def test_an_empty_dataset_lacks_nothing(self, path):
        with h5py.File(path, "w") as file:
            file.create_dataset("plain", (0, 3), "f4")
            file.create_dataset("w", (0, 3), "f4", maxshape=(None, 3))
        assert_same(tk.load(path), by_h5py(path))

    def test_a_chunk_at_the_address_of_another_is_named(self, path):
        address = entry(chunked(path, fletcher32=True), 1)[-1]
        edit_index(path, ENTRY_AT + 24, struct.pack("<Q", address))
        assert_same(by_h5py(path)["w"][:100], W[100:200])
        assert_named(path, "chunks of 'w'.*do not fit")

    def test_a_chunk_that_skips_its_shuffle_is_named(self, path):
        edit_index(chunked(path, shuffle=True, fletcher32=True), ENTRY_AT + 4, b"\1")
        assert not np.array_equal(by_h5py(path)["w"], W)
        assert_named(path, "chunks of 'w'.*do not fit")

    def test_a_shuffle_of_another_width_is_named(self, path):
        chunked(path, shuffle=True, fletcher32=True)
        path.write_bytes(path.read_bytes().replace(b"shuffle\0\4", b"shuffle\0\5"))
        assert not np.array_equal(by_h5py(path)["w"], W)
        assert_named(path, "chunks of 'w'.*do not fit")

    @pytest.mark.parametrize("dtype", ["?", ">f2", "c16", "S5", h5py.string_dtype()], ids=str)
    def test_a_shuffle_of_any_type_gives_no_warning(self, path, dtype):
        with h5py.File(path, "w") as file:
            file.create_dataset("w", data=np.array([b"1", b"2"]).astype(dtype), shuffle=True)
        assert tk.load(path)["w"].tolist() == by_h5py(path)["w"].tolist()

    @pytest.mark.parametrize("userblock_size", [0, 512, 2048])
    @pytest.mark.parametrize("libver", ["earliest", "latest"])
    def test_bytes_after_the_end_are_named_and_a_user_block_is_not(
        self, path, libver, userblock_size
    ):
        with h5py.File(path, "w", libver=libver, userblock_size=userblock_size) as file:
            file["plain"] = W
            file.create_dataset("w", data=W, compression="gzip")
        assert_same(tk.load(path), {"plain": W, "w": W})
        path.write_bytes(path.read_bytes() + b"more")
        with pytest.warns(tk.CheckpointWarning, match="4 bytes after the end"):
            assert_same(tk.load(path), {"plain": W, "w": W})

    @pytest.mark.parametrize(("declared", "added"), [(0, 512), (0, 2048), (512, 512)])
    @pytest.mark.parametrize("libver", ["earliest", "latest"])
    def test_bytes_put_in_front_later_are_named(self, path, libver, declared, added):
        with h5py.File(path, "w", libver=libver, userblock_size=declared) as file:
            file["plain"] = W
            file.create_dataset("w", data=W, compression="gzip")
        path.write_bytes(b"#" * added + path.read_bytes())
        with pytest.warns(tk.CheckpointWarning, match=f"{added:,} bytes before its HDF5 data"):
            assert_same(tk.load(path), {"plain": W, "w": W})

    def test_a_file_that_is_cut_short_is_called_so(self, path):
        path.write_bytes(chunked(path).read_bytes()[:-1])
        with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
            tk.open(path)


@pytest.mark.filterwarnings("ignore:.*does not store")
class TestBounds:
    def test_the_size_is_bounded_for_the_whole_file(self, path):
        with h5py.File(path, "w") as file:
            for number in range(16):
                file.create_dataset(f"w{number}", (16 << 20,), "f4", fillvalue=1)
        with pytest.raises(tk.UnsupportedFormatError, match="bytes of values that are not stored"):
            tk.load(path)
        assert tk.open(path).read("w9", np.s_[5:7]).tolist() == [1, 1]

    def test_the_count_of_chunks_is_bounded(self, path):
        with h5py.File(path, "w") as file:
            file.create_dataset("w", (200_000,), "u1", chunks=(1,))[6] = 9
        with pytest.raises(tk.UnsupportedFormatError, match="chunks that are not stored"):
            tk.load(path)
        assert tk.open(path).read("w", np.s_[5:7]).tolist() == [0, 9]

    def test_links_cannot_multiply_a_dataset_without_bound(self, path, monkeypatch):
        monkeypatch.setattr("tensorkeep.formats.limits.TRUSTED_BYTES", 1 << 20)
        with h5py.File(path, "w") as file:
            file.create_dataset("w", data=np.zeros(1 << 20, "u1"), compression="gzip")
            for number in range(60):
                file[f"link{number}"] = file["w"]
        with pytest.raises(tk.UnsupportedFormatError, match="not stored"):
            tk.load(path)

    def test_many_small_chunks_that_are_stored_still_load(self, path):
        values = random_tensor("uint8", (70, 70))
        with h5py.File(path, "w") as file:
            file.create_dataset("w", data=values, chunks=(1, 1))
        assert_same(tk.load(path), {"w": values})


class TestChecksumsComeFirst:
    def test_a_keras_archive_passes_its_own_before_it_is_parsed(self, tmp_path, monkeypatch):
        sample = case("keras3-zip").copied_to(tmp_path / "sample")
        flip_bit(sample.path, 8 * sample.path.read_bytes().index(b"TREE"))
        monkeypatch.setattr(process, "ask", lambda *_: pytest.fail("it was parsed"))
        with pytest.raises(tk.CorruptCheckpointError, match="checksum"):
            tk.open(sample.path)

    def test_verify_checks_the_other_members_of_a_keras_archive(self, tmp_path):
        sample = case("keras3-zip").copied_to(tmp_path / "sample")
        with zipfile.ZipFile(sample.path, "a") as archive:
            archive.writestr("assets/vocabulary.txt", "aardvark")
        flip_bit(sample.path, 8 * sample.path.read_bytes().index(b"aardvark"))
        assert_tensors(sample.path, sample.expected["tensors"])
        with pytest.raises(tk.CorruptCheckpointError, match="vocabulary"):
            tk.verify(sample.path)

    def test_our_files_have_no_global_heap(self, path):
        tree = {"half": random_tensor("bfloat16", (5,)), "words": np.array([b"a", b"bc"], object)}
        tk.save(path, tree, metadata={"note": "größe"})
        assert b"GCOL" not in path.read_bytes()
        assert_same(tk.load(path), tree)

    @pytest.mark.parametrize("name", ["keras2-full-model", "keras3-zip"])
    def test_nor_do_our_copies_of_keras_files(self, path, name):
        assert b"GCOL" in case(name).path.read_bytes()
        tk.convert(case(name).path, path)
        assert b"GCOL" not in path.read_bytes()
        assert_tensors(path, case(name).expected["tensors"])

    def test_we_never_read_the_heap_that_keras_needs_for_bfloat16(self, path):
        tk.convert(case("keras3-bfloat16").path, path)
        with h5py.File(path) as file:
            assert file["layers/dense/vars/0"].attrs["dtype"] == "bfloat16"
        path.write_bytes(path.read_bytes().replace(b"GCOL", b"LOST"))
        assert_tensors(path, case("keras3-bfloat16").expected["tensors"])


def signal_workers(number):
    for worker in process._running:
        os.kill(worker.process.pid, number)
        worker.process.wait()


def signal_at_reads(monkeypatch, number, times):
    """Signal the worker as it asks for bytes. `times` counts the workers that are to die."""
    real, left = PinnedFile.read_into, [None] * times

    def read_into(*arguments):
        if left:
            left.pop()
            signal_workers(number)
        real(*arguments)

    monkeypatch.setattr(PinnedFile, "read_into", read_into)


class TestWorker:
    @pytest.fixture
    def good(self, tmp_path, monkeypatch):
        monkeypatch.setattr(process, "_IDLE_SECONDS", 600)
        return chunked(tmp_path / "good.h5", compression="gzip")

    def test_the_library_is_not_loaded_in_the_readers_process(self, good):
        script = (
            "import sys, tensorkeep as tk; print(tk.load(sys.argv[1])['w'].sum(), *sys.modules)"
        )
        total, *modules = run_python("-c", script, good).stdout.split()
        assert (int(total), "h5py" in modules) == (W.sum(), False)

    @pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
    def test_a_chunk_that_can_crash_the_library_is_damage(self, path, good):
        edit_index(chunked(path, fletcher32=True), ENTRY_AT, bytes(4))
        with pytest.raises(tk.CorruptCheckpointError) as caught:
            tk.load(path)
        assert caught.value.keys == ("w",)
        assert_same(tk.load(good), {"w": W})

    @pytest.mark.slow
    def test_a_heap_that_can_hang_the_library_is_damage(self, path, good):
        with h5py.File(path, "w") as file:
            file.attrs["note"] = "bfloat16"
        flip_bit(path, 8 * (path.read_bytes().index(b"GCOL") + 24))
        with pytest.raises(tk.CorruptCheckpointError, match="damaged"):
            tk.open(path)
        assert_same(tk.load(good), {"w": W})

    @pytest.mark.parametrize(
        ("number", "error", "match"),
        [
            (signal.SIGSEGV, tk.CorruptCheckpointError, "crashed"),
            (signal.SIGPROF, tk.CorruptCheckpointError, "hung"),
            (signal.SIGKILL, tk.FailedPreconditionError, "from outside"),
        ],
    )
    def test_how_it_died_decides_if_the_file_is_damaged(
        self, good, monkeypatch, number, error, match
    ):
        process.close()
        signal_at_reads(monkeypatch, number, times=1)
        with pytest.raises(error, match=match):
            tk.load(good)
        assert_same(tk.load(good), {"w": W})

    @pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL])
    def test_a_worker_that_was_used_before_is_not_believed(self, good, monkeypatch, number):
        checkpoint = tk.open(good)
        signal_at_reads(monkeypatch, number, times=1)
        assert_same(checkpoint.read("w"), W)

    def test_an_idle_worker_may_be_killed(self, good):
        checkpoint = tk.open(good)
        signal_workers(signal.SIGKILL)
        assert_same(checkpoint.read("w"), W)

    def test_an_idle_worker_ends_by_itself(self, good, monkeypatch):
        monkeypatch.setattr(process, "_IDLE_SECONDS", 0)
        checkpoint = tk.open(good)
        assert [worker.process.wait() for worker in process._running] == [0]
        for _ in range(3):
            assert_same(checkpoint.read("w"), W)

    def test_an_interrupted_read_leaves_no_reply_for_the_next(self, good, monkeypatch):
        def interrupt(*_):
            raise KeyboardInterrupt

        checkpoint = tk.open(good)
        with monkeypatch.context() as patch:
            patch.setattr(PinnedFile, "read_into", interrupt)
            with pytest.raises(KeyboardInterrupt):
                checkpoint.read("w", np.s_[:9])
        assert_same(checkpoint.read("w", np.s_[200:209]), W[200:209])

    def test_one_that_cannot_start_is_no_damage(self, good, tmp_path, monkeypatch):
        process.close()
        monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
        with pytest.raises(tk.FailedPreconditionError, match="could not be started"):
            tk.open(good)

    def test_threads_get_their_own_values(self, tmp_path):
        def load(number):
            return tk.load(tmp_path / f"{number}.h5")["w"]

        for number in range(4):
            with h5py.File(tmp_path / f"{number}.h5", "w") as file:
                file.create_dataset("w", data=W + number, compression="gzip")
        with ThreadPoolExecutor(4) as pool:
            assert_same(list(pool.map(load, [*range(4)] * 5)), [W + n for n in range(4)] * 5)

    def test_a_child_forked_during_a_read_leaves_the_worker_to_its_parent(self, good):
        script = """
import os, sys, threading, tensorkeep as tk
from tensorkeep.formats.hdf5 import process
from tensorkeep.formats.singlefile.sources import PinnedFile

process._IDLE_SECONDS = 600
checkpoint, real = tk.open(sys.argv[1]), PinnedFile.read_into
workers, reading, forked = set(process._running), threading.Event(), threading.Event()

def paused(*arguments):
    PinnedFile.read_into = real
    reading.set()
    forked.wait()
    real(*arguments)

PinnedFile.read_into = paused
thread = threading.Thread(target=lambda: print(checkpoint.read("w").sum()))
thread.start()
reading.wait()
if os.fork() == 0:
    print(checkpoint.read("w").sum())
    sys.exit()
os.wait()
forked.set()
thread.join()
print(process._running == workers)
"""
        done = run_python("-c", script, good)
        assert done.stdout.split() == [str(W.sum()), str(W.sum()), "True"], done.stderr
