"""Sort the operations of torch, TensorFlow and JAX into a few kinds, by their names."""

from __future__ import annotations

import re
from functools import cache

_KINDS = {
    # Its result does not depend on its input's values.
    "shape": "shapen?|size|rank|zero|.*like|new(zeros|ones|full|empty.*)|varisinitializedop",
    # It keeps every value, in another shape, order or dtype.
    "move": (
        "(unsafe)?view|reshape(alias)?|transpose|permute|t|(un)?flatten|(un)?squeeze|expand(dims)?|"
        "broadcast(to|indim)|clone|contiguous|copy|alias|detach|liftfresh|identity|stopgradient|"
        "ensureshape|readvariableop|deviceput|shardingconstraint|cast|to(copy)?|convertelementtype"
    ),
    "slice": "(strided|dynamic)?slice|select|narrow|(unsafe)?split.*|un(bind|pack|stack)",
    "join": "cat|concat(enate)?|stack|pack|write",
    "lookup": "embedding(bag.*)?|(resource)?gather(nd)?|index(select)?",
    "product": "(add|b|badd)?b?mm|(add)?mv|(batch)?matmul|linear|einsum|dotgeneral|.*rnn.*",
    "convolution": "(depthwise)?conv.*",
    "padding": ".*pad.*|.*pool.*|reducewindow.*",
    "add": "(bias)?add|sub",
    "multiply": "mul|neg",
    "norm": ".*norm.*|r?sqrt",
    "attention": ".*attention.*|.*softmax",
    "activation": (
        ".*[^g]lu6?|[ge]?e?lu|hard.*|mish|softplus|softsign|sigmoid|logistic|tanh|erfc?|"
        "max(imum)?|clamp(min)?|clipbyvalue"
    ),
}


@cache
def kind_of(name: str) -> str:
    """Return the kind of an operation, or "" if it is of none."""
    if name in ("Select", "SelectV2"):  # TensorFlow's chooses by a condition, and torch's slices.
        return ""
    plain = re.sub(r"_|v\d\Z", "", name.lower())
    return next((kind for kind, names in _KINDS.items() if re.fullmatch(names, plain)), "")
