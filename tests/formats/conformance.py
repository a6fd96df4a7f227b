"""What every format must do. A format's tests subclass these and set `format`."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.formats import Block, Index, Storage, WriteOptions
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.registry import get_format
from tests.support import (
    DATA,
    Case,
    assert_same,
    assert_tensors,
    case,
    flip_bit,
    random_tensor,
    snapshot,
)

#: The sample hdf5-gzip-big-endian has a dataset that was written only in part.
partly_written = pytest.mark.filterwarnings("ignore:.*values of 'packed/sparse', so")


def tensors_at(path):
    with tk.open(path) as checkpoint:
        return {key: checkpoint.read(key) for key in checkpoint.tensors}


@partly_written
@pytest.mark.usefixtures("small_blocks")
class ReaderConformance:
    """Needs a fixture `sample`: a `Case` that may be damaged, with answers from a framework."""

    format: str

    def test_is_detected_and_gives_the_right_values(self, sample):
        assert tk.open(sample.path).format == self.format
        assert_tensors(sample.path, sample.expected["tensors"])
        assert tk.verify(sample.path).tensor_count == len(sample.expected["tensors"])

    def test_takes_bytes_and_survives_a_change_of_directory(self, sample, monkeypatch):
        monkeypatch.chdir(sample.folder)
        checkpoint = tk.open(os.fsencode(sample.expected["open"]))
        monkeypatch.chdir(os.sep)
        assert_same(
            {key: checkpoint.read(key) for key in checkpoint.tensors}, tensors_at(sample.path)
        )

    @given(data=st.data())
    @pytest.mark.slow
    def test_a_region_is_what_numpy_would_give(self, sample, data):
        with tk.open(sample.path) as checkpoint:
            key = data.draw(st.sampled_from(list(checkpoint.tensors)))
            whole = checkpoint.read(key)
            index = data.draw(basic_indices(whole.shape))
            part = checkpoint.read(key, index)
        assert part.shape == np.empty(whole.shape)[index].shape
        expected = np.empty(part.shape, whole.dtype)
        expected[...] = whole[index]
        assert_same(part, expected)

    def test_streams_and_strided_destinations_agree_with_whole_reads(self, sample):
        with closing(open_reader(sample.path)) as reader:
            for key, info in reader.tensors.items():
                whole = reader.read(key)
                slabs = tk.Region.whole(info.shape).slabs(info.itemsize)
                for slab, values in zip(slabs, reader.stream(key, slabs), strict=True):
                    assert_same(values, slab.view(whole))
                out = np.empty((*info.shape, 2), info.numpy_dtype)[..., 0]
                assert reader.read(key, out=out) is out
                assert_same(out, whole)

    @pytest.mark.slow
    def test_reads_from_several_threads(self, sample):
        expected = tensors_at(sample.path)
        with tk.open(sample.path) as checkpoint, ThreadPoolExecutor(4) as pool:
            keys = list(checkpoint.tensors) * 3
            assert_same(list(pool.map(checkpoint.read, keys)), [expected[key] for key in keys])

    def test_wrong_requests_are_refused(self, sample):
        with closing(open_reader(sample.path)) as reader:
            key, info = next(iter(reader.tensors.items()))
            with pytest.raises(tk.MissingKeyError, match="absent"):
                reader.read("absent")
            with pytest.raises(tk.InvalidArgumentError, match="outside"):
                reader.read(key, tk.Region.whole((*info.shape, 1)))
            with pytest.raises(tk.InvalidArgumentError, match="out must be"):
                reader.read(key, out=np.empty((*info.shape, 1), info.numpy_dtype))


class ForeignReader(ReaderConformance):
    """Over every sample of the format in tests/data."""

    def __init_subclass__(cls):
        cases = (Case(path.parent) for path in sorted(DATA.glob("*/expected.json")))
        names = [each.folder.name for each in cases if each.expected["format"] == cls.format]
        assert names

        @pytest.fixture(params=names)
        def sample(self, request, tmp_path):
            return case(request.param).copied_to(tmp_path / "sample")

        cls.sample = sample


class ChecksumConformance(ReaderConformance):
    """For a format whose checksums cover every byte."""

    def checked_files(self, sample):
        """Return the files in which damage must be noticed."""
        raise NotImplementedError

    def assert_noticed(self, sample, file, good):
        with pytest.raises(tk.CorruptCheckpointError) as caught:
            tk.verify(sample.path)
        assert file.name in str(caught.value)
        try:
            loaded = tk.load(sample.path)
        except tk.CorruptCheckpointError:
            return
        assert_same(loaded, good)

    @pytest.mark.parametrize("harm", ["flip", "cut", "empty", "remove"])
    @pytest.mark.slow
    def test_damage_to_any_file_is_noticed(self, sample, harm):
        good, chance = tk.load(sample.path), random.Random(0)
        files = self.checked_files(sample)
        for file in chance.sample(files, min(len(files), 8)):
            original = file.read_bytes()
            for _ in range(4 if harm == "flip" else 1):
                if harm == "flip":
                    flip_bit(file, chance.randrange(8 * len(original)))
                elif harm == "remove":
                    file.unlink()
                else:
                    file.write_bytes(original[: -1 if harm == "cut" else 0])
                self.assert_noticed(sample, file, good)
                file.write_bytes(original)

    @pytest.mark.filterwarnings("ignore:.*after its last tensor")
    @pytest.mark.slow
    def test_swapped_files_are_noticed(self, sample):
        good = tk.load(sample.path)
        files = sorted(self.checked_files(sample), key=lambda file: file.stat().st_size)
        for one, other in list(itertools.pairwise(files))[-8:]:
            original = one.read_bytes()
            if original != other.read_bytes():
                one.write_bytes(other.read_bytes())
                self.assert_noticed(sample, one, good)
                one.write_bytes(original)


@pytest.mark.usefixtures("small_blocks")
class WriterConformance:
    format: str
    dtypes = (*dtypes.ITEM_SIZES, "string")
    compression = None
    keys = ("../../up", "/root", "a\\b", "CON", "é😀", "a\nb\x1b", "A", "a", "x" * 600)

    @pytest.fixture
    def path(self, tmp_path):
        return tmp_path / "new" / "model"

    def save(self, path, arrays, **options):
        tk.save(path, arrays, format=self.format, compression=self.compression, **options)

    def create(self, path, tensors, **options):
        options = WriteOptions(compression=self.compression, **options)
        return get_format(self.format).create(Storage(), str(path), Index(tensors), options)

    def assert_holds(self, path, arrays):
        assert tk.verify(path).format == self.format
        assert_same(sorted(tk.load(path).items()), sorted(arrays.items()))

    def test_every_dtype_and_shape_comes_back_bit_for_bit(self, path):
        shapes = [(), (0, 3), (5,), (7, 19)]
        arrays = {f"{d}/{s}": random_tensor(d, s) for d in self.dtypes for s in shapes}
        self.save(path, arrays)
        self.assert_holds(path, arrays)

    def test_any_strides_and_byte_order(self, path):
        base = random_tensor("float32", (6, 10, 4))
        views = [base.T, base[::-1, ::2], np.broadcast_to(base[0, 0], (30, 4)), base[1, :2, 1]]
        arrays = {str(n): view for n, view in enumerate([*views, base.view("complex64")])}
        swapped = {f"big{k}": v.byteswap().view(v.dtype.newbyteorder()) for k, v in arrays.items()}
        self.save(path, arrays | swapped)
        self.assert_holds(path, arrays | {f"big{k}": v for k, v in arrays.items()})

    @pytest.mark.filterwarnings("ignore:.*when unzipped")
    def test_any_text_is_a_key_and_none_is_a_file_name(self, path, tmp_path):
        arrays = {key: random_tensor("int32", (40,), n) for n, key in enumerate(self.keys)}
        self.save(path, arrays)
        self.assert_holds(path, arrays)
        assert os.listdir(tmp_path) == ["new"]

    def test_a_tensor_may_arrive_in_irregular_pieces(self, path):
        values = random_tensor("float32", (9, 12))
        pieces = [tk.Region((0, 0), (9, 5)), tk.Region((0, 5), (2, 7)), tk.Region((2, 5), (7, 7))]
        with self.create(path, {"w": tk.TensorInfo("float32", (9, 12))}, pieces={"w": pieces}) as w:
            for region in w.regions("w"):
                w.write([Block("w", region, region.view(values))])
            w.commit()
        self.assert_holds(path, {"w": values})
        assert_same(tk.open(path).read("w", np.s_[1:8, 3:9]), values[1:8, 3:9])

    def test_pieces_that_leave_a_gap_are_refused(self, path):
        with pytest.raises(tk.InvalidArgumentError, match="'w'"):
            self.create(
                path, {"w": tk.TensorInfo("int8", (4,))}, pieces={"w": [tk.Region((0,), (3,))]}
            )

    def test_nothing_shows_before_the_commit_and_an_abort_leaves_nothing(self, path, tmp_path):
        with self.create(path, {"w": tk.TensorInfo("int8", (2,))}) as writer:
            writer.write([Block("w", tk.Region.whole((2,)), np.ones(2, np.int8))])
            with pytest.raises(tk.CheckpointError):
                tk.open(path)
        assert snapshot(tmp_path) == {}

    def test_an_incomplete_or_wrong_write_cannot_be_committed(self, path, tmp_path):
        old = {"old": np.arange(3)}
        self.save(path, old)
        before = snapshot(tmp_path)
        with self.create(path, {"w": tk.TensorInfo("int8", (2,))}, overwrite=True) as writer:
            with pytest.raises(tk.FailedPreconditionError, match="'w'"):
                writer.commit()
            with pytest.raises(tk.InvalidArgumentError, match="not uint8"):
                writer.write([Block("w", tk.Region.whole((2,)), np.ones(2, np.uint8))])
            self.assert_holds(path, old)
        assert snapshot(tmp_path) == before

    def test_replacing_needs_overwrite_and_leaves_no_old_data(self, path, tmp_path):
        old, new = {"old": random_tensor("int64", (3000,))}, {"new": np.arange(3)}
        self.save(path, old)
        with pytest.raises(tk.CheckpointExistsError, match="overwrite"):
            self.save(path, new)
        self.assert_holds(path, old)
        self.save(path, new, overwrite=True)
        self.assert_holds(path, new)
        assert sum(len(data or b"") for data in snapshot(tmp_path).values()) < old["old"].nbytes

    def test_converts_onto_itself(self, path):
        arrays = {"w": random_tensor("float64", (9, 7))}
        self.save(path, arrays)
        tk.convert(path, path, format=self.format, overwrite=True)
        self.assert_holds(path, arrays)

    def test_delete_removes_only_its_own_files(self, path):
        self.save(path, {"w": random_tensor("int64", (30,))})
        path.with_name("model.notes").write_text("mine")
        get_format(self.format).delete(Storage(), str(path))
        assert set(os.listdir(path.parent)) - {"checkpoint"} == {"model.notes"}

    @pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
    @pytest.mark.slow
    def test_a_failure_at_any_step_leaves_the_old_or_the_new(self, path, monkeypatch, error):
        old = {"w": random_tensor("int64", (20,)), "b": np.arange(2)}
        new = {"w": random_tensor("int64", (20,), 1), "b": np.arange(3)}
        calls, fail_at = itertools.count(), None

        def faulty(real):
            def call(*arguments, **options):
                if next(calls) == fail_at:
                    raise error
                return real(*arguments, **options)

            return call

        for name in ("mkdir", "fsync", "replace", "link", "unlink"):
            monkeypatch.setattr(os, name, faulty(getattr(os, name)))
        outcomes = set()
        for step in itertools.count():
            fail_at = None
            self.save(path, old, overwrite=True)
            calls, fail_at = itertools.count(), step
            try:
                self.save(path, new, overwrite=True)
            except (tk.StorageError, tk.CheckpointWarning, KeyboardInterrupt):
                is_new = tk.load(path)["b"].size == 3
                self.assert_holds(path, new if is_new else old)
                outcomes.add(is_new)
            else:
                self.assert_holds(path, new)
                if next(calls) <= step:
                    break
        assert outcomes == {False, True}
