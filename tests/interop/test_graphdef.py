"""Frozen graphs that TensorFlow wrote, against its own `make_ndarray` and Dequantize."""

import itertools
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.formats.bundle.entries import DTYPES
from tensorkeep.formats.discovery.resolve import open_reader
from tests.support import assert_same, random_tensor

NUMERIC = {number: name for number, name in DTYPES.items() if name not in ("string", "variant")}


def written(path, graph):
    path.write_bytes(graph.SerializeToString())
    return path


def graph_of(tensors):
    graph = tf.compat.v1.GraphDef()
    for name, tensor in tensors.items():
        graph.node.add(name=name, op="Const").attr["value"].tensor.CopyFrom(tensor)
    return graph


def assert_reads(path, graph):
    nodes = {node.name: node.attr["value"].tensor for node in graph.node if node.op == "Const"}
    with tk.open(written(path, graph)) as checkpoint:
        assert list(checkpoint.tensors) == list(nodes)
        for key, tensor in nodes.items():
            expected = tf.make_ndarray(tensor)
            if tf.as_dtype(tensor.dtype).is_quantized:
                assert checkpoint.tensors[key].tf_dtype == expected.dtype.names[0]
                expected = expected.view(expected.dtype[0])
            assert_same(checkpoint.read(key), expected)
            if expected.ndim == 2:
                assert_same(checkpoint.read(key, np.s_[1:, 1:-1]), expected[1:, 1:-1])


def typed(number, values, shape):
    """Return a TensorProto with `values` in the field for their type."""
    tensor = tf.make_tensor_proto(0.0, shape=shape)
    tensor.dtype = number
    tensor.ClearField("float_val")
    name = values.dtype.name
    if name in ("float16", "bfloat16"):
        tensor.half_val.extend(values.view("u2").tolist())
    elif name.startswith(("float8", "float4")):
        tensor.float8_val = values.tobytes()
    elif values.dtype.kind == "c":
        field = tensor.scomplex_val if name == "complex64" else tensor.dcomplex_val
        field.extend(values.view(values.real.dtype).tolist())
    else:
        own = name if name in ("int64", "uint32", "uint64", "bool") else "int"
        field = {"float32": "float", "float64": "double"}.get(name, own)
        getattr(tensor, f"{field}_val").extend(values.tolist())
    return tensor


@pytest.mark.usefixtures("small_blocks")
def test_every_dtype_in_every_encoding(tmp_path):
    tensors = {}
    for number, name in NUMERIC.items():
        dtype = dtypes.QUANTIZED.get(name, name)
        values = random_tensor(dtype, (1200,))
        if dtype in ("float32", "complex64"):  # Python's floats would change a NaN's bits.
            values = np.nan_to_num(values)
        for count, shape in [(0, (2, 3)), (1, ()), (2, (4, 5)), (1100, (30, 40)), (1200, (30, 40))]:
            tensors[f"{name}/{count}"] = typed(number, values[:count], shape)
        for count, shape in [(0, (0, 3)), (6, (2, 3)), (1200, (30, 40))]:
            tensors[f"{name}/content/{count}"] = tensor = typed(number, values[:0], shape)
            tensor.tensor_content = values[:count].tobytes()
    tensors["words"] = tf.make_tensor_proto([b"a", b"", b"\xff" * 2000], shape=(2, 3))
    assert_reads(tmp_path / "g", graph_of(tensors))


def test_a_frozen_function_with_a_loop(tmp_path):
    kernel, inner = tf.Variable(np.ones((3, 3, 2, 40), "f4")), np.arange(40, dtype="f4")

    @tf.function(input_signature=[tf.TensorSpec((1, 5, 5, 2))], autograph=False)
    def model(x):
        y = tf.nn.conv2d(x, kernel, 1, "SAME")
        step = lambda y: [y * tf.constant(inner, name="w") + tf.zeros(40)]  # noqa: E731
        return tf.while_loop(lambda y: tf.reduce_sum(y) < 9, step, [y])

    frozen = convert_variables_to_constants_v2(model.get_concrete_function(), False)
    loaded = tk.load(written(tmp_path / "g", frozen.graph.as_graph_def()))
    weights = [values for values in loaded.values() if values.dtype == "f4" and values.size > 1]
    assert_same(weights, [kernel.numpy(), inner])
    assert list(loaded)[-1].endswith("/w")


def test_a_graph_with_variables_is_not_frozen_and_a_meta_graph_is_not_claimed(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.get_variable("kernel", (3, 2))
        meta = tf.compat.v1.train.export_meta_graph()
    with pytest.warns(tk.CheckpointWarning, match="not frozen.*'kernel'"):
        tk.open(written(tmp_path / "graph.pb", graph.as_graph_def()))
    with pytest.raises(tk.UnsupportedFormatError):
        tk.open(written(tmp_path / "graph.pb", meta))


def test_an_affine_scheme_is_what_dequantize_computes(tmp_path):
    random, outputs = np.random.default_rng(0), {}
    modes = [("MIN_FIRST", -1), ("SCALED", -1), ("SCALED", 1), ("MIN_COMBINED", -1)]
    cases = itertools.product(modes, (tf.qint8, tf.quint8), (False, True), range(4))
    with tf.Graph().as_default() as graph:
        for n, ((mode, axis), dtype, narrow, _) in enumerate(cases):
            stored = np.arange(256, dtype="u1").view(dtype.name[1:]).reshape(64, 4)
            low = random.uniform(-3, 0.5, () if axis < 0 else 4).astype("f4")
            outputs[f"{mode}/{n}"] = tf.raw_ops.Dequantize(
                input=tf.constant(stored, dtype, name=f"{mode}/{n}"),
                min_range=low,
                max_range=low + np.float32(random.uniform(3, 5)),
                mode=mode,
                narrow_range=narrow,
                axis=axis,
            )
        with tf.compat.v1.Session() as session:
            expected = session.run(outputs)
    with closing(open_reader(written(tmp_path / "g", graph.as_graph_def()))) as checkpoint:
        assert set(checkpoint.index.origin.quantized) == set(expected)
        for key, scheme in checkpoint.index.origin.quantized.items():
            if key.startswith("MIN_COMBINED"):
                assert scheme.scheme == "tensorflow:MIN_COMBINED"
                continue
            steps = checkpoint.read(key).astype("f4") - np.float32(scheme.zero_point or 0)
            tolerance = 0 if key.startswith("SCALED") else 1e-6
            np.testing.assert_allclose(
                steps * np.float32(scheme.scale), expected[key], 0, tolerance
            )
