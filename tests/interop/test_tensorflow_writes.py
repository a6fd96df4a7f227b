"""What TensorFlow writes now, we read."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from tensorflow.python.training.saver import object_graph_key_mapping

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.formats.bundle.entries import DTYPES
from tests.support import assert_same, random_tensor

PLAIN = [name for name in DTYPES.values() if name in dtypes.ITEM_SIZES or name == "string"]


def save_v2(prefix, entries):
    """Write (key, slice spec, values) entries with TensorFlow's own op."""
    keys, specs, values = zip(*entries, strict=True)
    tensors = [tf.constant(each, tf.string if each.dtype == object else None) for each in values]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=keys, shape_and_slices=specs, tensors=tensors
    )


def test_every_dtype_and_shape(tmp_path):
    arrays = {f"{d}{s}": random_tensor(d, s) for d in PLAIN for s in [(), (0, 2), (3, 50)]}
    save_v2(tmp_path / "all", [(key, "", values) for key, values in arrays.items()])
    assert_same(tk.load(tmp_path / "all"), dict(sorted(arrays.items())))


@pytest.mark.usefixtures("small_blocks")
@given(
    shape=array_shapes(max_dims=3, max_side=7) | st.just((9000,)),
    dtype=st.sampled_from(["float32", "int8", "float16", "string"]),
    data=st.data(),
)
def test_tensors_sliced_on_any_axes(tmp_path_factory, shape, dtype, data):
    folder, values = tmp_path_factory.mktemp("sliced"), random_tensor(dtype, shape)
    cuts = [sorted(data.draw(st.sets(st.integers(0, n), max_size=2)) | {0, n}) for n in shape]
    entries = []
    for box in itertools.product(*map(itertools.pairwise, cuts)):
        extents = (
            "-" if b - a == n else f"{a},{b - a}" for (a, b), n in zip(box, shape, strict=True)
        )
        spec = f"{' '.join(map(str, shape))} {':'.join(extents)}"
        entries.append((b"w\xff", spec, values[tuple(slice(*ends) for ends in box)]))
    save_v2(folder / "tf", entries)
    tk.convert(folder / "tf", folder / "native")
    for path in (folder / "tf", folder / "native"):
        assert_same(tk.load(path), {"w\udcff": values})


def test_a_tensor_of_several_real_blocks(tmp_path):
    values = random_tensor("float32", (3000, 2001))
    save_v2(tmp_path / "tf", [("w", "", values)])
    assert_same(tk.open(tmp_path / "tf").read("w", np.s_[1000:1100, 5::7]), values[1000:1100, 5::7])
    tk.convert(tmp_path / "tf", tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), {"w": values})


def test_a_keras_model_restores_by_name(tmp_path):
    layers = [tf_keras.layers.Dense(3), tf_keras.layers.BatchNormalization()]
    model = tf_keras.Sequential([tf_keras.Input((4,)), *layers])
    model.compile("adam", "mse")
    model.fit(np.eye(4), np.ones((4, 3)), verbose=0)
    prefix = tf.train.Checkpoint(model=model).save(str(tmp_path / "ckpt"))
    assert tk.object_graph_key_mapping(tmp_path) == object_graph_key_mapping(prefix)
    with tk.Session() as sess:
        ours = [tk.Variable(np.zeros(w.shape, np.float32), name=w.name) for w in model.weights]
        tk.Saver().restore(sess, tmp_path)
        assert_same(sess.run(ours), model.get_weights())
