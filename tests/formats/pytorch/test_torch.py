"""torch files, without torch: real ones with torch's answers, damaged ones and hostile ones."""

import io
import pickle
import random
import struct
import sys
import tarfile
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.pytorch import TORCH
from tensorkeep.formats.storage import storage_for
from tests.support import assert_same, assert_tensors, case, corpus_cases, run_python

SAMPLES = ("torch-training-checkpoint", "torch-shared-views", "torch-legacy")
VALUES = np.arange(6, dtype=np.float32)


def dumped(value):
    """Return the opcodes that push a plain value. They use memo indexes below 200."""
    return pickle.dumps(value, 2)[2:-1]


def call(name, *arguments):
    module, _, function = name.rpartition(".")
    return f"c{module}\n{function}\n(".encode() + b"".join(arguments) + b"tR"


def mapping(*pairs):
    return b"}(" + b"".join(dumped(name) + opcodes for name, opcodes in pairs) + b"u"


def tensor(offset=0, shape=(6,), strides=(1,), count=6):
    storage = b"(%bctorch\nFloatStorage\n%b%b%btQ" % (*map(dumped, ("storage", "0", "cpu", count)),)
    layout = map(dumped, (offset, shape, strides, False, {}))
    return call("torch._utils._rebuild_tensor_v2", storage, *layout)


def zip_file(opcodes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        archive.writestr(
            zipfile.ZipInfo("model/data.pkl"), b"\x80\x02" + opcodes + b".", compression
        )
        archive.writestr(zipfile.ZipInfo("model/data/0"), VALUES.tobytes(), compression)
    return buffer.getvalue()


def tar_file():
    """The layout of torch 0.1, which no torch now writes. The real one is shown to read this."""

    def pickled(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    def entry(key, second, kind):
        return b"\x80\x02(" + dumped(key) + dumped(second) + b"ctorch\n" + kind + b"\nt."

    storages = pickled(1) + entry(7, "cpu", b"FloatStorage") + struct.pack("<q", 6)
    tensors = pickled(2) + entry(1, 7, b"FloatTensor") + struct.pack("<6q", 2, 3, 2, 1, 3, 0)
    tensors += entry(2, 8, b"FloatTensor") + struct.pack("<4q", 1, 2, 1, 1)
    weight = call("torch.nn.parameter.Parameter", b"U\x011Q")
    root = call("collections.OrderedDict", b"((U\x01w" + weight + b"l(U\x01bU\x012Qll")
    members = {
        "sys_info": pickled({"little_endian": True}),
        "pickle": b"\x80\x02" + root + b".",
        "tensors": tensors,
        "storages": storages + VALUES.tobytes() + pickled([(8, 7, 2, 4)]),
    }
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 0.5
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.fixture
def written(tmp_path):
    def write(data):
        (path := tmp_path / "file").write_bytes(data)
        return path

    return write


def recognised(path):
    return bool(TORCH.locate(*storage_for(path)))


@pytest.mark.parametrize(
    "sample",
    [
        *(pytest.param(case(name), id=f"sample-{name}") for name in SAMPLES),
        *corpus_cases("made", "public", where=lambda expected: expected["format"] == "torch"),
    ],
)
def test_gives_torchs_answers_before_and_after_conversion(sample, tmp_path):
    assert tk.open(sample.path).format == "torch"
    assert open_reader(sample.path).checksummed == zipfile.is_zipfile(sample.path)
    assert_tensors(sample.path, sample.expected["tensors"])
    tk.convert(sample.path, tmp_path / "native")
    assert_tensors(tmp_path / "native", sample.expected["tensors"])
    assert_same(tk.load(tmp_path / "native"), tk.load(sample.path))
    assert open_reader(tmp_path / "native").index.origin == open_reader(sample.path).index.origin


def test_tree_keeps_what_is_not_an_array():
    optimizer = tk.load(case("torch-training-checkpoint").path)["optimizer"]
    assert list(optimizer["state"]) == [0, 1, 2, 3]
    assert optimizer["param_groups"][0]["betas"] == (0.9, 0.999)
    assert optimizer["param_groups"][0]["foreach"] is None


def test_only_identical_views_are_tied():
    assert open_reader(case("torch-shared-views").path).index.origin.ties == (("base", "tied"),)


def test_tar_layout(written):
    assert_same(tk.load(written(tar_file())), {"w": VALUES.reshape(2, 3).T, "b": VALUES[3:5]})


def test_other_archives_are_not_recognised(written, tmp_path):
    np.savez(tmp_path / "a.npz", **{"model/data.pkl": VALUES, "model/data/0": VALUES})
    assert not recognised(tmp_path / "a.npz")
    for name in ("metadata.json", "model/version", "model/notes.txt"):
        with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
            archive.writestr(name, "1")
        assert not recognised(tmp_path / "b.zip")
    assert not recognised(written(pickle.dumps({"a": 1})))


@pytest.mark.parametrize("name", SAMPLES)
def test_half_a_file_is_called_cut_short(name, written):
    data = case(name).path.read_bytes()
    for size in (100, len(data) // 2, len(data) - 1):
        with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
            tk.open(written(data[:size]))


def test_opening_imports_nothing_heavy():
    code = "import sys, tensorkeep as tk; tk.open(sys.argv[1]); print(*sys.modules)"
    modules = run_python("-c", code, case("torch-legacy").path).stdout.split()
    assert "tensorkeep.formats.pytorch.reader" in modules
    assert not {"torch", "ml_dtypes", "tensorstore"} & set(modules)


def test_nothing_is_imported_or_called(written, tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    (tmp_path / "planted.py").write_text(f"open({str(mark)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    command = dumped(f"touch {mark}")
    tree = mapping(
        ("reduce", call("os.system", command)),
        ("instance", b"(" + command + b"ios\nsystem\n"),
        ("indirect", call("builtins.getattr", b"cos\npath\n", command) + b")R"),
        ("import", b"cplanted\nthing\n"),
        ("subclass", call("torch._tensor._rebuild_from_type_v2", b"cos\nsystem\nN(%btN" % command)),
        ("w", tensor()),
    )
    loaded = tk.load(written(zip_file(tree)))
    assert_same(loaded.pop("w"), VALUES)
    assert loaded["reduce"] == "<os.system, not loaded>"
    assert all(text.endswith(", not loaded>") for text in loaded.values())
    assert not mark.exists()
    assert "planted" not in sys.modules


def test_colliding_keys_lose_nothing(written, tmp_path):
    one = [tensor(at, (), ()) for at in range(5)]
    tree = mapping(
        (1, one[0]), ("1", one[1]), ("a/b", one[2]), ("a", mapping(("b", one[3]))), ("1~1", one[4])
    )
    path = written(zip_file(tree))
    with pytest.warns(tk.CheckpointWarning, match="share a key.*'a/b~3'"):
        tk.convert(path, tmp_path / "native")
    assert list(tk.open(tmp_path / "native").tensors) == ["1", "1~1~", "a/b", "a/b~3", "1~1"]
    assert tk.load(tmp_path / "native") == {1: 0, "1": 1, "a/b": 2, "a": {"b": 3}, "1~1": 4}


def test_cycle_becomes_a_placeholder(written):
    loaded = tk.load(written(zip_file(b"]q\xff(h\xff" + tensor() + b"e")))
    assert_same(loaded, ["<circular reference, not loaded>", VALUES])


LAUGHS = b"q\xffh\xff\x86" * 60  # Each step makes a pair of the value before.
HOSTILE = {
    "laughs": b"N" + LAUGHS,
    "laughing tensors": tensor() + LAUGHS,
    "laughing text": dumped("x" * 50_000) + LAUGHS,
    "laughing keys": mapping(("x" * 50_000, b"N" + LAUGHS)),
    "nesting": b"N" + b"\x85" * 100_000,
    "open lists": b"(" * 1_100_000,
    "long bytes": b"\x8e" + struct.pack("<Q", 1 << 40),
    "long bytearray": b"\x96" + struct.pack("<Q", 1 << 33),
    "long integer": b"\x8b\xff\xff\xff\x7f",
    "beyond its storage": tensor(1),
    "negative stride": tensor(5, (6,), (-1,)),
    "false storage size": tensor(0, (1 << 40,), (1,), 1 << 40),
    "expansion": tensor(0, (1 << 20, 1 << 20), (0, 0)),
    "many expansions": tensor(0, (1 << 23,), (0,)) + b"q\xffh\xff\x86" * 10,
    "rank": tensor(0, (1,) * 65, (1,) * 65),
}


@pytest.mark.parametrize("name", HOSTILE)
@pytest.mark.slow
def test_hostile_pickle_is_refused_on_opening(name, written):
    path = written(zip_file(HOSTILE[name], zipfile.ZIP_DEFLATED))
    with pytest.raises(tk.CheckpointError) as caught:
        tk.open(path)
    assert caught.value.path == str(path)


def test_what_would_stall_the_standard_unpickler_is_harmless(written):
    tree = b"}r\xff\xff\xff\xffN" + LAUGHS + tensor() + b"s"
    assert_same(tk.load(written(zip_file(tree))), {"<key 0>": VALUES})


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_TENSORS"])
@pytest.mark.parametrize("name", SAMPLES)
def test_limits(name, limit, monkeypatch):
    monkeypatch.setattr(f"tensorkeep.formats.limits.{limit}", 9)
    with pytest.raises(tk.CheckpointError, match="limit"):
        tk.open(case(name).path)


def test_damage_outside_a_view_is_found_and_blamed(written):
    data = bytearray(zip_file(mapping(("w", tensor(0, (2,))))))
    data[data.index(VALUES.tobytes()) + 20] ^= 1
    with pytest.raises(tk.CorruptCheckpointError, match="checksum") as caught:
        tk.load(written(data))
    assert caught.value.keys == ("w",)


def damaged(data, seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        copy = bytearray(data)
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        match chance.randrange(6):
            case 0:
                copy[at] ^= 1 << chance.randrange(8)
            case 1:
                copy[at] = chance.randrange(256)
            case 2:
                copy[at : at + 4] = chance.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
            case 3:
                del copy[at : chance.choice([at + 1, at + 7, None])]
            case 4:
                copy[at:at] = data[other : other + 12]
            case 5:
                copy[at : at + 12] = data[other : other + 12]
        yield bytes(copy)


def loads_or_refusals(files, written):
    """Give the tree of each file that is not refused, within a bound on memory."""
    tracemalloc.start()
    try:
        for data in files:
            with warnings.catch_warnings(action="ignore"):
                try:
                    tree = tk.load(written(data))
                except tk.CheckpointError:
                    continue
            yield tree
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", SAMPLES[:2])
@pytest.mark.slow
def test_damaged_zip_is_refused_or_right(name, written):
    path = case(name).path
    expected = tk.load(path)
    trees = list(loads_or_refusals(damaged(path.read_bytes(), 1, 100), written))
    assert 0 < len(trees) < 70
    for tree in trees:
        assert_same(tree, expected)


@pytest.mark.parametrize("layout", ["legacy", "tar", "pickle"])
@pytest.mark.slow
def test_damage_that_no_checksum_guards_is_refused_or_read(layout, written):
    if layout == "pickle":
        others = [np.float32(1), VALUES.reshape(2, 3).T, np.array(["a"]), {1}, b"\xff", range(3)]
        files = map(zip_file, damaged(mapping(("w", tensor()), ("x", dumped(others))), 2, 200))
    else:
        data = tar_file().rstrip(b"\0") + bytes(2048)
        files = damaged(data if layout == "tar" else case(SAMPLES[2]).path.read_bytes(), 3, 200)
    assert 0 < len(list(loads_or_refusals(files, written))) < 200
