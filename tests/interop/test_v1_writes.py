"""What TensorFlow writes as V1 files, we read."""

import numpy as np
import pytest
import tensorflow as tf

import tensorkeep as tk
from tests.support import assert_same, random_tensor

DTYPES = [
    *("float16", "float32", "float64", "complex64", "complex128", "bool", "string"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16"),
]


def save_slices(path, entries):
    """Write (key, slice spec, tensor) entries with TensorFlow's own op."""
    keys, specs, values = zip(*entries, strict=True)
    tensors = [tf.convert_to_tensor(each) for each in values]
    tf.raw_ops.SaveSlices(
        filename=str(path), tensor_names=keys, shapes_and_slices=specs, data=tensors
    )


def test_every_dtype_and_shape(tmp_path):
    shapes = [(), (2, 0), (3, 50), (70_000,)]
    arrays = {f"{d}{s}": random_tensor(d, s) for d in DTYPES for s in shapes}
    strings = {key: tf.constant(arrays[key], tf.string) for key in arrays if "string" in key}
    save_slices(tmp_path / "all", [(key, "", x) for key, x in (arrays | strings).items()])
    assert_same(tk.load(tmp_path / "all"), dict(sorted(arrays.items())))


@pytest.mark.parametrize("name", ["qint8", "quint8", "qint32"])
def test_quantized_dtypes(name, tmp_path):
    values = random_tensor(name[1:], (40,))
    save_slices(tmp_path / "m", [("w", "", tf.bitcast(values, getattr(tf, name)))])
    assert tk.open(tmp_path / "m").tensors["w"].tf_dtype == name
    assert_same(tk.load(tmp_path / "m"), {"w": values})


@pytest.mark.usefixtures("small_blocks")
def test_slices_on_two_axes_in_two_shards(tmp_path):
    values = random_tensor("int32", (100, 9))
    save_slices(tmp_path / "m-00000-of-00002", [("w", "100 9 -:0,4", values[:, :4])])
    rest = [("w", "100 9 0,70:4,5", values[:70, 4:]), ("w", "100 9 70,30:4,5", values[70:, 4:])]
    save_slices(tmp_path / "m-00001-of-00002", rest)
    assert_same(tk.load(tmp_path / "m"), {"w": values})
    tk.convert(tmp_path / "m", tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), {"w": values})


@pytest.mark.parametrize("sharded", [False, True])
def test_a_saver_with_partitions_on_two_devices(sharded, tmp_path):
    v1 = tf.compat.v1
    values = np.arange(30, dtype=np.float32).reshape(10, 3)
    config = v1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        with tf.device("/cpu:0"):
            v1.get_variable("step", initializer=np.int64(-5))
        with tf.device("/cpu:1"):
            initial, parts = tf.constant(values), v1.fixed_size_partitioner(3)
            v1.get_variable("w", initializer=initial, partitioner=parts)
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(write_version=v1.train.SaverDef.V1, sharded=sharded)
        path = saver.save(session, str(tmp_path / "model.ckpt"), global_step=3)
    for name in (path, tmp_path, tmp_path / "model.ckpt-3", tmp_path / "model.ckpt-3.meta"):
        assert tk.open(name).path == path
        assert_same(tk.load(name), {"step": np.array(-5), "w": values})
    assert tk.latest_checkpoint(tmp_path) == path
