"""TensorFlow's own runs, inspected, averaged and salvaged, and then read by TensorFlow again."""

import numpy as np
import tensorflow as tf
import tf_keras

import tensorkeep as tk
from tests.support import AT, flip_bit
from tests.tools.commands import cli


def training():
    model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=[3])])
    optimizer = tf_keras.optimizers.Adam(0.1, use_ema=True)
    optimizer.build(model.trainable_variables)
    return tf.train.Checkpoint(model=model, optimizer=optimizer, note=tf.Variable(""))


def test_tensorflow_consumes_an_average(tmp_path):
    state, kernels = training(), []
    manager = tf.train.CheckpointManager(state, tmp_path / "run", max_to_keep=4)
    for step in range(11):
        variables = state.model.trainable_variables
        state.optimizer.apply_gradients((tf.sin(v + step), v) for v in variables)
        state.note.assign(f"step {step}")
        kernels.append(variables[0].numpy())
        manager.save()
    roles = tk.inspect(tmp_path / "run").to_json()["roles"]
    assert [roles[r]["elements"] for r in ("weights", "optimizer", "averages")] == [8, 18, 8]
    cli("average", tmp_path / "run", "--last", "3", "--out", tmp_path / "mean" / "model.ckpt")
    fresh = training()
    fresh.restore(tf.train.latest_checkpoint(tmp_path / "mean")).assert_consumed()
    expected = np.mean(kernels[-3:], 0, np.float64).astype(np.float32)
    np.testing.assert_array_equal(fresh.model.weights[0], expected)
    assert (fresh.note.numpy(), fresh.optimizer.iterations.numpy()) == (b"step 10", 11)


def test_tensorflow_restores_what_was_salvaged(tmp_path):
    path = tf.train.Checkpoint(a=tf.Variable(1.0), b=tf.Variable(2.0)).write(str(tmp_path / "c"))
    flip_bit(tmp_path / "c.data-00000-of-00001", 0)
    assert list(tk.convert(path, tmp_path / "r.ckpt", skip_damaged=True).skipped) == [f"a{AT}"]
    fresh = tf.train.Checkpoint(a=tf.Variable(0.0), b=tf.Variable(0.0))
    fresh.read(str(tmp_path / "r.ckpt")).expect_partial()
    assert (fresh.a.numpy(), fresh.b.numpy()) == (0, 2)
