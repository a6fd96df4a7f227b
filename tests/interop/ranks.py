"""One process of a job: `python -m tests.interop.ranks SCENARIO FOLDER RANK SIZE [PORT]`."""

import datetime
import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.native.chunks import Chunks
from tensorkeep.runtime.frameworks.jax import saveable_of
from tests.support import assert_same, flip_bit, random_tensor, snapshot

TABLE = random_tensor("float32", (600, 256))


@contextmanager
def counting(method):
    """Give a list of the sizes of the chunks that this process reads or writes."""
    sizes, original = [], getattr(Chunks, method)

    def counted(self, cell, data):
        sizes.append(len(data))
        return original(self, cell, data)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Chunks, method, counted)
        yield sizes


def join_torch(folder, rank, size):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    rendezvous, timeout = f"file://{folder}/rendezvous-{size}", datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", rendezvous, timeout, size, rank)
    return torch, dist, init_device_mesh("cpu", (size,))


def training_state(seed, mesh=None):
    """Uneven and empty shards, a tie, a buffer, and an optimizer that has no state yet."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7, bias=False), nn.Linear(7, 1))
    model[1].weight = model[0].weight
    model.register_buffer("scale", torch.rand(3).bfloat16())
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": seed}


def train(state):
    import torch

    state["model"](torch.arange(7)).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def gathered(state):
    """Return every tensor whole, as torch itself puts it together."""
    moments = state["optimizer"].state_dict()["state"]
    tensors = {f"{n}/{name}": t for n, found in moments.items() for name, t in found.items()}
    tensors |= state["model"].state_dict()
    whole = {k: t.full_tensor() if hasattr(t, "full_tensor") else t for k, t in tensors.items()}
    return {key: each.float().numpy().copy() for key, each in sorted(whole.items())}


def assert_as_saved(state, folder):
    with np.load(folder / "expected.npz") as expected:
        assert_same(gathered(state), dict(expected))
    assert state["step"] == 1


def torch_saves(folder, rank, size):
    torch, dist, mesh = join_torch(folder, rank, size)
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    state = training_state(1, mesh)
    train(state)
    tk.save(folder / "state", state)
    expected = gathered(state)
    if rank == 0:
        np.savez(folder / "expected.npz", **expected)
        tk.save(folder / "alone", {"w": torch.ones(2)})  # This must wait for nobody.

    table = torch.from_numpy(TABLE)
    tree = {
        "rows": distribute_tensor(table, mesh, [Shard(0)]),
        "columns": distribute_tensor(table, mesh, [Shard(1)]),
        "one": distribute_tensor(table.clone(), mesh, [Replicate()]),
        "two": distribute_tensor(table.clone(), mesh, [Replicate()]),
    }
    with counting("write") as sizes:
        tk.save(folder / "tables", tree)
    assert sum(sizes) == 2 * TABLE.nbytes
    tk.save(folder / "tables.ckpt", tree)

    dist.barrier()
    before = snapshot(folder / "tables")
    partial = DTensor.from_local(torch.ones(1), mesh, [Partial()])
    for path, extra, cause in (
        ("tables", {"leaf": object() if rank else 1}, "cannot be stored"),
        ("tables", {"unlike": np.ones(1 + rank)}, "same tree"),
        ("tables", {"sum": partial}, "yet to be reduced"),
        (f"tables{'-other' * rank}", {}, "cannot see"),
        ("tables.safetensors", {}, "several processes"),
    ):
        with pytest.raises(tk.CheckpointError, match=cause):
            tk.save(folder / path, tree | extra, overwrite=True)
    with pytest.raises(tk.CheckpointExistsError):
        tk.save(folder / "tables", tree)
    for failing in range(size):
        with pytest.MonkeyPatch.context() as patch:
            if rank == failing:
                patch.setattr(Chunks, "write", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                tk.save(folder / "tables", tree, overwrite=True)
    dist.barrier()
    assert snapshot(folder / "tables") == before

    own = tree | {"seed": torch.tensor(rank)}
    with pytest.warns(tk.CheckpointWarning, match="'seed' differ"):
        tk.save(folder / "damaged", own)
    if rank == 0:
        manifest = json.loads((folder / "damaged/tensorkeep.json").read_text())
        array = manifest["tensors"][0]["pieces"][1]["array"]
        flip_bit(folder / "damaged" / manifest["folder"] / array / "c.0.0", 9)
    dist.barrier()
    zeros = {"rows": torch.zeros_like(tree["rows"])}
    with pytest.raises(tk.CorruptCheckpointError, match="'rows'"):
        tk.restore(folder / "damaged", zeros)
    with pytest.raises(tk.InvalidArgumentError, match="different checkpoints"):
        tk.restore(folder / ("tables", "tables.ckpt")[rank], zeros)
    with pytest.raises(tk.CheckpointNotFoundError):
        tk.restore(folder / ("tables", "absent")[rank], zeros)
    assert not zeros["rows"].to_local().any()
    with counting("read") as sizes:
        tk.restore(folder / "tables", zeros)
    assert sum(sizes) == TABLE.nbytes // 2

    if rank == 1:
        Chunks.write = lambda *_: os._exit(0)
    with pytest.raises(tk.FailedPreconditionError, match="has died"):
        tk.save(folder / "tables", tree, overwrite=True)
    assert snapshot(folder / "tables") == before


def torch_restores(folder, rank, size):
    torch, dist, mesh = join_torch(folder, rank, size)
    from torch.distributed.checkpoint.state_dict import get_model_state_dict
    from torch.distributed.tensor import Shard, zeros

    state = training_state(2, mesh)
    tk.restore(folder / "state", state)
    assert_as_saved(state, folder)
    weights = tk.load(folder / "state", like={"model": get_model_state_dict(state["model"])})
    for name, tensor in state["model"].named_parameters():
        assert torch.equal(weights["model"][name].full_tensor(), tensor.full_tensor())
    train(state)  # This fails if the optimizer's state is not sharded as its parameters are.

    for name in ("tables", "tables.ckpt"):
        tree = {
            key: zeros(TABLE.shape, device_mesh=mesh, placements=[Shard(0)])
            for key in ("rows", "columns", "one")
        }
        tk.restore(folder / name, tree)
        for each in tree.values():
            assert_same(each.full_tensor().numpy(), TABLE)
    with counting("read") as sizes:
        tk.restore(folder / "tables", {"rows": tree["rows"]})
    assert len(sizes) == (1, 2, 1)[rank]
    dist.destroy_process_group()


def memory_kinds():
    """Return a CPU device's kinds of memory. "pinned_host" is among them, except in early JAX."""
    import jax

    kinds = [each.kind for each in jax.local_devices()[0].addressable_memories()]
    assert "pinned_host" in kinds or jax.__version_info__ < (0, 7)
    return kinds


def check_memory_kinds(folder, shardings):
    import jax

    bits = random_tensor("uint32", (4, 2))
    for kind, plain in itertools.product(memory_kinds(), shardings):
        sharding = plain.with_memory_kind(kind)
        tree = {
            name: jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
            for name, whole in (("w", TABLE), ("keys", bits))
        }
        tree["keys"] = jax.random.wrap_key_data(tree["keys"])
        tk.save(folder / "kinds", tree, overwrite=True)
        assert_same(tk.open(folder / "kinds").read("keys"), bits)
        described = {
            name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding)
            for name, each in tree.items()
        }
        for like in (tree, described):
            loaded = tk.load(folder / "kinds", like=like)
            assert [each.sharding.memory_kind for each in loaded.values()] == [kind] * 2
            for shard in loaded["w"].addressable_shards:
                assert shard.data.sharding.memory_kind == kind
                assert_same(np.asarray(shard.data), TABLE[shard.index])


def jax_saves_and_loads(folder, rank, size, port):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 2)
    # JAX's gloo would listen at the host name's address, and nothing here needs a collective.
    jax.config.update("jax_cpu_collectives_implementation", None)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        size,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    square = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    pair = Mesh(np.array(jax.devices()[::2]), ("x",))

    def placed(values, mesh, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])

    def described(like, mesh, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)

    bits = random_tensor("uint32", (4, 2))
    tree = {
        "blocks": placed(TABLE, square, "x", "y"),
        "columns": placed(TABLE, square, None, "y"),
        "step": placed(np.array(7, np.int32), square),
        "keys": jax.random.wrap_key_data(placed(bits, square, "x")),
    }
    with counting("write") as sizes:
        tk.save(folder / "jax", tree)
    assert TABLE.nbytes <= sum(sizes) < TABLE.nbytes + 100

    like = {key: described(each, pair) for key, each in tree.items()}
    like |= {"columns": described(TABLE, pair, "x"), "blocks": described(TABLE, pair, None, "x")}
    with counting("read") as sizes:
        tk.load(folder / "jax", like={"blocks": like["blocks"]})
    assert sum(sizes) == TABLE.nbytes // 2
    for model in (like, tree):
        loaded = tk.load(folder / "jax", like=model)
        for key, each in model.items():
            assert loaded[key].sharding.is_equivalent_to(each.sharding, each.ndim), key
        loaded["keys"] = jax.random.key_data(loaded["keys"])
        for key, whole in (("blocks", TABLE), ("columns", TABLE), ("keys", bits)):
            for shard in loaded[key].addressable_shards:
                assert_same(np.asarray(shard.data), whole[shard.index])
        assert int(loaded["step"]) == 7
    check_memory_kinds(folder, [NamedSharding(square, PartitionSpec("x"))])
    with pytest.raises(tk.InvalidTypeError, match="cannot be stored"):
        tk.save(folder / "jax", tree | {"leaf": object() if rank else 1}, overwrite=True)
    if rank == 0:
        tk.save(folder / "alone", {"w": jax.numpy.ones(2)})
    jax.distributed.shutdown()


def jax_in_one_process(folder, rank, size):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 4)
    square = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    saved = jax.device_put(TABLE, NamedSharding(square, PartitionSpec("x", "y")))
    tk.save(folder / "jax", {"w": saved})
    sharding = NamedSharding(Mesh(np.array(jax.devices()[2:]), ("z",)), PartitionSpec(None, "z"))
    like = {"w": jax.ShapeDtypeStruct(TABLE.shape, TABLE.dtype, sharding=sharding)}
    loaded = tk.load(folder / "jax", like=like)["w"]
    assert loaded.sharding == sharding
    assert_same(np.asarray(loaded), TABLE)

    specs = PartitionSpec("x"), PartitionSpec()
    alone = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    check_memory_kinds(folder, [alone, *(NamedSharding(square, each) for each in specs)])
    for kind in memory_kinds():
        abstract = NamedSharding(square.abstract_mesh, PartitionSpec("x"), memory_kind=kind)
        like = {"w": jax.ShapeDtypeStruct(TABLE.shape, TABLE.dtype, sharding=abstract)}
        with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(square):
            assert tk.load(folder / "jax", like=like)["w"].sharding.memory_kind == kind

    # Threads that list one array's shards at once can leave JAX with each of them twice.
    sys.setswitchinterval(1e-6)
    fresh = [jax.device_put(TABLE[:4, :4], saved.sharding) for _ in range(1000)]
    saveables = [saveable_of(each) for each in fresh for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: [piece.read() for piece in each.pieces.values()], saveables))
    assert {len(each.addressable_shards) for each in fresh} == {4}


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
    if "torch" in sys.modules:
        # A gloo thread frees the last collective's tensors later, under the GIL. If Python has
        # begun to shut down by then, torch aborts. Every check has passed, so skip the shutdown.
        os._exit(0)
