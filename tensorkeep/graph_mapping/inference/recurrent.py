"""Read each framework's recurrent cells as units. A reader returns None for any other layer.

Canonical gates are in Keras's order: i, f, c, o for an LSTM, and z, r, h for a GRU. A GRU that
resets after its matrix product has two biases; one that resets before is another kind of layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorkeep.graph_mapping.inference.layers import Layer, shape_of
from tensorkeep.graph_mapping.inference.units import Part, Step, Unit, View, permute, reshape
from tensorkeep.graph_mapping.table import Item

_KINDS = {4: "lstm", 3: "gru", 1: "rnn"}


def _unit(
    layer: Layer, gates: int, shape: tuple[int, int], parts: dict[str, Part], *traits: str
) -> Unit:
    tag = "backward" if "backward" in layer.words else ""
    return Unit(
        layer, _KINDS[gates], shape, parts, tag, detail=(*sorted(parts),), traits=frozenset(traits)
    )


def _gates(kernel: Sequence[int], recurrent: Sequence[int]) -> int | None:
    if len(kernel) == len(recurrent) == 2 and kernel[1] == recurrent[1] and recurrent[0]:
        gates, rest = divmod(recurrent[1], recurrent[0])
        return gates if gates in _KINDS and not rest else None
    return None


def keras_cell(layer: Layer) -> Unit | None:
    found = layer.tensors
    if set(found) - {"bias"} != {"kernel", "recurrent_kernel"}:
        return None
    kernel, recurrent = shape_of(found["kernel"]), shape_of(found["recurrent_kernel"])
    parts = {role: Part.of(item) for role, item in found.items()}
    if len(kernel) > 2 and _gates(kernel[-2:], recurrent[-2:]) == 4:
        return replace(_unit(layer, 4, (0, 0), parts), kind="convolutional lstm", shape=kernel)
    if (gates := _gates(kernel, recurrent)) is None:
        return None
    if "bias" in found and (stored := shape_of(found["bias"])) != kernel[1:]:
        if gates != 3 or stored != (2, kernel[1]):
            return None
        for row, role in enumerate(("bias", "recurrent_bias")):
            steps = reshape((1, kernel[1]), kernel[1:])
            parts[role] = Part.of(found["bias"], *steps, cut=(0, row, row + 1))
    # With no bias, nothing shows where a GRU resets.
    traits = ["unknown reset"] * (gates == 3 and "bias" not in found)
    return _unit(layer, gates, (kernel[0], recurrent[0]), parts, *traits)


def torch_cell(layer: Layer) -> Unit | None:
    found = layer.tensors
    if set(found) not in (
        {"weight_ih", "weight_hh"},
        {"weight_ih", "weight_hh", "bias_ih", "bias_hh"},
    ):
        return None
    kernel, recurrent = shape_of(found["weight_ih"])[::-1], shape_of(found["weight_hh"])[::-1]
    if (gates := _gates(kernel, recurrent)) is None:
        return None
    order = [permute("reorder", 1, 0, 2)] * (gates == 3)
    parts = {
        role: Part.of(found[stored], permute("transpose", 1, 0), *order)
        for role, stored in (("kernel", "weight_ih"), ("recurrent_kernel", "weight_hh"))
    }
    if "bias_ih" in found and gates == 3:
        parts["bias"] = Part.of(found["bias_ih"], *order)
        parts["recurrent_bias"] = Part.of(found["bias_hh"], *order)
    elif "bias_ih" in found:
        parts["bias"] = Part((View(found["bias_ih"]), View(found["bias_hh"])), summed=True)
    return _unit(layer, gates, (kernel[0], recurrent[0]), parts)


def flax_cell(layer: Layer) -> Unit | None:
    found = layer.tensors
    letters = "ifgo" if "ii/kernel" in found else "zrn"
    biases = [f"h{x}" for x in letters] if letters == "ifgo" else ["iz", "ir", "in", "hn"]
    roles = [f"{side}{x}/kernel" for side in "ih" for x in letters] + [f"{b}/bias" for b in biases]
    if set(found) != set(roles) or len(shape := shape_of(found[roles[0]])) != 2:
        return None

    def joined(*names: str) -> Part:
        return Part(tuple(View(found.get(name), width=shape[1]) for name in names))

    parts = {
        "kernel": joined(*roles[: len(letters)]),
        "recurrent_kernel": joined(*roles[len(letters) : 2 * len(letters)]),
        "bias": joined(*(f"{name}/bias" for name in biases[: len(letters)])),
    }
    if letters == "ifgo":
        return _unit(layer, 4, (shape[0], shape[1]), parts)
    parts["recurrent_bias"] = joined("", "", "hn/bias")
    return _unit(layer, 3, (shape[0], shape[1]), parts, "folded biases")


def _stacked(items: Sequence[tuple[Item, tuple[Step, ...]]], units: int) -> dict[str, Part]:
    """Split TensorFlow 1's kernels, which have the input's rows above the state's, in two."""
    rows = shape_of(items[0][0])[0]
    return {
        role: Part(tuple(View(item, steps, (0, *span), shape_of(item)[1]) for item, steps in items))
        for role, span in (
            ("kernel", (0, rows - units)),
            ("recurrent_kernel", (rows - units, rows)),
        )
    }


def tf1_cell(layer: Layer, gates: int) -> Unit | None:
    found = layer.tensors
    if set(found) != {"kernel", "bias"} or len(shape := shape_of(found["kernel"])) != 2:
        return None
    units, rest = divmod(shape[1], gates)
    if rest or shape[0] <= units or shape_of(found["bias"]) != shape[1:]:
        return None
    if gates == 1:
        parts = _stacked([(found["kernel"], ())], units) | {"bias": Part.of(found["bias"])}
        return _unit(layer, 1, (shape[0] - units, units), parts)
    parts = _stacked([(found["kernel"], (permute("reorder", 0, 2, 1, 3),))], units)
    # The cell adds its forget_bias, by default 1, at every step, and does not store it.
    forget = () if "cudnn" in layer.words else (Step("offset", (1,), (-1,)),)
    parts["bias"] = Part(
        tuple(
            View(found["bias"], forget * (n == 2), (0, n * units, (n + 1) * units), units)
            for n in (0, 2, 1, 3)
        )
    )
    return _unit(layer, 4, (shape[0] - units, units), parts, *["forget bias"] * bool(forget))


def tf1_gru(layer: Layer) -> Unit | None:
    found = layer.tensors
    if set(found) != {f"{a}/{b}" for a in ("gates", "candidate") for b in ("kernel", "bias")}:
        return None
    shape = shape_of(found["candidate/kernel"])
    if (
        len(shape) != 2
        or shape[0] <= shape[1]
        or shape_of(found["gates/kernel"]) != (shape[0], 2 * shape[1])
    ):
        return None
    swap, units = (permute("reorder", 1, 0),), shape[1]
    parts = _stacked([(found["gates/kernel"], swap), (found["candidate/kernel"], ())], units)
    biases = (
        View(found["gates/bias"], swap, width=2 * units),
        View(found["candidate/bias"], width=units),
    )
    return _unit(layer, 3, (shape[0] - units, units), parts | {"bias": Part(biases)})
