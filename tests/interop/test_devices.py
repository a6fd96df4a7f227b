"""Where torch's and JAX's tensors lie, and when they are copied. CUDA is only pretended."""

import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import tensorkeep as tk
from tensorkeep.executor import Executor
from tensorkeep.runtime.devices import backends
from tensorkeep.runtime.frameworks import arrays, cuda
from tests.interop import pretend_cuda
from tests.interop.pretend_cuda import current_stream, memory_of, on_device, transfers
from tests.support import assert_same, random_tensor, run_python

ONES = np.ones((9, 7), np.float32)


@pytest.fixture
def gpu(monkeypatch, small_blocks):
    """Pretend a GPU, and keep the caller's thread from taking a turn at the executor's tasks."""
    pretend_cuda.install(monkeypatch)
    run = Executor.run

    def elsewhere(self, tasks, **options):
        failures = []

        def work():
            try:
                run(self, tasks, **options)
            except Exception as error:
                failures.append(error)

        (thread := threading.Thread(target=work)).start()
        thread.join()
        if failures:
            raise failures[0]

    monkeypatch.setattr(Executor, "run", elsewhere)


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


def zeros():
    return on_device(torch.zeros(ONES.shape))


def soon_ones(tensor):
    """Queue the work that fills a tensor on this thread's stream."""
    tensor.copy_(on_device(torch.ones(ONES.shape)))
    assert not memory_of(tensor).any()
    return tensor


def directions():
    """Check that each transfer was one slab at most, of pinned memory."""
    assert all(pinned and nbytes <= 96 for _, nbytes, pinned in transfers), transfers
    return {direction for direction, _, _ in transfers}


def save_by_manager(path, tree):
    with tk.CheckpointManager(path, asynchronous=True) as manager:
        manager.save(1, tree)


class Refuser(nn.Module):
    """Its own load code queues a copy within the device, and then raises."""

    def __init__(self):
        super().__init__()
        self.register_buffer("w", zeros())

    def _load_from_state_dict(self, state, prefix, *_):
        self.w.copy_(on_device(state[f"{prefix}w"].clone()))
        raise ValueError("no")


@pytest.mark.usefixtures("gpu")
class TestStreams:
    @pytest.mark.parametrize(
        "save", [tk.save, lambda *given: tk.save_async(*given).result(), save_by_manager]
    )
    def test_a_save_has_the_work_that_its_caller_queued(self, tmp_path, save):
        model = nn.Module()
        model.w = nn.Parameter(zeros(), requires_grad=False)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        optimizer.state[model.w]["momentum_buffer"] = moment = zeros()
        tree = {"model": model, "optimizer": optimizer, "plain": zeros()}
        for each in (model.w, moment, tree["plain"]):
            soon_ones(each)
        save(tmp_path / "a", tree)
        found = tk.load(tmp_path / "a")
        moment = found["optimizer"]["state"][0]["momentum_buffer"]
        assert_same([found["model"]["w"], moment, found["plain"]], [ONES] * 3)
        assert directions() == {"out"}

    def test_so_has_a_save_of_a_shard(self, tmp_path, mesh):
        sharded = DTensor.from_local(torch.zeros(ONES.shape), mesh, [Shard(0)])
        sharded._local_tensor = soon_ones(zeros())
        tk.save(tmp_path, {"w": sharded})
        assert_same(tk.load(tmp_path)["w"], ONES)
        assert directions() == {"out"}

    def test_so_has_a_save_of_a_sessions_variable(self, tmp_path, monkeypatch):
        backend = backends.backend_named("torch")
        monkeypatch.setattr(backend, "gpus", lambda: [(pretend_cuda.DEVICE, 1 << 20)])
        with tk.Session(backend="torch") as sess:
            w = tk.Variable(ONES * 0, name="w", device="/gpu:0")
            soon_ones(w.value())
            path = tk.Saver().save(sess, tmp_path / "a")
            w.assign(ONES * 2)
            tk.Saver().restore(sess, path)
            assert_same(memory_of(w.value()).numpy(), ONES)
        assert directions() == {"in", "out"}

    def test_a_restore_comes_after_the_work_that_its_caller_queued(self, tmp_path):
        tk.save(tmp_path, {"w": ONES * 2})
        tk.restore(tmp_path, tree := {"w": soon_ones(zeros())})
        made = tk.load(tmp_path, like=tree)["w"]
        assert made.is_cuda
        assert not current_stream().queued
        assert_same([memory_of(each).numpy() for each in (tree["w"], made)], [ONES * 2] * 2)
        assert directions() == {"in"}

    def test_a_rule_that_reads_the_live_tensor_has_that_work_too(self, tmp_path):
        tk.save(tmp_path, {"w": ONES * 0})
        rule = tk.Fill("w", "add('w', template('w'))")
        tk.restore(tmp_path, tree := {"w": soon_ones(zeros())}, rules=[rule])
        assert_same(memory_of(tree["w"]).numpy(), ONES)

    def test_a_restore_waits_for_the_copies_of_an_objects_own_code(self, tmp_path):
        w = zeros()
        holder = SimpleNamespace(
            state_dict=lambda: {"w": w},
            load_state_dict=lambda state: w.copy_(on_device(state["w"])),
        )
        tk.save(tmp_path, {"w": ONES})
        tk.restore(tmp_path, holder)
        assert_same(memory_of(w).numpy(), ONES)

    def test_an_undo_puts_back_what_the_queued_work_made(self, tmp_path):
        tk.save(tmp_path, {"first": ONES * 2, "model": {"w": ONES * 2}})
        tree = {"first": soon_ones(zeros()), "model": Refuser()}
        soon_ones(tree["model"].w)
        with pytest.raises(tk.InvalidArgumentError, match="did not accept"):
            tk.restore(tmp_path, tree)
        assert not current_stream().queued
        assert_same([memory_of(x).numpy() for x in (tree["first"], tree["model"].w)], [ONES] * 2)
        assert directions() == {"in", "out"}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("can_pin", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float8_e5m2", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3,), (11, 13), (2, 5, 101)])
def test_every_bit_goes_to_a_strided_tensor_and_back(monkeypatch, can_pin, dtype, shape):
    pretend_cuda.install(monkeypatch, can_pin=can_pin)
    values = random_tensor(dtype, shape)
    source = arrays.to_torch(values)
    target = on_device(torch.empty((*shape, 2), dtype=source.dtype))[..., 1]
    cuda.copy(target, source)
    assert_same(arrays.from_torch(target), values)
    assert {pinned for _, _, pinned in transfers} == {can_pin}


def test_another_kind_of_device_is_left_to_torch(monkeypatch):
    monkeypatch.delattr(torch.cuda, "current_stream")
    monkeypatch.delattr(torch, "empty")
    made = arrays.to_torch(ONES, torch.device("meta"))
    cuda.wait(made)
    assert cuda.copy(made, torch.ones(ONES.shape)).is_meta


def test_a_keras_variable_on_torch_is_saved_after_its_callers_work(tmp_path):
    script = """
import sys, keras, pytest, tensorkeep as tk
from tensorkeep.saver.state.prepare import prepare
from tensorkeep.formats.registry import default_format
from tests.interop import pretend_cuda, test_devices
variable = keras.Variable(test_devices.ONES)
pretend_cuda.install(pytest.MonkeyPatch())
variable._value = test_devices.soon_ones(test_devices.zeros())
reader = prepare({"w": variable}, None, "", default_format())
assert not pretend_cuda.current_stream().queued
assert reader.read("w").all() and pretend_cuda.transfers == [("out", 252, True)]
"""
    result = run_python("-c", script, env={"KERAS_BACKEND": "torch"})
    assert result.returncode == 0, result.stderr


def test_offloaded_shards_stay_on_the_host(tmp_path, mesh, monkeypatch):
    def state(value):
        weight = nn.Parameter(DTensor.from_local(torch.full((3, 2), value), mesh, [Shard(0)]))
        return {"w": weight, "optimizer": torch.optim.Adam([weight])}

    old, new = state(1.0), state(0.0)
    old["w"].grad = torch.ones_like(old["w"])
    old["optimizer"].step()
    tk.save(tmp_path, old)
    with monkeypatch.context() as patch:  # As under FSDP's CPUOffloadPolicy.
        patch.setattr(DeviceMesh, "device_type", property(lambda _: "cuda"), raising=False)
        made = tk.load(tmp_path, like={"w": new["w"]})["w"]
        tk.restore(tmp_path, new)
    moments = [each["optimizer"].state[each["w"]]["exp_avg"] for each in (new, old)]
    for found, expected in ((made, old["w"]), (new["w"], old["w"]), moments):
        assert (found.device.type, found.placements) == ("cpu", (Shard(0),))
        assert torch.equal(found.to_local(), expected.to_local())
    assert made.requires_grad


def test_a_shard_that_is_only_described_is_made_on_its_meshs_device(tmp_path, mesh):
    tk.save(tmp_path, {"w": ONES})
    like = DTensor.from_local(torch.empty(ONES.shape, device="meta"), mesh, [Shard(0)])
    assert_same(tk.load(tmp_path, like={"w": like})["w"].to_local().numpy(), ONES)


def test_a_strided_shard_is_found_without_torchs_means_of_communication(
    tmp_path, mesh, monkeypatch
):
    monkeypatch.delattr("torch.distributed.tensor.distribute_tensor")
    cuts = [torch.distributed.tensor.placement_types._StridedShard(0, split_factor=3)]
    tk.save(tmp_path, {"w": DTensor.from_local(torch.ones(ONES.shape), mesh, cuts)})
    assert_same(tk.load(tmp_path)["w"], ONES)


def test_a_dtensor_of_torch_2_4_is_refused(tmp_path, mesh, monkeypatch):
    sharded = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
    monkeypatch.setitem(sys.modules, "torch.distributed._tensor", SimpleNamespace(DTensor=DTensor))
    monkeypatch.delattr("torch.distributed.tensor.DTensor")
    with pytest.raises(tk.InvalidTypeError, match=r"'w': it is a DTensor of torch 2\.4\. Upgrade"):
        tk.save(tmp_path, {"w": sharded})
