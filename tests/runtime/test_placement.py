import copy
import pickle
import weakref

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.runtime.devices.memory import MB
from tensorkeep.runtime.devices.spec import DeviceSpec
from tensorkeep.runtime.placement import Request, requested_device
from tests.runtime.pretend import TwoGpus
from tests.support import assert_same, flip_bit, random_tensor

AT = "/job:localhost/replica:0/task:0/device:"
Share = tk.config.LogicalDeviceConfiguration


def megabytes(count):
    return np.zeros(int(count * MB), np.uint8)


def limit_cpus(*limits):
    (cpu,) = tk.config.list_physical_devices("CPU")
    tk.config.set_logical_device_configuration(cpu, [Share(limit) for limit in limits])


def asks(own=None):
    return str(requested_device(own, Request("w", (), np.dtype("f4"))))


def gpus(sess):
    return [each.memory_limit_bytes // MB for each in sess.list_devices()[1:]]


def with_gpus(**options):
    return tk.Session(config=tk.SessionConfig(gpu_options=options))


def test_blocks_merge_and_the_innermost_wins():
    with tk.device("/job:a/gpu:1"):
        with tk.device("/task:2/cpu"):
            assert asks() == "/job:a/task:2/device:CPU:1"
            assert asks("/job:b") == "/job:b/task:2/device:CPU:1"
        with tk.device(None):
            assert asks() == ""
        with tk.device(lambda request: f"/task:{len(request.name)}{request.device}"):
            assert asks("/cpu:0") == "/job:a/task:1/device:CPU:0"
    with pytest.raises(tk.InvalidArgumentError, match="not a device"):
        tk.device("/gpu:x")


def test_the_setter_deals_to_the_tasks_that_a_cluster_has():
    cluster = tk.ClusterConfig({"ps": {3: "a:1", 7: "b:1"}, "worker": ["c:1"]})
    with tk.device(tk.replica_device_setter(cluster=cluster)):
        specs = [DeviceSpec.parse(asks()) for _ in range(3)]
    found = [spec.candidates(cluster.devices(), soft=False) for spec in specs]
    assert [(each.job, each.task) for (each,) in found] == [("ps", 3), ("ps", 7), ("ps", 3)]
    assert tk.replica_device_setter(cluster={"worker": ["c:1"]}) is None
    astray = tk.replica_device_setter(2, ps_strategy=lambda _: 2)
    with tk.device(astray), pytest.raises(tk.InvalidArgumentError, match="chose task 2"):
        asks()


def test_soft_placement_falls_back_within_a_task_and_is_logged(capsys):
    config = tk.SessionConfig(
        device_count={"CPU": 2, "GPU": 0}, allow_soft_placement=True, log_device_placement=True
    )
    with tk.Session(config=config):
        assert {tk.Variable(0, name="a\x1b", device=d).device for d in ("/gpu:1", "/cpu:5")} == {
            f"{AT}CPU:0"
        }
        with pytest.raises(tk.InvalidArgumentError, match="/job:ps"):
            tk.Variable(0, device="/job:ps")
    assert capsys.readouterr().err == f"a\\x1b: (int32, []): {AT}CPU:0\n" * 2


def test_variables_go_where_the_most_is_free_and_limits_hold():
    limit_cpus(2, 3)
    with tk.Session() as sess:
        made = [tk.Variable(megabytes(size)) for size in (2, 1.5, 0.5)]
        assert [each.device[-1] for each in made] == ["1", "0", "1"]
        before = sess.memory_in_use()
        assert before == {f"{AT}CPU:0": 1.5 * MB, f"{AT}CPU:1": 2.5 * MB}
        with pytest.raises(tk.ResourceExhaustedError, match=r"CPU:1.*1,048,576.*3,145,728") as e:
            tk.Variable(megabytes(1), device="/cpu:1")
        assert (e.value.device, e.value.needed_bytes) == (f"{AT}CPU:1", MB)
        with pytest.raises(tk.ResourceExhaustedError, match="part_2"):
            tk.PartitionedVariable(megabytes(1.2), name="p", parts=3)
        assert (sess.list_variables(), sess.memory_in_use()) == (made, before)
        with tk.Session() as other:
            assert not any(other.memory_in_use().values())
    with pytest.raises(tk.InvalidArgumentError, match="memory limits for 2"):
        tk.Session(config=tk.SessionConfig(device_count={"CPU": 3}))


def test_memory_goes_back_and_copies_take_their_own():
    limit_cpus(1)
    assert [each.name for each in tk.config.list_logical_devices("CPU")] == ["/device:CPU:0"]
    for _ in range(3):
        tk.PartitionedVariable(megabytes(1), name="dropped", parts=2)
    kept = tk.Variable(megabytes(0.75) + 1)
    with pytest.raises(tk.ResourceExhaustedError):
        copy.deepcopy(kept)
    assert_same(pickle.loads(pickle.dumps(kept)).numpy(), kept.numpy())


@pytest.mark.parametrize("cause", ["strings", "slots"])
def test_a_restore_that_does_not_fit_changes_nothing(tmp_path, monkeypatch, cause):
    def model(fill):
        value = [b"x" * MB * fill] if cause == "strings" else megabytes(0.4)
        return tk.Checkpoint(a=tk.Variable(fill), w=tk.Variable(value), adam=tk.Module())

    saved = model(1)
    for slot in ("m", "v") * (cause == "slots"):
        saved.adam.add_slot(saved.w, slot)
    saved.write(tmp_path)
    monkeypatch.setattr(tk.config.settings, "PROCESS", tk.config.settings.Settings())
    limit_cpus(1)
    with tk.Session() as sess:
        fresh = model(0)
        with pytest.raises(tk.ResourceExhaustedError, match=r"nothing was restored.*CPU:0"):
            fresh.read(tmp_path)
        assert (fresh.a.numpy(), len(sess.list_variables())) == (0, 2)


def test_what_needs_a_gpu_or_a_cluster_is_refused():
    for settings, cause in (
        ({"gpu_options": {"visible_device_list": "0"}}, "no GPU"),
        ({"gpu_options": {"experimental": {"use_unified_memory": True}}}, "no GPU"),
        ({"gpu_options": {"experimental": {"virtual_devices": [{}]}}}, "each visible GPU"),
        ({"cluster_def": {"localhost": ["127.0.0.1:1"]}}, "another name"),
    ):
        with pytest.raises(tk.InvalidArgumentError, match=cause):
            tk.Session(config=tk.SessionConfig(**settings), backend="numpy")
    tk.config.threading.set_inter_op_parallelism_threads(1)  # None of those started the runtime.


def test_a_sessions_gpu_options_lay_out_its_devices(monkeypatch):
    backend = TwoGpus(monkeypatch)
    assert gpus(tk.Session()) == [8, 16]
    assert gpus(tk.Session(config=tk.SessionConfig(device_count={"GPU": 1}))) == [8]
    with with_gpus(visible_device_list="1,0", per_process_gpu_memory_fraction=0.5) as sess:
        assert (gpus(sess), tk.Variable(0, device="/gpu:0").value()[0]) == ([8, 4], "gpu1")
        assert backend.prepared["gpu1"] == (False, 8, False)
        assert tk.Variable(0).device == f"{AT}CPU:0"
        with pytest.raises(tk.InvalidTypeError, match="strings"):
            tk.Variable("a", device="/gpu:0")
    assert gpus(with_gpus(per_process_gpu_memory_fraction=2, allow_growth=True)) == [16, 32]
    assert backend.prepared["gpu0"] == (True, 0, True)
    cut = {"memory_limit_mb": [4, 1], "priority": [0, -1], "device_ordinal": [1, 0]}
    with with_gpus(experimental={"virtual_devices": [cut, {}]}) as sess:
        assert gpus(sess) == [1, 16, 4]
        assert [tk.Variable(megabytes(1), device="/gpu").device[-1] for _ in "ab"] == ["0", "1"]
    for options in (
        {"visible_device_list": "2"},
        {"experimental": {"virtual_devices": [{"memory_limit_mb": [5, 5]}, {}]}},
        {"experimental": {"virtual_devices": [{}, {}]}, "per_process_gpu_memory_fraction": 0.5},
    ):
        with pytest.raises(tk.InvalidArgumentError):
            with_gpus(**options)


def test_the_process_hides_divides_and_grows_gpus(monkeypatch):
    backend = TwoGpus(monkeypatch)
    cpu, first, second = tk.config.list_physical_devices()
    tk.config.set_memory_growth(first, True)
    tk.config.set_logical_device_configuration(second, [Share(2), Share(3)])
    for wrong in (
        tk.Session,
        lambda: tk.config.set_memory_growth(cpu, True),
        lambda: tk.config.set_memory_growth(second, True),
        lambda: tk.config.set_logical_device_configuration(first, [Share(1)]),
        lambda: tk.config.set_logical_device_configuration(second, [Share()]),
        lambda: tk.config.set_logical_device_configuration(cpu, [Share(1, 0)]),
        lambda: tk.config.set_visible_devices(cpu, "GPU"),
        lambda: tk.config.set_visible_devices((first, second)),
    ):
        with pytest.raises(tk.InvalidArgumentError):
            wrong()
    tk.config.set_visible_devices(second)
    with pytest.raises(tk.FailedPreconditionError, match="CPU has been hidden"):
        tk.Session()
    tk.config.set_visible_devices(cpu, "CPU")
    assert tk.config.get_visible_devices() == [cpu, second]
    with tk.device(tk.config.list_logical_devices("GPU")[1]):
        assert tk.Variable(0).device == f"{AT}GPU:1"
    assert (gpus(tk.Session()), backend.prepared) == ([2, 3], {"gpu1": (False, 5, False)})


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("name", ["native", "model.ckpt", "model.npz"])
def test_a_restore_streams_to_a_device_once_all_is_checked(tmp_path, monkeypatch, name):
    backend, value = TwoGpus(monkeypatch), random_tensor("float32", (30, 10))
    with tk.Session() as sess:
        devices = ["/gpu:0", "/gpu:1"]
        w = tk.PartitionedVariable(np.ones_like(value), name="w", parts=2, axis=1, devices=devices)
        tk.save(tmp_path / "bad" / "model.ckpt", {"w": value})
        (data,) = (tmp_path / "bad").glob("*.data*")
        flip_bit(data, 8 * value.nbytes - 1)
        with pytest.raises(tk.CorruptCheckpointError):
            tk.Saver().restore(sess, tmp_path / "bad")
        assert not backend.blocks
        tk.save(tmp_path / name, {"w": value})
        tk.Saver().restore(sess, tmp_path / name)
        assert_same(w.numpy(), value)
        assert max(backend.blocks) <= 96
        path = tk.Saver(sharded=True).save(sess, tmp_path / "from-gpus.ckpt")
    w = tk.Variable(np.zeros_like(value), name="w")
    tk.Saver([w]).restore(None, path)
    assert_same(w.numpy(), value)


def test_a_backend_that_copies_needs_room_for_its_largest_variable(tmp_path, monkeypatch):
    TwoGpus(monkeypatch, in_place=False)
    tk.save(tmp_path, {"w": megabytes(5) + 1})
    with tk.Session() as sess:
        w = tk.Variable(megabytes(5), name="w", device="/gpu:0")
        with pytest.raises(tk.ResourceExhaustedError, match="GPU:0"):
            tk.Saver().restore(sess, tmp_path)
        assert not w.numpy().any()


@pytest.mark.parametrize("name", ["model", "model.ckpt"])
def test_a_save_fetches_from_a_gpu_as_it_goes(tmp_path, monkeypatch, small_blocks, name):
    gpus, copies, most = TwoGpus(monkeypatch), [], []

    def get(held):
        copy = held[1].copy()
        copies.append(weakref.ref(copy))
        most.append(sum(each() is not None for each in copies))
        return copy

    gpus.get, values = get, np.arange(600.0)
    with tk.Session(config=tk.SessionConfig(inter_op_parallelism_threads=-1)) as sess:
        tk.PartitionedVariable(values, name="parts", parts=6, devices=["/gpu:0", "/gpu:1"])
        for number in range(6):
            tk.Variable(values, name=f"whole{number}", device="/gpu:0")
        saved = tk.load(tk.Saver().save(sess, tmp_path / name))
    assert (len(copies), max(most) <= 2) == (12, True)
    assert [each.tolist() for each in saved.values()] == [values.tolist()] * 7
