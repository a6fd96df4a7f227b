"""Lay a tree out as Orbax does: an entry of _METADATA for each leaf, and a name for each value.

A value's name is its path joined by dots. Orbax tells sequences from mappings and no more, and
restores every other kind of container from the target that it is given.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats import Index
from tensorkeep.formats.native.arrays import MAX_RANK, zarr_dtype
from tensorkeep.formats.orbax.notes import random_key
from tensorkeep.formats.writer import refuse_contents
from tensorkeep.skeletons import flat_dict, parts, tensor_keys
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.tree import MAX_DEPTH, SEQUENCES, TENSOR_TAGS, Skeleton, unflatten

_SEQUENCE, _MAPPING = 1, 2
#: For each level, the name and whether it is in a sequence or a mapping.
_Steps = tuple[tuple[str, int], ...]


@dataclass(slots=True)
class TreeLayout:
    """What to store for an index, apart from the values of its tensors."""

    #: The `tree_metadata` of _METADATA.
    entries: dict[str, Any] = field(default_factory=dict)
    #: The name of each tensor, by key.
    names: dict[str, str] = field(default_factory=dict)
    #: Python's numbers as arrays of rank 0, by name.
    numbers: dict[str, Array] = field(default_factory=dict)
    #: The contents of _strings.json.
    texts: dict[str, Any] = field(default_factory=dict)
    custom_metadata: Any = None


def lay_out(index: Index, path: str) -> TreeLayout:
    """Plan the checkpoint at `path`, and refuse by name whatever Orbax could not restore."""
    if not parts(tree := _tree_of(index)):
        raise InvalidArgumentError(
            "Orbax restores only a container that has something in it. Nothing was written. Save "
            "a dict such as {'value': ...}."
        ).at(path)
    layout, problems, owners = TreeLayout(), dict[str, str](), dict[str, str]()
    for steps, node in _leaves(tree, (), problems):
        texts = tuple(text for text, _ in steps)
        key, name = "/".join(texts), ".".join(texts)
        try:
            kind = _add_leaf(layout, index, node, key, name)
            if is_stored := kind not in ("None", "Dict", "List", "Tuple"):
                _claim(name, key, owners)
        except ValueError as error:
            problems[key] = str(error)
            continue
        layout.entries[str(texts)] = {
            "key_metadata": [{"key": text, "key_type": among} for text, among in steps],
            "value_metadata": {"value_type": kind, "skip_deserialize": not is_stored},
        }
    for name, node in (parts(index.metadata) or {}).items():
        try:
            json.dumps({name: unflatten(node, {})})
        except TypeError:
            problems[str(name)] = "Orbax keeps metadata as JSON. Make it numbers, text or lists."
    refuse_contents(path, "orbax", problems)
    layout.custom_metadata = unflatten(index.metadata, {})
    return layout


def _tree_of(index: Index) -> Skeleton:
    """Return the tree to store. A flat table of keys is nested at its slashes."""
    others = index.other_leaves()
    table = flat_dict(index.tensors, others)
    if index.tree and sorted(tensor_keys(index.tree[0])) == sorted(index.tensors):
        (tree,) = index.tree
        children = parts(tree) or {}
        is_flat = children and all(parts(child) is None for child in children.values())
        # A flat tree that Orbax wrote must go on fitting its target. A rule makes `table` instead.
        is_orbax = index.origin.format == "orbax" and not (others and tree == table)
        if is_orbax or not is_flat or _tag(tree) not in ("dict", "ordered_dict"):
            return tree
        table = tree
    return _nested({str(key): node for key, node in (parts(table) or {}).items()}, 1)


def _nested(table: Mapping[str, Skeleton], depth: int) -> Skeleton:
    """Nest leaves by their keys. Beside a leaf "w", the key "w/Adam" has to stay whole."""
    items: dict[str, Any] = {}
    for key, node in table.items():
        head, _, rest = key.partition("/")
        if head in table or depth >= MAX_DEPTH - 1:
            items[key] = node
        else:
            items.setdefault(head, {})[rest] = node
    pairs = ([k, x if k in table else _nested(x, depth + 1)] for k, x in items.items())
    return {"dict": list(pairs)}


def _tag(node: Skeleton) -> str | None:
    """Return the tag of a node. A deque counts as a list."""
    tag = next(iter(node)) if isinstance(node, dict) else None
    return "list" if tag == "named_tuple" and node[tag].get("kind") == "deque" else tag


def _leaves(
    node: Skeleton, steps: _Steps, problems: dict[str, str]
) -> Iterator[tuple[_Steps, Skeleton]]:
    """Give each leaf with its path. An empty container is a leaf too."""
    if not (children := parts(node)):
        yield steps, node
        return
    among = _SEQUENCE if _tag(node) in SEQUENCES else _MAPPING
    for name, child in children.items():
        inner = (*steps, (str(name), among))
        key = "/".join(text for text, _ in inner)
        if isinstance(name, int) and str(name) in children:
            problems[key] = f"Orbax takes {name} and '{name}' for one key. Rename one of them."
        elif len(inner) >= MAX_DEPTH:
            problems[key] = f"it is nested {MAX_DEPTH} deep. Flatten it."
        else:
            yield from _leaves(child, inner, problems)


def _claim(name: str, key: str, owners: dict[str, str]) -> None:
    if not name or re.search("[\0\ud800-\udfff]", name):
        raise ValueError("its key is empty, has a null or is not valid Unicode. Rename it.")
    # tensorstore ends a name with a slash unless it has one.
    if (owner := owners.get(prefix := name.removesuffix("/"))) is not None:
        raise ValueError(f"Orbax would store both it and {owner!r} as {name!r}. Rename one.")
    owners[prefix] = key


def _add_leaf(layout: TreeLayout, index: Index, node: Skeleton, key: str, name: str) -> str:
    """Note a leaf's value and return Orbax's word for its type, or raise ValueError."""
    tag = _tag(node)
    if tag in TENSOR_TAGS:
        (key,) = tensor_keys(node)
        _check_tensor(key, index.tensors[key])
        layout.names[key] = name
        # Without a target Orbax restores a "jax.Array" only onto the devices that saved it.
        return "jax.Array" if random_key(index, key)[1] else "np.ndarray"
    if parts(node) is not None:
        if tag == "named_tuple" and "kind" not in node[tag]:  # Such as Optax's EmptyState.
            return "None"
        return {"list": "List", "tuple": "Tuple"}.get(str(tag), "Dict")
    value = unflatten(node, {})
    if value is None:
        return "None"
    if type(value) is str:
        _add_text(layout.texts, name, value)
        return "string"
    if type(value) not in (bool, int, float):
        what = node[tag]["name"] if tag == "named_tuple" else type(value).__name__
        raise ValueError(f"Orbax has no type for {what}. Make it an array or text, or drop it.")
    if type(value) is int and not -(1 << 63) <= value < 1 << 64:
        raise ValueError("it needs more than 64 bits. Make it text, or drop it.")
    layout.numbers[name] = np.array(value)
    return "scalar"


def _check_tensor(key: str, info: TensorInfo) -> None:
    if key == GRAPH_KEY:
        raise ValueError("Orbax has no place for an object graph. Add --keys names, or --like.")
    if info.dtype in dtypes.VARIABLE_LENGTH or zarr_dtype(info.dtype) != info.dtype:
        raise ValueError(f"Orbax has no arrays of {info.dtype}. Cast it, or drop it.")
    if len(info.shape) > MAX_RANK:
        raise ValueError(f"it has more than {MAX_RANK} dimensions. Reshape it.")


def _add_text(texts: dict[str, Any], name: str, text: str) -> None:
    """Put text where Orbax looks for it, which takes its name for a JSON pointer."""
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("it is not valid Unicode. Change it, or drop it.")
    *outer, last = (part.replace("~1", "/").replace("~0", "~") for part in name.split("/"))
    holder: Any = texts
    for part in outer:
        holder = holder.setdefault(part, {}) if isinstance(holder, dict) else None
    if re.search("~(?![01])", name) or not isinstance(holder, dict) or last in holder:
        raise ValueError("Orbax could not find text under this key. Rename it.")
    holder[last] = text
