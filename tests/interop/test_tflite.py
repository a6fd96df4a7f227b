"""TensorFlow's converter writes, and its schema and its interpreter have the answers."""

from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from tensorkeep.formats.discovery.resolve import open_reader
from tests.formats.tflite.building import ints, model, operator, scales, sparsity, tensor

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")

_chance = np.random.default_rng(0)
CONV, DEPTHWISE, DENSE, BIAS = (
    _chance.uniform(-1, 1, shape).astype(np.float32)
    for shape in [(3, 3, 8, 16), (3, 3, 16, 1), (64, 20), (20,)]
)
DENSE[_chance.random(DENSE.shape) < 0.9] = 0
#: By shape, in TFLite's layouts.
WEIGHTS = {
    each.shape: each
    for each in (CONV.transpose(3, 0, 1, 2), DEPTHWISE.transpose(3, 0, 1, 2), DENSE.T, BIAS)
}


@tf.function(input_signature=[tf.TensorSpec((1, 6, 6, 8))], autograph=False)
def network(x):
    x = tf.nn.relu(tf.nn.conv2d(x, CONV, 1, "VALID"))
    x = tf.nn.depthwise_conv2d(x, DEPTHWISE, [1] * 4, "VALID")
    return tf.nn.bias_add(tf.reshape(x, (1, 64)) @ DENSE, BIAS)


@tf.function(input_signature=[tf.TensorSpec((), tf.int32)], autograph=False)
def loop(n):
    _, total = tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, x * BIAS), (0, BIAS + 1))
    words = tf.gather([b"a", b"", b"\xff\0z", b"word"], n)
    return total, words, tf.gather([True, False, True], n)


def convert(function, mode="float"):
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [function.get_concrete_function()], function
    )
    if mode == "sparse":
        converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    elif mode == "offsets":
        converter._experimental_use_buffer_offset = True
    elif mode != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode in ("int8", "16x8"):
        examples = np.random.default_rng(1).uniform(-1, 1, (4, 1, 1, 6, 6, 8)).astype(np.float32)
        converter.representative_dataset = lambda: map(list, examples)
    if mode == "16x8":
        converter.target_spec.supported_ops = [
            tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        ]
    return converter.convert()


def interpreter(data):
    plain = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    found = tf.lite.Interpreter(model_content=data, experimental_op_resolver_type=plain)
    found.allocate_tensors()
    return found


def constants(data):
    """Return what the interpreter holds for each tensor with a buffer, or None if it is sparse."""
    parsed, running, found = schema.ModelT.InitFromPackedBuf(data, 0), interpreter(data), {}
    for number, graph in enumerate(parsed.subgraphs):
        for n, each in enumerate(graph.tensors):
            buffer = parsed.buffers[each.buffer]
            if buffer.size > 1 or (buffer.data is not None and len(buffer.data)):
                values = None if each.sparsity else running.get_tensor(n, number)
                found[each.name.decode()] = values
    return found


def read(tmp_path, data):
    (tmp_path / "model").write_bytes(data)
    with closing(open_reader(tmp_path / "model")) as reader:
        return {key: reader.read(key) for key in reader.tensors}, reader.index.origin.quantized


def assert_as_interpreted(tensors, data):
    expected = constants(data)
    assert list(tensors) == list(expected)
    for key, values in expected.items():
        if values is not None:
            np.testing.assert_array_equal(tensors[key], values, strict=True)


@pytest.mark.parametrize(
    ("mode", "dtypes"),
    [
        ("float", {"float32"}),
        ("offsets", {"float32"}),
        ("sparse", {"float32"}),
        ("float16", {"float16"}),
        ("dynamic", {"int8", "float32"}),
        ("int8", {"int8", "int32"}),
        ("16x8", {"int8", "int64"}),
    ],
)
def test_the_stored_values_and_their_scales_give_the_weights(tmp_path, mode, dtypes):
    tensors, quantized = read(tmp_path, data := convert(network, mode))
    assert_as_interpreted(tensors, data)
    assert any(values is None for values in constants(data).values()) == (mode == "sparse")
    weights = {key: values for key, values in tensors.items() if values.shape in WEIGHTS}
    assert len(weights) == len(WEIGHTS)
    assert {values.dtype.name for values in weights.values()} == dtypes
    for key, values in weights.items():
        tolerance = 1e-3 if mode == "float16" else 0
        if record := quantized.get(key):
            shape = [-1 if axis == record.axis else 1 for axis in range(values.ndim)]
            scale = np.reshape(record.scale, shape)
            values = (values - np.reshape(record.zero_point, shape)) * scale
            tolerance = 0.51 * scale
        assert (abs(values - WEIGHTS[values.shape]) <= tolerance).all()


def test_subgraphs_strings_and_booleans(tmp_path):
    tensors, _ = read(tmp_path, data := convert(loop))
    (words,) = (key for key, values in tensors.items() if values.dtype == object)
    assert tensors[words].tolist() == [b"a", b"", b"\xff\0z", b"word"]
    assert [True, False, True] in [values.tolist() for values in tensors.values()]
    assert BIAS.tolist() in [values.tolist() for values in tensors.values()]
    assert list(tensors) == list(constants(data))


def result(data, *inputs):
    running = interpreter(data)
    for details, values in zip(running.get_input_details(), inputs, strict=True):
        running.set_tensor(details["index"], values)
    running.invoke()
    return running.get_tensor(running.get_output_details()[0]["index"])


@pytest.mark.parametrize(("kind", "size"), [("INT4", 8), ("UINT4", 8), ("INT2", 4)])
def test_packed_integers_are_in_the_interpreters_order(tmp_path, kind, size):
    stored = tensor("w", getattr(schema.TensorType, kind), (3, 5), 1, Quantization=scales([1], [0]))
    packed = np.random.default_rng(0).bytes(size)
    graph = [operator(0, [0], [1])], ["DEQUANTIZE"], [], [1]
    data = model([stored, tensor("y", shape=(3, 5))], [packed], *graph)
    assert read(tmp_path, data)[0]["w"].tolist() == result(data).tolist()


def test_blocks_of_a_sparse_tensor_are_in_the_interpreters_order(tmp_path):
    layout = sparsity([0, 1, 2, 3], [0, 1], 2, ([0, 2, 3], [0, 2, 1]), 2, 3)
    tensors = [tensor("w", shape=(4, 9), buffer=1, Sparsity=layout), tensor("y", shape=(4, 9))]
    data = model(tensors, [BIAS[:18]], [operator(0, [0], [1])], ["DENSIFY"], [], [1])
    assert read(tmp_path, data)[0]["w"].tolist() == result(data).tolist()


def test_the_interpreter_takes_uint8_weights_of_a_float_layer_as_signed(tmp_path):
    stored = tensor("w", "UINT8", (1, 1), 1, Quantization=scales([1], [0]))
    tensors = [tensor("x", "INT32", (1,)), stored, tensor("y", shape=(1, 1))]
    data = model(tensors, [b"\xff"], [operator(0, [0, 1], [2])], ["EMBEDDING_LOOKUP"], [0], [2])
    assert result(data, ints(0)).item() == -1
    assert read(tmp_path, data)[1]["w"].scheme != "affine"
