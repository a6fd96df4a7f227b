"""What Orbax writes now, we read as Orbax restores it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState

import tensorkeep as tk
from tests.support import assert_same, random_tensor, run_python

LAYOUTS = [
    pytest.param({"use_ocdbt": ocdbt, "use_zarr3": zarr3}, id=f"ocdbt={ocdbt}-zarr3={zarr3}")
    for ocdbt in (True, False)
    for zarr3 in (True, False)
]
DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint32", "int64", "uint64", "int4", "bfloat16"),
    *("float16", "float32", "float64", "complex64", "float8_e4m3fn", "float8_e5m2"),
]


def plain(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def assert_restores_alike(path, restored):
    """Mapping over a tree also sorts its dicts."""
    assert_same(jax.tree.map(plain, tk.load(path)), jax.tree.map(plain, restored))


def train_state():
    model = linen.Dense(5, param_dtype=jnp.bfloat16)
    params = model.init(jax.random.key(0), jnp.ones((1, 3)))
    tx = optax.chain(optax.clip(1.0), optax.adamw(0.1))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    return state.apply_gradients(grads=params)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_state_and_every_kind_of_leaf(layout, tmp_path):
    tree = {
        "state": train_state(),
        "keys": (jax.random.key(1), jax.random.split(jax.random.key(2)), jax.random.PRNGKey(3)),
        "dtypes": {name: random_tensor(name, (3, 4)) for name in DTYPES},
        "zeros": jnp.zeros((4, 4)),
        "values": [3, 0.5, True, "text", np.float32(2), None, {}, [], ()],
        "mlp/~/linear_0": {"w": np.ones(2), "a.b": np.arange(2), "é %41": np.arange(3)},
        "a/b": "nested text",
        "numbered": {7: np.ones(1), 12: np.zeros(1)},
    }
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)) as checkpointer:
        checkpointer.save(tmp_path / "ckpt", tree, custom_metadata={"run": [1, "a"]})
        restored = checkpointer.restore(tmp_path / "ckpt")
    tk.convert(tmp_path / "ckpt", tmp_path / "native")
    for path in (tmp_path / "ckpt", tmp_path / "native"):
        assert_restores_alike(path, restored)
        assert tk.open(path).metadata == {"run": [1, "a"]}


def test_arrays_sharded_over_devices_and_cut_into_chunks(tmp_path):
    script = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
values = np.arange(96 * 64, dtype=np.float32).reshape(96, 64)
specs = {"both": P("x", "y"), "columns": P(None, "y"), "copies": P()}
tree = {k: jax.device_put(values, NamedSharding(mesh, spec)) for k, spec in specs.items()}
args = {key: ocp.SaveArgs(chunk_byte_size=2048) for key in tree}
for n in range(4):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=n < 2, use_zarr3=n % 2 == 1)
    ocp.Checkpointer(handler).save(f"{sys.argv[1]}/{n}", tree, save_args=args)
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    done = run_python("-c", script, tmp_path, env=flags)
    assert done.returncode == 0, done.stderr
    values = np.arange(96 * 64, dtype=np.float32).reshape(96, 64)
    for name in "0123":
        assert_same(tk.load(tmp_path / name), dict.fromkeys(["both", "columns", "copies"], values))
        part = tk.open(tmp_path / name).read("both", np.s_[40:70, 30:33])
        assert_same(part, values[40:70, 30:33])


@pytest.mark.parametrize("prefix", [None, "run"])
def test_a_manager_gives_its_latest_step(prefix, tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix=prefix, step_format_fixed_length=4)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": jnp.full(2, step), "step": step}))
        manager.wait_until_finished()
        assert_restores_alike(tmp_path, manager.restore(10))


def test_a_manager_with_named_items(tmp_path):
    items = {"state": ocp.args.StandardSave(train_state()), "data": ocp.args.JsonSave({"at": 1})}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items))
        manager.wait_until_finished()
        assert tk.open(tmp_path).path == str(tmp_path / "1" / "state")
        assert_restores_alike(tmp_path, manager.restore(1)["state"])
        manager.save(2, args=ocp.args.Composite(**items, ema=items["state"]))
    with pytest.raises(tk.AmbiguousError, match=r"(?s)2/ema.*2/state"):
        tk.open(tmp_path)
