import contextlib
import errno
import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
import tensorstore
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.formats import Block, Index, Storage, WriteOptions
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.native import NATIVE
from tensorkeep.formats.native.arrays import ZarrArray, zarr_dtype
from tensorkeep.formats.native.chunks import Chunks
from tests.support import assert_same, flip_bit, random_tensor, run_python, snapshot

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and flock")
every_codec = pytest.mark.parametrize("compression", [None, "zstd", "blosc"])


def manifest_of(path):
    return json.loads((path / "tensorkeep.json").read_text("utf-8"))


def rewrite_manifest(path, change):
    """Change the manifest and seal it again, as docs/format.md describes."""
    document = manifest_of(path)
    del document["format"], document["crc32c"]
    change(document)
    body = json.dumps(document)[1:].encode()
    envelope = b'{"format":"tensorkeep","crc32c":"%08x",' % crc32c(body)
    (path / "tensorkeep.json").write_bytes(envelope + body)


def array_of(path, key):
    manifest = manifest_of(path)
    entry = next(each for each in manifest["tensors"] if each["key"] == key)
    name = entry["packed"][0] if "packed" in entry else entry["pieces"][0]["array"]
    return path / manifest["folder"] / name, entry


def open_with_tensorstore(folder):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    return tensorstore.open(spec).result()


@every_codec
@pytest.mark.usefixtures("small_blocks")
def test_plain_tensorstore_and_zarr_read_every_dtype(tmp_path, compression):
    arrays = {name: random_tensor(name, (13, 11)) for name in dtypes.ITEM_SIZES}
    tk.save(tmp_path, arrays, compression=compression)
    for name, values in arrays.items():
        folder, _ = array_of(tmp_path, name)
        found = open_with_tensorstore(folder).read().result()
        assert (found.dtype.name, found.shape) == (zarr_dtype(name), values.shape)
        assert found.tobytes() == values.tobytes()
        if values.dtype.isbuiltin == 1:
            assert_same(zarr.open_array(folder, mode="r")[...], values)


@every_codec
def test_plain_tensorstore_and_zarr_read_real_sizes_and_packs(tmp_path, compression):
    arrays = {"large": random_tensor("float32", (2309, 1000)), "zeros": np.zeros(100_000)}
    small = {"a": random_tensor("int8", (3,)), "b": random_tensor("float64", (5, 2))}
    tk.save(tmp_path, arrays | small, compression=compression)
    assert_same(tk.load(tmp_path), arrays | small)
    for key, values in (arrays | small).items():
        folder, entry = array_of(tmp_path, key)
        for found in (open_with_tensorstore(folder).read().result(), zarr.open_array(folder)[...]):
            if key in small:
                _, offset, nbytes, _ = entry["packed"]
                assert offset % 64 == 0
                found = found[offset : offset + nbytes].view(values.dtype).reshape(values.shape)
            assert_same(found, values)


@given(
    shape=array_shapes(max_dims=3),
    dtype=st.sampled_from(["uint8", "bool", "complex128"]),
    compression=st.sampled_from([None, "zstd", "blosc"]),
)
def test_tensorstore_and_we_read_each_others_chunks(tmp_path_factory, shape, dtype, compression):
    array = ZarrArray("0", dtype, (2 * shape[0], *shape[1:]), shape, compression)
    folder, values = tmp_path_factory.mktemp("chunks"), random_tensor(dtype, shape)
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/0", "metadata": array.metadata()}
    theirs = tensorstore.open(
        {**spec, "store_data_equal_to_fill_value": True}, create=True
    ).result()
    ours, rest = Chunks(Storage(), str(folder), array), (0,) * (len(shape) - 1)
    theirs[: shape[0]] = values
    out = bytearray(values.nbytes)
    assert ours.read((0, *rest), memoryview(out)) == crc32c(values.tobytes())
    assert out == values.tobytes()
    assert ours.write((1, *rest), memoryview(out))[0] == crc32c(out)
    assert theirs[shape[0] :].read().result().tobytes() == out


@pytest.mark.usefixtures("small_blocks")
def test_reads_any_regular_grid_that_tensorstore_wrote(tmp_path):
    values = random_tensor("int16", (7, 8))
    tk.save(tmp_path, {"w": values})
    folder, _ = array_of(tmp_path, "w")
    shutil.rmtree(folder)
    metadata = ZarrArray("0", "int16", (7, 8), (3, 5), None).metadata()
    spec = {"driver": "zarr3", "kvstore": f"file://{folder}/", "metadata": metadata}
    tensorstore.open(spec, create=True).result().write(values).result()
    sums = [crc32c(file.read_bytes()[:-4]) for file in sorted(folder.glob("c.*"))]
    rewrite_manifest(
        tmp_path, lambda m: m["arrays"]["0"].update(chunk_shape=[3, 5], chunk_crc32c=sums)
    )
    assert_same(tk.load(tmp_path), {"w": values})


def test_blosc_beats_zstd_on_weights_and_alone_needs_version_2(tmp_path):
    weights = (
        np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(dtypes.numpy_dtype("bfloat16"))
    )
    found = {}
    for compression in (None, "zstd", "blosc"):
        tk.save(path := tmp_path / str(compression), weights, compression=compression)
        size = sum(file.stat().st_size for file in path.glob("*/*/c.*"))
        found[compression] = manifest_of(path)["version"], round(size / weights.nbytes, 1)
    assert found == {None: (1, 1.0), "zstd": (1, 0.8), "blosc": (2, 0.7)}


@given(at=st.integers(0, 60), byte=st.integers(1, 255), length=st.sampled_from([None, 5, 17, 40]))
def test_a_forged_blosc_chunk_is_damage_or_harmless(tmp_path, at, byte, length):
    tk.save(tmp_path, values := np.arange(1 << 16), compression="blosc", overwrite=True)
    chunk = next(tmp_path.glob("*/*/c.0"))
    data = bytearray(chunk.read_bytes()[:-4])
    data[at] ^= byte
    chunk.write_bytes(data[:length] + crc32c(data[:length]).to_bytes(4, "little"))
    with contextlib.suppress(tk.CorruptCheckpointError):
        assert_same(tk.load(tmp_path), values)


def test_a_sync_that_fails_while_others_are_still_written_fails_the_save(tmp_path, monkeypatch):
    def fsync(descriptor):  # As in Linux, the failure is reported only once.
        if os.fstat(descriptor).st_size > 1 << 20 and not failures:
            failures.append(descriptor)
            raise OSError(errno.EIO, "Input/output error")

    failures, threads = [], threading.active_count()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(tk.StorageError, match="could not sync"):
        tk.save(tmp_path / "a", [np.zeros(1 << 18) for _ in range(4)])
    assert (os.listdir(tmp_path), threading.active_count()) == ([], threads)


def test_small_tensors_share_a_few_files(tmp_path):
    arrays = {str(n): np.full(1024, n, np.float32) for n in range(2000)}
    tk.save(tmp_path, arrays)
    assert len(snapshot(tmp_path)) < 20
    assert_same(tk.load(tmp_path), arrays)


def test_compression_makes_repetitive_data_small(tmp_path):
    tk.save(tmp_path, {"w": np.ones(1 << 18)}, compression="zstd")
    assert sum(len(data or b"") for data in snapshot(tmp_path).values()) < 5000
    with pytest.raises(tk.InvalidArgumentError, match="zstd"):
        tk.save(tmp_path / "other", {}, compression="gzip")


@every_codec
@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("harm", ["remove", "swap", "flip", "cut"])
def test_a_bad_chunk_is_named_with_its_tensor_and_spares_the_others(tmp_path, compression, harm):
    values = random_tensor("float32", (8, 12))
    tk.save(tmp_path, {"w": values}, compression=compression)
    chunk = array_of(tmp_path, "w")[0] / "c.1.0"
    match harm:
        case "remove":
            chunk.unlink()
        case "swap":
            shutil.copyfile(chunk.with_name("c.2.0"), chunk)
        case "flip":
            flip_bit(chunk, 200)
        case "cut":
            chunk.write_bytes(chunk.read_bytes()[:50])
    with pytest.raises(tk.CorruptCheckpointError, match=r"c\.1\.0.*'w'") as caught:
        tk.load(tmp_path)
    assert (caught.value.path, caught.value.key) == (str(chunk), "w")
    assert_same(tk.open(tmp_path).read("w", np.s_[4:]), values[4:])


def test_damage_in_a_pack_names_the_very_tensor_and_spares_its_neighbours(tmp_path):
    tk.save(tmp_path, {"a": np.arange(3), "b": np.arange(4), "c": np.arange(5)})
    folder, entry = array_of(tmp_path, "b")
    flip_bit(folder / "c.0", 8 * entry["packed"][1])
    for read in (tk.load, tk.verify, lambda path: tk.open(path).read("b")):
        with pytest.raises(tk.CorruptCheckpointError) as caught:
            read(tmp_path)
        assert caught.value.keys == ("b",)
    assert_same(tk.open(tmp_path).read("c"), np.arange(5))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.update(folder="../elsewhere"),
        lambda m: m["arrays"].update({"../x": m["arrays"]["0"]}),
        lambda m: m["arrays"]["0"].update(shape=[2**40], chunk_shape=[2**40], chunk_crc32c=[0]),
        lambda m: m["arrays"]["0"]["chunk_crc32c"].pop(),
        lambda m: m["tensors"][0].update(shape=[31]),
        lambda m: m["tensors"][0].update(dtype="float64"),
        lambda m: m["tensors"][0]["pieces"].append(m["tensors"][0]["pieces"][0]),
        lambda m: m["tensors"][1].update(shape=[2**40]),
        lambda m: m["tensors"].append(m["tensors"][0]),
        lambda m: m.update(tree={"tensor": "absent"}),
        lambda m: m.update(tree={"eval": "1"}),
        lambda m: m.update(metadata=[1]),
        lambda m: m.pop("origin"),
    ],
)
def test_a_sealed_manifest_that_cannot_be_true_is_refused(tmp_path, change):
    tk.save(tmp_path, {"w": np.arange(30), "s": np.array([b"x"], object)})
    rewrite_manifest(tmp_path, change)
    with pytest.raises(tk.CorruptCheckpointError, match="manifest is invalid"):
        tk.open(tmp_path)


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    tk.save(tmp_path, {})
    rewrite_manifest(tmp_path, lambda m: m.update(version=3))
    with pytest.raises(tk.UnsupportedFormatError, match=r"version 3.*Upgrade"):
        tk.open(tmp_path)


def test_overwrite_spares_whatever_else_is_in_the_directory(tmp_path):
    tk.save(tmp_path, {"w": np.arange(3)})
    inner = array_of(tmp_path, "w")[0]
    (tmp_path / "data-2024").mkdir()
    mine = [tmp_path / "notes.txt", tmp_path / "data-2024" / "c.0", inner / "notes.txt"]
    for file in mine:
        file.write_text("mine")
    tk.save(tmp_path, {"w": np.arange(4)}, overwrite=True)
    assert [file.read_text() for file in mine] == ["mine"] * 3
    assert os.listdir(inner) == ["notes.txt"]


@pytest.mark.parametrize("name", ["thesis.tex", "tensorkeep.json"])
@pytest.mark.parametrize("is_file", [False, True])
def test_overwrite_refuses_what_is_not_a_checkpoint(tmp_path, name, is_file):
    (tmp_path / name).write_text("{}")
    with pytest.raises(tk.CheckpointExistsError):
        tk.save(tmp_path / name if is_file else tmp_path, {}, format="native", overwrite=True)
    assert list(snapshot(tmp_path).values()) == [b"{}"]


def test_a_damaged_checkpoint_can_be_overwritten(tmp_path):
    tk.save(tmp_path, 1)
    (tmp_path / "tensorkeep.json").write_bytes(b"")
    tk.save(tmp_path, 2, overwrite=True)
    assert tk.load(tmp_path) == 2


@posix_only
def test_everything_is_synced_before_the_commit_and_deleted_after_it(tmp_path, monkeypatch):
    path, events = tmp_path / "a" / "b", []

    def record(name, identify):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (events.append((name, identify(a[0]))), real(*a)))

    record("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    for name in ("link", "replace", "unlink"):
        record(name, lambda path: None)
    for commit, parents in (("link", [path.parent, tmp_path]), ("replace", [])):
        events.clear()
        tk.save(path, {"w": np.zeros(1 << 16), "b": np.zeros(2)}, overwrite=commit == "replace")
        at = events.index((commit, None))
        needed = {("fsync", each.stat().st_ino) for each in (*path.rglob("*"), path, *parents)}
        assert needed == set(events[:at])
        assert ("fsync", path.stat().st_ino) in events[at:]
    assert events[at + 1 : at + 3] == [("fsync", path.stat().st_ino), ("unlink", None)]


@posix_only
@pytest.mark.parametrize("moment", ["fsync", "replace", "unlink"])
def test_a_killed_save_leaves_a_whole_checkpoint_and_is_swept_by_the_next(tmp_path, moment):
    tk.save(tmp_path, {"w": np.zeros(3)})
    script = f"""
import os, numpy, tensorkeep as tk
os.{moment} = lambda *_: os.kill(os.getpid(), 9)
tk.save({str(tmp_path)!r}, {{"w": numpy.ones(3)}}, overwrite=True)
"""
    assert run_python("-c", script).returncode == -signal.SIGKILL
    assert_same(tk.load(tmp_path), {"w": np.ones(3) if moment == "unlink" else np.zeros(3)})
    tk.save(tmp_path, {}, overwrite=True)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_save_in_progress_survives_another_that_finishes_first(tmp_path, overwrite):
    index, options = Index({"w": tk.TensorInfo("int8", ())}), WriteOptions(overwrite=overwrite)
    with NATIVE.create(Storage(), str(tmp_path), index, options) as slow:
        slow.write([Block("w", tk.Region.whole(()), np.array(1, np.int8))])
        tk.save(tmp_path, {"w": 2})
        if overwrite:
            slow.commit()
        else:
            with pytest.raises(tk.CheckpointExistsError):
                slow.commit()
    assert tk.load(tmp_path) == {"w": 1 if overwrite else 2}
    assert len(os.listdir(tmp_path)) == 2


def test_racing_writers_leave_one_whole_checkpoint(tmp_path):
    def keep_saving(n):
        for _ in range(10):
            tk.save(tmp_path, [np.full(40_000, n), np.full(2, n)], overwrite=True)

    threads = [threading.Thread(target=keep_saving, args=(n,)) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(np.unique(np.concatenate(tk.load(tmp_path)))) == 1


def test_a_reader_that_was_overtaken_by_an_overwrite_is_told_so(tmp_path):
    tk.save(tmp_path, {"w": np.zeros(3)})
    with tk.open(tmp_path) as checkpoint:
        tk.save(tmp_path, {"w": np.ones(3)}, overwrite=True)
        with pytest.raises(tk.CorruptCheckpointError, match="replaced after it was opened"):
            checkpoint.read("w")


@posix_only
def test_a_forked_child_loads_plain_and_compressed_data(tmp_path):
    script = """
import os, numpy, tensorkeep as tk
tk.save("plain", numpy.ones(1 << 21))
tk.save("packed", numpy.ones(3), compression="zstd")
tk.save("shuffled", numpy.ones(1 << 19), compression="blosc")
if os.fork() == 0:
    print(*(tk.load(name).sum() for name in ("plain", "packed", "shuffled")), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python("-c", script, cwd=tmp_path).stdout.split() == ["2097152.0", "3.0", "524288.0"]


def test_data_that_lost_its_manifest_is_kept_unless_overwritten(tmp_path):
    tk.save(tmp_path, np.ones(2))
    (tmp_path / "tensorkeep.json").unlink()
    with pytest.raises(tk.CheckpointExistsError, match="missing"):
        tk.save(tmp_path, 1)
    tk.save(tmp_path, 1, overwrite=True)
    assert len(os.listdir(tmp_path)) == 2


@posix_only
def test_a_killed_first_save_does_not_block_the_next(tmp_path):
    script = "import os, tensorkeep as tk; os.fsync = lambda _: os._exit(9); tk.save('.', 1)"
    assert run_python("-c", script, cwd=tmp_path).returncode == 9
    tk.save(tmp_path, 2)
    assert (tk.load(tmp_path), len(os.listdir(tmp_path))) == (2, 2)


@posix_only
@pytest.mark.parametrize("name", ["a\\b", "caf\udce9"])
def test_compressed_data_takes_a_path_that_tensorstore_would_misread(tmp_path, name):
    tk.save(tmp_path / name, np.ones(3), compression="zstd")
    assert_same(tk.load(tmp_path / name), np.ones(3))
