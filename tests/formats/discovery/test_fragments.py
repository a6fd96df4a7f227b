"""A part is never taken for the whole, and a whole is never called a part."""

import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest

import tensorkeep as tk
from tests.formats.pytorch.test_torch import (
    VALUES,
    call,
    dumped,
    mapping,
    tar_file,
    tensor,
    zip_file,
)
from tests.support import assert_same, case
from tests.tools.commands import cli

TREE = {"a": np.arange(100.0), "b": np.ones(100)}
EXTRA = b"extra" * 60


def loads_with_warning(path, text):
    with pytest.warns(tk.CheckpointWarning, match=text) as caught:
        loaded = tk.load(path)
    assert len(caught) == 1
    return loaded


def written(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def legacy_file(opcodes):
    head = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    tail = pickle.dumps(["0"], 2) + struct.pack("<q", 6) + VALUES.tobytes()
    return b"".join(pickle.dumps(each, 2) for each in head) + b"\x80\x02" + opcodes + b"." + tail


def npz_file(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def sample(folder, kind):
    """Return a checkpoint of this kind, and the file of it that has the values."""
    state = mapping(("w", tensor()))
    made = {"zip": zip_file(state), "legacy": legacy_file(state), "tar": tar_file()}
    if data := {**made, "numpy": npz_file(**TREE)}.get(kind):
        return (written(folder / "m", data),) * 2
    if kind == "v1":
        path = case("v1-single-file").copied_to(folder / "v1").folder / "model.ckpt"
        return path, path
    name, options, pattern = {
        "native": ("m", {}, "m/*/*/c*"),
        "zstd": ("m", {"compression": "zstd"}, "m/*/*/c*"),
        "manifest": ("m", {}, "m/tensorkeep.json"),
        "bundle": ("m.ckpt", {}, "*.data-*"),
        "bundle-index": ("m.ckpt", {}, "*.index"),
        "safetensors": ("m.safetensors", {}, "m.*"),
        "shard": ("m.safetensors", {"max_shard_size": 800}, "m-00002*"),
        "npz": ("m.npz", {}, "m.*"),
    }[kind]
    tk.save(folder / name, TREE, **options)
    return folder / name, next(folder.glob(pattern))


@pytest.mark.parametrize("kind", ["zip", "legacy", "tar", "numpy", "npz", "bundle"])
def test_bytes_after_the_end_are_named_and_the_values_still_load(tmp_path, kind):
    path, file = sample(tmp_path, kind)
    good, size = tk.load(path), file.stat().st_size
    written(file, file.read_bytes() + EXTRA)
    text = rf"{file.name}' has 300 bytes after .* \(from byte {size:,}\)"
    assert_same(loads_with_warning(path, text), good)


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize(
    "kind", ["native", "zstd", "manifest", "bundle-index", "safetensors", "shard", "v1"]
)
def test_other_formats_refuse_a_file_that_is_too_long(tmp_path, kind, twice):
    path, file = sample(tmp_path, kind)
    written(file, file.read_bytes() + (file.read_bytes() if twice else EXTRA))
    with pytest.raises(tk.CorruptCheckpointError, match=file.name):
        tk.load(path)


@pytest.mark.parametrize("kind", ["zip", "legacy", "tar", "numpy", "npz", "bundle"])
def test_two_saves_in_one_file_are_named(tmp_path, kind):
    path, file = sample(tmp_path, kind)
    good, size = tk.load(path), file.stat().st_size
    written(file, 2 * file.read_bytes())
    assert_same(loads_with_warning(path, f"has {size:,} bytes (before|after)"), good)


@pytest.mark.parametrize("first", ["numpy", "npz"])
def test_of_two_joined_archives_the_last_is_read_as_in_numpy(tmp_path, first):
    tk.save(tmp_path / "last.npz", {"w": VALUES})
    data = sample(tmp_path, first)[1].read_bytes() + (tmp_path / "last.npz").read_bytes()
    assert_same(loads_with_warning(written(tmp_path / "both", data), "before"), {"w": VALUES})


@pytest.mark.parametrize("lost", ["a.npy", "b.npy", "c.npy"])
def test_a_member_that_the_directory_omits_is_named(tmp_path, lost):
    path = written(tmp_path / "m.npz", npz_file(**TREE, c=np.ones(50)))
    with zipfile.ZipFile(path, "a") as archive:
        archive.filelist.remove(archive.getinfo(lost))
        archive.comment = b""  # So that the directory is written again.
    assert set(loads_with_warning(path, "were not read")) == set("abc") - {lost[0]}


def test_padding_is_not_named(tmp_path):
    path, file = sample(tmp_path, "bundle")
    written(file, file.read_bytes() + bytes(56))
    assert_same(tk.load(path), TREE)
    with zipfile.ZipFile(tmp_path / "m.npz", "w") as archive:
        for key, values in TREE.items():
            entry = zipfile.ZipInfo(f"{key}.npy")
            entry.extra = b"FB" + struct.pack("<H", 4000) + bytes(4000)
            with archive.open(entry, "w", force_zip64=True) as member:
                np.save(member, values)
    assert_same(tk.load(tmp_path / "m.npz"), TREE)


def restore_by_name(path):
    tk.Saver({"a": tk.Variable(np.zeros(100))}).restore(None, path)


@pytest.mark.parametrize(
    "use",
    [
        tk.open,
        tk.verify,
        restore_by_name,
        lambda path: tk.load(path, like={key: np.zeros(100) for key in TREE}),
        lambda path: tk.diff(path, path),
        lambda path: tk.convert(path, path.with_name("out")),
    ],
)
def test_every_way_of_reading_gives_the_warning(tmp_path, use):
    with pytest.warns(tk.CheckpointWarning, match="300 bytes after"):
        use(written(tmp_path / "m.npz", npz_file(**TREE) + EXTRA))


@pytest.mark.filterwarnings("default::tensorkeep.CheckpointWarning")
def test_the_command_line_gives_the_warning(tmp_path):
    path = written(tmp_path / "m.npz", npz_file(**TREE) + EXTRA)
    assert "300 bytes after" in cli("convert", path, tmp_path / "out").stderr


@pytest.mark.parametrize("layout", [zip_file, legacy_file])
class TestPickles:
    def test_a_tensor_with_no_place_in_the_tree_is_named(self, tmp_path, layout):
        opcodes = b"}(" + dumped("w") + tensor() + tensor(2, (3,)) + dumped(1) + b"u"
        loaded = loads_with_warning(written(tmp_path / "m", layout(opcodes)), r"float32 \[3\]")
        assert_same(loaded["w"], VALUES)

    def test_a_tensor_that_the_pickle_discards_is_named(self, tmp_path, layout):
        path = written(tmp_path / "m", layout(tensor() + b"0" + mapping(("n", dumped(1)))))
        assert loads_with_warning(path, r"left out: 'float32 \[6\]'") == {"n": 1}

    @pytest.mark.parametrize("in_state", [False, True])
    def test_an_early_parameter_keeps_its_values(self, tmp_path, layout, in_state):
        name = "torch.nn.parameter.Parameter"
        flags = call(name, tensor()) + dumped((True, False, None))
        opcodes = call(name) + b"(" + tensor() + b"NN\x88\x89t" if in_state else flags
        path = written(tmp_path / "m", layout(mapping(("w", opcodes + b"b"))))
        assert_same(tk.load(path), {"w": VALUES})


def test_a_storage_that_the_pickle_does_not_use_is_named(tmp_path):
    path = written(tmp_path / "m", zip_file(mapping(("n", dumped(1)))))
    assert loads_with_warning(path, "does not use its members 'model/data/0'") == {"n": 1}


class TestShards:
    @pytest.fixture
    def index(self, tmp_path):
        tk.save(tmp_path / "m.safetensors", TREE, max_shard_size=800)
        return tmp_path / "m.safetensors.index.json"

    def test_one_shard_points_to_its_index_and_is_known_without_it(self, tmp_path, index):
        shard = tmp_path / "m-00002-of-00002.safetensors"
        assert_same(loads_with_warning(shard, f"open .*{index.name}"), {"b": TREE["b"]})
        loads_with_warning(shard.rename(tmp_path / "renamed"), "only one shard")

    def test_a_shard_of_any_name_is_known_by_its_index(self, tmp_path):
        for key in TREE:
            written(tmp_path / f"{key}.bin", zip_file(mapping((key, tensor()))))
        files = {key: f"{key}.bin" for key in TREE}
        (tmp_path / "m.bin.index.json").write_text(json.dumps({"weight_map": files}))
        assert_same(tk.load(tmp_path), {"a": VALUES, "b": VALUES})
        loads_with_warning(tmp_path / "a.bin", "m.bin.index.json")

    def test_a_keras_shard_is_known_with_or_without_its_index(self, tmp_path):
        folder = case("keras3-sharded").copied_to(tmp_path / "k").folder
        loads_with_warning(folder / "model_00002.weights.h5", "model.weights.json")
        (folder / "model.weights.json").unlink()
        loads_with_warning(folder / "model_00002.weights.h5", "only one shard")
        with pytest.raises(tk.CorruptCheckpointError, match="index is missing"):
            tk.open(folder)

    def test_an_index_that_omits_a_shard_is_named(self, tmp_path):
        shard = written(tmp_path / "m-00001-of-00003.bin", zip_file(mapping(("w", tensor()))))
        (tmp_path / "m.bin.index.json").write_text(json.dumps({"weight_map": {"w": shard.name}}))
        loads_with_warning(tmp_path, "names 1 shard, .* there are 3")

    @pytest.mark.parametrize("by_folder", [False, True])
    @pytest.mark.parametrize("text", ['{"weight_map": {},}', '{"weight_m', "{}", "[]", "{'a': 1}"])
    def test_a_malformed_index_is_called_malformed(self, index, text, by_folder):
        index.write_text(text)
        with pytest.raises(tk.CorruptCheckpointError, match=f"{index.name}: .* malformed"):
            tk.open(index.parent if by_folder else index)


def last_of(folder, names):
    data = zip_file(mapping(("w", tensor())))
    return [written(folder / name, data) for name in names.split()][-1]


@pytest.mark.parametrize(
    "names",
    [
        "pytorch_model-00001-of-00002.bin",
        "pytorch_model_00002-of-00072.bin",
        "model-1-of-61.bin",
        "consolidated.01.pth",
        "consolidated.01.pth consolidated.00.pth",
        "mp_rank_01/model_optim_rng.pt mp_rank_00/model_optim_rng.pt",
        "mp_rank_00_001/m.pt mp_rank_00_000/m.pt",
        "zero_pp_rank_1_mp_rank_00_optim_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "layer_03-model_01-model_states.pt layer_03-model_00-model_states.pt",
        "model_world_size_2_rank_0.pt",
        "rank1.pt rank0.pt",
        "rank00.pt rank01.pt rank12.pt",
        "shard_2.pt shard_1.pt",
    ],
)
def test_a_piece_is_known_by_its_name_and_neighbours(tmp_path, names):
    loaded = loads_with_warning(last_of(tmp_path, names), "only one (rank|shard)")
    assert_same(loaded, {"w": VALUES})


@pytest.mark.parametrize(
    "names",
    [
        "model-00001-of-00001.bin",
        "fold-1-of-5.pt",
        "consolidated.00.pth",
        "mp_rank_00/model_optim_rng.pt",
        "model_world_size_1_rank_0.pt",
        "lora_rank1.pt lora_rank2.pt lora_rank8.pt",
        "part1.pt part2.pt",
        "tp1/m.pt tp2/m.pt",
        "worker0/m.pt worker1/m.pt",
        "epoch_00001.weights.h5 epoch_00002.weights.h5",
        "step_00000.weights.h5 step_10000.weights.h5",
    ],
)
def test_a_whole_checkpoint_with_a_number_in_its_name_gives_no_warning(tmp_path, names):
    assert_same(tk.load(last_of(tmp_path, names)), {"w": VALUES})


def test_an_uncommitted_orbax_step_is_passed_over_or_named(tmp_path):
    run = case("orbax-manager").copied_to(tmp_path / "copy").folder / "run"
    good = {step: tk.load(run / step) for step in ("5", "10")}

    def uncommit(step):
        for mark in (run / step).rglob("commit_success.txt"):
            mark.unlink()
        notes = run / step / "_CHECKPOINT_METADATA"
        notes.write_text(
            json.dumps(json.loads(notes.read_text()) | {"commit_timestamp_nsecs": None})
        )

    uncommit("10")
    assert_same(tk.load(run), good["5"])
    for path in (run / "10", run / "10" / "default", run / "10" / "default" / "_METADATA"):
        assert_same(loads_with_warning(path, "10': Orbax never committed"), good["10"])
    uncommit("5")
    loads_with_warning(run, "never committed")


def test_one_process_of_an_orbax_save_is_refused():
    with pytest.raises(tk.CheckpointError, match=r"ocdbt\.process_0"):
        tk.load(case("orbax-manager").folder / "run" / "5" / "default" / "ocdbt.process_0")
