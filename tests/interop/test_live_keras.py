"""Live Keras and TensorFlow objects, against the files that they write and read themselves."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tensorkeep as tk

X = np.random.default_rng(0).normal(2, 3, (8, 5, 4)).astype("f4")
FILES = {keras: "a.weights.h5", tf_keras: "a.h5"}
both = pytest.mark.parametrize("k", FILES, ids=["keras3", "keras2"])


def build(k, compiled=True):
    inputs = k.Input((5, 4))
    inner = k.Sequential([k.layers.Dense(4), k.layers.BatchNormalization(), k.layers.Dense(4)])
    outputs = k.layers.Dense(2, name="head")(inner(k.layers.Normalization()(inputs)))
    model = k.Model(inputs, outputs)
    if compiled:
        model.compile(k.optimizers.Adam(0.05), "mse", run_eagerly=True)
    return model


def train(model):
    for _ in range(2):
        model.train_on_batch(X, X[..., :2])
    return model


def trained(k):
    model = build(k)
    model.layers[1].set_weights([w + 2 for w in model.layers[1].get_weights()])
    model.layers[1].finalize_state()
    return train(model)


def same(a, b):
    np.testing.assert_array_equal(a(X), b(X))


def native_save(k, model, path):
    (model.save_weights if k is keras else model.save)(str(path))


@both
def test_a_model_is_saved_as_keras_saves_it_and_loads_there(tmp_path, k):
    old, ours, theirs = trained(k), tmp_path / FILES[k], tmp_path / f"own.{FILES[k]}"
    tk.save(ours, old)
    native_save(k, old, theirs)
    with tk.open(ours) as a, tk.open(theirs) as b:
        assert (a.format, a.tensors) == (b.format, b.tensors)
        origins = [each._reader.index.origin for each in (a, b)]
        assert len({(o.framework, o.order, frozenset(o.layer_names.items())) for o in origins}) == 1
    if k is keras:
        new = build(k)
        new.optimizer.build(new.trainable_variables)
        new.load_weights(ours)
    else:
        new = k.models.load_model(ours)
        new.run_eagerly = True
    same(train(new), train(old))


@both
@pytest.mark.parametrize("writer", ["keras", "tensorflow", "tree"])
def test_training_resumes_in_a_fresh_model(tmp_path, k, writer):
    old, new, bare, path = trained(k), build(k), build(k, compiled=False), tmp_path / FILES[k]
    wrap = (lambda model: model) if writer == "keras" else lambda model: {"net": model}
    if writer == "keras":
        native_save(k, old, path)
    elif writer == "tensorflow":
        path = tf.train.Checkpoint(net=old).save(tmp_path / "ckpt")
    else:
        tk.save(path := tmp_path / "native", wrap(old))
    tk.restore(path, wrap(new))
    assert tk.restore(path, wrap(bare)).unused
    same(bare, old)
    same(train(new), train(old))


@both
def test_weights_alone_leave_the_optimizer_and_go_to_tensorflow_too(tmp_path, k):
    old, new, other = build(k, compiled=False), trained(k), build(k, compiled=False)
    old.save_weights(str(tmp_path / FILES[k]))
    tk.restore(tmp_path / FILES[k], new)
    same(new, old)
    assert int(new.optimizer.iterations) == 2
    tk.save(tmp_path / "a.ckpt", {"net": old})
    tf.train.Checkpoint(net=other).read(str(tmp_path / "a.ckpt")).assert_consumed()
    same(other, old)
    tk.restore(tmp_path / "a.ckpt", {"net": train(new)})
    same(new, old)


def test_keras_3_subclasses_lora_bfloat16_and_archives(tmp_path):
    @keras.saving.register_keras_serializable("test_live")
    class Custom(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.blocks = [keras.layers.Dense(4, dtype="bfloat16"), [keras.layers.Dense(4)]]
            self.attention = keras.layers.MultiHeadAttention(2, 2)
            self.rnn = keras.layers.Bidirectional(keras.layers.GRU(2))

        def call(self, x):
            x = self.blocks[1][0](self.blocks[0](x))
            return self.rnn(self.attention(x, x))

    old, new, loaded = Custom(), Custom(), Custom()
    with pytest.raises(tk.InvalidTypeError, match="no weights yet"):
        tk.save(tmp_path / "empty", old)
    for model in (old, new, loaded):
        model(X)
    new.blocks[1][0].enable_lora(2, b_initializer="ones")
    old.save(tmp_path / "a.keras")
    tk.restore(tmp_path / "a.keras", new)
    same(new, old)
    tk.save(tmp_path / "a.weights.h5", new)
    assert tk.open(tmp_path / "a.weights.h5").tensors == tk.open(tmp_path / "a.keras").tensors
    loaded.load_weights(tmp_path / "a.weights.h5")
    same(loaded, old)


def test_keras_3_layers_that_changed_places_are_not_restored_by_number(tmp_path):
    def chain(*names):
        return keras.Sequential(
            [keras.Input((4,)), *(keras.layers.Dense(4, name=n) for n in names)]
        )

    chain("mean", "spread").save_weights(tmp_path / "a.weights.h5")
    with pytest.raises(tk.MismatchError):
        tk.restore(tmp_path / "a.weights.h5", chain("spread", "mean"))


class Module(tf.Module):
    def __init__(self, value):
        self.w = tf.Variable(tf.fill([2], float(value)), name="w")
        self.more = {"a.b": [self.w, tf.Variable(tf.cast(value, tf.bfloat16))]}
        self.text = tf.Variable(str(value))


def values(module):
    return [np.asarray(each.numpy()).tolist() for each in module.variables]


def test_a_tf_module_goes_to_and_from_tensorflow(tmp_path):
    tk.save(tmp_path / "a.ckpt", old := Module(1))
    tf.train.Checkpoint(new := Module(0)).read(str(tmp_path / "a.ckpt")).assert_consumed()
    assert values(new) == values(old)
    path = tf.train.Checkpoint(old).save(tmp_path / "b")
    for wrap in (lambda module: module, tf.train.Checkpoint):
        tk.restore(path, wrap(new := Module(0)))
        assert values(new) == values(old)
    old.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    with pytest.raises(tk.InvalidTypeError, match="MutableHashTable"):
        tk.save(tmp_path / "c", old)


def test_a_tree_of_tf_objects_keeps_its_slots(tmp_path):
    def state(value, steps):
        module, optimizer = Module(value), tf_keras.optimizers.legacy.Adam()
        for _ in range(steps):
            optimizer.apply_gradients([(tf.ones(2), module.w)])
        return {"model": module, "opt": optimizer, "step": tf.Variable(value)}

    def slot(tree):
        return tree["opt"].get_slot(tree["model"].w, "m").numpy().tolist()

    old, theirs, ours = state(5, 3), state(0, 1), state(0, 1)
    tk.save(tmp_path / "a.ckpt", old)
    tf.train.Checkpoint(**theirs).read(str(tmp_path / "a.ckpt")).assert_consumed()
    path = tf.train.Checkpoint(**theirs).write(str(tmp_path / "b"))
    tk.restore(path, ours)
    assert (slot(ours), int(ours["step"]), int(ours["opt"].iterations)) == (slot(old), 5, 3)
    with pytest.raises(tk.MismatchError, match="Build it first"):
        tk.restore(path, state(0, 0))


@pytest.mark.parametrize("name", ["a", "a.safetensors", "a.h5", "own.h5"])
def test_keras_2_keeps_a_learning_rate_that_was_changed(tmp_path, name):
    old, new = trained(tf_keras), build(tf_keras)
    old.optimizer.learning_rate = 0.0005
    old.save(str(tmp_path / name)) if name == "own.h5" else tk.save(tmp_path / name, old)
    tk.restore(tmp_path / name, new)
    same(train(new), train(old))


@both
@pytest.mark.parametrize("name", ["a", "a.ckpt"])
@pytest.mark.parametrize("inside", [True, False])
def test_an_optimizer_that_the_model_was_not_compiled_with_resumes(tmp_path, k, name, inside):
    def state():
        model, optimizer = build(k), k.optimizers.Adamax(0.05)
        optimizer.build(model.trainable_variables)
        if inside:
            model.second = optimizer
        return {"model": model} if inside else {"model": model, "second": optimizer}

    def step(state):
        model = state["model"]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X) ** 2)
        pairs = zip(
            tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True
        )
        (model.second if inside else state["second"]).apply_gradients(pairs)
        return model

    step(old := state())
    tk.save(tmp_path / name, old)
    new = state()
    assert not tk.restore(tmp_path / name, new).warnings
    same(step(new), step(old))


@pytest.mark.parametrize("name", ["a", "a.weights.h5"])
def test_keras_3_slots_do_not_go_to_a_layer_that_was_frozen(tmp_path, name):
    def with_frozen(place):
        layers = [keras.layers.Dense(size) for size in (4, 4, 2)]
        model = keras.Sequential([keras.Input((5, 4)), *layers])
        layers[place].trainable = False
        model.compile("adam", "mse", run_eagerly=True)
        return model

    tk.save(tmp_path / name, old := train(with_frozen(0)))
    with pytest.raises(tk.MismatchError, match="Freeze the layers"):
        tk.restore(tmp_path / name, with_frozen(1))
    tk.restore(tmp_path / name, new := with_frozen(0))
    same(train(new), train(old))


@pytest.mark.parametrize(("k", "name"), [*FILES.items(), (tf_keras, "a.ckpt")])
def test_a_normalization_layers_count_goes_to_the_other_keras(tmp_path, k, name):
    old, new = trained(k), build(tf_keras if k is keras else keras, compiled=False)
    old.save_weights(str(tmp_path / name))
    tk.restore(tmp_path / name, new, infer=True)
    assert int(new.layers[1].get_weights()[2]) == 2
    np.testing.assert_allclose(new(X), old(X), atol=1e-5)


def test_rmsprop_that_was_chosen_by_name_goes_from_keras_2_to_3(tmp_path):
    old, new = build(tf_keras), build(keras)
    for model in (old, new):
        model.compile("rmsprop", "mse", run_eagerly=True)
    train(old).save(str(tmp_path / "a.h5"))
    tk.restore(tmp_path / "a.h5", new, infer=True)
    assert int(new.optimizer.iterations) == 2
    for ours, theirs in zip(new.optimizer._velocities, old.optimizer._velocities, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def out_of_order(k, frozen=False):
    class Model(k.Model):
        def __init__(self):
            super().__init__()
            first, second = k.layers.Dense(4), k.layers.Dense(4)
            if k is keras:
                self.decoder, self.encoder = second, first
            else:
                self.encoder, self.decoder = first, second
            self.head = k.layers.Dense(2)

        def call(self, x):
            return self.head(self.decoder(self.encoder(x)))

    model = Model()
    model(X)
    model.encoder.trainable = not frozen
    model.compile(k.optimizers.Adam(0.05), "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize("frozen", [False, True])
def test_a_subclasss_slots_are_paired_only_if_their_variables_are_listed(tmp_path, frozen):
    old, new = train(out_of_order(tf_keras, frozen)), out_of_order(keras, frozen)
    old.save_weights(source := str(tmp_path / "old.ckpt"))
    new.optimizer.build(new.trainable_variables)
    new.save_weights(tmp_path / "own.weights.h5")
    with pytest.raises(tk.MismatchError, match="only numbers slots"):
        tk.convert(source, tmp_path / "a.weights.h5", like=tmp_path / "own.weights.h5")

    tk.save(tmp_path / "ours.weights.h5", new)
    tk.convert(source, tmp_path / "a.weights.h5", like=tmp_path / "ours.weights.h5")
    new.load_weights(tmp_path / "a.weights.h5")
    tk.restore(source, live := out_of_order(keras, frozen), infer=True)
    expected = train(old)(X)
    for model in (new, live):
        np.testing.assert_allclose(train(model)(X), expected, atol=1e-4)


def test_a_later_object_finds_a_layer_restored_and_finalized(tmp_path):
    class Watcher:
        def __init__(self, layer):
            self.layer = layer

        def state_dict(self):
            return {"n": 1}

        def load_state_dict(self, state):
            self.seen = np.asarray(self.layer(np.ones((1, 2), np.float32)))

    old, new = (keras.layers.Normalization() for _ in range(2))
    old.adapt(np.array([[0, 2], [8, 4]], np.float32))
    new.build((None, 2))
    tk.save(tmp_path, {"layer": old, "watcher": Watcher(old)})
    tk.restore(tmp_path, {"layer": new, "watcher": (watcher := Watcher(new))})
    np.testing.assert_array_equal(watcher.seen, [[-0.75, -2]])


@both
@pytest.mark.parametrize("name", ["native", "a.ckpt", "a.safetensors"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_is_built_again_restores_without_the_mapper(
    tmp_path, monkeypatch, k, name, compiled
):
    old = train(build(k)) if compiled else build(k, compiled=False)
    tk.save(tmp_path / name, old)
    monkeypatch.delattr("tensorkeep.saver.state.plan.plan_mapping")
    tk.restore(tmp_path / name, new := build(k, compiled))
    np.testing.assert_equal(new.get_weights(), old.get_weights())


def test_adams_first_moment_is_not_taken_for_the_momentum_of_sgd(tmp_path):
    def model(optimizer):
        made = tf_keras.Sequential([tf_keras.layers.Dense(2, name="head", input_shape=(5, 4))])
        made.compile(optimizer, "mse", run_eagerly=True)
        return made

    old = train(model(tf_keras.optimizers.Adam()))
    new = model(tf_keras.optimizers.SGD(momentum=0.9))
    tk.save(tmp_path / "c", old)
    tk.restore(tmp_path / "c", new, partial=True)
    same(old, new)
    assert not any(each.numpy().any() for each in new.optimizer.momentums)


class WithList(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.rest = keras.layers.Dense(4), [keras.layers.Dense(4, name="listed")]
        self(X)

    def call(self, x):
        return self.rest[0](self.first(x))


def test_weights_that_tensorflows_graph_does_not_reach_are_never_dropped_unseen(tmp_path):
    old, new = WithList(), WithList()
    with pytest.raises(tk.InvalidTypeError, match=r"listed/kernel.*native format"):
        tk.save(tmp_path / "ours.ckpt", old)
    with pytest.raises(tk.InvalidTypeError, match="outside any TensorFlow object"):
        tk.save(tmp_path / "held", tf.train.Checkpoint(model=old))
    assert not list(tmp_path.iterdir())

    path = tf.train.Checkpoint(old).write(str(tmp_path / "theirs"))
    assert len(tf.train.list_variables(path)) == 3  # The graph, and `first`.
    with pytest.raises(tk.MismatchError, match="listed/kernel"):
        tk.restore(path, new)
    assert len(tk.restore(path, new, partial=True).kept) == 2
    np.testing.assert_equal(new.first.get_weights(), old.first.get_weights())

    tk.save(tmp_path / "native", old)
    tk.restore(tmp_path / "native", new)
    same(old, new)
