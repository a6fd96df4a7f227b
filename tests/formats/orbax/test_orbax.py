"""Orbax's folders: finding them, their trees, older ones, and their damage."""

import json
import shutil
import warnings

import ml_dtypes
import numpy as np
import pytest
import tensorstore
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.formats.orbax.arrays import OrbaxArray
from tensorkeep.formats.storage.local import LocalStorage
from tests.formats.leaves import changes, leaves
from tests.support import DATA, assert_same, assert_tensors, case, corpus_cases

MANAGER, LOOSE = case("orbax-manager"), case("orbax-no-ocdbt")
MADE = [MANAGER, LOOSE, case("orbax-ocdbt-zarr2"), case("orbax-ocdbt-zarr3")]
OLDER = DATA / "orbax-older"
#: What each of the older checkpoints was saved from.
OLDER_TREE = {
    "empty": {},
    "name": "run",
    "params": {
        "half": np.array([1, 2], ml_dtypes.bfloat16),
        "w": np.arange(6, dtype=np.float32).reshape(2, 3),
        "zeros": np.zeros(4, np.float32),
    },
    "rate": 0.5,
    "seq": [np.arange(3, dtype=np.int32), None],
    "step": 7,
}


@pytest.fixture(params=["driver", "no driver"])
def either_route(request, monkeypatch):
    """Where tensorstore cannot reach a storage, it is handed the chunks."""
    if request.param == "no driver":
        monkeypatch.setattr(LocalStorage, "kvstore", lambda self, directory: None)


@pytest.fixture
def run(tmp_path):
    return MANAGER.copied_to(tmp_path / "copy").folder / "run"


@pytest.fixture
def loose(tmp_path):
    return LOOSE.copied_to(tmp_path / "copy").path


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def add_leaf(folder, *keys, kind="jax.Array"):
    parts = [{"key": str(key), "key_type": 1 if isinstance(key, int) else 2} for key in keys]
    entry = {"key_metadata": parts, "value_metadata": {"value_type": kind, "skip_deserialize": 0}}
    label = str(tuple(map(str, keys)))
    edit(folder / "_METADATA", lambda fields: fields["tree_metadata"].update({label: entry}))


@pytest.mark.usefixtures("either_route", "small_blocks")
@pytest.mark.parametrize(
    "sample", [*MADE, *corpus_cases("public", where=lambda e: e["format"] == "orbax")]
)
def test_gives_its_answers_before_and_after_conversion(sample, tmp_path):
    with tk.open(sample.path) as checkpoint:
        assert checkpoint.format == "orbax"
        resolved = sample.expected.get("resolves_to", sample.expected["open"])
        assert checkpoint.path == str(sample.folder / resolved)
    assert_tensors(sample.path, sample.expected["tensors"])
    tk.verify(sample.path)
    tk.convert(sample.path, tmp_path / "native")
    assert_tensors(tmp_path / "native", sample.expected["tensors"])
    assert_same(tk.load(tmp_path / "native"), tk.load(sample.path))


def test_numbers_and_none_are_in_the_tree():
    tree = tk.load(MANAGER.path)
    assert_same([tree["opt_state"][1], tree["rate"], tree["step"]], [None, 0.125, 10])


@pytest.mark.usefixtures("small_blocks")
def test_a_conversion_decodes_a_large_chunk_once(monkeypatch, tmp_path):
    decoded, read = [], OrbaxArray.read
    monkeypatch.setattr(OrbaxArray, "read", lambda *call: decoded.append(call[:2]) or read(*call))
    tk.convert(MADE[2].path, tmp_path / "native")
    assert sum(region.size for array, region in decoded if array.info.shape == (40, 24)) == 960
    assert_tensors(tmp_path / "native", MADE[2].expected["tensors"])


@pytest.mark.parametrize("name", ["", "10", "10/", "10/default", "10/default/_METADATA"])
def test_a_manager_a_step_and_an_item_lead_to_the_latest_tree(name, run):
    shutil.copytree(run / "5", run / "20.orbax-checkpoint-tmp-0")
    assert tk.open(f"{run}/{name}").path == str(run / "10" / "default")


def test_an_unfinished_save_is_passed_over_and_refused(run):
    shutil.copytree(run / "5", run / "20")
    (run / "20" / "commit_success.txt").unlink()
    edit(run / "20" / "_CHECKPOINT_METADATA", lambda x: x.update(commit_timestamp_nsecs=None))
    assert tk.load(run)["step"] == 10
    (run / "20").rename(run / "20.orbax-checkpoint-tmp")
    with pytest.raises(tk.CheckpointNotFoundError, match="not finished"):
        tk.open(run / "20.orbax-checkpoint-tmp")


def test_an_older_step_never_stands_in_for_a_damaged_one(run):
    (run / "10" / "default" / "_METADATA").unlink()
    with pytest.raises(tk.CorruptCheckpointError, match="_METADATA: this file is missing"):
        tk.open(run)
    shutil.rmtree(run / "10" / "default")
    with pytest.raises(tk.CheckpointNotFoundError, match="latest step"):
        tk.open(run)


def test_several_items_are_listed(run):
    shutil.copytree(run / "5" / "default", run / "10" / "ema")
    with pytest.raises(tk.AmbiguousError) as caught:
        tk.open(run)
    assert caught.value.candidates == (str(run / "10" / "default"), str(run / "10" / "ema"))


def test_numbered_trees_are_steps_only_under_the_names_of_steps(tmp_path):
    for name in ("1/checkpoint_9", "1/checkpoint_10", "seeds/seed_1", "seeds/seed_2"):
        shutil.copytree(LOOSE.path, tmp_path / name)
    assert tk.open(tmp_path / "1").path == str(tmp_path / "1" / "checkpoint_10")
    with pytest.raises(tk.CheckpointError, match="seed_1"):
        tk.open(tmp_path / "seeds")


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("name", ["0.2.6-msgpack", "0.5.10-aggregated", "0.5.10-zarr2"])
def test_older_checkpoints(name, tmp_path):
    assert_same(tk.load(OLDER / name), OLDER_TREE)
    tk.convert(OLDER / name, tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), OLDER_TREE)


@pytest.mark.usefixtures("either_route")
def test_chunks_that_an_older_orbax_left_out_are_read_with_a_warning():
    with pytest.warns(tk.CheckpointWarning, match="absent chunks of 'params.zeros'"):
        assert_same(tk.load(OLDER / "0.5.10-zarr3"), OLDER_TREE)


def test_a_tree_that_points_to_arrays_as_t5x_does_is_refused(tmp_path):
    (tmp_path / "checkpoint").write_bytes(b"\x81\xa1w\x82\xa6driver\xa4zarr\xa7kvstore\x80")
    with pytest.raises(tk.UnsupportedFormatError, match="T5X"):
        tk.open(tmp_path)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("recorded", [True, False])
def test_a_missing_chunk_is_an_error(loose, recorded):
    edit(loose / "_METADATA", lambda x: x.update(store_array_data_equal_to_fill_value=recorded))
    (chunk := loose / "params.layer.kernel" / "1.1").unlink()
    with tk.open(loose) as checkpoint:
        assert checkpoint.read("params/layer/kernel", np.s_[:3, :]).shape == (3, 4)
        with pytest.raises(tk.CorruptCheckpointError, match="missing") as caught:
            checkpoint.read("params/layer/kernel")
    assert (caught.value.path, caught.value.key) == (str(chunk), "params/layer/kernel")


@pytest.mark.usefixtures("either_route")
def test_a_chunk_missing_from_a_database_is_an_error(tmp_path):
    path = MADE[3].copied_to(tmp_path / "copy").path
    base = {"driver": "file", "path": f"{path}/"}
    del tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()["encoder.bias/c/0"]
    with pytest.raises(tk.CorruptCheckpointError, match=r"encoder.bias/c/0' is missing"):
        tk.load(path)


@pytest.mark.usefixtures("either_route")
def test_a_database_of_several_levels_with_values_in_other_files(loose):
    edit(loose / "_METADATA", lambda fields: fields.update(use_ocdbt=True))
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 2}
    spec = {"driver": "ocdbt", "base": f"file://{loose}/", "config": config}
    database = tensorstore.KvStore.open(spec | {"value_data_prefix": "my values/"}).result()
    for file in list(loose.glob("*.*/*")):
        database[file.relative_to(loose).as_posix()] = file.read_bytes()
        file.unlink()
    assert_tensors(loose, LOOSE.expected["tensors"])
    shutil.rmtree(loose / "my values")
    with pytest.raises(tk.CorruptCheckpointError, match=r"my values.*missing"):
        tk.load(loose)


def test_a_database_cannot_name_a_file_outside(loose):
    edit(loose / "_METADATA", lambda fields: fields.update(use_ocdbt=True))
    spec = {"driver": "ocdbt", "base": "memory://", "btree_node_data_prefix": "../"}
    context = tensorstore.Context()
    memory = tensorstore.KvStore.open("memory://", context=context).result()
    tensorstore.KvStore.open(spec, context=context).result()["key"] = b"value"
    for name in memory.list().result():
        (loose / name.decode()).write_bytes(memory[name])
    with pytest.raises(tk.UnsupportedFormatError, match="not inside this folder"):
        tk.open(loose)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "%2e%2e/outside", "{}/outside"])
def test_a_key_cannot_lead_outside(name, loose):
    shutil.copytree(loose / "moments.0", loose.parent / "outside")
    add_leaf(loose, name.format(loose.parent))
    with pytest.raises(tk.UnsupportedFormatError, match="not inside this folder"):
        tk.open(loose)


@pytest.mark.parametrize(
    ("keys", "kind", "problem"),
    [
        (["params.half"], "jax.Array", "both stored as"),
        (["params/half"], "None", "key or a type of its own"),
        (["x"], "QuantizedArray", "handler for 'QuantizedArray'"),
        (["x"], "jax.Array", "'x' is missing"),
        (["x"], "string", "_strings.json"),
        (["moments", 1 << 40], "None", "impossible index"),
        (["moments", "x"], "None", "malformed"),
        (["params", "half", "x"], "None", "under a leaf"),
        (["x"] * 500, "None", "nesting"),
    ],
)
def test_a_tree_is_refused_rather_than_read_in_part(keys, kind, problem, loose):
    add_leaf(loose, *keys, kind=kind)
    with pytest.raises(tk.CheckpointError, match=problem):
        tk.open(loose)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [1 << 40], "chunks": [1 << 40]},
        {"chunks": [1 << 40]},
        {"shape": [1 << 40]},
        {"shape": [1 << 40], "fill_value": 0},
        {"shape": [1 << 40], "chunks": [1 << 30], "fill_value": 0},
    ],
)
def test_impossible_sizes_are_refused_before_allocating(change, loose):
    edit(loose / "_METADATA", lambda fields: fields.pop("store_array_data_equal_to_fill_value"))
    edit(loose / "moments.0" / ".zarray", lambda fields: fields.update(change))
    with pytest.raises(tk.CheckpointError, match=r"cannot hold|missing|limit"):
        tk.load(loose)


def test_a_folder_that_is_replaced_while_open_is_noticed(loose):
    with tk.open(loose) as checkpoint:
        edit(loose / "_METADATA", lambda fields: fields.update(custom_metadata={"run": 2}))
        with pytest.raises(tk.CorruptCheckpointError, match="Open it again"):
            checkpoint.read("moments/0")


def assert_refused_or_contained(folder, file, original):
    """Assert that damage to `file` is refused, or changes only what that file alone records."""
    with warnings.catch_warnings(action="ignore", category=tk.CheckpointWarning):
        try:
            loaded = tk.load(folder)
        except tk.CheckpointError as error:
            if isinstance(error, MemoryError) or str(folder) not in str(error):
                pytest.fail(f"a size was believed, or the error names no file: {error}")
            return
        changed = changes(loaded, original)
        if changed:
            assert not tk.verify(folder).checksummed
    top = file.relative_to(folder).parts[0]
    if (owner := top.replace(".", "/")) in leaves(original):  # The folder of one array.
        is_metadata = file.name in (".zarray", "zarr.json")
        assert changed in ({}, {owner: "value"}, {owner: "type"} if is_metadata else {})
    elif top == "_strings.json":
        assert changed in ({}, {"name": "value"})
    elif top == "checkpoint" and (folder / "_METADATA").exists():
        entries = json.loads((folder / "_METADATA").read_text())["tree_metadata"].values()
        held = tuple(
            "".join(f"{part['key']}/" for part in entry["key_metadata"])
            for entry in entries
            if entry["value_metadata"]["skip_deserialize"]
        )
        assert [key for key in changed if not f"{key}/".startswith(held)] == []
    elif top == "checkpoint":  # It holds the whole tree, and every value but those of this array.
        assert changed.get("params/w") != "value"
    else:
        # These databases keep all values in their checksummed nodes, _METADATA has each path
        # twice, and the other files hold nothing of the tree.
        assert_same(loaded, original)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Folders to damage, each with the tree that it holds."""
    root = tmp_path_factory.mktemp("orbax")
    sources = [
        MANAGER.path / "default",
        *(each.path for each in MADE[1:]),
        *sorted(OLDER.iterdir()),
    ]
    folders = [shutil.copytree(source, root / str(i)) for i, source in enumerate(sources)]
    with warnings.catch_warnings(action="ignore", category=tk.CheckpointWarning):
        return [(folder, tk.load(folder)) for folder in folders]


@settings(max_examples=250)
@given(random=st.randoms(use_true_random=True))
@pytest.mark.slow
def test_a_damaged_file_is_refused_or_changes_only_what_it_records(copies, random):
    folder, original = random.choice(copies)
    file = random.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    whole = file.read_bytes()
    at = random.randrange(len(whole))
    flipped = whole[:at] + bytes([whole[at] ^ 1 << random.randrange(8)]) + whole[at + 1 :]
    widened = whole[:at] + b"99999999999" + whole[at:]
    file.unlink()
    if (damaged := random.choice([flipped, flipped, widened, whole[:at], None])) is not None:
        file.write_bytes(damaged)
    try:
        assert_refused_or_contained(folder, file, original)
    finally:
        file.write_bytes(whole)


@settings(max_examples=250)
@given(random=st.randoms(use_true_random=True))
@pytest.mark.slow
def test_altered_json_is_refused_or_changes_only_what_it_records(copies, random):
    folder, original = random.choice([copies[1], copies[-1]])
    names = ("_METADATA", ".zarray", "zarr.json", "_strings.json", "_CHECKPOINT_METADATA")
    file = random.choice(sorted(path for path in folder.rglob("*") if path.name in names))
    whole = file.read_bytes()
    places = [(root := [json.loads(whole)], 0)]
    for parent, key in places:
        if isinstance(node := parent[key], dict | list):
            places += [(node, k) for k in (node if isinstance(node, dict) else range(len(node)))]
    parent, key = random.choice(places)
    parent[key] = random.choice(
        [None, True, -1, 0, 3, 1 << 31, 1 << 61, 1.5, "", "|S9", "\ud800", [], [1], [[]], {}]
    )
    file.write_text(json.dumps(root[0]))
    if key == "tree_metadata" and parent[key] == {}:  # This is a valid list of no leaves.
        original = {}
    try:
        assert_refused_or_contained(folder, file, original)
    finally:
        file.write_bytes(whole)
