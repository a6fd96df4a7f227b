"""Find the quantized constants of a TensorFlow graph, and how each stands for its weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensorkeep import dtypes
from tensorkeep.formats.operations.graph import Operation
from tensorkeep.formats.wire.constants import GraphConstant, is_small_integer
from tensorkeep.lazy import np
from tensorkeep.quantization import Quantization

#: The most scales that are written into a scheme.
_MAX_CHANNELS = 1 << 16


def find_quantized(
    operations: Sequence[Operation], constants: Mapping[str, GraphConstant]
) -> dict[str, Quantization]:
    """Return the scheme of every constant whose numbers are not the weights themselves."""
    aliases, users = dict[str, str](), defaultdict[str, list[Operation]](list)
    for each in operations:
        if each.kind == "Identity" and each.inputs:
            aliases[each.name] = aliases.get(each.inputs[0], each.inputs[0])
    for each in operations:
        for name in each.inputs if each.kind != "Identity" else ():
            users[aliases.get(name, name)].append(each)
    found = {}
    for key, constant in constants.items():
        info, schemes = constant.info, list[Quantization]()
        if info.tf_dtype is None and not is_small_integer(info):
            continue
        for user in users[key]:
            if user.kind == "Dequantize" and info.tf_dtype:
                bounds = [constants.get(aliases.get(name, name)) for name in user.inputs[1:]]
                mode = user.attributes.get("mode", "MIN_COMBINED")
                schemes.append(_affine(user, constant, bounds) or _named(mode))
            elif "quantize" in user.kind.lower() or (len(info.shape) > 1 and _decodes(user)):
                schemes.append(_named(user.kind))
        if len(set(schemes)) == 1:
            found[key] = schemes[0]
        elif schemes or info.tf_dtype:
            found[key] = _named(info.tf_dtype or info.dtype)
    return found


def _named(name: object) -> Quantization:
    return Quantization(scheme=f"tensorflow:{name}")


def _decodes(user: Operation) -> bool:
    """Tell whether an operation turns plain integers into floats or into a quantized type."""
    target = str(user.attributes.get("DstT" if user.kind == "Cast" else "type"))
    is_decoded = dtypes.is_floating(target) or target in dtypes.QUANTIZED
    return user.kind in ("Cast", "Bitcast") and is_decoded


def _affine(
    user: Operation, constant: GraphConstant, bounds: Sequence[GraphConstant | None]
) -> Quantization | None:
    """Return what a Dequantize node does, if that is (stored - zero_point) * scale.

    MIN_COMBINED is not, since its zero point is no integer.
    """
    info, axis, mode = constant.info, user.attributes.get("axis", -1), user.attributes.get("mode")
    if not isinstance(axis, int) or not -1 <= axis < len(info.shape) or info.itemsize != 1:
        return None
    count = 1 if axis < 0 else info.shape[axis]
    given = [
        each.values().ravel()
        for each in bounds
        if each
        and (each.info.dtype, each.info.size) == ("float32", count)
        and 0 < count <= _MAX_CHANNELS
    ]
    if len(given) != 2 or not np.isfinite(given).all():
        return None
    (low, high), steps = given, np.iinfo(info.dtype)
    if mode == "SCALED":
        scale, lowest = high / steps.max, steps.min + bool(user.attributes.get("narrow_range"))
        if steps.min:
            scale = np.maximum(scale, low / lowest)
        return Quantization(scale=tuple(scale.tolist()), axis=max(axis, 0))
    if mode != "MIN_FIRST" or axis >= 0:
        return None
    step = (float(high[0]) - float(low[0])) / 255
    # The minimum is rounded to whole steps. Near a half, TensorFlow's kernels may differ by a step.
    first = float(low[0]) / step if step > 1e-30 else np.inf
    if abs(first) > 1000 or abs(first % 1 - 0.5) < 1e-3:
        return None
    return Quantization(scale=(float(np.float32(step)),), zero_point=(steps.min - round(first),))
