"""Files that Flax wrote, against its own reading of them."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import torch
from flax import config, serialization
from flax.training import checkpoints, train_state

import tensorkeep as tk
from tensorkeep import dtypes
from tests.support import assert_same, random_tensor

IMAGES = np.random.default_rng(0).normal(size=(2, 6, 6, 3)).astype("f4")


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(4, (3, 3), padding="VALID")(x)).mean((1, 2))
        return nn.Dense(2)(nn.relu(nn.Dense(4)(x)))


@pytest.fixture(scope="module")
def variables():
    shapes = jax.eval_shape(Net().init, jax.random.key(0), IMAGES)
    random = np.random.default_rng(1)
    return jax.tree.map(lambda each: random.normal(size=each.shape).astype("f4"), shapes)


def assert_as_flax_reads(path):
    assert tk.open(path).format == "flax-msgpack"
    assert_same(tk.load(path), serialization.msgpack_restore(path.read_bytes()))


@pytest.mark.parametrize("serialize", [serialization.to_bytes, serialization.msgpack_serialize])
@pytest.mark.usefixtures("small_blocks")
def test_every_dtype_and_kind_of_leaf(tmp_path, monkeypatch, serialize):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    shapes = [(), (0, 3), (1,), (7, 19)]
    tree = {name: [random_tensor(name, shape) for shape in shapes] for name in dtypes.ITEM_SIZES}
    tree["chunked"] = {name: random_tensor(name, (7, 19)) for name in dtypes.ITEM_SIZES}
    tree["scalars"] = {name: random_tensor(name, ())[()] for name in dtypes.ITEM_SIZES}
    tree["plain"] = {"z": 1j, "none": None, "empty": {}, "text": "é", "big": 2**63, "raw": b"\0"}
    (tmp_path / "m").write_bytes(serialize(tree))
    assert_as_flax_reads(tmp_path / "m")


def test_a_legacy_checkpoint_loads_and_restores(tmp_path, variables):
    def new_state(params):
        return train_state.TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))

    state = new_state(variables).apply_gradients(grads=variables)
    with config.temp_flip_flag("use_orbax_checkpointing", False):
        checkpoints.save_checkpoint(tmp_path, state, 1000)
    assert_as_flax_reads(tmp_path / "checkpoint_1000")
    restored = tk.load(tmp_path, like=new_state(variables))
    assert serialization.to_bytes(restored) == serialization.to_bytes(state)


def test_converts_into_a_torch_model_with_equal_outputs(tmp_path, variables):
    layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    layers += [torch.nn.Flatten(), torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)]
    model = torch.nn.Sequential(*layers)
    torch.save(model.state_dict(), tmp_path / "like.pt")
    (tmp_path / "m.msgpack").write_bytes(serialization.to_bytes(variables))
    tk.convert(tmp_path / "m.msgpack", tmp_path / "m.safetensors", like=tmp_path / "like.pt")
    weights = tk.load(tmp_path / "m.safetensors")
    model.load_state_dict({key: torch.from_numpy(each) for key, each in weights.items()})
    found = model(torch.from_numpy(IMAGES).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(found, Net().apply(variables, IMAGES), rtol=1e-4)
