import argparse
import collections
import json
import os
import pathlib
import stat
import threading
import uuid

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Storage, WriteOptions
from tensorkeep.formats.native.arrays import zarr_dtype
from tensorkeep.formats.orbax.stores import NewDatabase
from tensorkeep.formats.registry import get_format
from tensorkeep.formats.storage import storage_for
from tensorkeep.formats.storage.remote import RemoteStorage
from tests.formats.conformance import WriterConformance, tensors_at
from tests.formats.stores import files_under
from tests.support import DATA, Case, assert_same, flip_bit, random_tensor, run_python, snapshot

ORBAX = get_format("orbax")
DTYPES = tuple(d for d in WriterConformance.dtypes if d != "string" and zarr_dtype(d) == d)
ONE, TWO = {"w": np.arange(500)}, {"w": np.arange(600), "step": 2}
SAMPLES = [
    each
    for each in (Case(path.parent) for path in sorted(DATA.glob("*/expected.json")))
    if each.expected["format"] == "orbax"
]


def save(path, tree, **options):
    tk.save(path, tree, format="orbax", **options)


@pytest.fixture
def no_swap(monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.storage.local._exchange", lambda *_: False)


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/model"


class TestOrbaxWriter(WriterConformance):
    format = "orbax"
    dtypes = DTYPES

    @pytest.fixture(autouse=True)
    def one_commit_at_a_time(self, monkeypatch):
        """tensorstore joins commits that overlap, and a test that counts steps needs them fixed."""
        lock, put = threading.Lock(), NewDatabase.put

        def alone(*arguments):
            with lock:
                put(*arguments)

        monkeypatch.setattr(NewDatabase, "put", alone)

    def assert_holds(self, path, arrays):
        """`tk.load` would give the keys nested at their slashes."""
        assert tk.verify(path).format == self.format
        assert_same(sorted(tensors_at(path).items()), sorted(arrays.items()))


@pytest.mark.usefixtures("no_swap")
class TestWhereFoldersCannotBeSwapped(TestOrbaxWriter):
    dtypes = ("int8",)


def test_every_kind_of_node_loads_as_orbax_would_restore_it(tmp_path):
    Pair, Empty = collections.namedtuple("Pair", "b a"), collections.namedtuple("Empty", "")
    same = {"n": [1, 2**63, -0.5, True, None, "é"], "empty": [{}, [], ()], "a/b": {"~0": "text"}}
    changed = {
        "tuple": ((1, 2), [1, 2]),
        "named": (Pair(1, Empty()), {"b": 1, "a": None}),
        "record": (argparse.Namespace(rate=0.5), {"rate": 0.5}),
        "deque": (collections.deque([3]), [3]),
        "ints": ({7: 1}, {"7": 1}),
        "scalar": (np.float16(2), np.array(2, np.float16)),
        "bool": (np.array([0, 2], np.uint8).view(bool), np.array([False, True])),
    }
    save(tmp_path / "m", same | {k: v[0] for k, v in changed.items()}, metadata={"at": (1, 2)})
    assert_same(tk.load(tmp_path / "m"), same | {k: v[1] for k, v in changed.items()})
    assert tk.open(tmp_path / "m").metadata == {"at": (1, 2)}


def test_flat_keys_are_nested_at_their_slashes_and_stay_the_same_keys(tmp_path):
    x = np.ones(2)
    keys = ["a/w", "a/w/Adam", "a/b/c", "fc.weight", "/x//", "/".join("d" * 150)]
    np.savez(tmp_path / "m.npz", **dict.fromkeys(keys, x))
    tk.convert(tmp_path / "m.npz", tmp_path / "m", format="orbax")
    assert list(tk.open(tmp_path / "m").tensors) == keys
    loaded = tk.load(tmp_path / "m")
    assert_same(loaded["a"], {"w": x, "w/Adam": x, "b": {"c": x}})
    assert_same(loaded["fc.weight"], x)


@pytest.mark.parametrize(
    ("tree", "key", "cause"),
    [
        ({"a": {"b": 1}, "a.b": 2}, "a.b", "both it and 'a/b'"),
        ({"x": {"a": 1, "a/": 2}}, "x/a/", "both it and 'x/a'"),
        ({1: {"a": 1}, "1": {"b": 2}}, "1", "for one key"),
        ({"": 1}, "", "empty"),
        ({"\udc80": 1}, "\udc80", "Unicode"),
        ({"a": "\udc80"}, "a", "Unicode"),
        ({"a~b": "text"}, "a~b", "could not find"),
        ({"a": np.array(["text"])}, "a", "arrays of string"),
        ({"a": random_tensor("uint4", (2,))}, "a", "arrays of uint4"),
        ({"a": [b"x"]}, "a/0", "bytes"),
        ({"a": 1j}, "a", "complex"),
        ({"a": {1, 2}}, "a", "set"),
        ({"a": pathlib.PurePosixPath("x")}, "a", "PurePosixPath"),
        ({"a": 2**64}, "a", "64 bits"),
    ],
)
def test_what_orbax_could_not_restore_is_refused_by_name(tree, key, cause, tmp_path):
    with pytest.raises(tk.InvalidArgumentError, match=cause) as caught:
        save(tmp_path / "new" / "m", tree)
    assert list(caught.value.keys) == [key]
    assert snapshot(tmp_path) == {}


def test_other_refusals_leave_nothing(tmp_path):
    for name, tree, options, cause in [
        ("m", {}, {}, "container"),
        ("m", np.ones(2), {}, "container"),
        ("m", ONE, {"metadata": {"a": b"x"}}, "'a'.*JSON"),
        ("m", ONE, {"compression": "zstd"}, "compression"),
        ("m.orbax-checkpoint-tmp", ONE, {}, "not finished"),
        ("a\\b/m", ONE, {}, "backslash"),
    ]:
        with pytest.raises(tk.InvalidArgumentError, match=cause):
            save(tmp_path / name, tree, **options)
    assert snapshot(tmp_path) == {}


def test_a_flipped_bit_in_the_values_is_noticed(tmp_path):
    save(tmp_path / "m", ONE)
    assert tk.verify(tmp_path / "m").checksummed
    flip_bit(max((tmp_path / "m/d").iterdir(), key=lambda file: file.stat().st_size), 8000)
    with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
        tk.load(tmp_path / "m")


def test_the_layout_of_another_framework_is_not_taken_for_that_of_jax(tmp_path):
    source = next(DATA.glob("torch*/expected.json")).parent
    tk.convert(Case(source).path, tmp_path / "m", format="orbax")
    assert ORBAX.open(Storage(), str(tmp_path / "m")).index.origin.framework == "torch"


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda each: each.folder.name)
def test_a_tree_of_orbax_is_replaced_on_request_and_never_deleted(sample, tmp_path):
    tree = tk.open(sample.copied_to(tmp_path / "s").path).path
    before, files = tk.load(tree), snapshot(tmp_path)
    for remove in (ORBAX.delete, ORBAX.discard):
        with pytest.raises(tk.UnsupportedFormatError, match="that it wrote"):
            remove(Storage(), tree)
    assert snapshot(tmp_path) == files
    tk.convert(tree, tmp_path / "native")
    if os.path.exists(f"{tree}/_METADATA"):
        tk.convert(tmp_path / "native", tree, format="orbax", overwrite=True)
    else:  # Nothing lists the arrays of the earliest releases.
        tk.convert(tmp_path / "native", tree := tmp_path / "new", format="orbax")
    assert_same(tk.load(tree), before)


@pytest.mark.parametrize("mine", ["notes.txt", "d/notes.txt", "w/notes.txt", "mine/.zarray"])
def test_a_folder_with_other_files_is_not_replaced_and_keeps_them(mine, tmp_path):
    save(path := tmp_path / "m", ONE)
    (path / mine).parent.mkdir(exist_ok=True)
    (path / mine).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(tk.CheckpointExistsError, match=mine):
        save(path, TWO, overwrite=True)
    assert snapshot(tmp_path) == before
    ORBAX.delete(Storage(), str(path))
    assert [file for file in path.rglob("*") if file.is_file()] == [path / mine]


def test_only_a_tree_or_an_empty_folder_is_replaced(tmp_path, monkeypatch):
    save(tmp_path / "run/5/default", ONE)
    tk.save(tmp_path / "native", ONE)
    (tmp_path / "file").write_text("mine")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = snapshot(tmp_path)
    for name in ("run", "run/5", "native", "file", "here"):
        with pytest.raises(tk.CheckpointExistsError):
            save(tmp_path / name, TWO, overwrite=True)
    assert snapshot(tmp_path) == before
    monkeypatch.chdir(tmp_path)
    save("here/", TWO)
    assert_same(tk.load("here"), TWO)


def test_only_a_step_is_marked_and_its_marks_go_with_its_tree(tmp_path):
    save(tmp_path / "other/default", ONE)
    assert os.listdir(tmp_path / "other") == ["default"]
    save(tmp_path / "run/5/default", ONE)
    assert (
        "default"
        in json.loads((tmp_path / "run/5/_CHECKPOINT_METADATA").read_text())["item_handlers"]
    )
    assert_same(tk.load(tmp_path / "run"), ONE)
    ORBAX.delete(Storage(), str(tmp_path / "run/5/default"))
    assert os.listdir(tmp_path / "run") == []


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    save(tmp_path / "m", ONE)
    (tmp_path / "link").symlink_to("m")
    (tmp_path / "m").chmod(0o750)
    (tmp_path / "m/_METADATA").chmod(0o640)
    save(tmp_path / "link", TWO, overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert_same(tk.load(tmp_path / "m"), TWO)
    assert {stat.S_IMODE(p.stat().st_mode) for p in (tmp_path / "m").rglob("*")} == {0o750, 0o640}


KILLED_BETWEEN_RENAMES = """
import os, sys, tensorkeep as tk
from tensorkeep.formats.storage import local
local._exchange, rename = lambda *_: False, os.replace
os.replace = lambda old, new: (rename(old, new), "replaced" in new and os._exit(0))
tk.save(sys.argv[1], {"step": 1}, format="orbax", overwrite=True)
"""


def test_a_kill_between_two_renames_leaves_the_old_tree_until_a_new_one_is_there(tmp_path):
    save(path := tmp_path / "m", ONE)
    run_python("-c", KILLED_BETWEEN_RENAMES, path)
    (aside,) = tmp_path.glob("m.replaced-*")
    with pytest.raises(tk.CheckpointNotFoundError, match=aside.name):
        tk.open(path)
    index = ORBAX.open(Storage(), str(aside)).index
    ORBAX.create(Storage(), str(path), index, WriteOptions()).abort()
    assert_same(tk.load(aside), ONE)
    save(path, TWO)
    assert os.listdir(tmp_path) == ["m"]


def test_a_full_disk_is_a_storage_error_and_leaves_the_old_tree(tmp_path):
    save(tmp_path / "m", ONE)
    before = snapshot(tmp_path)
    program = """
import resource, signal, sys, numpy as np, tensorkeep as tk
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    tk.save(sys.argv[1], {"w": np.ones(10_000)}, format="orbax", overwrite=True)
except tk.StorageError as error:
    print(error.errno, {"jax", "orbax"} & set(sys.modules))
"""
    assert run_python("-c", program, tmp_path / "m").stdout == "27 set()\n"
    assert snapshot(tmp_path) == before


def test_a_url_takes_a_new_tree_and_replaces_none(url):
    save(url, ONE)
    for overwrite in (False, True):
        with pytest.raises(tk.CheckpointExistsError, match="at a URL"):
            save(url, TWO, overwrite=overwrite)
    assert_same(tk.load(url), ONE)
    ORBAX.delete(*storage_for(url))
    assert not files_under(url)


@pytest.mark.parametrize("killed", [False, True])
def test_an_upload_that_stops_opens_whole_or_not_at_all(url, monkeypatch, killed):
    take, sent = RemoteStorage.take, []
    for allowed in range(1, 99):

        def failing(self, staged, path, *, replace, allowed=allowed):
            sent.append(os.path.basename(path))
            if len(sent) > allowed:
                raise tk.StorageError("lost")
            take(self, staged, path, replace=replace)

        sent.clear()
        with monkeypatch.context() as patch:
            patch.setattr(RemoteStorage, "threads", 1)
            patch.setattr(RemoteStorage, "take", failing)
            if killed:
                patch.setattr(RemoteStorage, "remove", lambda *_: None)
            try:
                save(target := f"{url}{allowed}", ONE)
                break
            except tk.StorageError:
                pass
        # Once the file that names the others has been sent, it may yet arrive.
        is_left = killed or "_METADATA" in sent
        assert bool(files_under(target)) == is_left
        if "_METADATA" in sent[:-1]:
            assert_same(tk.load(target), ONE)
        else:
            with pytest.raises(tk.CheckpointError):
                tk.open(target)
        save(target, TWO, overwrite=is_left)
        assert_same(tk.load(target), TWO)
    assert sent[-3:] == ["_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt"]
