"""Indexes whose checksums pass, but whose contents are wrong or hostile."""

import struct

import cramjam
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep import protos
from tensorkeep.formats import Storage
from tensorkeep.formats.bundle.entries import slice_key
from tensorkeep.formats.bundle.table import MAGIC, read_table, varint
from tensorkeep.formats.checksums import crc32c, masked
from tests.support import assert_same, assert_tensors, case, flip_bit


def write_index(path, records, compress=None):
    data = bytearray()

    def block(items):
        body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in items)
        body += struct.pack("<II", 0, 1)
        body = bytes(compress(body)) + b"\1" if compress else body + b"\0"
        handle = varint(len(data)) + varint(len(body) - 1)
        data.extend(body + struct.pack("<I", masked(crc32c(body))))
        return handle

    handle = block(sorted(records.items()))
    footer = block([]) + block([(b"\xff", handle)])
    path.write_bytes(data + footer.ljust(40, b"\0") + MAGIC)


@pytest.fixture
def sample(tmp_path):
    sample = case("tf1-adam-partitioned").copied_to(tmp_path / "sample")
    sample.index = sample.folder / "model.ckpt.index"
    with Storage().open(str(sample.index)) as file:
        sample.records = dict(read_table(file))
    return sample


def edit(sample, key, change, message="BundleEntry"):
    entry = protos.parse(message, sample.records[key])
    change(entry)
    write_index(sample.index, sample.records | {key: entry.SerializeToString()})


def sliced_key(sample):
    entries = ((k, protos.parse("BundleEntry", v)) for k, v in sample.records.items() if k)
    return next(key for key, entry in entries if len(entry.slices) > 1)


def test_known_vectors():
    assert masked(crc32c(b"6789", crc32c(b"12345"))) == 0xC78AB0E5
    assert slice_key(b"w", [(68, -1)]) == b"\x00w\x00\x01\x01\x01\xc0\x44\x7f"


def test_snappy_blocks(sample):
    write_index(sample.index, sample.records, cramjam.snappy.compress_raw)
    assert_tensors(sample.path, sample.expected["tensors"])
    write_index(sample.index, sample.records, lambda body: varint(2**32 - 1))
    with pytest.raises(tk.CorruptCheckpointError, match="impossible size"):
        tk.open(sample.path)


def test_every_byte_of_an_index_is_checked(tmp_path):
    sample = case("tf-strings").copied_to(tmp_path / "sample")
    index = sample.folder / "strings.ckpt.index"
    for byte in range(index.stat().st_size):
        flip_bit(index, 8 * byte + byte % 8)
        with pytest.raises(tk.CorruptCheckpointError, match=r"strings\.ckpt\.index"):
            tk.open(sample.path)
        flip_bit(index, 8 * byte + byte % 8)


@pytest.mark.parametrize("dtype", [7, 9])
def test_a_huge_declared_size_is_refused_before_allocating(sample, dtype):
    def inflate(entry):
        entry.shape.dim.add(size=2**50)
        entry.dtype, entry.size = dtype, 2**53

    edit(sample, b"global_step", inflate)
    with pytest.raises(tk.CorruptCheckpointError, match=r"cut short.*'global_step'"):
        tk.load(sample.path)


def test_a_size_that_contradicts_the_shape(sample):
    edit(sample, b"global_step", lambda entry: entry.shape.dim.add(size=2))
    with pytest.raises(tk.CorruptCheckpointError, match="global_step"):
        tk.open(sample.path)


def test_overlapping_slices(sample):
    edit(sample, sliced_key(sample), lambda entry: entry.slices.add().CopyFrom(entry.slices[0]))
    with pytest.raises(tk.CorruptCheckpointError, match="overlap"):
        tk.open(sample.path)


def test_a_slice_that_was_not_saved_is_never_made_up(sample):
    key = sliced_key(sample)
    whole = tk.open(sample.path).read(key.decode())
    entry = protos.parse("BundleEntry", sample.records[key])
    last = [(e.start, e.length if e.HasField("length") else -1) for e in entry.slices[-1].extent]
    del sample.records[slice_key(key, last)]
    edit(sample, key, lambda entry: entry.slices.pop())
    checkpoint, corner = tk.open(sample.path), (slice(1),) * whole.ndim
    assert_same(checkpoint.read(key.decode(), corner), whole[corner])
    with pytest.raises(tk.CorruptCheckpointError, match="do not cover"):
        checkpoint.read(key.decode())


@pytest.mark.parametrize(
    ("key", "message", "change"),
    [
        (b"", "BundleHeader", lambda header: setattr(header, "endianness", 1)),
        (b"", "BundleHeader", lambda header: setattr(header.version, "min_consumer", 2)),
        (b"global_step", "BundleEntry", lambda entry: setattr(entry, "dtype", 99)),
    ],
)
def test_what_is_not_understood_is_refused(sample, key, message, change):
    edit(sample, key, change, message)
    with pytest.raises(tk.UnsupportedFormatError):
        tk.open(sample.path)


@given(data=st.data())
def test_any_altered_entry_gives_a_result_or_our_error(sample, data):
    key = data.draw(st.sampled_from(sorted(sample.records)))
    value = bytearray(sample.records[key])
    value[data.draw(st.integers(0, len(value) - 1))] = data.draw(st.integers(0, 255))
    write_index(sample.index, sample.records | {key: bytes(value)})
    try:
        loaded = tk.load(sample.path)
    except tk.CheckpointError as error:
        assert "model.ckpt" in str(error)  # noqa: PT017
    else:
        assert set(loaded) >= set(sample.expected["tensors"])
