"""Find a graph's layers: the operations that take constants as a kernel, a table or a norm's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkeep.formats.operations.graph import Constant, Dataflow, Operation
from tensorkeep.regions import Shape

_NORM = ("", "gamma", "beta", "mean", "variance")
#: For each operation: its layer's kind, its inputs' roles, and how its kernel lies. There the dots
#: are the window, and Keras has "..ab". A transposed convolution has its outputs as `a`.
_LAYERS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "Conv": ("conv", ("", "kernel", "bias"), "ba.."),
    "Conv2D": ("conv", ("", "kernel"), "..ab"),
    "Conv3D": ("conv", ("", "kernel"), "..ab"),
    "CONV_2D": ("conv", ("", "kernel", "bias"), "b..a"),
    "CONV_3D": ("conv", ("", "kernel", "bias"), "..ab"),
    "DepthwiseConv2dNative": ("depthwise_conv", ("", "kernel"), "..ab"),
    "DEPTHWISE_CONV_2D": ("conv", ("", "kernel", "bias"), "a..b"),
    "ConvTranspose": ("conv_transpose", ("", "kernel", "bias"), "ba.."),
    "Conv2DBackpropInput": ("conv_transpose", ("", "kernel"), "..ab"),
    "TRANSPOSE_CONV": ("conv_transpose", ("", "kernel", "", "bias"), "a..b"),
    "ConvInteger": ("conv", ("", "kernel"), "ba.."),
    "MatMulInteger": ("dense", ("", "kernel"), "..ab"),
    "Gemm": ("dense", ("", "kernel", "bias"), "..ab"),
    "MatMul": ("dense", ("", "kernel"), "..ab"),
    "BatchMatMulV2": ("dense", ("", "kernel"), "..ab"),
    "BATCH_MATMUL": ("dense", ("", "kernel"), "..ab"),
    "FULLY_CONNECTED": ("dense", ("", "kernel", "bias"), "ba.."),
    **dict.fromkeys(("Gather", "GatherV2", "GATHER"), ("embedding", ("table",), "..ab")),
    "EMBEDDING_LOOKUP": ("embedding", ("", "table"), "..ab"),
    **dict.fromkeys(
        ("BatchNormalization", "FusedBatchNorm", "FusedBatchNormV3"), ("batch_norm", _NORM, "")
    ),
    "LayerNormalization": ("layer_norm", _NORM[:3], ""),
}
_TURNED = ("transB", "transpose_b", "adj_y")
_ADDS = ("Add", "AddV2", "BiasAdd", "ADD")
_MULTIPLIES = ("Mul", "MUL")
_BEFORE_BIAS = re.compile(r"(?i)identity|cast|reshape|squeeze|transpose|batch_?to_?space_?nd")

Roles = Mapping[str, Constant | None]


@dataclass(frozen=True, eq=False, slots=True)
class GraphLayer:
    kind: str
    operation: Operation
    #: The keys by role, with the main tensor first.
    tensors: Mapping[str, str] = field(default_factory=dict)
    #: The order of the stored kernel's axes that gives Keras's layout, and the shape in that.
    axes: Shape = ()
    shape: Shape = ()
    #: Whether it is certain that nothing but zeros is added to its kernel's product.
    has_no_bias: bool = False


def find_layers(graph: Dataflow) -> list[GraphLayer]:
    """Return the layers in the order of execution. A constant belongs to the first that uses it."""
    layers, taken = [], set[str]()
    for operation in graph.operations:
        if (
            "domain" in operation.attributes
        ):  # A vendor's may have a usual name, and another layout.
            continue
        if operation.kind in _LAYERS:
            kind, roles, axes = _declared(graph, operation)
        elif operation.kind.lower() in ("rsqrt", "reciprocal"):
            roles, axes = dict(_spelled_norm(graph, operation)), ()
            kind = "batch_norm" if "mean" in roles else "layer_norm"
        else:
            continue
        found = {role: each for role, each in roles.items() if each}
        is_bare = "bias" not in found and _add_after(graph, operation) is None
        if "bias" in found and found["bias"].key in graph.zeros:
            is_bare = bool(found.pop("bias"))
        main = next(iter(found.values()), None)
        if main and main.key not in taken:
            keys = {role: each.key for role, each in found.items()}
            keys = {
                r: k for r, k in keys.items() if k not in taken and [*keys.values()].count(k) == 1
            }
            taken.update(keys.values())
            shape = tuple(main.shape[axis] for axis in axes) or main.shape
            layers += [GraphLayer(kind, operation, keys, axes, shape, is_bare)] if keys else []
    return layers


def _vector(graph: Dataflow, values: Sequence[str]) -> Constant | None:
    """Return the only constant among `values` that is no scalar, if it is in effect a vector."""
    found = [each for each in map(graph.constants.get, values) if each and each.shape]
    return found[0] if len(found) == 1 and sum(n != 1 for n in found[0].shape) <= 1 else None


def _declared(graph: Dataflow, operation: Operation) -> tuple[str, Roles, Shape]:
    """Return the kind, the constants and the kernel's axes of an operation that is a layer."""
    kind, names, layout = _LAYERS[operation.kind]
    settings, given = operation.attributes, dict(zip(names, operation.inputs, strict=False))
    roles = {role: _vector(graph, [value]) for role, value in given.items() if role}
    if not layout:
        return kind, roles, ()
    role = "table" if kind == "embedding" else "kernel"
    main = roles[role] = graph.constants.get(given.get(role, ""))
    rank = len(main.axes) if main else 0
    is_scaled = (settings.get("alpha", 1), settings.get("beta", 1)) != (1, 1)
    if not main or rank < 2 or (rank > 2) != ("conv" in kind) or is_scaled or settings.get("axis"):
        return kind, {}, ()
    letters = "ba" if any(map(settings.get, _TURNED)) else layout.replace("..", "." * (rank - 2))
    if given.get("bias") and not roles["bias"]:  # It is computed, or no vector.
        return kind, {}, ()
    if role == "kernel" and _is_absent(graph, roles.get("bias")):
        add = _add_after(graph, operation)
        roles["bias"] = _vector(graph, add.inputs if add else ())
    return kind, roles, tuple(main.axes[at] for at in sorted(range(rank), key=letters.__getitem__))


def _is_absent(graph: Dataflow, bias: Constant | None) -> bool:
    return bias is None or bias.key in graph.zeros


def _add_after(graph: Dataflow, operation: Operation) -> Operation | None:
    """Return the operation that adds a constant to this one's result, if there is one."""
    scales = _MULTIPLIES if operation.kind.endswith("Integer") else ()
    for _ in range(8):
        if len(following := graph.after(operation)) != 1:
            break
        if (operation := following[0]).kind in _ADDS:
            return operation if any(map(graph.constants.get, operation.inputs)) else None
        if operation.kind not in scales and not _BEFORE_BIAS.fullmatch(operation.kind):
            break
    return None


def _spelled_norm(graph: Dataflow, root: Operation) -> Iterator[tuple[str, Constant | None]]:
    """Read a norm as TensorFlow spells it out: x * scale + (beta - mean * scale).

    There scale = rsqrt(variance + epsilon) * gamma, and a layer norm computes its statistics.
    """
    found: dict[str, Constant | None] = {}
    products = graph.after(root)
    is_scaled = len(products) == 1 and products[0].kind in _MULTIPLIES
    if is_scaled and (gamma := _vector(graph, products[0].inputs)):
        found["gamma"], products = gamma, graph.after(products[0])
    if len(products) > 2 or any(each.kind not in _MULTIPLIES for each in products):
        return
    for product in products:
        makers = filter(None, map(graph.makers.get, product.inputs))
        negated = [value for each in makers if each.kind == "Neg" for value in each.inputs]
        found["mean"] = found.get("mean") or _vector(graph, [*product.inputs, *negated])
        for each in graph.after(product)[:1]:
            terms = each.inputs if each.kind in _ADDS else each.inputs[: each.kind.lower() == "sub"]
            found["beta"] = found.get("beta") or _vector(graph, terms)
    total = graph.makers.get("".join(root.inputs[:1]))
    found["variance"] = _vector(graph, total.inputs if total and total.kind in _ADDS else ())
    if bool(found["mean"]) == bool(found["variance"]):
        yield from ((role, each) for role, each in found.items() if each)
