"""Orbax restores what we write."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import linen, nnx
from flax.core import FrozenDict

import tensorkeep as tk
from tests.formats.orbax.test_writer import DTYPES
from tests.interop.test_orbax_writes import plain, train_state
from tests.support import assert_same, flip_bit, random_tensor, run_python

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same(*(jax.tree.leaves(jax.tree.map(plain, tree)) for tree in (actual, expected)))


def saved_by_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


def restore(path, target=None):
    return ocp.StandardCheckpointer().restore(path, target)


@pytest.mark.usefixtures("small_blocks")
def test_every_kind_of_leaf_restores_as_if_orbax_had_saved_it(tmp_path):
    tree = {
        "dtypes": {name: random_tensor(name, (7, 19)) for name in DTYPES},
        "zeros": np.zeros((9, 9)),
        "values": (1, 2.5, True, None, [{}, [], ()], optax.EmptyState()),
        "named": collections.OrderedDict(b={3: np.ones(())}, a={"../x.y": np.ones(1)}),
    }
    tk.save(ours := tmp_path / "ours", tree, format="orbax", metadata={"by": "us"})
    theirs = saved_by_orbax(tmp_path / "theirs", tree)
    assert_equal(restore(ours, tree), tree)
    for checkpointer in (ocp.StandardCheckpointer(), ocp.PyTreeCheckpointer()):
        assert_equal(checkpointer.restore(ours), checkpointer.restore(theirs))
    described = ocp.StandardCheckpointer().metadata(ours)
    assert described.custom_metadata == {"by": "us"}
    found = described.item_metadata["dtypes"]["bfloat16"]
    assert (found.shape, found.dtype) == ((7, 19), jnp.bfloat16)


def test_text_and_empty_arrays_restore_and_damage_does_not(tmp_path):
    tree = {"a": {"b/c": "é"}, "empty": np.ones((0, 2)), "w": np.ones(999)}
    tk.save(path := tmp_path / "m", tree, format="orbax")
    assert_equal(ocp.PyTreeCheckpointer().restore(path, tree), tree)
    flip_bit(max((path / "d").iterdir(), key=lambda file: file.stat().st_size), 8000)
    with pytest.raises(Exception, match=r"(?i)digest|checksum|crc"):
        restore(path)


def test_a_manager_restores_a_training_state(tmp_path):
    state = train_state()
    tree = {"state": state, "frozen": FrozenDict(a=FrozenDict(), b=jnp.ones(2))}
    tk.save(tmp_path / "5/default", tree, format="orbax")
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.latest_step() == 5
        assert_equal(manager.restore(5)["state"]["params"], state.params)
        assert_equal(manager.restore(5, args=ocp.args.StandardRestore(tree)), tree)


def nnx_state(seed):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    return nnx.split(model)


def test_an_nnx_model_gives_the_same_outputs(tmp_path):
    graph, state = nnx_state(0)
    tk.save(tmp_path / "m", state, format="orbax")
    restored = restore(tmp_path / "m", nnx_state(1)[1])
    assert_equal(restored, state)
    assert [x.dtype for x in jax.tree.leaves(restored)] == [x.dtype for x in jax.tree.leaves(state)]
    assert_equal(*(nnx.merge(graph, each)(jnp.ones((2, 3))) for each in (restored, state)))


@pytest.mark.parametrize("flat", [False, True])
def test_nothing_is_lost_by_way_of_the_native_format(flat, tmp_path):
    keys = {"a/key": jax.random.split(jax.random.key(1, impl="rbg")), "b": jax.random.PRNGKey(2)}
    tree = keys if flat else {"state": train_state(), "nnx": nnx_state(0)[1], "keys": keys}
    theirs = saved_by_orbax(tmp_path / "theirs", tree)
    tk.convert(theirs, tmp_path / "native")
    tk.convert(tmp_path / "native", ours := tmp_path / "ours", format="orbax")
    for target in (None, tree, jax.eval_shape(lambda: tree)):
        actual, expected = restore(ours, target), restore(theirs, target)
        assert_equal(actual, expected)
        for left, right in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            assert getattr(left, "dtype", None) == getattr(right, "dtype", None)


def test_torch_weights_fill_a_template_of_flax(tmp_path):
    old = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    new = linen.Sequential([linen.Dense(4), linen.relu, linen.Dense(2)])
    x = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
    torch.save(old.state_dict(), tmp_path / "old.pt")
    blank = new.init(jax.random.key(0), x)
    template = saved_by_orbax(tmp_path / "template", blank)
    tk.convert(tmp_path / "old.pt", tmp_path / "new", format="orbax", like=template)
    outputs = new.apply(restore(tmp_path / "new", blank), x)
    np.testing.assert_allclose(outputs, old(torch.from_numpy(x)).detach(), atol=1e-6)


SHARDED = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
target = {"w": jax.ShapeDtypeStruct((14, 6), np.int32, sharding=sharding)}
arguments = ocp.checkpoint_utils.construct_restore_args(target)
for tree in (
    ocp.StandardCheckpointer().restore(sys.argv[1], target),
    ocp.PyTreeCheckpointer().restore(sys.argv[1], target, restore_args=arguments),
):
    print(tree["w"].sharding == sharding, np.array_equal(tree["w"].ravel(), np.arange(84)))
"""


@pytest.mark.usefixtures("small_blocks")
def test_an_array_restores_onto_several_devices(tmp_path):
    tk.save(tmp_path / "m", {"w": np.arange(84, dtype=np.int32).reshape(14, 6)}, format="orbax")
    devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    assert run_python("-c", SHARDED, tmp_path / "m", env=devices).stdout == "True True\n" * 2
