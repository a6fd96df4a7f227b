"""The real Keras 2, Keras 3, safetensors and NumPy load what we write."""

import keras
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tf_keras
import torch
from huggingface_hub import snapshot_download

import tensorkeep as tk
from tensorkeep.formats.safetensors.reader import DTYPES
from tests.support import assert_same, random_tensor

X = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")


def test_4_bit_floats_of_safetensors_have_torchs_values(tmp_path, small_blocks):
    from torch.onnx._internal.exporter._type_casting import unpack_float4x2_as_uint8

    packed = torch.from_numpy(random_tensor("uint8", (33, 17))).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"w": packed, "b": torch.ones(2)}, path := tmp_path / "m")
    found = tk.load(path)
    assert (found["w"].dtype.name, found["b"].tolist()) == ("float4_e2m1fn", [1, 1])
    assert_same(found["w"].view(np.uint8), unpack_float4x2_as_uint8(packed))
    with tk.open(path) as opened:
        assert_same(opened.read("w", tk.Region((3, 5), (20, 7))), found["w"][3:23, 5:12])


def model_of(library, dtype=None):
    library.backend.clear_session()
    layers = library.layers
    inner = library.Sequential(
        [layers.Dense(4, dtype=dtype), layers.BatchNormalization()], name="z"
    )
    inputs = library.Input((5, 3))
    outputs = layers.Dense(2, name="a")(layers.Dropout(0.0)(inner(layers.LSTM(4)(inputs))))
    model = library.Model(inputs, outputs)
    model.compile("adam", "mse")
    model.train_on_batch(X, X[:, 0, :2])
    return model


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("library", "ending", "dtype"),
    [(tf_keras, ".h5", None), (keras, ".weights.h5", None), (keras, ".weights.h5", "bfloat16")],
)
def test_keras_loads_our_weights(tmp_path, library, ending, dtype, like):
    old, new = model_of(library, dtype), model_of(library, dtype)
    old.save_weights(str(tmp_path / f"old{ending}"))
    new.save_weights(str(tmp_path / f"new{ending}"))
    if like:
        tk.save(tmp_path / "native", tk.load(tmp_path / f"old{ending}"))
    else:
        tk.convert(tmp_path / f"old{ending}", tmp_path / "native")
    template = tmp_path / f"new{ending}" if like else None
    tk.convert(tmp_path / "native", tmp_path / f"out{ending}", like=template)
    new.load_weights(str(tmp_path / f"out{ending}"))
    assert_same(new.get_weights(), old.get_weights())


def test_keras_2_loads_a_whole_model_with_its_optimizer(tmp_path):
    old = model_of(tf_keras)
    old.save(tmp_path / "old.h5")
    tk.convert(tmp_path / "old.h5", tmp_path / "native")
    tk.convert(tmp_path / "native", tmp_path / "out.h5")
    new = tf_keras.models.load_model(tmp_path / "out.h5")
    for model in (old, new):
        model.train_on_batch(X, X[:, 0, :2])
    assert_same(new.get_weights(), old.get_weights())


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_both_read_the_names_and_the_configuration_in_a_legacy_file(tmp_path, library):
    old, new = model_of(library), model_of(library)
    old.save(tmp_path / "old.h5")
    tk.convert(tmp_path / "old.h5", tmp_path / "out.h5")
    new.load_weights(str(tmp_path / "out.h5"), by_name=True)
    for model in (new, library.models.load_model(tmp_path / "out.h5", compile=False)):
        assert_same(model.get_weights(), old.get_weights())


@pytest.mark.parametrize("name", ["old.keras", "old.weights.json"])
def test_an_archive_or_shards_of_keras_3_become_its_weights_file(tmp_path, name):
    old, new = model_of(keras), model_of(keras)
    if name.endswith(".keras"):
        old.save(tmp_path / name)
    else:
        old.save_weights(tmp_path / name, max_shard_size=400 / 2**30)
    tk.convert(tmp_path / name, tmp_path / "out.weights.h5")
    new.load_weights(tmp_path / "out.weights.h5")
    assert_same(new.get_weights(), old.get_weights())


@pytest.mark.parametrize("size", [None, 40])
def test_safetensors_loads_every_dtype(tmp_path, size):
    arrays = {name: random_tensor(name, (3, 2)) for name in DTYPES.values()}
    tree = arrays | {"text": np.array(["a"]), "epoch": 3}
    tk.save(tmp_path / "model.safetensors", tree, metadata={"a": "é"}, max_shard_size=size)
    loaded = {}
    for file in tmp_path.glob("*.safetensors"):
        loaded |= safetensors.torch.load_file(file)
        with safetensors.safe_open(file, "pt") as opened:
            assert opened.metadata()["a"] == "é"
    assert loaded.keys() == arrays.keys()
    for name, tensor in loaded.items():
        assert (tensor.dtype, tensor.shape) == (getattr(torch, name), (3, 2))
        assert tensor.view(torch.uint8).numpy().tobytes() == arrays[name].tobytes()


def test_a_real_model_goes_round_every_format_bit_for_bit(tmp_path):
    folder = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2",
        allow_patterns=["model.safetensors", "config.json"],
    )
    expected, path = safetensors.numpy.load_file(f"{folder}/model.safetensors"), folder
    for name in ("native", "model.ckpt", "model.safetensors"):
        path = tk.convert(path, tmp_path / name).target
    assert_same(sorted(safetensors.numpy.load_file(path).items()), sorted(expected.items()))
    assert tk.open(path).metadata == {"format": "pt"}
    tk.convert(path, tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as loaded:
        assert_same(sorted(loaded.items()), sorted(expected.items()))
