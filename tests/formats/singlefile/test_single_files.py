"""safetensors, npz and HDF5: what we add to them, what we refuse, and what damage does."""

import itertools
import json
import os
import random
import resource
import struct
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import dtypes
from tests.formats.conformance import tensors_at
from tests.support import (
    DATA,
    assert_same,
    assert_tensors,
    case,
    flip_bit,
    random_tensor,
    run_python,
    snapshot,
)

NAMES = ["m.safetensors", "m.npz", "m.h5"]
TREE = {
    "w": random_tensor("float32", (9, 7)),
    "half": random_tensor("bfloat16", (5,)),
    "words": np.array([b"a", b"bc"], object),
    "binary": np.array([b"\0", b"a\0"], object),
    "run": {"epoch": 3, "betas": (0.9, None)},
}
FLAT = {key: TREE[key] for key in list(TREE)[:4]}
FLAT |= {"run/epoch": 3, "run/betas/0": 0.9, "run/betas/1": None}
METADATA = {"note": "größe", "step": 7}


def safetensors_file(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(shape, low, high, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [low, high]}


@pytest.mark.parametrize("name", NAMES)
class TestWhatWeWrite:
    def test_carries_the_tree_and_the_metadata(self, tmp_path, name):
        tk.save(tmp_path / name, TREE, metadata=METADATA)
        assert_same(tk.load(tmp_path / name), FLAT)
        assert tk.open(tmp_path / name).metadata == METADATA
        assert tk.verify(tmp_path / name).checksummed
        tk.convert(tmp_path / name, tmp_path / "native")
        assert_same(tk.load(tmp_path / "native"), TREE)

    def test_the_first_release_of_the_seal_still_opens(self, name):
        assert_same(tk.load(DATA / "golden-seal-v1" / name), FLAT)
        assert tk.open(DATA / "golden-seal-v1" / name).metadata == METADATA

    def test_a_flipped_value_is_noticed_and_spares_the_rest(self, tmp_path, name, small_blocks):
        path = tmp_path / name
        tk.save(path, TREE)
        flip_bit(path, 8 * path.read_bytes().index(TREE["w"][-1].tobytes()))
        with pytest.raises(tk.CorruptCheckpointError) as caught:
            tk.verify(path)
        assert caught.value.keys == ("w",)
        assert_same(tk.open(path).read("half"), TREE["half"])

    def test_a_replaced_file_is_never_read_with_the_old_index(self, tmp_path, name):
        tk.save(tmp_path / name, {"w": np.arange(9)})
        checkpoint = tk.open(tmp_path / name)
        tk.save(tmp_path / name, {"w": np.ones(9, int)}, overwrite=True)
        with pytest.raises(tk.CorruptCheckpointError, match="after it was opened"):
            checkpoint.read("w")

    def test_a_full_disk_leaves_the_old_file(self, tmp_path, name):
        tk.save(tmp_path / name, TREE)
        before = snapshot(tmp_path)
        script = f"""
import numpy as np, tensorkeep as tk
try:
    tk.save({name!r}, {{"w": np.ones(1 << 16)}}, overwrite=True)
except tk.StorageError:
    print("refused")
"""

        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

        done = run_python("-c", script, cwd=tmp_path, preexec_fn=limit)
        assert (done.returncode, done.stdout) == (0, "refused\n"), done.stderr
        assert snapshot(tmp_path) == before

    @pytest.mark.slow
    def test_a_conversion_holds_no_whole_tensor(self, tmp_path, name, monkeypatch):
        monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 1 << 16)
        monkeypatch.setattr("tensorkeep.formats.singlefile.zips._STEP_BYTES", 1 << 16)
        tk.save(tmp_path / name, TREE | {"w": np.ones((2048, 2048), np.float32)})
        tracemalloc.start()
        try:
            tk.convert(tmp_path / name, tmp_path / f"copy-{name}")
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "key", "dtype"),
    [
        ("m.safetensors", "x", "complex128"),
        ("m.safetensors", "x", "int4"),
        ("m.safetensors", "__metadata__", "int8"),
        ("m.npz", "a\0b", "int8"),
        ("m.npz", "ok.npy", "int8"),
        ("m.h5", "/root", "int8"),
        ("m.h5", "a//b", "int8"),
        ("m.h5", "\udc80", "int8"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, name, key, dtype):
    with pytest.raises(tk.InvalidArgumentError) as caught:
        tk.save(tmp_path / name, {"ok": np.ones(2), key: random_tensor(dtype, (2,))})
    assert caught.value.keys == (key,)
    assert snapshot(tmp_path) == {}


def damaged_copies(data, count):
    chance = random.Random(len(data))
    for _ in range(count):
        copy, at = bytearray(data), chance.randrange(len(data))
        match chance.randrange(5):
            case 0:
                del copy[at:]
            case 1:
                copy[at : at + 4] = chance.choice([b"\xff\xff\xff\x7f", b"9999", bytes(4)])
            case 2:
                del copy[at : at + chance.randrange(1, 9)]
            case _:
                copy[at] ^= 1 << chance.randrange(8)
        yield copy


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz"])
@pytest.mark.slow
def test_damage_to_our_files_never_gives_a_wrong_result(tmp_path, name):
    path = tmp_path / name
    tk.save(path, TREE, metadata=METADATA)
    for data in damaged_copies(path.read_bytes(), 400):
        path.write_bytes(data)
        try:
            loaded, metadata = tk.load(path), tk.open(path).metadata
        except tk.CheckpointError:
            continue
        assert_same((loaded, metadata), (FLAT, METADATA))


@pytest.mark.parametrize(
    "name", ["safetensors-dtypes", "safetensors-sharded", "npz-plain", "npz-compressed"]
)
@pytest.mark.slow
def test_damage_to_other_files_gives_an_error_or_a_result(tmp_path, name):
    sample = case(name).copied_to(tmp_path / "sample")
    good, refused = tk.load(sample.path), 0
    for data in damaged_copies(sample.path.read_bytes(), 300):
        sample.path.write_bytes(data)
        try:
            loaded = tk.load(sample.path)
        except tk.CheckpointError:
            refused += 1
            continue
        if name != "safetensors-dtypes":  # Nothing in that file can tell a flipped value.
            assert_same(loaded, good)
    assert refused > 100


class TestSafetensors:
    @pytest.mark.parametrize(
        ("header", "data", "match"),
        [
            ({"a": entry([2**40], 0, 2**40)}, b"x", "cut short"),
            ({"a": entry([2**40], 0, 1)}, b"x", "cannot be U8"),
            ({"a": entry([-1], 1, 0)}, b"x", "not a shape"),
            ({"a": entry([1], 0, 1), "b": entry([1], 0, 1)}, b"x", "overlap"),
            ({"a": entry([1], 1, 2)}, b"xy", "gap"),
            ({"a": entry([1], 0, 1)}, b"xy", "should have"),
            ({"a": entry([8], 0, 1, "F1")}, b"x", "'a' have dtypes"),
            ({"a": entry([2], 0, 2, "F4")}, b"xy", "cannot be F4"),
            ({"a": entry([3], 0, 1, "F4")}, b"x", "cannot be F4"),
            ({"a": entry([3], 0, 2, "F4")}, b"xy", "cannot be F4"),
            ({"a": entry([4], 0, 4, "F6_E2M3")}, b"wxyz", "cannot be F6_E2M3"),
            ({"a": entry([4], 0, 3, "F6_E3M2")}, b"xy", "cut short"),
            ({"a": entry([2], 0, 1, "F4"), "b": entry([1], 0, 1)}, b"x", "overlap"),
            ({"a": entry([2], 1, 2, "F4")}, b"xy", "gap"),
            ({"__metadata__": {"a": 1}}, b"", "not all text"),
            (b'{"a":{},"a":{}}', b"", "'a' twice"),
            (b'{"a":' + b"[" * 100_000, b"", "header is damaged"),
        ],
    )
    def test_a_header_that_cannot_be_true_is_refused(self, tmp_path, header, data, match):
        with pytest.raises(tk.CheckpointError, match=match):
            tk.open(safetensors_file(tmp_path / "m", header, data))

    def test_4_bit_floats_are_unpacked_and_never_dropped(self, tmp_path):
        header = {"b": entry([1], 0, 1), "a": entry([2, 3], 1, 4, "F4")}
        path = safetensors_file(tmp_path / "m", header, b"\x07\x21\x43\xf7")
        expected = np.array([[0.5, 1, 1.5], [2, 6, -6]], dtypes.numpy_dtype("float4_e2m1fn"))
        tk.convert(path, tmp_path / "native")
        for each in (path, tmp_path / "native"):
            assert_same(tk.load(each)["a"], expected)
        with pytest.raises(tk.CheckpointError, match=r"'a'.*float4_e2m1fn"):
            tk.convert(path, tmp_path / "out.safetensors")

    @pytest.mark.parametrize("code", ["F6_E2M3", "F6_E3M2"])
    def test_6_bit_floats_are_listed_and_refused_by_name(self, tmp_path, code):
        header = {"a": entry([4], 0, 3, code), "b": entry([1], 3, 4)}
        path = safetensors_file(tmp_path / "m", header, b"xyz\x07")
        with tk.open(path) as opened:
            assert opened.read("b").tolist() == [7]
        for action in (tk.load, lambda path: tk.convert(path, tmp_path / "out")):
            with pytest.raises(tk.UnsupportedFormatError, match="'a' has 6-bit floats"):
                action(path)
        assert not (tmp_path / "out").exists()
        tk.convert(path, tmp_path / "out", rules=[tk.Drop("a")])
        assert list(tk.load(tmp_path / "out")) == ["b"]

    def test_a_file_of_another_program_is_not_claimed_to_be_checked(self):
        assert not tk.verify(case("safetensors-dtypes").path).checksummed


class TestShards:
    @pytest.fixture
    def path(self, tmp_path):
        return tmp_path / "model.safetensors"

    def arrays(self, seed, count=3):
        return {f"w{n}": random_tensor("int8", (40,), seed + n) for n in range(count)}

    def test_they_hold_what_one_file_does(self, path, tmp_path):
        tk.save(path, TREE, metadata=METADATA, max_shard_size="0.1KB")
        assert sorted(os.listdir(tmp_path)) == [
            "model-00001-of-00002.safetensors",
            "model-00002-of-00002.safetensors",
            "model.safetensors.index.json",
        ]
        for spelling in (path, tmp_path, f"{path}.index.json"):
            assert_same(tk.load(spelling), FLAT)
            assert tk.open(spelling).metadata == METADATA

    def test_overwriting_leaves_only_the_new_files(self, path, tmp_path):
        for seed, (count, size) in enumerate([(3, 50), (3, 50), (2, 50), (2, None), (3, 50)]):
            tk.save(path, self.arrays(seed, count), max_shard_size=size, overwrite=True)
            assert_same(tk.load(path), self.arrays(seed, count))
            names = [f"model-0000{n + 1}-of-0000{count}.safetensors" for n in range(count)]
            expected = [*names, path.name + ".index.json"] if size else [path.name]
            assert sorted(os.listdir(tmp_path)) == expected
        with pytest.raises(tk.CheckpointExistsError):
            tk.save(path, self.arrays(0))

    @pytest.mark.parametrize("old_size", [50, None])
    @pytest.mark.slow
    def test_a_failure_at_any_step_leaves_the_old_or_the_new(self, path, monkeypatch, old_size):
        calls, fail_at = itertools.count(), None

        def faulty(real):
            def call(*arguments, **options):
                if next(calls) == fail_at:
                    raise OSError(5, "Input/output error")
                return real(*arguments, **options)

            return call

        for name in ("fsync", "replace", "link", "unlink"):
            monkeypatch.setattr(os, name, faulty(getattr(os, name)))
        seen, saves = set(), [self.arrays(0, 2), self.arrays(9, 2)]
        for step in range(40):
            fail_at = None
            tk.save(path, saves[0], max_shard_size=old_size, overwrite=True)
            calls, fail_at = itertools.count(), step
            try:
                tk.save(path, saves[1], max_shard_size=50, overwrite=True)
            except (tk.StorageError, tk.CheckpointWarning):
                is_new = np.array_equal(tk.load(path)["w0"], saves[1]["w0"])
                assert_same(tk.load(path), saves[is_new])
                seen.add(is_new)
        assert seen == {False, True}

    @pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", "*.json"])
    def test_a_mixture_of_two_saves_is_an_error(self, tmp_path, name):
        for seed, folder in enumerate("ab"):
            tk.save(tmp_path / folder / "model.safetensors", self.arrays(seed), max_shard_size=50)
        (file,) = (tmp_path / "a").glob(name)
        file.replace(tmp_path / "b" / file.name)
        with pytest.raises(tk.CorruptCheckpointError, match="mixture of two saves"):
            tk.open(tmp_path / "b")

    @pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/../../x", "..\\x", "memory://x"])
    def test_a_name_may_not_leave_the_folder(self, tmp_path, name):
        index = tmp_path / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {"w": name}}))
        with pytest.raises(tk.UnsupportedFormatError, match="outside its folder"):
            tk.open(index)

    def test_other_formats_take_no_shard_size(self, tmp_path):
        with pytest.raises(tk.InvalidArgumentError, match="for safetensors"):
            tk.save(tmp_path / "m.npz", TREE, max_shard_size=9)


class TestNpz:
    def test_text_becomes_utf8(self, tmp_path):
        np.savez(tmp_path / "m.npz", a=np.array([["é", "bb"], ["", "c"]], ">U2").T, b=b"raw")
        loaded = tk.load(tmp_path / "m.npz")
        assert loaded["a"].tolist() == [["é".encode(), b""], [b"bb", b"c"]]
        assert loaded["b"].item() == b"raw"

    def test_a_shape_that_its_member_cannot_hold_is_refused(self, tmp_path):
        with (
            zipfile.ZipFile(tmp_path / "m.npz", "w") as archive,
            archive.open("w.npy", "w") as file,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
            np.lib.format.write_array_header_1_0(file, header)
        with pytest.raises(tk.CorruptCheckpointError, match="cannot be float32"):
            tk.open(tmp_path / "m.npz")

    def test_numpy_reads_ours(self, tmp_path):
        tk.save(tmp_path / "m.npz", TREE)
        with np.load(tmp_path / "m.npz") as loaded:
            assert loaded.files == ["w", "half", "words"]
            assert_same(loaded["w"], TREE["w"])
            assert loaded["words"].tolist() == [b"a", b"bc"]


class TestHdf5:
    @pytest.mark.parametrize("kind", ["link", "storage", "virtual", "compound"])
    def test_what_lies_outside_or_is_no_array_is_refused(self, tmp_path, kind):
        other = str(tmp_path / "other.h5")
        with h5py.File(other, "w") as file:
            file["w"] = np.ones(4)
        with h5py.File(tmp_path / "m.h5", "w") as file:
            file["alias"] = h5py.SoftLink("/g/x")
            if kind == "link":
                file["g/x"] = h5py.ExternalLink(other, "w")
            elif kind == "storage":
                file.create_dataset("g/x", (4,), "u1", external=[(other, 0, 4)])
            elif kind == "virtual":
                layout = h5py.VirtualLayout((4,), "f8")
                layout[:] = h5py.VirtualSource(other, "w", (4,))
                file.create_virtual_dataset("g/x", layout)
            else:
                file["g/x"] = np.zeros(2, "i4,f4")
        with pytest.raises(tk.UnsupportedFormatError) as caught:
            tk.open(tmp_path / "m.h5")
        assert caught.value.keys == ("g/x",)

    def test_links_within_the_file_and_a_user_block(self, tmp_path):
        with h5py.File(tmp_path / "m.h5", "w", userblock_size=512) as file:
            file["g/w"] = np.arange(4)
            file["g/loop"], file["hard"] = file["g"], file["g/w"]
            file["soft"] = h5py.SoftLink("/g/w")
        assert_same(
            tk.load(tmp_path / "m.h5"), dict.fromkeys(["g/w", "hard", "soft"], np.arange(4))
        )

    def test_a_vast_dataset_with_no_data_is_refused_before_allocating(self, tmp_path):
        with h5py.File(tmp_path / "m.h5", "w") as file:
            file.create_dataset("w", (2**20, 2**20), "f4", chunks=(8, 8))
        with pytest.raises(tk.CorruptCheckpointError, match="0 stored bytes"):
            tk.load(tmp_path / "m.h5")

    def test_fletcher32_is_checked(self, tmp_path):
        path = tmp_path / "m.h5"
        with h5py.File(path, "w") as file:
            file.create_dataset("w", data=TREE["w"], fletcher32=True)
        flip_bit(path, 8 * path.read_bytes().index(TREE["w"].tobytes()))
        with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
            tk.load(path)

    def test_h5py_reads_ours(self, tmp_path):
        arrays = {f"g/{d}": random_tensor(d, (3, 2)) for d in ("bool", "float16", "complex64")}
        tk.save(tmp_path / "m.h5", arrays | {"text": np.array(["é"])})
        with h5py.File(tmp_path / "m.h5") as file:
            assert_same({key: file[key][...] for key in arrays}, arrays)
            assert file["text"].asstr()[0] == "é"

    def test_the_checksum_of_a_keras_archive_is_checked(self, tmp_path):
        sample = case("keras3-zip").copied_to(tmp_path / "sample")
        values = max(tensors_at(sample.path).values(), key=lambda each: len(np.unique(each)))
        flip_bit(sample.path, 8 * sample.path.read_bytes().index(values.tobytes()))
        with pytest.raises(tk.CorruptCheckpointError, match="checksum"):
            tk.load(sample.path)

    @pytest.mark.parametrize(
        ("name", "target", "format"),
        [
            ("keras2-full-model", "m.h5", "keras-h5"),
            ("keras2-weights-nested", "m.h5", "keras-h5"),
            ("keras3-sharded", "m.weights.h5", "keras-weights-h5"),
            ("keras3-zip", "m.weights.h5", "keras-weights-h5"),
        ],
    )
    def test_a_layout_survives_other_formats(self, tmp_path, name, target, format):
        tk.convert(case(name).path, tmp_path / "native")
        tk.convert(tmp_path / "native", tmp_path / "m.safetensors")
        assert tk.convert(tmp_path / "m.safetensors", tmp_path / target).format == format
        assert tk.open(tmp_path / target).format == format
        assert_tensors(tmp_path / target, case(name).expected["tensors"])

    def test_a_file_that_keras_could_not_load_does_not_pass_for_one(self, tmp_path):
        source = case("keras2-full-model").path
        with pytest.raises(tk.InvalidArgumentError, match="--like"):
            tk.convert(source, tmp_path / "m.weights.h5")
        assert tk.convert(source, tmp_path / "m.h5", rules=tk.Drop("*/bias:0")).format == "hdf5"
