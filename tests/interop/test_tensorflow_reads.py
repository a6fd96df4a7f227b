"""What we write, TensorFlow consumes."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tests.interop.test_tensorflow_writes import PLAIN
from tests.support import AT, GRAPH, assert_same, assert_tensors, case, digest, random_tensor

tf1 = tf.compat.v1
Pair = collections.namedtuple("Pair", "second first")


def restore_v2(prefix, key, dtype):
    found = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[key], shape_and_slices=[""], dtypes=[dtype]
    )
    value = found[0].numpy()
    return np.asarray(value, object if isinstance(value, bytes) else None)


@pytest.mark.usefixtures("small_blocks")
def test_every_dtype_whole_and_from_partitions(tmp_path):
    arrays = {f"{d}{s}": random_tensor(d, s) for d in PLAIN for s in [(), (0, 2), (9, 30)]}
    with tk.Session(config=tk.SessionConfig(device_count={"CPU": 2})) as sess:
        for key, value in arrays.items():
            if value.size > 1:
                tk.PartitionedVariable(
                    value, name=key, parts=4, axis=1, devices=["/cpu:0", "/cpu:1"]
                )
            else:
                tk.Variable(value, name=key)
        for _ in "12":  # The second is an overwrite.
            sliced = tk.MultiDeviceSaver().save(sess, tmp_path / "sliced.ckpt")
    tk.save(tmp_path / "whole.ckpt", arrays, metadata={"ignored": "by TensorFlow"})
    for prefix in (sliced, tmp_path / "whole.ckpt"):
        for key, value in arrays.items():
            dtype = tf.string if value.dtype == object else tf.as_dtype(value.dtype)
            assert_same(restore_v2(prefix, key, dtype), value)


def test_quantized_dtypes_and_an_index_of_many_blocks(tmp_path):
    source = case("tf-all-dtypes")
    tk.convert(source.path, tmp_path / "q.ckpt")
    for key, answer in source.expected["tensors"].items():
        dtype = tf.as_dtype(answer.get("tf_dtype", answer["dtype"]))
        assert digest(restore_v2(tmp_path / "q.ckpt", key, dtype)) == answer["sha256"]
    many = {f"{'long/' * 40}{n}": np.array(n) for n in range(3000)}
    tk.save(tmp_path / "many.ckpt", many)
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(str(tmp_path)))
    assert {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()} == many


def test_an_iterator_and_a_table_survive_native_and_a_rename(tmp_path):
    def state():
        table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        return {"iterator": iter(tf.data.Dataset.range(9).batch(2)), "table": table}

    old, new = state(), state()
    next(old["iterator"])
    old["table"].insert(["a"], tf.constant([7], tf.int64))
    tk.convert(tf.train.Checkpoint(data=old).write(str(tmp_path / "a")), tmp_path / "native")
    tk.convert(tmp_path / "native", tmp_path / "b.ckpt", rules=tk.Rename("data", "input"))
    tf.train.Checkpoint(input=new).read(str(tmp_path / "b.ckpt")).assert_consumed()
    assert next(new["iterator"]).numpy().tolist() == [2, 3]
    assert new["table"].lookup(tf.constant("a")) == 7


def test_saver_restores_our_slices_into_its_own_partitioning(tmp_path):
    value = random_tensor("int32", (10, 4))
    with tk.Session() as sess:
        tk.PartitionedVariable(value, name="table", parts=[3, 1], axis=1)
        saver = tk.Saver(max_to_keep=2)
        paths = [saver.save(sess, tmp_path / "modèle.ckpt", step) for step in range(3)]
    assert tf.train.get_checkpoint_state(str(tmp_path)).all_model_checkpoint_paths == paths[1:]
    with tf.Graph().as_default(), tf1.Session() as theirs:
        table = tf1.get_variable(
            "table", (10, 4), tf.int32, partitioner=tf1.fixed_size_partitioner(3)
        )
        tf1.train.Saver().restore(theirs, tf.train.latest_checkpoint(str(tmp_path)))
        assert_same(theirs.run(tf.convert_to_tensor(table)), value)


@pytest.mark.parametrize("keys", ["names", None])
def test_saver_restores_after_stripping_and_renaming(tmp_path, keys):
    rules = [tk.StripOptimizer(), tk.Rename("logits", "head")]
    tk.convert(case("pair-mlp-objects").path, tmp_path / "m.ckpt", rules=rules, keys=keys)
    with tf.Graph().as_default(), tf1.Session() as sess:
        kernel = tf1.get_variable("head/kernel", (6, 3))
        tf1.train.Saver().restore(sess, str(tmp_path / "m.ckpt"))
        assert (
            digest(sess.run(kernel))
            == case("pair-mlp-names").expected["tensors"]["logits/kernel"]["sha256"]
        )


def trained(library, optimizer, steps=2):
    layers = [library.layers.Dense(3), library.layers.BatchNormalization(), library.layers.Dense(2)]
    model = library.Sequential([library.Input((4,)), *layers])
    for _ in range(steps):
        gradients = [tf.random.normal(w.shape) for w in model.trainable_weights]
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    return model, optimizer


KERAS = {
    "legacy": (tf_keras, tf_keras.optimizers.legacy.Adam),
    "tf_keras": (tf_keras, tf_keras.optimizers.Adam),
    "keras 3": (keras, keras.optimizers.Adam),
}


@pytest.mark.parametrize(("library", "adam"), KERAS.values(), ids=KERAS)
@pytest.mark.parametrize("change", ["rename", "strip", "exclude", "reroot"])
def test_keras_consumes_our_rewritten_graphs(tmp_path, library, adam, change):
    model, optimizer = trained(library, adam())
    source = tf.train.Checkpoint(model=model, optimizer=optimizer).save(str(tmp_path / "a"))
    twin, twin_optimizer = trained(library, adam(), steps=1)
    rules, objects = {
        "rename": (
            [tk.Rename("model", "net"), tk.Rename("optimizer", "opt")],
            {"net": twin, "opt": twin_optimizer},
        ),
        "strip": ([tk.StripOptimizer()], {"model": twin}),
        "exclude": ([tk.Drop("optimizer")], {"model": twin}),
        "reroot": ([tk.Reroot("model")], {"root": twin}),
    }[change]
    tk.convert(source, tmp_path / "b.ckpt", rules=rules, save_counter=True)
    tf.train.Checkpoint(**objects).restore(str(tmp_path / "b.ckpt")).assert_consumed()
    assert_same(twin.get_weights(), model.get_weights())
    if change == "rename":
        states = (
            o.variables() if library is tf_keras else o.variables
            for o in (optimizer, twin_optimizer)
        )
        assert_same(*([v.numpy() for v in state] for state in states))


@pytest.mark.parametrize(("library", "adam"), KERAS.values(), ids=KERAS)
def test_slots_follow_a_transpose_in_every_layout(tmp_path, library, adam):
    model, optimizer = trained(library, adam())
    source = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "a"))
    name = getattr(model.weights[0], "path", None) or model.weights[0].name[:-2]
    report = tk.convert(source, tmp_path / "b", rules=tk.Transpose(name))
    shapes = [info.shape for info in report.tensors.values()]
    assert (shapes.count((3, 4)), shapes.count((4, 3))) == (3, 0)


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_use_ema_gives_what_keras_would_finalize(tmp_path, library):
    model, optimizer = trained(
        library, library.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5)
    )
    source = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "a"))
    tk.convert(source, tmp_path / "b.ckpt", rules=[tk.UseEma(), tk.StripOptimizer()])
    optimizer.finalize_variable_values(model.trainable_weights)
    twin, _ = trained(library, None, steps=0)
    tf.train.Checkpoint(model=twin).read(str(tmp_path / "b.ckpt")).assert_consumed()
    assert_same(twin.get_weights(), model.get_weights())


def test_a_graph_built_from_names_resumes_a_tf1_optimizer(tmp_path):
    stored = tk.load(case("pair-mlp-names").path)
    tk.convert(case("pair-mlp-names").path, tmp_path / "m.ckpt", keys="objects", save_counter=True)
    layers = {
        scope: {name: tf.Variable(stored[f"{scope}/{name}"] * 0) for name in ("kernel", "bias")}
        for scope in ("hidden1", "hidden2", "logits")
    }
    adam = tf1.train.AdamOptimizer()
    adam.apply_gradients([(v, v) for v in tf.nest.flatten(layers)])
    step = tf.Variable(0, dtype=tf.int64)
    checkpoint = tf.train.Checkpoint(**layers, optimizer=adam, global_step=step)
    checkpoint.restore(str(tmp_path / "m.ckpt")).assert_consumed()
    assert_same(adam.get_slot(layers["logits"]["bias"], "v").numpy(), stored["logits/bias/Adam_1"])
    assert_same(layers["hidden1"]["kernel"].numpy(), stored["hidden1/kernel"])


def test_tensorflow_reads_the_pair_converted_like_each_other(tmp_path):
    names, objects = case("pair-mlp-names"), case("pair-mlp-objects")
    tk.convert(names.path, tmp_path / "objects.ckpt", like=objects.path)
    tk.convert(objects.path, tmp_path / "names.ckpt", like=names.path)
    assert_tensors(tmp_path / "objects.ckpt", objects.expected["tensors"])
    for name, key in names.expected["counterparts"].items():
        for file, stored in (("names.ckpt", name), ("objects.ckpt", key)):
            value = np.asarray(tf.train.load_variable(str(tmp_path / file), stored))
            assert digest(value) == names.expected["tensors"][name]["sha256"]


edge_names = st.text("abS./é", min_size=1, max_size=3)
#: A number is one of a few variables, so that they get tied, and None is the root, making a cycle.
structures = st.recursive(
    st.integers(0, 5) | st.none() | st.just("not tracked"),
    lambda children: st.one_of(
        st.lists(children, max_size=3),
        st.lists(children, max_size=3).map(tuple),
        st.builds(Pair, children, children),
        st.dictionaries(edge_names, children, max_size=3),
        st.dictionaries(edge_names, children, max_size=3, dict_class=collections.OrderedDict),
        st.dictionaries(edge_names, children, max_size=3).map(collections.UserDict),
    ),
    max_leaves=10,
)


def build(library, checkpoint_class, attributes, offset, as_root):
    """Return a checkpoint of a generated structure, in which a UserDict stands for a module."""
    root, variables = library.Module(), {}

    def make(spec):
        if isinstance(spec, int):
            return variables.setdefault(spec, library.Variable(spec + offset, name=f"v{spec}"))
        if isinstance(spec, collections.UserDict):
            return fill(library.Module(), spec)
        if isinstance(spec, dict):
            return type(spec)((name, make(each)) for name, each in spec.items())
        if isinstance(spec, list | tuple):
            return getattr(spec, "_make", type(spec))([make(each) for each in spec])
        return root if spec is None else spec

    def fill(module, spec):
        for name, each in spec.items():
            setattr(module, name, make(each))
        return module

    fill(root, attributes)
    objects = {"root" if as_root else "z": root, "extra": make(0)}
    return checkpoint_class(**objects), variables


@given(st.dictionaries(edge_names, structures, max_size=4), st.booleans())
def test_generated_structures_get_the_same_keys_and_restore_both_ways(
    tmp_path, attributes, as_root
):
    sides = [(tk, tk.Checkpoint), (tf, tf.train.Checkpoint)]
    paths = [
        build(*side, attributes, 100, as_root)[0].save(str(tmp_path / f"{number}.ckpt"))
        for number, side in enumerate(sides)
    ]
    ours, theirs = (dict(tf.train.list_variables(path)) for path in paths)
    assert ours == theirs
    assert tk.object_graph_key_mapping(paths[0]) == tk.object_graph_key_mapping(paths[1])
    for side, path in zip(sides, paths[::-1], strict=True):
        checkpoint, variables = build(*side, attributes, 0, as_root)
        checkpoint.restore(path).assert_consumed()
        assert all(variable.numpy() == number + 100 for number, variable in variables.items())


def test_slots_get_the_same_keys_and_restore_both_ways(tmp_path):
    w, sgd = tf.Variable([1.0, 2.0]), tf1.train.MomentumOptimizer(0.1, 0.9)
    sgd.apply_gradients([(tf.constant([3.0, 4.0]), w)])
    theirs = tf.train.Checkpoint(layers=[w], optimizer=sgd)
    v, optimizer = tk.Variable([0.0, 0.0]), tk.Module()
    ours = tk.Checkpoint(layers=[v], optimizer=optimizer)
    ours.read(theirs.write(str(tmp_path / "tf"))).assert_consumed()
    assert optimizer.get_slot(v, "momentum").numpy().tolist() == [3, 4]
    optimizer.get_slot(v, "momentum").assign([5, 6])
    theirs.read(ours.write(tmp_path / "tk.ckpt")).assert_consumed()
    assert sgd.get_slot(w, "momentum").numpy().tolist() == [5, 6]
    slot = f"layers/0/.OPTIMIZER_SLOT/optimizer/momentum{AT}"
    assert (
        set(tk.load(tmp_path / "tk.ckpt"))
        == set(tk.load(tmp_path / "tf"))
        == {GRAPH, slot, f"layers/0{AT}"}
    )


def built(library, path, frozen):
    """Save two like layers, one of them frozen, with an optimizer that has not yet stepped."""
    model = library.Sequential(
        [library.Input((2,)), library.layers.Dense(2), library.layers.Dense(2)]
    )
    model.layers[frozen].trainable = False
    optimizer = library.optimizers.Adam()
    optimizer.build(model.trainable_weights)
    kernel = model.trainable_weights[0]
    name = getattr(kernel, "path", None) or kernel.name[:-2]
    return tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(path)), name


@pytest.mark.parametrize("library", [tf_keras, keras])
def test_listed_slots_stay_with_their_own_variables(tmp_path, library):
    source, name = built(library, tmp_path / "source", frozen=0)
    same, other = (built(library, tmp_path / str(n), frozen=n)[0] for n in (0, 1))
    assert tk.convert(source, tmp_path / "a", like=same).kept == {}
    with pytest.raises(tk.MissingVariablesError) as caught:
        tk.convert(source, tmp_path / "b", like=other)
    assert [key.startswith("optimizer/_variables/") for key in caught.value.keys] == [True] * 4
    rules = [tk.Rename(name, "head/w"), tk.Transpose("head/w")]
    plan = tk.convert(source, tmp_path / "c", rules=rules).plan
    assert sum(how.startswith("transpose") for how in plan.values()) == 3
    assert len(tk.convert(source, tmp_path / "d", rules=tk.Drop(name)).unused) == 3
