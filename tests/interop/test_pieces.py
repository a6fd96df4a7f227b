"""Real pieces of checkpoints are named as such, and real loaders take our safetensors files."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import torch
from accelerate.utils.modeling import load_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorkeep as tk
from tests.support import assert_same

ARRAYS = {"a": np.arange(64, dtype="f4").reshape(8, 8), "b": np.ones(8, "f4")}
TENSORS = {key: torch.from_numpy(values) for key, values in ARRAYS.items()}
both_layouts = pytest.mark.parametrize("zipped", [True, False])


def as_arrays(tensors):
    return {key: tensors[key].numpy() for key in sorted(tensors)}


@pytest.fixture
def mesh():
    """Rank 1 of 2, in a process group that opens no connection."""
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield DeviceMesh("cpu", [0, 1])
    torch.distributed.destroy_process_group()


@both_layouts
def test_a_dtensor_is_named_as_one_ranks_shard(tmp_path, mesh, zipped):
    half = DTensor.from_local(TENSORS["a"][4:].clone(), mesh, [Shard(0)])
    state = {"w": half, "p": torch.nn.Parameter(half)}
    torch.save(state, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    with pytest.warns(tk.CheckpointWarning, match="one rank's shard of a tensor: 'w', 'p'"):
        checkpoint = tk.open(tmp_path / "m.pt")
    assert_same(checkpoint.read("w/_local_tensor"), ARRAYS["a"][4:])


@both_layouts
def test_a_whole_module_gives_every_tensor_and_no_warning(tmp_path, zipped):
    layers = torch.nn.Embedding(4, 3), torch.nn.LSTM(3, 2), torch.nn.BatchNorm1d(2)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(3, 4))
    model[3].weight = model[0].weight
    model.register_buffer("cache", TENSORS["b"], persistent=False)
    torch.save(model, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    expected = as_arrays(model.state_dict() | {"cache": TENSORS["b"]})
    assert_same(dict(sorted(tk.load(tmp_path / "m.pt").items())), expected)


@both_layouts
def test_a_tensor_that_hangs_on_another_is_kept_or_named(tmp_path, zipped):
    weight = torch.nn.Parameter(TENSORS["a"])
    weight.scale = torch.ones(3)
    torch.save({"w": weight}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert_same(tk.load(tmp_path / "m.pt"), {"w": ARRAYS["a"], "w.scale": np.ones(3, "f4")})
    torch.save([weight], tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    with pytest.warns(tk.CheckpointWarning, match=r"left out: 'float32 \[3\]'\."):
        assert_same(tk.load(tmp_path / "m.pt"), [ARRAYS["a"]])


@both_layouts
def test_two_saves_to_one_file_are_named(tmp_path, zipped):
    with open(tmp_path / "m.pt", "wb") as file:
        for key, tensor in TENSORS.items():
            torch.save({key: tensor}, file, _use_new_zipfile_serialization=zipped)
    with pytest.warns(tk.CheckpointWarning, match="several files were joined"):
        loaded = tk.load(tmp_path / "m.pt")
    key = "b" if zipped else "a"
    assert_same(loaded, {key: ARRAYS[key]})


def test_an_orbax_step_warns_only_if_it_was_never_committed(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(5, args=ocp.args.StandardSave(ARRAYS))
    assert_same(tk.load(tmp_path), ARRAYS)
    for mark in tmp_path.rglob("commit_success.txt"):
        mark.unlink()
    assert_same(tk.load(tmp_path), ARRAYS)
    notes = tmp_path / "5" / "_CHECKPOINT_METADATA"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"commit_timestamp_nsecs": None}))
    with pytest.warns(tk.CheckpointWarning, match="never committed"):
        assert_same(tk.load(tmp_path), ARRAYS)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 256}, {"metadata": {"by": "me"}}])
@pytest.mark.parametrize("source", [None, "m.ckpt", "plain.safetensors"])
def test_accelerate_and_safetensors_load_our_files(tmp_path, source, options):
    path = tmp_path / "out" / "model.safetensors"
    if source is None:
        tk.save(path, ARRAYS, **options)
    else:
        safetensors.numpy.save_file(ARRAYS, tmp_path / "plain.safetensors", options.get("metadata"))
        tk.convert(tmp_path / "plain.safetensors", tmp_path / "m.ckpt")
        tk.convert(tmp_path / source, path, max_shard_size=options.get("max_shard_size"))
    files = [str(file) for file in sorted(path.parent.glob("*.safetensors"))]
    assert_same(as_arrays({k: v for f in files for k, v in load_state_dict(f).items()}), ARRAYS)
    assert_same(
        {k: v for f in files for k, v in sorted(safetensors.numpy.load_file(f).items())}, ARRAYS
    )
    assert "format" not in tk.open(path).metadata
