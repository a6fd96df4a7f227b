"""DCP folders, without torch: a real one with torch's answers, and built ones for the edges."""

import itertools
import shutil
import zlib

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.singlefile.sources import PinnedFile
from tests.formats.conformance import ForeignReader
from tests.formats.pytorch.test_torch import call, dumped, mapping, tensor, zip_file
from tests.support import assert_same, assert_tensors, case, flip_bit
from tests.tools.commands import cli

MODULE = "torch.distributed.checkpoint"
#: Every built chunk holds 0 to 5.
CHUNK = np.arange(6, dtype="f4").reshape(2, 3)
GRID = [(0, 0), (0, 3), (2, 0), (2, 3)]


class TestDcpReader(ForeignReader):
    format = "torch-dcp"


@pytest.fixture
def folder(tmp_path):
    return case("dcp-mesh").copied_to(tmp_path / "sample").path


def instance(name, **fields):
    return call(f"{MODULE}.{name}") + mapping(*fields.items()) + b"b"


def built(folder, starts=GRID, shape=(4, 6), *, sides=None, data=None, path=("w",), **changes):
    """Write one tensor, "w", with a file for each chunk. `changes` go to each `_StorageInfo`."""
    data, chunks, places = data or zip_file(tensor(0, (2, 3), (3, 1))), b"", b""
    for rank, (start, side) in enumerate(zip(starts, sides or [(2, 3)] * len(starts), strict=True)):
        (folder / f"__{rank}_0.distcp").write_bytes(data)
        start, side = (call("torch.Size", dumped(each)) for each in (start, side))
        chunks += instance("metadata.ChunkStorageMetadata", offsets=start, sizes=side)
        place = {"relative_path": f"__{rank}_0.distcp", "offset": 0, "length": len(data)} | changes
        places += instance("metadata.MetadataIndex", fqn=dumped("w"), offset=start)
        places += instance("filesystem._StorageInfo", **{k: dumped(v) for k, v in place.items()})
    entry = instance(
        "metadata.TensorStorageMetadata",
        properties=call(f"{MODULE}.metadata.TensorProperties") + b"(ctorch\nfloat32\ntb",
        size=call("torch.Size", dumped(shape)),
        chunks=b"(%bl" % chunks,
    )
    root = instance(
        "metadata.Metadata",
        state_dict_metadata=mapping(("w", entry)),
        planner_data=dumped(path and {"w": path}),
        storage_data=b"}(%bu" % places,
    )
    (folder / ".metadata").write_bytes(b"\x80\x02%b." % root)
    return folder


def test_the_folder_and_each_of_its_files_mean_the_checkpoint(folder, monkeypatch):
    for path in (f"{folder}/", *folder.iterdir()):
        assert tk.open(path).path == str(folder)
    monkeypatch.chdir(folder)
    assert_tensors(".metadata", case("dcp-mesh").expected["tensors"])


def test_gives_the_nested_tree_and_keeps_it_in_native(folder, tmp_path):
    loaded = tk.load(folder)
    assert_same(loaded["steps"], [np.array(7), {"rate": 0.5}])
    assert_same(loaded["pair"], (np.arange(3, dtype="i2"), "text"))
    tk.convert(folder, tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), loaded)
    assert tk.verify(folder).checksummed


def test_a_save_without_metadata_has_not_finished(folder):
    (folder / ".metadata").rename(folder / ".metadata.tmp")
    for path in (folder, folder / "__0_0.distcp"):
        with pytest.raises(tk.CorruptCheckpointError, match=r"\.metadata.*has not finished"):
            tk.open(path)


def test_another_programs_metadata_is_passed_over(tmp_path):
    (tmp_path / ".metadata").write_text("revision: 3")
    tk.save(tmp_path / "m.npz", {"w": CHUNK})
    assert tk.open(tmp_path).format == "npz"


@pytest.mark.parametrize("harm", ["missing", "cut short"])
def test_a_lost_data_file_is_an_error_on_opening_that_names_its_keys(folder, harm):
    file = folder / "__2_0.distcp"
    file.unlink() if harm == "missing" else file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(tk.CorruptCheckpointError, match=harm) as caught:
        tk.open(folder)
    assert caught.value.path == str(file)
    assert "model/grid.weight" in caught.value.keys


def test_a_region_reads_only_the_chunks_that_it_meets(tmp_path):
    file = built(tmp_path) / "__3_0.distcp"
    flip_bit(file, 8 * file.read_bytes().index(CHUNK.tobytes()))
    with tk.open(tmp_path) as checkpoint:
        assert_same(checkpoint.read("w", np.s_[1:4, 1:3]), np.tile(CHUNK, (2, 2))[1:4, 1:3])
        with pytest.raises(tk.CorruptCheckpointError, match="checksum") as caught:
            checkpoint.read("w", np.s_[3, 5])
    assert (caught.value.path, list(caught.value.keys)) == (str(file), ["w"])


@pytest.mark.parametrize("strides", [(3, 1), (1, 2)])
def test_streaming_opens_and_checksums_each_chunk_once(tmp_path, monkeypatch, strides):
    built(tmp_path, data=zip_file(tensor(0, (2, 3), strides)))
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 8)
    reader, checked, crc32 = open_reader(tmp_path), [], zlib.crc32
    assert reader.is_sequential("w") == (strides == (1, 2))
    whole, slabs = reader.read("w"), tk.Region.whole((4, 6)).slabs(4)
    monkeypatch.setattr(zlib, "crc32", lambda data, at: checked.append(data) or crc32(data, at))
    for slab, values in zip(slabs, reader.stream("w", slabs), strict=True):
        assert_same(values, slab.view(whole))
    assert sum(len(data) for data in checked if len(data) <= CHUNK.nbytes) == whole.nbytes
    assert not reader._cache._open


def test_a_small_item_takes_one_read(tmp_path, monkeypatch):
    data = zip_file(tensor(0, (2, 3), (3, 1)))
    built(tmp_path, data=data)
    reads, read_into = [], PinnedFile.read_into

    def counted(file, offset, out):
        if file.storage is reader.location.storage:
            reads.append(len(out))
        read_into(file, offset, out)

    reader = open_reader(tmp_path)
    monkeypatch.setattr(PinnedFile, "read_into", counted)
    reader.read("w")
    assert reads == [len(data)] * 4


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"starts": GRID[:3]}, "leave out 6 elements"),
        ({"starts": []}, "leave out 24 elements"),
        ({"starts": [*GRID[:3], (2, 2)]}, "overlap"),
        ({"starts": [*GRID[:3], (0, 0)]}, "overlap"),
        ({"starts": [*GRID[:3], (3, 3)]}, "outside the shape"),
        ({"starts": [(0,)], "shape": (2, 3)}, "outside the shape"),
        ({"starts": [(0, 0)], "shape": (9**9, 9), "sides": [(9**9, 9)]}, "cannot hold"),
        ({"relative_path": "__0_0.distcp"}, "two items one place"),
        ({"data": zip_file(tensor(0, (3, 2), (2, 1)))}, r"shape \(3, 2\) where"),
        ({"data": 2 * zip_file(tensor(0, (2, 3), (3, 1)))}, "more than its tensor"),
    ],
)
def test_chunks_that_are_not_what_the_metadata_says_are_damage(tmp_path, options, problem):
    with pytest.raises(tk.CorruptCheckpointError, match=problem) as caught:
        tk.load(built(tmp_path, **options))
    assert list(caught.value.keys) == ["w"]


def test_chunks_need_not_form_a_grid(tmp_path):
    built(tmp_path, [(0, 0), (3, 0), (0, 2), (2, 2)], (4, 5), sides=[(3, 2), (1, 2), *[(2, 3)] * 2])
    assert_same(tk.open(tmp_path).read("w", np.s_[:, 2:]), np.tile(CHUNK, (2, 1)))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"relative_path": "../__0_0.distcp"}, "outside its folder"),
        ({"relative_path": "/__0_0.distcp"}, "outside its folder"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "stream.zstd/1"),
        ({"data": zip_file(mapping(("inner", tensor())))}, "not a plain tensor"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, options, problem):
    with pytest.raises(tk.UnsupportedFormatError, match=problem):
        tk.load(built(tmp_path, **options))


def test_a_name_without_a_path_is_a_key(tmp_path):
    assert_same(tk.load(built(tmp_path, path=None)), {"w": np.tile(CHUNK, (2, 2))})


def test_a_path_whose_name_is_damaged_is_an_error(tmp_path):
    file = built(tmp_path) / ".metadata"
    file.write_bytes(
        file.read_bytes().replace(dumped({"w": ("w",)}), dumped({"v": ("model", "w")}))
    )
    with pytest.raises(tk.CorruptCheckpointError, match="path for 'v'"):
        tk.open(tmp_path)


def test_a_gap_in_a_list_is_none_unless_it_is_vast(tmp_path):
    assert tk.load(built(tmp_path, path=("w", 1)))["w"][0] is None
    with pytest.raises(tk.CorruptCheckpointError, match="impossible index"):
        tk.open(built(tmp_path, path=("w", 1 << 40)))


def test_the_metadata_of_many_ranks_is_not_held_to_a_torch_files_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.pytorch.pickles.MAX_STEPS", 2000)
    monkeypatch.setattr("tensorkeep.formats.pytorch.pickles._FREE_STEPS", 2000)
    monkeypatch.delattr("tensorkeep.formats.dcp.metadata.find_overlap")
    starts = list(itertools.product(range(0, 32, 2), range(0, 48, 3)))
    assert_same(tk.load(built(tmp_path, starts, (32, 48)))["w"], np.tile(CHUNK, (16, 16)))


def test_bytes_after_the_last_item_are_named(folder):
    with open(folder / "__1_0.distcp", "ab") as file:
        file.write(b"more")
    with pytest.warns(tk.CheckpointWarning, match="4 bytes after its last item"):
        tk.open(folder)


def test_a_save_over_an_open_checkpoint_is_noticed(tmp_path):
    with tk.open(built(tmp_path)) as checkpoint:
        built(tmp_path, data=zip_file(tensor(0, (2, 3), (1, 2)) + b"N0"))
        with pytest.raises(tk.CorruptCheckpointError, match="replaced"):
            checkpoint.read("w")


def test_the_save_id_survives_a_copy(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert open_reader(folder).save_version == open_reader(tmp_path / "copy").save_version


def test_a_folder_of_steps_is_verified_step_by_step(folder, tmp_path):
    run = tmp_path / "run"
    for step in ("step-1", "step-2"):
        shutil.copytree(folder, run / step)
    listed = cli("verify", "--all", run).output
    assert listed.count("step-") == 2
    assert "distcp" not in listed
    (run / "step-2/.metadata").unlink()
    assert "has not finished" in " ".join(cli("verify", "--all", run, status=1).output.split())
