"""Walk trees of containers, split one into its tensors and a skeleton, and join them again.

The skeleton is plain JSON (docs/format.md lists its nodes). Joining imports nothing and calls no
class that the skeleton names, so a checkpoint cannot run code through it.
"""

from __future__ import annotations

import base64
import collections
import copy
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.lazy import np
from tensorkeep.records import classes
from tensorkeep.records.kinds import Fields, is_atom, kind_of, record_of
from tensorkeep.text import bullets

Skeleton: TypeAlias = Any

MAX_DEPTH = 100

MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_TAGS = {kind: tag for tag, kind in (MAPPINGS | SEQUENCES).items()} | {Fields: "named_tuple"}
_VALUES = (bool, int, float, complex, str, bytes, type(None))
TENSOR_TAGS = ("tensor", "scalar", "strings")
_UNWRITTEN = "Nothing was written."

Path = tuple[str | int, ...]


@dataclass(slots=True)
class Ref:
    """A leaf that stands for the tensor `key`, whose values are elsewhere."""

    key: str
    #: In an outline, the node that it came from.
    node: Skeleton = None


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def is_container(node: object) -> bool:
    return type(node) in _TAGS or (isinstance(node, tuple) and hasattr(type(node), "_fields"))


def is_value(leaf: object) -> bool:
    """Tell whether a skeleton holds this leaf itself."""
    return _is_builtin(leaf) or is_atom(leaf)


def _is_builtin(leaf: object) -> bool:
    return type(leaf) in _VALUES or type(leaf) in (np.str_, np.bytes_)


def flatten(
    tree: object, *, where: str, outcome: str = _UNWRITTEN
) -> tuple[Skeleton, dict[str, Array]]:
    """Return the skeleton and the NumPy tensors by key.

    Every leaf that cannot be stored is refused in one error, which begins with `where`.
    """
    flattener = _Flattener(with_tensors=True)
    skeleton = flattener.visit(tree, ())
    flattener.raise_problems(where, outcome)
    return skeleton, flattener.tensors


def children(container: Any) -> Iterable[tuple[Any, Any]]:
    """Give the name and the value of each child of a dict, a list or a tuple."""
    if isinstance(container, Mapping):
        return container.items()
    return zip(getattr(container, "_fields", range(len(container))), container, strict=True)


def rebuild(container: Any, new: Iterable[Any]) -> Any:
    """Return a container of the same kind and names, with the children `new`."""
    if isinstance(container, dict):
        result = copy.copy(container)  # A state_dict has attributes besides its items.
        for name, child in zip(container, new, strict=True):
            result[name] = child
        return result
    return list(new) if isinstance(container, list) else tuple.__new__(type(container), new)


def leaves(root: object, opens: Callable[[Any], bool] = is_container) -> Iterator[Any]:
    """Give the leaves of a tree in no set order, looking once into each node that `opens`."""
    waiting: list[Any] = [[root]]
    seen = set()
    for node in waiting:
        for child in node.values() if isinstance(node, dict) else node:
            if type(child) is np.ndarray or not opens(child):
                yield child
            elif id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)


def is_plain(tree: object) -> bool:
    """Tell whether a tree is only containers, values and NumPy's own arrays and scalars."""
    rest = (leaf for leaf in leaves(tree) if type(leaf) is not np.ndarray)
    return all(isinstance(leaf, np.generic) or is_value(leaf) for leaf in rest)


def flatten_values(tree: object, *, where: str) -> Skeleton:
    """Return the skeleton of a tree that has no tensors, such as the user's metadata."""
    flattener = _Flattener(with_tensors=False)
    skeleton = flattener.visit(tree, ())
    flattener.raise_problems(where, _UNWRITTEN)
    return skeleton


class _Flattener:
    def __init__(self, *, with_tensors: bool) -> None:
        self.tensors: dict[str, Array] = {}
        self._with_tensors = with_tensors
        self._paths: dict[str, Path] = {}
        self._ancestors: set[int] = set()
        self._unstorable: dict[str, str] = {}
        self._collisions: dict[str, str] = {}

    def raise_problems(self, where: str, outcome: str) -> None:
        problems = [*self._unstorable.items(), *self._collisions.items()]
        if problems:
            raise (InvalidTypeError if self._unstorable else InvalidArgumentError)(
                f"{where} cannot be stored:"
                + bullets(f"{key!r}: {problem}" for key, problem in problems)
                + outcome,
                keys=(key for key, _ in problems),
            )

    def visit(self, node: Any, path: Path) -> Skeleton:
        kind = type(node)
        if not is_container(node) and not _opens_as_record(node):
            return self._leaf(node, path)
        if id(node) in self._ancestors:
            return self._refuse(path, "it contains itself. Break the cycle.")
        if len(path) >= MAX_DEPTH:
            return self._refuse(path, f"it is nested over {MAX_DEPTH} deep. Flatten it.")
        self._ancestors.add(id(node))
        if kind is Fields or not is_container(node):
            skeleton = self._record(node if kind is Fields else record_of(node), path)
        elif kind not in _TAGS:
            items = self._items(children(node), path)
            origin = {"module": kind.__module__, "name": kind.__qualname__}
            skeleton = {"named_tuple": {**origin, "items": items}}
        elif isinstance(node, dict):
            skeleton = {_TAGS[kind]: self._items(children(node), path)}
        else:
            skeleton = {_TAGS[kind]: [self.visit(x, (*path, i)) for i, x in enumerate(node)]}
        self._ancestors.remove(id(node))
        return skeleton

    def _record(self, record: Any, path: Path) -> Skeleton:
        # Under this tag a release that does not know the kind still opens the checkpoint.
        return {"named_tuple": {**record.header, "items": self._items(record.items(), path)}}

    def _atom(self, leaf: Any, path: Path) -> Skeleton:
        inner = _Flattener(with_tensors=False)
        skeleton = inner._record(record_of(leaf), ())
        if inner._unstorable:
            return self._refuse(path, "a set can hold only numbers, text and tuples of them.")
        return skeleton

    def _items(self, items: Iterable[tuple[Any, Any]], path: Path) -> list[Skeleton]:
        pairs: list[Skeleton] = []
        prefix, paths, tensors = key_of((*path, "")), self._paths, self.tensors
        for name, child in items:
            # What `visit` would do for the usual leaf, at a fifth of the cost.
            is_usual = type(child) is np.ndarray and type(name) is str and self._with_tensors
            if (
                is_usual
                and child.dtype.char in "?bBhHiIlLefd"
                and (key := prefix + name) not in paths
            ):
                paths[key], tensors[key] = (*path, name), child
                pairs.append([name, {"tensor": key}])
                continue
            if isinstance(name, np.integer | np.str_):
                name = name.item()
            if type(name) is str or type(name) is int:
                pairs.append([value_node(name), self.visit(child, (*path, name))])
            else:
                self._refuse(
                    (*path, str(name)),
                    f"its dict key is a {type(name).__name__}. Use text or an integer.",
                )
        return pairs

    def _leaf(self, leaf: Any, path: Path) -> Skeleton:
        key = key_of(path)
        if not self._with_tensors:
            leaf = (
                leaf.item()
                if isinstance(leaf, np.generic) and dtypes.dtype_name(leaf.dtype)
                else leaf
            )
        elif self._paths.setdefault(key, path) is not path:
            both = f"{_subscripts(self._paths[key])} and {_subscripts(path)}"
            self._collisions[key] = f"{both} would share this key. Rename one of them."
        if _is_builtin(leaf):
            return value_node(leaf[:] if isinstance(leaf, np.generic) else leaf)  # type: ignore[index]
        if self._with_tensors and isinstance(leaf, np.ndarray | np.generic):
            return self._tensor(leaf, key, path)
        if self._with_tensors and isinstance(leaf, Ref):
            return {"tensor": leaf.key}
        if is_atom(leaf):
            return self._atom(leaf, path)
        if isinstance(leaf, Mapping):
            advice = "Convert it with dict()."
        elif hasattr(leaf, "__array__") and not isinstance(leaf, np.generic):
            advice = "Convert it with " + (
                "numpy.asarray()." if self._with_tensors else "tolist()."
            )
        else:
            advice = "Convert it to containers, numbers or text, or leave it out."
        return self._refuse(path, f"it is a {type(leaf).__name__}. {advice}")

    def _tensor(self, leaf: Any, key: str, path: Path) -> Skeleton:
        if type(leaf) is not np.ndarray and hasattr(leaf, "mask"):
            return self._refuse(path, "its mask would be lost. Save data and mask separately.")
        array = np.asarray(leaf)
        name = dtypes.dtype_name(array.dtype)
        if name is None:
            return self._refuse(path, f"its dtype is {array.dtype}. Cast it to a numeric type.")
        if name != dtypes.STRING:
            self.tensors[key] = array
            return {"scalar" if isinstance(leaf, np.generic) else "tensor": key}
        try:
            self.tensors[key] = dtypes.as_strings(array)
        except ValueError as error:
            return self._refuse(path, f"{error}. Give it a numeric dtype, or leave it out.")
        kind = array.dtype.kind
        if kind == "O":
            texts = {isinstance(item, str) for item in array.flat}
            if len(texts) > 1:
                return self._refuse(path, "it mixes text and bytes. Make it all one or the other.")
            if True not in texts:
                return {"tensor": key}
        width = {"S": array.itemsize, "U": array.itemsize // 4}.get(kind, "")
        return {"strings": [key, f"{kind}{width}"]}

    def _refuse(self, path: Path, problem: str) -> Skeleton:
        self._unstorable[key_of(path)] = problem
        return None


def _opens_as_record(node: object) -> bool:
    if type(node) in _VALUES or isinstance(node, Ref | np.ndarray | np.generic):
        return False
    return (kind := kind_of(node)) is not None and kind.form != "atom"


def _subscripts(path: Path) -> str:
    return "tree" + "".join(f"[{part!r}]" for part in path)


def value_node(value: Any) -> Skeleton:
    """Return the skeleton of a value, tagged unless every JSON parser returns it exactly."""
    if isinstance(value, int) and abs(value) > 2**53:
        return {"int": hex(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": struct.pack(">d", value).hex()}
    if isinstance(value, complex):
        return {"complex": [value_node(value.real), value_node(value.imag)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return value


def unflatten(skeleton: Skeleton, tensors: Mapping[str, Array] | None) -> Any:
    """Return the tree that was flattened. Raises ValueError if the skeleton is malformed.

    Without `tensors` the result is an outline, with a `Ref` in the place of each.
    """
    try:
        return _Builder(tensors).build(skeleton, 0)
    except (LookupError, TypeError, AttributeError, ArithmeticError, struct.error) as error:
        raise ValueError(f"a node is malformed ({type(error).__name__}: {error})") from error


class _Builder:
    def __init__(self, tensors: Mapping[str, Array] | None) -> None:
        self._outline = tensors is None
        self._tensors = tensors or {}

    # A search may walk every class, so it is made once for a tree. Most trees need none.

    @cached_property
    def _named_tuple(self) -> Callable[..., Any]:
        return cache(classes.named_tuple)

    @cached_property
    def _dataclass(self) -> Callable[..., Any]:
        return cache(classes.dataclass)

    def build(self, node: Skeleton, depth: int) -> Any:
        if not isinstance(node, dict | list):
            return node
        if depth > MAX_DEPTH or not isinstance(node, dict):
            raise ValueError("a node is nested too deep or has no tag")
        ((tag, body),) = node.items()
        depth += 1
        if self._outline and tag in TENSOR_TAGS:
            return Ref(body[0] if tag == "strings" else body, node)
        if tag == "tensor":
            return self._tensors[body]
        if tag in MAPPINGS:
            if not self._outline and (keys := only_tensors(body)):
                return MAPPINGS[tag]({name: self._tensors[key] for name, key in keys.items()})
            items = {self.build(name, depth): self.build(child, depth) for name, child in body}
            return MAPPINGS[tag](items)
        if tag in SEQUENCES:
            return SEQUENCES[tag](self.build(child, depth) for child in body)
        match tag:
            case "named_tuple" if "kind" in body:
                found = {self.build(name, depth): self.build(x, depth) for name, x in body["items"]}
                record = Fields.of({**body, "find_dataclass": self._dataclass}, found)
                if self._outline and not is_atom_node(node):
                    record.blank()  # This checks the header.
                    return record
                return record.build()
            case "named_tuple":
                names = tuple(name for name, _ in body["items"])
                kind = self._named_tuple(body["module"], body["name"], names)
                values = [self.build(child, depth) for _, child in body["items"]]
                return tuple.__new__(kind, values)
            case "scalar":
                return self._tensors[body][()]
            case "strings":
                return _typed_strings(self._tensors[body[0]], body[1])
            case "int":
                return int(body, 16)
            case "float":
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "complex":
                return complex(self.build(body[0], depth), self.build(body[1], depth))
            case "bytes":
                return base64.b64decode(body, validate=True)
        raise ValueError(f"{tag!r} is not a known kind of node")


def only_tensors(items: Skeleton) -> dict[str, str] | None:
    """Return the names and keys of a dict that is all plain tensors, as most large ones are."""
    try:
        found = {n: child["tensor"] for n, child in items if type(n) is str and len(child) == 1}
    except (KeyError, TypeError):
        return None
    return found if len(found) == len(items) else None


def is_atom_node(node: Skeleton) -> bool:
    kind = Fields.kind_in(node.get("named_tuple", {}))
    return kind is not None and kind.form == "atom"


def _typed_strings(array: Array, dtype: str) -> Array:
    match = re.fullmatch(r"([SU])(\d{1,9})|[OT]", dtype)
    if match is None:
        raise ValueError(f"{dtype!r} is not a string dtype")
    items = [item if dtype[0] == "S" else item.decode() for item in array.flat]
    if match[1]:
        # The width only pads: it may neither cut an element nor ask for any amount of memory.
        longest = max(map(len, items), default=0)
        dtype = f"{match[1]}{max(longest, min(int(match[2]), 4096))}"
    return np.array(items, dtype).reshape(array.shape)
