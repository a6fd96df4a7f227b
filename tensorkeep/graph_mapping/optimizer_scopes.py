"""Find the parts of a tree of keys that hold an optimizer's state, by their form and their names.

`StripOptimizer` drops what is found here, so a name that a model could have too is not enough.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from tensorkeep.tensors import TensorInfo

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


def optimizer_scopes(infos: Mapping[str, TensorInfo | None]) -> dict[str, str]:
    """Return, for each key that is an optimizer's, that optimizer's scope.

    `infos` has None for a leaf that is not a tensor.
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
