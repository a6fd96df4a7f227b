"""The real Keras 3 and Keras 2 load the `.keras` files that we write, with equal outputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

import tensorkeep as tk

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
either = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")


def mlp(library, *, trained=False, dtype=None):
    layers = library.layers
    stack = [layers.Dense(5, "relu", dtype=dtype), layers.Dropout(0.0), layers.Dense(2)]
    model = library.Sequential([library.Input((3,)), *stack])
    if trained:
        model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
        model.train_on_batch(X, X[:, :2])
    return model


def saved(model, path):
    model.save(str(path))
    return path


def converted(library, source, **options):
    tk.convert(source, target := source.with_name("out.keras"), overwrite=True, **options)
    return library.saving.load_model(str(target))


@either
def test_from_torch(tmp_path, library):
    old = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2))
    torch.save(old.state_dict(), tmp_path / "old.pt")
    new = converted(library, tmp_path / "old.pt", like=saved(mlp(library), tmp_path / "t.keras"))
    np.testing.assert_allclose(new(X), old(torch.from_numpy(X)).detach(), atol=1e-6)


def test_from_a_keras_2_file(tmp_path):
    source = saved(old := mlp(tf_keras), tmp_path / "old.h5")
    new = converted(keras, source, like=saved(mlp(keras), tmp_path / "t.keras"))
    np.testing.assert_allclose(new(X), old(X), atol=1e-6)


@either
def test_training_goes_on_or_the_optimizer_is_stripped(tmp_path, library):
    source = saved(old := mlp(library, trained=True), tmp_path / "old.keras")
    stripped = converted(library, source, rules=[tk.StripOptimizer()])
    assert getattr(stripped, "optimizer", None) is None
    np.testing.assert_array_equal(stripped(X), old(X))
    new = converted(library, source, like=saved(mlp(library, trained=True), tmp_path / "t.keras"))
    for model in (old, new):
        model.run_eagerly = True
        model.train_on_batch(X, X[:, :2])
    np.testing.assert_array_equal(new(X), old(X))


@either
@pytest.mark.parametrize("dtype", ["float16", "float64", "bfloat16"])
def test_a_cast_only_rounds(tmp_path, library, dtype):
    source = saved(old := mlp(library, trained=True), tmp_path / "old.keras")
    if (library, dtype) == (tf_keras, "bfloat16"):
        with pytest.raises(tk.InvalidArgumentError, match="Keras 2 reads no bfloat16"):
            converted(library, source, rules=[tk.Cast(dtype)])
        return
    new = converted(library, source, rules=[tk.Cast(dtype)])
    for ours, theirs in zip(new.get_weights(), old.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(dtype).astype("float32"))
    assert new.optimizer.learning_rate.numpy() == old.optimizer.learning_rate.numpy()


def test_bfloat16_weights(tmp_path):
    source = saved(old := mlp(keras, dtype="bfloat16"), tmp_path / "old.keras")
    like = saved(mlp(keras, dtype="bfloat16"), tmp_path / "t.keras")
    np.testing.assert_array_equal(converted(keras, source, like=like)(X), old(X))


@either
def test_a_vocabulary_is_carried_along(tmp_path, library):
    def model():
        words = library.layers.TextVectorization(output_sequence_length=3)
        words.adapt(text)
        inputs = library.Input((1,), dtype="string")
        return library.Model(inputs, library.layers.Embedding(9, 2)(words(inputs)))

    text = tf.constant([["a b c"], ["d a"]])
    source = saved(old := model(), tmp_path / "old.keras")
    for like in (None, saved(model(), tmp_path / "t.keras")):
        np.testing.assert_array_equal(converted(library, source, like=like)(text), old(text))
    text = tf.constant([["e f g"], ["h e"]])
    with pytest.warns(tk.CheckpointWarning, match=r"vocabulary\.txt' from the template"):
        converted(library, source, like=saved(model(), tmp_path / "other.keras"))
    tk.convert(source, tmp_path / "native")
    with pytest.raises(tk.InvalidArgumentError, match=r"TextVectorization may need.*--like"):
        converted(library, tmp_path / "native")


def test_a_live_model_is_saved_whole(tmp_path):
    tk.save(tmp_path / "a.keras", old := mlp(keras, trained=True))
    new = keras.saving.load_model(tmp_path / "a.keras")
    np.testing.assert_array_equal(new(X), old(X))
    assert new.optimizer.iterations.numpy() == 1


def test_a_live_model_that_its_configuration_may_not_describe_is_refused(tmp_path):
    class Custom(keras.layers.Dense):
        pass

    shared, inputs = keras.layers.Dense(3), keras.Input((3,))
    twice = keras.Model(inputs, keras.Sequential([shared])(keras.Sequential([shared])(inputs)))
    for tree in (keras.Sequential([inputs, Custom(2)]), twice, {"m": mlp(keras)}, mlp(tf_keras)):
        with pytest.raises(tk.InvalidArgumentError, match="--like"):
            tk.save(tmp_path / "a.keras", tree)


def test_one_model_in_two_formats_has_nothing_added_or_removed(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(2)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    paths = [tmp_path / "m.h5", tmp_path / "m.keras"]
    for path in paths:
        model.save(path)
    for report in (tk.diff(*paths), tk.diff(*paths[::-1])):
        assert (report.added, report.removed, report.changed) == ({}, {}, {})
        assert len(report.unchanged) + len(report.undecided) == 3 * len(model.weights)
