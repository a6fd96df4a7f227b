"""Write a tree as the pickle of torch.save, with only what `weights_only=True` loads.

The opcodes are joined here, because `pickle` names only the classes that it can import. A record
that torch has no class for becomes a dict of its fields, so that its leaves keep their keys.
"""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from tensorkeep.formats import Index
from tensorkeep.formats.pytorch.views import BITS
from tensorkeep.formats.singlefile.spans import c_strides
from tensorkeep.lazy import np
from tensorkeep.skeletons import flat_dict, parts, tensor_keys
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import TENSOR_TAGS, Path, Skeleton, key_of, unflatten

_STORAGE_CLASSES = (
    {"float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16"}
    | {"int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte"}
    | {"complex128": "ComplexDouble", "complex64": "ComplexFloat", "bool": "Bool"}
)
#: Those without a class lie in untyped storages, which torch 2.0 does not load.
DTYPES = (
    *_STORAGE_CLASSES,
    *("uint16", "uint32", "uint64", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
#: No other name from a source may become a global, which an unpickler could call.
_DTYPE_NAMES = {f"torch.{name}" for name in (*DTYPES, *BITS, "qint8", "quint8", "qint32")}
_PLACEHOLDER = re.compile(r"<.*, not loaded>", re.DOTALL)
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
#: A NumPy integer takes this many bytes whatever its value, so the pickle's size is known early.
_SCALAR_INT_BYTES = 9
_MAX_INT_BYTES = 255


class TreePickler:
    """Pickles the tree of `index`, or one flat dict of its keys if it has none.

    NumPy scalars become Python numbers, since torch treats a learning rate that is a tensor
    differently. They are taken from `scalars`, and are zero if they are not there yet.
    """

    def __init__(self, index: Index, scalars: Mapping[str, Any]) -> None:
        self._index, self._scalars = index, scalars
        self._leaders = index.origin.tie_leaders(index.tensors)
        self._firsts: dict[tuple[str, TensorInfo], str] = {}
        #: The keys that are stored as numbers.
        self.numbers: set[str] = set()
        #: For each key that is stored as a tensor, the key whose storage it uses.
        self.owners: dict[str, str] = {}
        #: The number of each owner's storage.
        self.storages: dict[str, int] = {}
        #: By key, why a leaf cannot be pickled.
        self.problems: dict[str, str] = {}
        #: The keys of the objects that are only described, and will not load as what they were.
        self.stand_ins: list[str] = []

    def dump(self) -> bytes:
        """Return the pickle, and fill in the attributes. Call this once."""
        tensors = self._index.tensors
        root = self._index.tree[0] if self._index.tree else flat_dict(tensors, {})
        for key in tensors.keys() - set(tensor_keys(root)):
            self.problems[key] = "it has no place in the tree. Leave it out."
        return pickle.PROTO + b"\2" + self._node(root, ()) + pickle.STOP

    def _node(self, node: Skeleton, path: Path) -> bytes:
        ((tag, body),) = node.items() if isinstance(node, dict) else (("", node),)
        if tag in TENSOR_TAGS:
            return self._tensor(body[0] if tag == "strings" else body, is_scalar=tag == "scalar")
        if (children := parts(node)) is None:
            return self._atom(body, path) if tag == "named_tuple" else self._value(node, path)
        kind = body.get("kind") if tag == "named_tuple" else tag
        items = [self._node(child, (*path, name)) for name, child in children.items()]
        if kind in ("tuple", "list", "deque"):
            return _tuple(items) if kind == "tuple" else _list(items)
        pairs = zip(map(_plain, children), items, strict=True)
        if (prefix := key_of((*path, ""))) in self._index.origin.versions:
            return _dict(pairs, _ORDERED_DICT) + self._versions(prefix, children) + pickle.BUILD
        if kind == "counter":
            return _call("collections.Counter", _dict(pairs))
        return _dict(pairs, _ORDERED_DICT) if kind == "ordered_dict" else _dict(pairs)

    def _versions(self, prefix: str, names: Iterable[Any]) -> bytes:
        """Return the attributes of a state_dict. A module whose version is not recorded is at 1."""
        found = {n[: dot.end()]: 1 for n in map(str, names) for dot in re.finditer(r"\.", n)}
        for scope, version in self._index.origin.versions.items():
            if scope == prefix or (scope.startswith(prefix) and scope.endswith(".")):
                found[scope.removeprefix(prefix)] = version
        modules = (
            (_plain(scope.removesuffix(".")), _dict([(_plain("version"), _plain(version))]))
            for scope, version in sorted(found.items())
        )
        return _dict([(_plain("_metadata"), _dict(modules, _ORDERED_DICT))])

    def _value(self, node: Skeleton, path: Path) -> bytes:
        value = unflatten(node, {}) if isinstance(node, dict) else node
        if type(value) is int and value.bit_length() >= 8 * _MAX_INT_BYTES:
            self.problems[key_of(path)] = "weights_only loads no integer so large. Make it text."
        # This is what the reader makes of a torch dtype, and of an object that it does not build.
        elif type(value) is str and (
            _PLACEHOLDER.fullmatch(value)
            or (value in _DTYPE_NAMES and self._index.origin.format == "torch")
        ):
            self.stand_ins.append(key_of(path[:-1] if path[-1:] == ("__class__",) else path))
        return _plain(value)

    def _atom(self, record: Skeleton, path: Path) -> bytes:
        """Pickle a path, a set, an enum's member, or a dtype, size or device of torch."""
        fields = dict(record["items"])
        value = fields.get("value")
        match record["kind"], record["name"]:
            case "path", _:
                return self._value(fields["text"], path)
            case "set", _:
                if not _stays_hashable(fields["items"]):
                    self.problems[key_of(path)] = "it is a set of sets or records. Make it a list."
                return _call("__builtin__.set", self._node(fields["items"], path))
            case "torch", ("Size" | "device") as name:
                return _call(f"torch.{name}", self._node(value, path))
            case "torch", _ if value in _DTYPE_NAMES:
                return _global(value)
        self.stand_ins.append(key_of(path))
        return self._node(fields.get("name") if value is None else value, path)

    def _tensor(self, key: str, *, is_scalar: bool) -> bytes:
        info = self._index.tensors[key]
        if info.dtype not in DTYPES:
            return pickle.NONE  # The writer refuses it.
        if is_scalar and not info.shape:
            self.numbers.add(key)
            value = self._scalars.get(key, np.zeros((), info.numpy_dtype).item())
            return _long(value, _SCALAR_INT_BYTES) if type(value) is int else _plain(value)
        owner = self.owners[key] = self._firsts.setdefault((self._leaders.get(key, key), info), key)
        number = self.storages.setdefault(owner, len(self.storages))
        before, after = _rebuild_call(info)
        return before + _plain(str(number)) + after


def _stays_hashable(node: Skeleton) -> bool:
    """Tell whether a node has nothing that would become a dict or a set."""
    record = node.get("named_tuple") if isinstance(node, dict) else None
    if record is not None:
        return record.get("kind") in ("path", "enum", "torch")
    return all(map(_stays_hashable, (parts(node) or {}).values()))


@lru_cache(maxsize=4096)
def _rebuild_call(info: TensorInfo) -> tuple[bytes, bytes]:
    """Return the pickle of a tensor, as the opcodes before and after its storage's name.

    _rebuild_tensor_v2(("storage", class, name, "cpu", length), offset, shape, strides,
    requires_grad, hooks), and for version 3 the dtype too.
    """
    typed = _STORAGE_CLASSES.get(info.dtype)
    function = _global(f"torch._utils._rebuild_tensor_v{2 if typed else 3}")
    storage = _global(f"torch.{typed}Storage" if typed else "torch.storage.UntypedStorage")
    strides = c_strides(tuple(side or 1 for side in info.shape))
    after = (
        *(_plain("cpu"), _plain(info.size if typed else info.nbytes), pickle.TUPLE),
        *(pickle.BINPERSID, _plain(0), _tuple(map(_plain, info.shape))),
        *(_tuple(map(_plain, strides)), _plain(False), _ORDERED_DICT),
        *(b"" if typed else _global(f"torch.{info.dtype}"), pickle.TUPLE, pickle.REDUCE),
    )
    return function + 2 * pickle.MARK + _plain("storage") + storage, b"".join(after)


def _plain(value: Any) -> bytes:
    """Pickle None, a number, text or bytes."""
    if isinstance(value, str):
        data = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
    if value is None or isinstance(value, bool):
        return _CONSTANTS[value]
    if isinstance(value, int):
        return pickle.dumps(value, 2)[2:-1]
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if isinstance(value, complex):
        return _call("__builtin__.complex", _plain(value.real), _plain(value.imag))
    return _call("_codecs.encode", _plain(value.decode("latin-1")), _plain("latin1"))


def _long(value: int, nbytes: int) -> bytes:
    return pickle.LONG1 + bytes([nbytes]) + value.to_bytes(nbytes, "little", signed=True)


def _global(name: str) -> bytes:
    return pickle.GLOBAL + "{}\n{}\n".format(*name.rsplit(".", 1)).encode()


def _call(name: str, *arguments: bytes) -> bytes:
    return _global(name) + _tuple(arguments) + pickle.REDUCE


def _tuple(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])


def _list(items: Iterable[bytes]) -> bytes:
    return b"".join([pickle.EMPTY_LIST, pickle.MARK, *items, pickle.APPENDS])


def _dict(pairs: Iterable[tuple[bytes, bytes]], empty: bytes = pickle.EMPTY_DICT) -> bytes:
    return b"".join([empty, pickle.MARK, *map(b"".join, pairs), pickle.SETITEMS])


_ORDERED_DICT = _call("collections.OrderedDict")
