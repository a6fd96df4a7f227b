"""Recognise optimizer state and moving averages, by the names and edges that they are given."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorkeep.graph_mapping.builder import DraftNode, edge_paths
from tensorkeep.regions import Shape

AVERAGE = "average"

#: A TF1 optimizer's slots in the order of their suffixes (Adam, Adam_1). A second counts on.
_TF1_SLOTS = {
    "Adam": ("m", "v"),
    "AdamW": ("m", "v"),
    "Adadelta": ("accum", "accum_update"),
    "Adagrad": ("accumulator",),
    "AdagradDA": ("gradient_accumulator", "gradient_squared_accumulator"),
    "ProximalAdagrad": ("accumulator",),
    "Ftrl": ("accum", "linear"),
    "Momentum": ("momentum",),
    "RMSProp": ("rms", "momentum"),
    "ExponentialMovingAverage": (AVERAGE,),
}
_CENTERED_RMSPROP = ("rms", "mg", "momentum")
_KERAS = (
    r"(?:training(?:_\d+)?/)?(?:Adam|AdamW|Adamax|Nadam|Adadelta|Adagrad|Ftrl|RMSprop|SGD)(?:_\d+)?"
)
_KERAS_SLOTS = "m|v|vhat|momentum|rms|mg|accumulator|linear|accum_grad|accum_var"
_KERAS_SCALARS = "iter|iterations?|learning_rate|decay|beta_1|beta_2|momentum|rho|momentum_cache"
_KERAS_3_LISTS = {
    "_model_variables_moving_average": AVERAGE,
    "_momentums": "momentum",
    "momentums": "momentum",
    "_velocities": "velocity",
    "_velocity_hats": "velocity_hat",
    "_average_gradients": "average_gradient",
    "_accumulators": "accumulator",
    "_linears": "linear",
    "_accumulated_grads": "accumulated_grad",
    "_accumulated_delta_vars": "accumulated_delta_var",
}


@dataclass(frozen=True, slots=True)
class State:
    """What an optimizer's tensor is: a slot of `variable` or, if that is None, its own scalar."""

    optimizer: str
    name: str
    variable: str | None = None


def states_by_name(shapes: Mapping[str, Shape]) -> dict[str, State]:
    """Find optimizer state among names. A slot counts only beside a variable of its shape."""
    found = {name: state for name in shapes if "/" in name and (state := _slot(name, shapes))}
    for name in shapes:
        if name in found or shapes[name]:
            continue
        if match := re.fullmatch(r"(?:.*/)?(beta[12]_power)(?:_(\d+))?", name):
            found[name] = State(f"Adam {int(match[2] or 0)}", match[1])
        elif match := re.fullmatch(rf"({_KERAS})/({_KERAS_SCALARS})", name):
            found[name] = State(match[1], match[2])
    return found


def _slot(name: str, shapes: Mapping[str, Shape]) -> State | None:
    stem, _, last = name.rpartition("/")
    kind, _, number = (last if "_" in last else f"{last}_0").partition("_")
    if kind in _TF1_SLOTS and re.fullmatch("[0-9]{1,4}", number):
        slots = _TF1_SLOTS[kind]
        if (
            kind == "RMSProp"
            and f"{stem}/RMSProp_2" in shapes
            and f"{stem}/RMSProp_3" not in shapes
        ):
            slots = _CENTERED_RMSPROP
        which, position = divmod(int(number), len(slots))
        optimizer, slot = f"{kind.removesuffix('W')} {which}", slots[position]
    elif last in ("adam_m", "adam_v"):
        optimizer, slot = "Adam 0", last[-1]
    elif match := re.fullmatch(rf"({_KERAS})/(.+)/({_KERAS_SLOTS})", name):
        optimizer, stem, slot = match.groups()
    elif match := re.fullmatch(
        rf"({_KERAS})/({_KERAS_SLOTS}|velocity|average_gradient|accumulated_\w+|{AVERAGE})/(.+)",
        name,
    ):
        optimizer, slot, stem = match.groups()
    else:
        return None
    # A scope around the optimizer is put before the variable's whole name.
    parts = stem.split("/")
    for variable in ("/".join(parts[first:]) for first in range(len(parts))):
        if variable in shapes:
            return State(optimizer, slot, variable) if shapes[variable] == shapes[name] else None
    return None


def optimizer_nodes(root: DraftNode) -> set[DraftNode]:
    """Return the nodes that are optimizers, judging by their slots and their edges' names."""
    found = set()
    for node in edge_paths(root):
        edges = node.children.keys()
        if (
            any(name != AVERAGE for _, name in node.slots)
            or edges & {"_iterations", "beta1_power"}
            or ("iter" in edges and edges & {"learning_rate", "decay"})
        ):
            found.add(node)
        if "optimizer" in edges:
            found.add(node.children["optimizer"])
    return found - {root}


def is_own_state(optimizer: DraftNode, edge: str) -> bool:
    """Tell whether an edge of an optimizer's node leads to its counters, settings or slots."""
    if "_iterations" in optimizer.children and edge.startswith("_"):
        return edge != "_trainable_variables"
    is_ftrl = "learning_rate_power" in optimizer.children
    others = r"|beta|learning_rate_power|l[12]_regularization_strength" * is_ftrl
    own = rf"{_KERAS_SCALARS}|beta[12]_power|epsilon|loss_scale{others}"
    return re.fullmatch(own, edge) is not None


def parallel_slots(root: DraftNode) -> Iterator[tuple[DraftNode, DraftNode, str]]:
    """Give each slot with its variable and its name, from the parallel lists of Keras 3."""
    for node in edge_paths(root):
        variables = node.children.get("_trainable_variables", DraftNode()).children
        for edge, name in _KERAS_3_LISTS.items() if variables else ():
            slots = node.children.get(edge, DraftNode()).children
            yield from ((slots[n], variables[n], name) for n in slots if n in variables)
