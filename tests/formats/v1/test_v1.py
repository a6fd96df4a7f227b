"""TensorFlow's V1 files: finding them, their slices, and their damage."""

import struct

import cramjam
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep import protos
from tensorkeep.formats.bundle import table
from tensorkeep.formats.bundle.entries import slice_key
from tensorkeep.formats.bundle.table import build_table, read_table, varint
from tensorkeep.formats.checksums import crc32c, masked
from tensorkeep.formats.storage import Storage
from tests.support import assert_same, assert_tensors, case, corpus_cases, flip_bit

SINGLE, SHARDED = case("v1-single-file"), case("v1-sharded-partitioned")
PATTERN = "model.ckpt-50-?????-of-00002"
CASES = [SINGLE, SHARDED, *corpus_cases("public", where=lambda e: e["format"] == "tf-v1")]


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def write_rows(path, size, rows, *, dtype=1):
    """Write the vector `w`, of which this shard has the (start, length) slices `rows`."""
    header = protos.message_class("V1Header")()
    entry = header.meta.tensors.add(name=b"w", dtype=dtype, shape={"dim": [{"size": size}]})
    records = {}
    for start, length in rows:
        entry.slices.add(extent=[{"start": start, "length": length}])
        values = np.arange(start, start + min(length, 100), dtype=np.float32).tobytes()
        records[slice_key(b"w", [(start, length)])] = field(2, field(3, field(5, values)))
    path.write_bytes(build_table({b"": header.SerializeToString(), **records}))
    return path


def records_of(path):
    with Storage().open(str(path)) as file:
        return dict(read_table(file))


@pytest.mark.parametrize("sample", CASES)
def test_gives_its_answers_before_and_after_conversion(sample, tmp_path):
    with tk.open(sample.path) as checkpoint:
        assert checkpoint.format == "tf-v1"
        if "resolves_to" in sample.expected:
            assert checkpoint.path == str(sample.folder / sample.expected["resolves_to"])
    assert_tensors(sample.path, sample.expected["tensors"])
    tk.verify(sample.path)
    tk.convert(sample.path, tmp_path / "native")
    assert_tensors(tmp_path / "native", sample.expected["tensors"])


@pytest.mark.parametrize(
    "name",
    [PATTERN, "model.ckpt-50", "model.ckpt-50-00001-of-00002", "model.ckpt-50-?????-of-?????"],
)
def test_every_name_of_a_set_means_the_whole_set(name):
    assert tk.open(SHARDED.path / name).path == str(SHARDED.path / PATTERN)


def test_the_graph_beside_a_file_leads_to_it(tmp_path):
    folder = SINGLE.copied_to(tmp_path / "run").folder
    (folder / "model.ckpt.meta").write_bytes(b"\n\0")
    assert tk.open(folder / "model.ckpt.meta").path == str(folder / "model.ckpt")


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("name", ["", "model.ckpt-50", PATTERN])
def test_a_missing_shard_is_named(name, lost, tmp_path):
    run = SHARDED.copied_to(tmp_path / "copy").path
    (shard := run / f"model.ckpt-50-0000{lost}-of-00002").unlink()
    with pytest.raises(tk.CorruptCheckpointError, match="missing") as caught:
        tk.open(run / name)
    assert caught.value.path == str(shard)


def test_two_sets_with_one_prefix_are_ambiguous(tmp_path):
    for name in ("m-00000-of-00001", "m-00000-of-00002", "m-00001-of-00002"):
        write_rows(tmp_path / name, 2, [(0, 2)])
    with pytest.raises(tk.AmbiguousError):
        tk.open(tmp_path / "m")


def test_a_prefix_means_the_bundle_that_was_made_from_its_shards(tmp_path):
    run = SHARDED.copied_to(tmp_path / "copy").path
    tk.convert(run / PATTERN, run / "model.ckpt-50")
    assert tk.open(run / "model.ckpt-50").format == "tf-bundle"


@pytest.mark.usefixtures("small_blocks")
def test_slices_are_streamed_as_slabs(tmp_path):
    tk.convert(SHARDED.path, tmp_path / "native")
    assert_tensors(tmp_path / "native", SHARDED.expected["tensors"])


def test_a_region_across_shards():
    with tk.open(SHARDED.path) as checkpoint:
        whole = checkpoint.read("embedding")
        assert_same(checkpoint.read("embedding", np.s_[10:66, 1:]), whole[10:66, 1:])


def test_a_gap_is_an_error_and_what_was_saved_can_be_read(tmp_path):
    with tk.open(write_rows(tmp_path / "m", 6, [(0, 2), (4, 2)])) as checkpoint:
        assert checkpoint.read("w", np.s_[4:,]).tolist() == [4, 5]
        with pytest.raises(tk.CorruptCheckpointError, match="do not cover"):
            checkpoint.read("w")


@pytest.mark.parametrize(
    ("size", "rows", "dtype", "problem"),
    [(6, (2, 4), 1, "overlap"), (7, (3, 4), 1, "another save"), (6, (3, 3), 2, "another save")],
)
def test_shards_that_disagree(size, rows, dtype, problem, tmp_path):
    write_rows(tmp_path / "m-00000-of-00002", 6, [(0, 3)])
    write_rows(tmp_path / "m-00001-of-00002", size, [rows], dtype=dtype)
    with pytest.raises(tk.CorruptCheckpointError, match=problem):
        tk.open(tmp_path / "m")


def test_an_impossible_size_is_refused_on_opening(tmp_path):
    with pytest.raises(tk.CorruptCheckpointError, match="cannot hold"):
        tk.open(write_rows(tmp_path / "m", 1 << 40, [(0, 1 << 40)]))


def test_too_few_values(tmp_path):
    with pytest.raises(tk.CorruptCheckpointError, match="101 elements holds 100"):
        tk.load(write_rows(tmp_path / "m", 101, [(0, 101)]))


def test_snappy_blocks(tmp_path):
    data = bytearray()

    def add_block(items):
        entries = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in items)
        packed = bytes(cramjam.snappy.compress_raw(entries + struct.pack("<II", 0, 1)))
        handle = varint(len(data)) + varint(len(packed))
        data.extend(packed + b"\1" + struct.pack("<I", masked(crc32c(packed + b"\1"))))
        return handle

    index = [(key, add_block([(key, value)])) for key, value in records_of(SINGLE.path).items()]
    footer = add_block([]) + add_block(index)
    (tmp_path / "m").write_bytes(data + footer.ljust(40, b"\0") + table.MAGIC)
    assert_tensors(tmp_path / "m", SINGLE.expected["tensors"])


def test_damage_to_a_later_block_spares_the_index_and_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_BYTES", 1)
    path = write_rows(tmp_path / "m", 6, [(0, 3), (3, 3)])
    flip_bit(path, 8 * path.read_bytes().index(np.float32(5).tobytes()))
    with tk.open(path) as checkpoint:
        assert checkpoint.read("w", np.s_[:3,]).tolist() == [0, 1, 2]
        with pytest.raises(tk.CorruptCheckpointError, match="checksum") as caught:
            checkpoint.read("w")
    assert caught.value.keys == ("w",)


def test_half_a_download_is_called_that(tmp_path):
    (tmp_path / "m").write_bytes(SINGLE.path.read_bytes()[:1000])
    with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
        tk.open(tmp_path / "m")


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    path = SINGLE.copied_to(tmp_path / "copy").path
    for bit in range(0, 8 * path.stat().st_size, 37):
        flip_bit(path, bit)
        with pytest.raises(tk.CheckpointError):
            tk.load(path)
        flip_bit(path, bit)


@settings(max_examples=300)
@given(sharded=st.booleans(), data=st.data())
@pytest.mark.slow
def test_altered_records_under_right_checksums(sharded, data, tmp_path):
    records = records_of(SHARDED.path / "model.ckpt-50-00000-of-00002" if sharded else SINGLE.path)
    key = data.draw(st.just(b"") | st.sampled_from(list(records)))
    at = data.draw(st.integers(0, len(records[key])))
    new, cut = data.draw(st.binary(max_size=9)), data.draw(st.sampled_from([None, None, 0, 999]))
    records[key] = records[key][:at] + new + records[key][at + (len(new) if cut is None else cut) :]
    (tmp_path / "m").write_bytes(build_table(records))
    try:
        assert sum(values.size for values in tk.load(tmp_path / "m").values()) < 10_000
    except tk.CheckpointError as error:
        assert not isinstance(error, MemoryError)  # noqa: PT017


@pytest.mark.parametrize("name", ["model.ckpt-50", "model.ckpt-50-00000-of-00002"])
def test_a_state_file_may_name_the_prefix_or_one_shard(name, tmp_path):
    folder = SHARDED.copied_to(tmp_path / "run").path
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{name}"\n')
    assert_tensors(folder, SHARDED.expected["tensors"])
