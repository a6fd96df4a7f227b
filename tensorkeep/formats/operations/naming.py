"""Read what the names in a graph say of its layers: what they were called, and what was fused."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tensorkeep.formats.operations.graph import Operation
from tensorkeep.formats.operations.layers import GraphLayer

#: The end of a constant's key or an operation's name, after its layer's scope.
_TENSOR = re.compile(
    r"(.+?)[/.](weights?|(depthwise_)?kernel|gamma|embeddings)(/read|:0|_quantized)?"
)
_OPERATION = re.compile(
    r"/?(.+?)/(Tensordot/|batchnorm/|conv1d/)?(Conv|Conv[23]D|ConvTranspose|conv\dd_transpose|"
    r"convolution|depthwise|MatMul|Gemm|Gather(V2)?|Rsqrt|FusedBatchNorm(V3)?|BiasAdd|"
    r"MatMul_Gemm__\d+|MatMul_quant|MatMul/MatMulAddFusion/?|Cast|\w+Normalization)"
    r"(/ReadVariableOp(/resource)?)?(:0|\d)?"
)
#: A variable's own name, as TensorFlow 2 freezes it and as torch exports it.
_VARIABLE = re.compile(
    r".*/ReadVariableOp(_\d+)?(/resource|:0)|(?!(arith|std|tfl|stablehlo)\.)\w+(\.\w+)+"
    r"|[a-z_]*(embed|token|table|weight|bias)[a-z_]*"
)
_COUNT = re.compile(r"_\d+(?=/|\Z)")
#: TFLite's converter folds these into a kernel, and lists them in the name of the result.
_FOLDED = re.compile(r"(?i)/(mul|truediv|realdiv|multiply|sub|FusedBatchNormV3)(_\d+)?\Z")
#: What onnxruntime and torch's two exporters call a weight that they have computed.
_COMPUTED = re.compile(r"\w+Fusion_.*|onnx::(Gemm|\w+Normalization)_\d+|(mul|div|add|sub)(_\d+)?")
#: A kernel of this name may only have been transposed, but such a bias comes from a batch norm.
_FUSED_BIAS = re.compile(r"onnx::Conv\w*_\d+")
_ADDED = re.compile(r"(?i)(.*)/add(v2)?(_\d+)?")


def names(layers: Sequence[GraphLayer]) -> list[str]:
    """Return each layer's name in its model, or "" where nothing shows one beyond doubt."""
    scopes = list(map(_scope, layers))
    # Keras 3 traces a model under scopes that each have one more number: dense is dense_1.
    is_traced = all(_COUNT.sub("_", s).count("_/") == s.count("/") > 0 for s in scopes if s)
    if is_traced and all(_COUNT.search(s.rpartition("/")[2]) for s in scopes if s):
        scopes = [_COUNT.sub("", scope) for scope in scopes]
    stated = (_TENSOR.fullmatch(next(iter(layer.tensors.values()))) for layer in layers)
    found = [key[1] if key else scope for key, scope in zip(stated, scopes, strict=True)]
    counts = Counter(found)
    return [name if counts[name] == 1 else "" for name in found]


def _scope(layer: GraphLayer) -> str:
    for text in (layer.operation.name, next(iter(layer.tensors.values()))):
        found = {match[1] for part in text.split(";") if (match := _OPERATION.fullmatch(part))}
        if len(found) == 1:
            return found.pop()
    return ""


def fused(layers: Sequence[GraphLayer]) -> Iterator[tuple[str, str]]:
    """Give the tensors into which the exporter has folded another operation."""
    for layer in layers:
        keys, kernel = layer.tensors.values(), layer.tensors.get("kernel")
        bias = layer.tensors.get("bias", "")
        parts = f"{layer.operation.name};{kernel}".split(";") if kernel else []
        own = {match[1] for match in map(_OPERATION.fullmatch, [*parts, *bias.split(";")]) if match}
        added = filter(None, map(_ADDED.fullmatch, bias.split(";") if own else ()))
        found = [*filter(_FOLDED.search, parts), *(x[0] for x in added if x[1] not in own)]
        if part := next(iter(found), None):
            yield from ((key, f"the export has fused {part!r} into it") for key in keys)
        elif any(map(_COMPUTED.fullmatch, keys)) or _FUSED_BIAS.fullmatch(bias):
            yield from ((key, "the export has fused a norm or a scale into it") for key in keys)


def variables(keys: Iterable[str], operations: Sequence[Operation]) -> set[str]:
    """Return the keys whose names show that they hold a variable's own value.

    Any other may be the result of folding, as a PReLU's negated slopes are.
    """
    read = {each.name for each in operations}  # TensorFlow 1 reads a variable by such a node.
    foreign = {x for each in operations if "domain" in each.attributes for x in each.inputs}
    named = (key for key in keys if _VARIABLE.fullmatch(key) or f"{key}/read" in read)
    return {key for key in named if key not in foreign and not _COMPUTED.fullmatch(key)}
