"""ConfigProto and placement against TensorFlow, and variables held by torch and JAX."""

import copy
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format, text_format

import tensorkeep as tk
from tensorkeep.runtime.config import config_proto
from tensorkeep.runtime.devices.spec import DeviceSpec
from tests.runtime.config.test_config import FULL
from tests.runtime.test_placement import asks
from tests.support import assert_same, random_tensor, run_python

v1 = tf.compat.v1


def theirs():
    config = v1.ConfigProto(
        device_count={"CPU": 2, "GPU": 0},
        intra_op_parallelism_threads=3,
        inter_op_parallelism_threads=4,
        allow_soft_placement=True,
        log_device_placement=True,
        operation_timeout_in_ms=2**40,
        gpu_options=v1.GPUOptions(
            allow_growth=True, per_process_gpu_memory_fraction=0.3, visible_device_list="2,0"
        ),
        cluster_def=tf.train.ClusterSpec(
            {"worker": ["a:1", "b:1"], "ps": {3: "c:1"}}
        ).as_cluster_def(),
    )
    config.gpu_options.experimental.use_unified_memory = True
    config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[0.1, 2], priority=[-1, 0])
    config.gpu_options.experimental.virtual_devices.add()
    return config


def test_tensorflow_reads_our_settings():
    assert v1.ConfigProto.FromString(FULL.to_bytes()) == theirs()
    assert text_format.Parse(FULL.to_text(), v1.ConfigProto()) == theirs()
    two = v1.ConfigProto.FromString(tk.SessionConfig(device_count={"CPU": 2}).to_bytes())
    with v1.Session(config=two, graph=tf.Graph()) as real, tk.Session(config=two) as ours:
        assert [d.name for d in real.list_devices()] == [d.name for d in ours.list_devices()]


def test_we_read_tensorflows_settings_and_keep_the_rest(tmp_path):
    config = theirs()
    config.graph_options.optimizer_options.global_jit_level = v1.OptimizerOptions.ON_1
    config.graph_options.rewrite_options.remapping = 2
    config.gpu_options.allocator_type = "BFC"
    config.experimental.session_metadata.name = "é"
    for data in (config.SerializeToString(), str(config), json_format.MessageToJson(config)):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        found = tk.SessionConfig.from_file(tmp_path / "file")
        assert found == FULL
        assert v1.ConfigProto.FromString(found.to_bytes()) == config
        assert text_format.Parse(found.to_text(), v1.ConfigProto()) == config


def test_the_declared_fields_and_enums_are_tensorflows():
    def facts(field):
        members = field.enum_type and {each.name: each.number for each in field.enum_type.values}
        return field.number, field.type, field.is_repeated, field.is_packed, members

    pairs = [(config_proto.new("ConfigProto").DESCRIPTOR, v1.ConfigProto.DESCRIPTOR)]
    for ours, real in pairs:
        for other in real.fields:  # An older release has fewer.
            field = ours.fields_by_name[other.name]
            assert facts(field) == facts(other), other.full_name
            if field.message_type and (field.message_type, other.message_type) not in pairs:
                pairs.append((field.message_type, other.message_type))
    assert len(pairs) > 25


def test_a_custom_optimizers_parameters_are_kept(tmp_path):
    config = v1.ConfigProto()
    rewrites = config.graph_options.rewrite_options
    rewrites.post_optimization_verifier_config.structure_verifier = 2
    found = rewrites.custom_optimizers.add(name="mine").parameter_map
    found["list"].list.type.extend([1, 133])
    found["type"].type = tf.bfloat16.as_datatype_enum
    found["shape"].shape.CopyFrom(tf.TensorShape([2, None]).as_proto())
    found["tensor"].tensor.CopyFrom(tf.make_tensor_proto([b"a", b"\xff"]))
    found["placeholder"].placeholder = "T"
    found["func"].func.attr["inner"].i = 0
    for data in (config.SerializeToString(), str(config), json_format.MessageToJson(config)):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        ours = tk.SessionConfig.from_file(tmp_path / "file")
        assert v1.ConfigProto.FromString(ours.to_bytes()) == config
        assert text_format.Parse(ours.to_text(), v1.ConfigProto()) == config


def test_a_later_field_inside_a_parameter_survives_text():
    config = v1.ConfigProto()
    found = config.graph_options.rewrite_options.custom_optimizers.add().parameter_map
    found["a"].i = 1
    found["b"].MergeFromString(b"\xf8\x01\x07")  # Field 31.
    text = tk.SessionConfig.from_bytes(config.SerializeToString()).to_text()
    assert v1.ConfigProto.FromString(tk.SessionConfig.from_text(text).to_bytes()) == config


def test_clusters_agree():
    real = tf.train.ClusterSpec({"worker": ["a:1", "b:1"], "ps": {3: "c:1", 1: "d:1"}, "idle": []})
    ours = tk.ClusterConfig(real)
    assert ours == tk.ClusterConfig(real.as_cluster_def())
    assert (ours.as_dict(), ours.job_tasks("ps")) == (real.as_dict(), real.job_tasks("ps"))
    assert tf.train.ClusterDef.FromString(ours.to_bytes()) == real.as_cluster_def()


def test_device_strings_parse_and_merge_alike():
    texts = ["", "cpu", "/Gpu:1", "/gpu:*", "/tpu:0", "task:2/job:a", "/replica:1/device:XLA_x:3"]
    for outer in texts:
        for inner in texts:
            real = tf.DeviceSpec.from_string(outer).make_merged_spec(
                tf.DeviceSpec.from_string(inner)
            )
            assert str(DeviceSpec.parse(outer).merged(DeviceSpec.parse(inner))) == real.to_string()


@pytest.mark.parametrize(
    "options", [{}, {"merge_devices": False}, {"ps_ops": ["Const"]}, {"ps_device": "/job:a/cpu:0"}]
)
def test_the_setter_places_as_tensorflows(options):
    wishes = ["", "/job:ps/task:2", "", "/job:worker", "/cpu:1", "", "/task:0"]
    with tk.device(tk.replica_device_setter(3, **options)):
        ours = [asks(each) for each in wishes]
    real = []
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(3, **options)):
        for each in wishes:
            with v1.device(each):
                real.append(tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=()).device)
    assert ours == real


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_backend_holds_every_bit(tmp_path, backend):
    names = ["bool", "uint16", "float16", "bfloat16", "float8_e5m2", "float32", "complex64"]
    names += ["string", "int64" if backend == "torch" else "int4"]
    shapes = [(), (0, 2), (40, 30)]
    tree = {f"{n}{len(s)}{sum(s)}": random_tensor(n, s) for n in names for s in shapes}
    tk.save(tmp_path / "a", tree)
    with tk.Session(backend=backend) as sess:
        blank = {k: np.full_like(v, b"" if v.dtype == object else 0) for k, v in tree.items()}
        made = {key: tk.Variable(value, name=key) for key, value in blank.items()}
        w = made["bfloat16270"]
        before, twin = w.value(), copy.deepcopy(w)
        tk.Saver().restore(sess, tmp_path / "a")
        assert_same(sess.run(made), tree)
        assert type(w.value()) is type(twin.value())
        assert backend in type(w.value()).__module__
        assert (w.value() is before) == (backend == "torch")
        assert_same(twin.numpy(), blank["bfloat16270"])
        twin.assign(w.value())
        assert_same(twin.numpy(), tree["bfloat16270"])
        assert_same(tk.load(tk.Saver(made).save(sess, tmp_path / "b")), tree)
        with pytest.raises(tk.InvalidTypeError, match=r"no dtype|x64"):
            tk.Variable(0, dtype="int4" if backend == "torch" else "int64")


def test_the_host_holds_a_bounded_part_of_a_large_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 1 << 18)
    value = random_tensor("float32", (2048, 1024))
    tk.save(tmp_path / "a.ckpt", {"w": value})
    with tk.Session(backend="torch") as sess:
        w = tk.Variable(np.zeros_like(value), name="w")
        tracemalloc.start()
        tk.Saver().restore(sess, tmp_path / "a.ckpt")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < value.nbytes / 4
    assert_same(w.numpy(), value)


def test_variables_land_on_jaxs_several_devices(tmp_path):
    script = """
import jax, numpy as np, pytest, tensorkeep as tk, tensorkeep.regions
jax.config.update("jax_num_cpu_devices", 3)
tensorkeep.regions.BLOCK_BYTES = 96
value = np.arange(300, dtype="f4").reshape(30, 10)
tk.save("a.ckpt", {"w": value, "b": value[0]})
with tk.Session(config=tk.SessionConfig(device_count={"CPU": 3}), backend="jax") as sess:
    w = tk.PartitionedVariable(value * 0, name="w", parts=2, devices=["/cpu:2", "/cpu:0"])
    with tk.device("/cpu:1"):
        b = tk.Variable(value[0] * 0, name="b")
    tk.Saver().restore(sess, "a.ckpt")
    assert [v.value().devices() for v in (*w, b)] == [{jax.devices("cpu")[n]} for n in (2, 0, 1)]
    assert np.array_equal(w.numpy(), value) and np.array_equal(b.value(), value[0])
with pytest.raises(tk.InvalidArgumentError, match="jax_num_cpu_devices"):
    tk.Session(config=tk.SessionConfig(device_count={"CPU": 4}), backend="jax")
"""
    result = run_python("-c", script, cwd=tmp_path, env={"XLA_FLAGS": ""})
    assert result.returncode == 0, result.stderr
