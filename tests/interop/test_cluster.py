"""Variables in real Dask workers, all on loopback."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import dask
import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.native.writer import _GrowingArray
from tensorkeep.formats.storage.local import LocalStorage
from tensorkeep.runtime.cluster import rpc
from tests import servers
from tests.formats.conformance import partly_written
from tests.interop import loopback
from tests.support import (
    DATA,
    ROOT,
    assert_same,
    assert_tensors,
    case,
    digest,
    flip_bit,
    random_tensor,
    run_python,
    snapshot,
)

TF1 = case("tf1-adam-partitioned")
PS = [f"/job:ps/task:{n}" for n in range(3)]


@pytest.fixture(scope="module", autouse=True)
def only_loopback(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    shutil.copy(loopback.__file__, folder / "sitecustomize.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT)]))
        patch.setenv("LOOPBACK_LOG", str(folder / "log"))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        yield
    events = set((folder / "log").read_text().splitlines())
    assert {event.split()[1] for event in events} <= loopback.HOSTS
    assert "socket.bind 127.0.0.1" in events


@pytest.fixture(scope="module")
def cluster(only_loopback):
    """The tasks of the job "doomed" are for the tests that end one."""
    with tk.LocalCluster({"ps": 3, "doomed": 2}, memory_limit=64) as started:
        yield started


def session(cluster, **settings):
    ps = {"ps": cluster.config.jobs["ps"]}
    return tk.Session(config=tk.SessionConfig(**{"cluster_def": ps, **settings}))


def tf1_variables(tasks, axis):
    made = {}
    with tk.device(tk.replica_device_setter(tasks)):
        for key, info in TF1.expected["tensors"].items():
            zeros = np.zeros(info["shape"], info["dtype"])
            if zeros.ndim and zeros.shape[axis] >= tasks:
                made[key] = tk.PartitionedVariable(zeros, name=key, parts=tasks, axis=axis)
            else:
                made[key] = tk.Variable(zeros, name=key)
    return made


def assert_tf1(values):
    expected = {key: info["sha256"] for key, info in TF1.expected["tensors"].items()}
    assert {key: digest(np.asarray(value)) for key, value in values.items()} == expected


@pytest.mark.parametrize("name", ["model", "model.ckpt"])
def test_tf1_goes_onto_two_tasks_and_from_them_onto_three(cluster, tmp_path, name):
    with session(cluster) as sess:
        variables = tf1_variables(2, axis=0)
        tk.Saver().restore(sess, TF1.path)
        assert [used > 0 for used in sess.memory_in_use().values()] == [False, True, True, False]
        path = tk.Saver().save(sess, tmp_path / name)
    assert_tensors(path, TF1.expected["tensors"])
    tk.verify(path)
    with session(cluster) as sess:
        variables = tf1_variables(3, axis=-1)
        tk.Saver().restore(sess, path)
        assert_tf1(sess.run(variables))
    if name.endswith(".ckpt"):
        import tensorflow as tf

        assert len(list(tmp_path.glob("model.ckpt.data-0000?-of-00002"))) == 2
        reader = tf.train.load_checkpoint(path)
        assert_tf1({key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()})


@pytest.mark.parametrize("name", ["model", "model.ckpt"])
def test_no_tensor_passes_through_the_client(cluster, tmp_path, monkeypatch, name):
    values, path = random_tensor("float32", (4500, 1000)), tmp_path / name
    with session(cluster) as sess:
        old = tk.PartitionedVariable(values, name="w", parts=2, devices=PS)
        new = [tk.PartitionedVariable(np.zeros_like(values), name="w", parts=3, axis=1, devices=PS)]
        new += [tk.Variable(np.zeros_like(values), name="w", device=PS[2]) for _ in range(2)]

        def moved():
            with open("/proc/self/io") as file:
                return sum(int(line.split()[1]) for line in file if line[1:].startswith("char"))

        def counting(data):
            sent.append(len(data))
            return loads(data)

        sent, loads = [], rpc.pickle.loads
        tk.Saver([old]).save(sess, tmp_path / "warm")  # Imports read files too.
        monkeypatch.setattr(rpc.pickle, "loads", counting)
        monkeypatch.setattr(
            rpc, "_enclosed", lambda d, f=rpc._enclosed: sent.append(len(d)) or f(d)
        )
        before = moved()
        tk.Saver([old]).save(sess, path)
        tk.Saver([new[0]]).restore(sess, path)
        tk.save(path, {"w": old}, overwrite=True)
        tk.restore(path, {"w": new[1]})
        tk.Checkpoint(w=old).write(path)
        tk.Checkpoint(w=new[2]).read(path).assert_consumed()
        assert 0 < sum(sent) < 100_000
        assert moved() - before < values.nbytes // 4
        for each in new:
            assert_same(each.numpy(), values)


def test_variables_behave_as_local_ones_do(cluster, tmp_path):
    with session(cluster, device_count={"CPU": 1}) as sess:
        assert [each.job for each in sess.list_devices()] == ["localhost", "ps", "ps", "ps"]
        tree = {
            "text": tk.Variable([b"a", b"\0"], device=PS[1]),
            "empty": tk.Variable(np.zeros((0, 2), "f2"), device=PS[0]),
            "mixed": tk.PartitionedVariable([1, 2, 3], name="m", parts=2, devices=[None, PS[2]]),
            "here": np.arange(3),
            "step": 7,
        }
        tk.save(tmp_path / "a", tree, compression="zstd")
        saved = tk.load(tmp_path / "a")
        tree["text"].assign([b"x" * 1000, b""])
        tree["mixed"].parts[1].assign([0])
        assert sess.memory_in_use()[tree["text"].device] == 1016
        tk.restore(tmp_path / "a", tree)
        assert sess.memory_in_use()[tree["text"].device] == 18
        assert tree["text"].value().tolist() == saved["text"].tolist() == [b"a", b"\0"]
        assert tree["mixed"].numpy().tolist() == saved["mixed"].tolist() == [1, 2, 3]
        with pytest.raises(tk.ResourceExhaustedError, match="task:2"):
            tk.Variable(np.zeros(65 << 20, "u1"), device=PS[2])
        with pytest.raises(tk.InvalidArgumentError, match="cluster_def"):
            tk.Variable(0, device="/job:ps/task:9")


def count_held():
    return len(rpc._WORKER_STATE.get()) - 1


def test_a_task_frees_what_is_dropped_and_a_late_variable_is_restored(cluster, tmp_path):
    tk.Checkpoint(a=tk.Variable(1), b=tk.Variable(2)).write(tmp_path / "a")
    with session(cluster):
        root = tk.Checkpoint(a=tk.Variable(0, device=PS[0]))
        root.read(tmp_path / "a")
        root.b = tk.Variable(0, device=PS[0])
    link = root.a._buffer.handle.link
    assert (root.a.numpy(), root.b.numpy(), link.call(count_held)) == (1, 2, 2)
    del root
    gc.collect()
    assert link.call(count_held) == 0


def test_damage_in_one_tasks_share_changes_no_task(cluster, tmp_path):
    with session(cluster) as sess:
        w = tk.PartitionedVariable(np.arange(8.0), name="w", parts=2, devices=PS)
        here = tk.Variable(1, name="here")
        path = tk.Saver().save(sess, tmp_path / "a")
        for each in (*w, here):
            each.assign(np.zeros(each.shape, each.dtype))
        flip_bit(max((tmp_path / "a").glob("data-*/*/c.0"), key=lambda p: int(p.parent.name)), 3)
        with pytest.raises(tk.CorruptCheckpointError, match=r"'w'(.|\n)*/job:ps/task:1"):
            tk.Saver().restore(sess, path)
        assert not w.numpy().any()
        assert not here.numpy()


def test_tasks_refuse_a_checkpoint_that_was_replaced(cluster, tmp_path):
    for name in ("a", "a.ckpt"):
        tk.Checkpoint(a=tk.Variable(1), b=tk.Variable(2)).write(tmp_path / name)
        with session(cluster):
            root = tk.Checkpoint(a=tk.Variable(0))
            root.read(tmp_path / name)
            tk.Checkpoint(a=tk.Variable(3), b=tk.Variable(4)).write(tmp_path / name)
            with pytest.raises(tk.FailedPreconditionError, match="replaced"):
                root.b = tk.Variable(0, device=PS[0])


def test_what_tasks_cannot_write_is_refused_and_leaves_nothing(cluster, tmp_path):
    with session(cluster):
        tree = {"h": tk.PartitionedVariable(np.ones(4, "f2"), name="h", parts=2, devices=PS)}
        text = {"s": tk.PartitionedVariable(["a", "b"], name="s", parts=2, devices=PS)}
        for save, cause in (
            (lambda: tk.save(tmp_path / "a.ckpt", tree), "slices of float16"),
            (lambda: tk.save(tmp_path / "a", text), "stored whole"),
            (lambda: tk.save(tmp_path / "a.npz", tree), "several processes"),
            (lambda: tk.save("memory://tasks/a.ckpt", tree), "several processes"),
            (lambda: tk.save("memory://tasks/a", tree), "cannot see"),
            (lambda: tk.save_async(tmp_path / "a", text).result(), "stored whole"),
        ):
            with pytest.raises(tk.CheckpointError, match=cause):
                save()
        assert not snapshot(tmp_path)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_manager_keeps_and_resumes_the_variables_of_tasks(cluster, tmp_path, asynchronous):
    policy = tk.StepBasedCheckpoints(1, 2)
    with (
        session(cluster) as sess,
        tk.CheckpointManager(tmp_path, policy, asynchronous=asynchronous) as manager,
    ):
        variables = tf1_variables(2, axis=0)
        here = tk.Variable(np.zeros(2), name="here", device="/job:localhost")
        for step in (1, 2, 3):
            tk.restore(TF1.path, variables)
            here.assign(np.full(2, 1.0 * step))
            manager.save(step, sess)
            for each in sess.list_variables():
                each.assign(np.zeros_like(sess.run(each)))
    with session(cluster) as sess:
        variables = tf1_variables(3, axis=-1)
        manager.restore(sess, 2)
        assert_tf1(sess.run(variables))
    assert (manager.steps(), manager.load()["here"].tolist()) == ([2, 3], [3, 3])


def hold_writes(gate):
    """In a task: make the next chunk wait until the file `gate` is there."""
    write = _GrowingArray.write

    def held(*arguments):
        _GrowingArray.write = write
        os.mkdir(f"{gate}-reached")
        while not os.path.exists(gate):
            time.sleep(0.01)
        write(*arguments)

    _GrowingArray.write = held


def test_a_task_takes_new_values_while_it_writes_its_snapshot(cluster, tmp_path):
    with session(cluster):
        w = tk.Variable(np.ones(3), name="w", device=PS[0])
        rpc.Link("", cluster.config.task_address("ps", 0)).call(hold_writes, tmp_path / "gate")
        future = tk.save_async(tmp_path / "c", {"w": w})
        while not (tmp_path / "gate-reached").exists() and not future.done():
            time.sleep(0.01)
        w.assign(np.zeros(3))
        (tmp_path / "gate").touch()
        future.result()
    assert tk.load(tmp_path / "c")["w"].tolist() == [1, 1, 1]


def signal_after_a_chunk(number):
    write = _GrowingArray.write

    def fatal(*arguments):
        write(*arguments)
        os.kill(os.getpid(), number)

    _GrowingArray.write = fatal


@pytest.mark.parametrize(("task", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_task_lost_during_a_save_loses_nothing(cluster, tmp_path, task, number):
    with session(cluster, cluster_def=cluster.config) as sess:
        devices = [PS[0], f"/job:doomed/task:{task}"]
        w = tk.PartitionedVariable(np.arange(8.0), name="w", parts=2, devices=devices)
        path = tk.Saver().save(sess, tmp_path / "a")
        before = snapshot(tmp_path)
        w.parts[0].assign(np.ones(4))
        link = w.parts[1]._buffer.handle.link
        link.call(signal_after_a_chunk, number)
        link._connection._patience = 2  # Dask's own setting cannot be this low.
        with pytest.raises(tk.FailedPreconditionError, match=r"nothing was saved.*doomed.*lost"):
            tk.Saver().save(sess, path)
        assert snapshot(tmp_path) == before
        with pytest.raises(tk.FailedPreconditionError, match="nothing was restored"):
            tk.Saver().restore(sess, path)
        assert w.parts[0].numpy().tolist() == [1] * 4
    os.kill(cluster.pids["doomed"][task], signal.SIGKILL)
    deadline = time.monotonic() + 30
    while cluster.config.task_address("doomed", task) in rpc.workers_of(cluster.scheduler):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def slow_once():
    create = LocalStorage.create

    def slow(*arguments):
        LocalStorage.create = create
        time.sleep(1)
        return create(*arguments)

    LocalStorage.create = slow


def test_a_timeout_stops_the_tasks(cluster, tmp_path):
    with session(cluster, operation_timeout_in_ms=300) as sess:
        w = tk.Variable(1, device=PS[0])
        w._buffer.handle.link.call(slow_once)
        with pytest.raises(tk.DeadlineExceededError, match="Nothing was changed"):
            tk.Saver().save(sess, tmp_path / "a")
        assert w.numpy() == 1
    assert not snapshot(tmp_path)


def test_a_conversion_is_spread_over_the_workers(cluster, tmp_path):
    tied = random_tensor("int32", (300, 300))
    tree = {"w": random_tensor("float32", (1, 3001, 3000)), "a": tied, "b": tied, "note": "text"}
    tk.save(tmp_path / "a", tree)
    seen = []
    tk.convert(
        tmp_path / "a",
        tmp_path / "b",
        scheduler=cluster.scheduler,
        progress=lambda *p: seen.append(p),
    )
    assert_same(tk.load(tmp_path / "b"), tree)
    w, a, b = json.loads((tmp_path / "b/tensorkeep.json").read_text())["tensors"]
    assert (len(w["pieces"]), a["pieces"]) == (2, b["pieces"])
    assert seen[-1][0] == seen[-1][1]

    options = "--keys", "names", "--dtype", "float16", "--scheduler", cluster.scheduler
    result = run_python(
        "-m",
        "tensorkeep",
        "convert",
        ROOT / "examples/mlp",
        tmp_path / "c",
        *options,
        env={"PYTHONPATH": os.environ["PYTHONPATH"]},
    )
    assert result.returncode == 0, result.stderr
    tk.convert(ROOT / "examples/mlp", tmp_path / "d", keys="names", rules=[tk.Cast("float16")])
    assert_same(tk.load(tmp_path / "c"), tk.load(tmp_path / "d"))
    with pytest.raises(tk.InvalidArgumentError, match="native"):
        tk.convert(tmp_path / "a", tmp_path / "e.npz", scheduler=cluster.scheduler)
    with pytest.raises(tk.InvalidArgumentError, match="is a worker"):
        tk.convert(tmp_path / "a", tmp_path / "e", scheduler=cluster.config.task_address("ps", 0))


@partly_written
def test_workers_read_every_format(cluster, tmp_path):
    for each in (case(file.parent.name) for file in sorted(DATA.glob("*/expected.json"))):
        if "tensors" in each.expected:
            tk.convert(each.path, tmp_path / each.folder.name, scheduler=cluster.scheduler)
            assert_tensors(tmp_path / each.folder.name, each.expected["tensors"])


def test_tasks_reach_an_object_store_themselves(cluster, tmp_path):
    import s3fs

    with servers.minio(tmp_path) as port, session(cluster) as sess:
        options = servers.s3_options(port)
        s3fs.S3FileSystem(**options).mkdir("bucket")
        tk.convert(TF1.path, "s3://bucket/a", scheduler=cluster.scheduler, storage_options=options)
        variables, saver = tf1_variables(2, axis=0), tk.Saver(storage_options=options)
        saver.restore(sess, "s3://bucket/a")
        assert_tf1(sess.run(variables))
        saver.save(sess, "s3://bucket/a")
        assert_tf1(tk.load("s3://bucket/a", storage_options=options))


def test_the_command_starts_tasks_with_tls(tmp_path):
    key, cert = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test"
    subprocess.run(
        [*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    tls = {"ca-file": cert}
    for role in ("client", "scheduler", "worker"):
        tls |= {f"{role}.cert": cert, f"{role}.key": key}
    tls = {f"distributed.comm.tls.{name}": value for name, value in tls.items()}
    variables = {
        "DASK_" + k.upper().replace(".", "__").replace("-", "_"): v for k, v in tls.items()
    }
    jobs = {"ps": {index: f"127.0.0.1:{servers.free_port()}" for index in (3, 7)}}
    tasks = []
    try:
        for index in (7, 3):
            own = json.dumps({"cluster": jobs, "task": {"type": "ps", "index": index}})
            command = [sys.executable, "-m", "tensorkeep", "task"]
            environment = {**os.environ, **variables, "TF_CONFIG": own}
            tasks.append(
                subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            )
        for task in tasks:
            assert any("listening at tls://127.0.0.1" in line for line in task.stdout)
        config = tk.SessionConfig(cluster_def=jobs)
        with dask.config.set(tls), tk.Session(config=config) as sess:
            with tk.device(tk.replica_device_setter(cluster=jobs)):
                tk.PartitionedVariable([1, 2], name="w", parts=2)
            assert tk.load(tk.Saver().save(sess, tmp_path / "a"))["w"].tolist() == [1, 2]
        with tk.Session(config=config), pytest.raises(tk.FailedPreconditionError, match="TLS"):
            tk.Variable(1, device="/job:ps/task:3")
    finally:
        for task in tasks:
            task.terminate()
            task.communicate(timeout=30)
    assert [task.returncode for task in tasks] == [128 + signal.SIGTERM] * 2


def test_a_task_leaves_loopback_only_when_told_to(tmp_path):
    (tmp_path / "c.toml").write_text('cluster_def.ps = ["node.invalid:2222"]')
    result = run_python(
        *("-m", "tensorkeep", "task", tmp_path / "c.toml", "--job", "ps", "--index", "0"),
        env={"PYTHONPATH": os.environ["PYTHONPATH"]},
    )
    assert (result.returncode, "--host" in result.stderr) == (1, True)
