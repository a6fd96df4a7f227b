"""Parse the tree of an Orbax checkpoint, with a `StoredLeaf` for each value kept elsewhere.

_METADATA lists each leaf's path and type. It tells sequences from mappings and no more, so, as in
Orbax, tuples come back as lists, and named tuples and dataclasses as dicts with text for keys.
Whatever is malformed raises one of `MALFORMED`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.flax.decoder import ORBAX_PLACEHOLDERS, decode
from tensorkeep.formats.limits import MAX_TENSORS, check_limit
from tensorkeep.formats.singlefile.sources import ByteSource
from tensorkeep.tree import MAX_DEPTH

#: The names that lead from the root to a node.
KeyPath = tuple[str, ...]

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

_SEQUENCE, _MAPPING = 1, 2
_EMPTY: dict[str, Callable[[], object]] = {
    "None": type(None),
    "NamedTuple": type(None),
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
}
_KINDS = {
    **dict.fromkeys(("jax.Array", "np.ndarray", "ArrayHandler", "NumpyHandler"), "array"),
    **dict.fromkeys(("scalar", "ScalarHandler"), "scalar"),
    **dict.fromkeys(("string", "StringHandler"), "string"),
}
#: Orbax lists nothing for an empty node of a class that it does not know, and restores None there.
_MAX_GAPS = 1 << 16


@dataclass(frozen=True, slots=True)
class StoredLeaf:
    """A leaf that is kept under `name`: an "array", a "scalar" or a "string"."""

    name: str
    kind: str


class _Container(dict[Any, Any]):
    """A container being built. Its keys are integers if it is a sequence."""


def from_metadata(entries: Any, aggregate: Callable[[], Any], path: str) -> Any:
    """Build the tree from `tree_metadata`. `aggregate` gives the tree of the msgpack file."""
    check_limit(path, "leaves", len(entries), MAX_TENSORS)
    root, names = _Container(), set[str]()
    for label, entry in entries.items():
        texts = [part["key"] for part in entry["key_metadata"]]
        steps = [
            {_SEQUENCE: int, _MAPPING: str}[part["key_type"]](part["key"])
            for part in entry["key_metadata"]
        ]
        check_limit(path, "levels of nesting", len(steps), MAX_DEPTH - 1)
        name, kind = ".".join(texts), entry["value_metadata"]["value_type"]
        if label != str(tuple(texts)):
            raise ValueError(f"the entry {label} has the path of {name!r}")
        if kind in _EMPTY or entry["value_metadata"]["skip_deserialize"]:
            # A value of a type that had no handler was listed as None, and aggregated.
            found = _aggregated(aggregate(), steps)
            if not found and kind not in _EMPTY:
                raise ValueError(f"it leaves {name!r} to the file `checkpoint`, which lacks it")
            leaf = found[0] if found else _EMPTY[kind]()
        elif kind not in _KINDS:
            raise _unsupported(
                path, f"{name!r} was saved by a handler for {kind!r}, which is unknown"
            )
        elif name in names:
            raise _unsupported(path, f"two leaves were both stored as {name!r}, so one is lost")
        else:
            names.add(name)
            leaf = StoredLeaf(name, _KINDS[kind])
        branch = root
        for step in steps[:-1]:
            branch = branch.setdefault(step, _Container())
            if not isinstance(branch, _Container):
                raise ValueError(f"{name!r} lies under a leaf")
        if steps[-1] in branch:
            raise ValueError(f"{name!r} is listed twice")
        branch[steps[-1]] = leaf
    return _to_containers(root, [_MAX_GAPS])


def _aggregated(node: Any, steps: list[Any]) -> list[Any]:
    """Return `[value]` for the value at a path of the msgpack file's tree, or `[]`."""
    try:
        for step in steps:
            node = node[step if isinstance(node, list | tuple) else str(step)]
        return [] if isinstance(node, StoredLeaf) else [node]
    except (LookupError, TypeError):
        return []


def _to_containers(node: Any, gaps_left: list[int]) -> Any:
    """Turn each `_Container` into a dict, or into a list with None at any missing index."""
    if not isinstance(node, _Container):
        return node
    children = {step: _to_containers(child, gaps_left) for step, child in node.items()}
    if not any(isinstance(step, int) for step in children):
        return children
    gaps_left[0] -= max(children) + 1 - len(children)
    if min(children) < 0 or gaps_left[0] < 0:
        raise ValueError("a sequence has an impossible index")
    return [children.get(place) for place in range(max(children) + 1)]


def _unsupported(path: str, problem: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{problem}. Restore it with the program that wrote it, and save it again."
    ).at(path)


def from_aggregate(file: ByteSource) -> Any:
    """Decode the msgpack file, with a `StoredLeaf` in the place of each placeholder."""

    def mark_stored(node: Any, steps: KeyPath) -> Any:
        if isinstance(node, str) and node.startswith(ORBAX_PLACEHOLDERS):
            return StoredLeaf(".".join(steps), "array")
        return map_children(node, steps, mark_stored)

    return mark_stored(decode(file), ())


def map_children(node: Any, steps: KeyPath, change: Callable[[Any, KeyPath], Any]) -> Any:
    """Rebuild a dict, list or tuple from `change(child, its path)`. Any other node stays."""
    if type(node) is dict:
        return {name: change(child, (*steps, str(name))) for name, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(change(child, (*steps, str(at))) for at, child in enumerate(node))
    return node
