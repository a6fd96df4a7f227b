"""Recognise optimizer state and moving averages, by their names, edges and scopes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from tensorkeep.graph_mapping.builder import DraftNode, edge_paths
from tensorkeep.regions import Shape
from tensorkeep.tensors import TensorInfo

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
_SLOT_NAME = re.compile(rf"/(?:(?:{'|'.join(_TF1_SLOTS)})(?:_\d+)?|adam_[mv])\Z|\A{_KERAS}/.+/")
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

#: The state of torch's optimizers that has a value for each element of its parameter.
TORCH_MOMENTS = r"(?:max_)?exp_avg\w*|exp_inf|momentum_buffer|square_avg|acc_delta|grad_avg"

_TORCH_PART = re.compile(r"(?<![^/.])(?:state|param_groups)[/.]")
_TORCH_GROUPS = re.compile(r"((?:.*?[/.])??)param_groups[/.](?:\d+[/.]|.+\.lr\Z)", re.DOTALL)
#: Where a file has lost the groups, which are not tensors, only these names tell.
_TORCH_STATE = re.compile(
    rf"((?:.*?[/.])??)state[/.](?:.+[/.](?:{TORCH_MOMENTS})"
    r"|\d+[/.](?:step|sum|ax|eta|mu|mu_product|prev|step_size))\Z",
    re.DOTALL,
)
#: Each is the fields that together mark one of Optax's states.
_OPTAX_STATES = (
    {"count", "mu", "nu"},
    {"count", "inner_state"},
    {"count", "v_row", "v_col", "v"},
    {"notfinite_count", "last_finite", "total_notfinite", "inner_state"},
    {"mini_step", "gradient_step", "acc_grads", "inner_opt_state"},
    {"sum_of_squares"},
    {"e_g", "e_x"},
    {"step_sizes", "prev_updates"},
)
_OPTAX_FIELDS = "|".join(sorted({"nu_max", "hyperparams"}.union(*_OPTAX_STATES) - {"count"}))
_OPTAX = re.compile(rf"(?<![^/])(?:count\Z|(?:{_OPTAX_FIELDS})(?=/|\Z))")
_NAME = re.compile(
    r"(?<![^/.])(?:\w+_)?(?:optim(?:izer)?s?(?:_?\d+|_\w+|[A-Z]\w*)?|opt(?:_\w+)?)(?=[/.])"
)
#: These mean an optimizer wherever they stand, and those with a prefix do at the top of a tree.
_SURE = r"optim(?:izer)?s?(?:_[a-zA-Z0-9]|_state(?:s|_dict)?|_weights)?|opt_states?"
_SURE_NAME = re.compile(rf"(?:.*/)?(?:{_SURE})|(?:\w+_)?(?:{_SURE}|optimizer_\w+)", re.DOTALL)
#: Under any other such name, one of these must follow.
_EVIDENCE = re.compile(
    r"(?:step|count|t|iter|iterations?|lr|learning_rate)\Z"
    r"|(?:m|v|mu|nu|momentum|velocity|exp_avg)/|\d+/(?:count\Z|trace/)"
)
#: Flax's optimizers hold the model that they train.
_HELD_MODEL = re.compile(r"(?:target|model)/")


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


def may_be_slot(name: str) -> bool:
    """Tell whether a name would be a slot's, if its variable were there."""
    return _SLOT_NAME.search(name) is not None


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


def optimizer_scopes(infos: Mapping[str, TensorInfo | None]) -> dict[str, str]:
    """Return, for each key of a tree that is an optimizer's, that optimizer's scope.

    `infos` has None for a leaf that is not a tensor. `StripOptimizer` drops what is found here, so
    a name that a model could have too is not enough.
    """
    formed = dict([*_optax(infos), *_torch(infos), *_keras_3(infos)])
    named: dict[str, list[str]] = defaultdict(list)
    proven = set[str]()
    for key in (key for key in infos if "opt" in key):
        if re.fullmatch(_SURE, key):
            formed[key] = key
        for match in _NAME.finditer(key):
            scope, rest = key[: match.end()], key[match.end() + 1 :]
            if _HELD_MODEL.match(rest) or re.search(r"(\A|/)params/", scope):
                break
            named[scope].append(key)
            is_sure = key[match.end()] == "/" and _SURE_NAME.fullmatch(scope)
            if is_sure or _EVIDENCE.match(rest):
                proven.add(scope)
    for scope in sorted(proven, key=len, reverse=True):
        formed.update(dict.fromkeys(named[scope], scope))
    return formed


def _torch(keys: Collection[str]) -> Iterator[tuple[str, str]]:
    grouped = {m[1] for key in keys if "param_groups" in key and (m := _TORCH_GROUPS.match(key))}
    for key in (key for key in keys if "state" in key or "param_groups" in key):
        starts = (key[: part.start()] for part in _TORCH_PART.finditer(key))
        if (start := next((each for each in starts if each in grouped), None)) is not None:
            yield key, start[:-1]
        elif match := _TORCH_STATE.match(key):
            yield key, match[1][:-1]
            if (step := re.sub(r"\w+\Z", "step", key)) in keys:
                yield step, match[1][:-1]


def _optax(keys: Collection[str]) -> Iterator[tuple[str, str]]:
    """Give each key of an Optax state with its scope. Most keep their moments beside a count."""
    scopes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in keys:
        for match in _OPTAX.finditer(key):
            scopes[key[: match.start()]][match[0]].append(key)
    for scope in sorted(scopes, key=len, reverse=True):  # The outermost comes last, and wins.
        fields = scopes[scope]
        states = [each for each in _OPTAX_STATES if each <= fields.keys()]
        if re.search(r"(\A|/)\d+/\Z", scope):  # In a chain, less evidence will do.
            is_state = bool(states) or {"count", "mu"} <= fields.keys()
        else:
            is_state = any(len(each) > 1 for each in states)
        if is_state:
            yield from ((key, scope[:-1]) for found in fields.values() for key in found)


def _keras_3(infos: Mapping[str, TensorInfo | None]) -> Iterator[tuple[str, str]]:
    for key in infos:
        scope, marker, _ = key.rpartition("/vars/")
        if marker and _begins_state(infos.get(f"{scope}/vars/0"), infos.get(f"{scope}/vars/1")):
            yield key, scope


def _begins_state(first: TensorInfo | None, second: TensorInfo | None) -> bool:
    """Tell whether these could be a Keras 3 optimizer's first two variables: step and rate."""
    if first is None or second is None or first.shape or second.shape:
        return False
    return first.dtype in ("int32", "int64") and second.dtype == "float32"
