"""Models that the onnx package wrote, against its own reader and reference evaluator."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensorkeep as tk
from tensorkeep.formats import Origin
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.onnx import reader
from tensorkeep.formats.onnx.messages import DTYPES
from tensorkeep.quantization import Quantization
from tests.support import assert_same, random_tensor

node = helper.make_node


def graph_of(nodes, arrays, outputs=()):
    tensors = [numpy_helper.from_array(np.asarray(v), key) for key, v in arrays.items()]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    return helper.make_graph(nodes, "g", [], results, tensors)


def constant(name, values):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(values)))


def saved(folder, graph, **options):
    onnx.save(helper.make_model(graph), folder / "m.onnx", **options)
    return folder / "m.onnx"


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
def test_every_dtype_in_every_encoding(tmp_path, storage):
    graph = graph_of([], {})
    for number, dtype in DTYPES.items():
        if dtype == "string" or number not in helper.get_all_tensor_dtypes():
            continue
        for shape in [(), (0, 2), (3, 3), (43, 103)]:
            values, name = random_tensor(dtype, shape), f"{dtype}{shape}"
            with np.errstate(all="ignore"):
                if dtype == "float8_e8m0fnu":
                    values = np.full(shape, 4, values.dtype)
                typed = helper.make_tensor(name, number, shape, values)
            raw = numpy_helper.from_array(values, name)
            graph.initializer.append(typed if storage == "typed" else raw)
    expected = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    path = saved(tmp_path, graph, save_as_external_data=storage == "external", size_threshold=0)
    assert_same(tk.load(path), expected)
    with tk.open(path) as checkpoint:
        for key, values in expected.items():
            if values.ndim:
                assert_same(checkpoint.read(key, np.s_[1:, 1:-1]), values[1:, 1:-1])


def test_constant_nodes_subgraphs_and_functions(tmp_path, monkeypatch):
    w = [np.full((20, 20), n, "f4") for n in range(5)]
    branches = [
        graph_of([node("Gemm", ["outer", "w"], ["y"], transB=1)], {"w": w[n]}, ["y"])
        for n in (0, 1)
    ]
    nodes = [
        constant("held", w[2]),
        constant("half", np.float32(0.5)),
        constant("shape", [1, -1]),
        node("Constant", [], ["listed"], value_floats=[1.0, 2.0]),
        node("Transpose", ["held"], ["t"]),
        node("If", ["flag"], ["out"], else_branch=branches[0], then_branch=branches[1]),
    ]
    model = helper.make_model(graph_of(nodes, {"outer": w[3], "words": np.array(["é", ""], "O")}))
    model.functions.append(helper.make_function("d", "f", [], ["c"], [constant("c", w[4])], []))
    helper.set_model_props(model, {"classes": "cat,dog"})
    onnx.save(model, tmp_path / "m")
    operations = []
    monkeypatch.setattr(
        reader, "graph_origin", lambda _, found, *rest: operations.extend(found) or Origin()
    )
    with pytest.warns(tk.CheckpointWarning, match="one name.*'w~2'"):
        checkpoint = tk.open(tmp_path / "m")
    expected = {"outer": w[3], "words": np.array(["é".encode(), b""], object), "held": w[2]}
    expected |= {"listed": np.float32([1, 2]), "f/c": w[4], "w": w[0], "w~2": w[1]}
    assert_same({key: checkpoint.read(key) for key in checkpoint.tensors}, expected)
    assert checkpoint.metadata == {"classes": "cat,dog"}
    assert [(each.kind, each.inputs, each.outputs, each.attributes) for each in operations] == [
        ("Transpose", ("held",), ("t",), {"perm": (1, 0)}),
        ("If", ("flag",), ("out",), {}),
        ("Gemm", ("outer", "w"), ("y",), {"transB": 1}),
        ("Gemm", ("outer", "w~2"), ("y~2",), {"transB": 1}),
    ]


def test_values_that_are_not_read_are_named(tmp_path):
    graph = graph_of([node("LinearRegressor", ["x"], ["y"], "fit", coefficients=[1.0])], {})
    values, indices = (
        numpy_helper.from_array(np.ones(1), "few"),
        numpy_helper.from_array(np.arange(1)),
    )
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [9]))
    with pytest.warns(tk.CheckpointWarning, match="'few'.*'fit: coefficients'"):
        tk.open(saved(tmp_path, graph))


def dequantized(checkpoint, key):
    scheme, stored = checkpoint.index.origin.quantized[key], checkpoint.read(key).astype("f4")

    def spread(given):
        values = np.float32(checkpoint.read(given) if isinstance(given, str) else given or 0)
        if scheme.block:
            indices = np.arange(stored.shape[scheme.axis]) // scheme.block
            return values.take(indices, scheme.axis)
        return values.reshape(-1, *[1] * (stored.ndim - scheme.axis - 1))

    return (stored - spread(scheme.zero_point)) * spread(scheme.scale)


@pytest.mark.parametrize("as_nodes", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        ("uint8", (), {}),
        ("int8", (6,), {}),
        ("int8", (6,), {"axis": 0}),
        ("int32", (6,), {"axis": -1}),
        ("int4", (6, 2), {"block_size": 4}),
        ("uint4", (3, 6), {"block_size": 2, "axis": 0}),
    ],
)
def test_a_scheme_is_what_dequantize_linear_computes(tmp_path, dtype, shape, attributes, as_nodes):
    arrays = {
        "w": random_tensor(dtype, (6, 6)),
        "s": np.random.default_rng(0).uniform(1, 2, shape).astype("f4"),
        "z": random_tensor(dtype, shape, 1) if dtype != "int32" else np.zeros(shape, dtype),
    }
    nodes = [constant(*each) for each in arrays.items() if as_nodes]
    nodes.append(node("Identity", ["z"], ["same"]))
    nodes.append(node("DequantizeLinear", ["w", "s", "same"], ["y"], **attributes))
    path = saved(tmp_path, graph_of(nodes, {} if as_nodes else arrays, ["y"]))
    with closing(open_reader(path)) as checkpoint:
        assert list(checkpoint.index.origin.quantized) == ["w"]
        assert_same(dequantized(checkpoint, "w"), ReferenceEvaluator(str(path)).run(None, {})[0])


def affine(axis=0, scale="w_scale", zero_point="z"):
    return Quantization(scale=scale, zero_point=zero_point, axis=axis)


W, B = "w_quantized", "bias"
LINEAR = ["x", "one", "xz", W, "w_scale", "z"]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("QLinearMatMul", LINEAR, ["y"])], {W: affine(1)}),
        (
            [node("QLinearConv", [*LINEAR, "one", "xz", B], ["y"])],
            {W: affine(0), B: "onnx:QLinearConv"},
        ),
        ([node("QGemm", [*LINEAR, B], ["y"], transB=1)], {W: affine(0), B: "onnx:QGemm"}),
        ([node("MatMulInteger", ["x", W, "xz", "z"], ["y"])], {W: affine(1)}),
        ([node("DynamicQuantizeMatMul", ["x", W, "w_scale", "z"], ["y"])], {W: affine(1)}),
        ([node("MatMulNBits", ["x", W, "w_scale"], ["y"])], {W: "onnx:MatMulNBits"}),
        ([node("Cast", [W], ["y"], to=1)], {W: "onnx:Cast"}),
        ([node("Layer", ["x", W], ["y"], domain="local")], {W: "onnx:Layer"}),
        ([], {W: "onnx:quantized"}),
        (
            [node("Gather", [W, "x"], ["rows"]), node("DequantizeLinear", ["rows", "one"], ["y"])],
            {W: affine(0, "one", ())},
        ),
        (
            [node("Transpose", [W], ["t"]), node("DequantizeLinear", ["t", "w_scale"], ["y"])],
            {W: "onnx:DequantizeLinear"},
        ),
        ([node("DequantizeLinear", [W, "computed"], ["y"])], {W: "onnx:DequantizeLinear"}),
        (
            [node("DequantizeLinear", [W, each], [f"{each}/y"]) for each in ("one", "w_scale")],
            {W: "onnx:ambiguous"},
        ),
    ],
)
def test_quantized_operators(tmp_path, nodes, expected):
    arrays = {W: np.ones((3, 3), "i1"), "w_scale": np.ones(3, "f4"), "z": np.ones(3, "i1")}
    arrays |= {B: np.ones(3, "i4"), "one": np.float32(1), "xz": np.uint8(0)}
    found = open_reader(saved(tmp_path, graph_of(nodes, arrays))).index.origin.quantized
    assert {k: v if v.scheme == "affine" else v.scheme for k, v in found.items()} == expected
