"""The kinds of record, and `Fields`, which is any of them taken apart."""

from __future__ import annotations

import collections
import dataclasses
import enum
import os
import pathlib
import types
from typing import Any

from tensorkeep.lazy import loaded
from tensorkeep.records import classes, generators
from tensorkeep.records.base import Atom, Children, Header, Kind

_FACTORIES = {
    each.__name__: each
    for each in (bool, int, float, str, list, tuple, set, dict, collections.Counter)
}


class _Path(Atom):
    name = "path"

    def has(self, node: Any) -> bool:
        # A subclass may be a URL, whose text alone would turn into a local path.
        return isinstance(node, pathlib.PurePath) and type(node).__module__.startswith("pathlib")

    def children(self, node: Any) -> Children:
        return {"text": str(node)}

    def make(self, header: Header, children: Children) -> Any:
        if header["name"] == ("WindowsPath" if os.name == "nt" else "PosixPath"):
            return pathlib.Path(children["text"])
        is_windows = "Windows" in header["name"]
        return (pathlib.PureWindowsPath if is_windows else pathlib.PurePosixPath)(children["text"])


class _Enum(Atom):
    name = "enum"

    def has(self, node: Any) -> bool:
        return isinstance(node, enum.Enum)

    def children(self, node: Any) -> Children:
        is_simple = type(node.value) in (bool, int, float, str, bytes)
        name = node.name or str(node.value)  # No flag at all has no name.
        return {"name": name, "value": node.value if is_simple else None}

    def make(self, header: Header, children: Children) -> Any:
        name, value = children["name"], children["value"]
        return classes.enum_member(header["module"], header["name"], name, value)


class _Set(Atom):
    name = "set"

    def has(self, node: Any) -> bool:
        return type(node) in (set, frozenset)

    def children(self, node: Any) -> Children:
        return {"items": sorted(node, key=repr)}

    def make(self, header: Header, children: Children) -> Any:
        return (set if header["name"] == "set" else frozenset)(children["items"])


class _TorchValue(Atom):
    """A dtype, a size or a device. Without torch, it loads as text or as a tuple."""

    name = "torch"

    def has(self, node: Any) -> bool:
        kind = type(node)
        return kind.__module__ == "torch" and kind.__name__ in ("dtype", "Size", "device")

    def children(self, node: Any) -> Children:
        return {"value": tuple(node) if isinstance(node, tuple) else str(node)}

    def make(self, header: Header, children: Children) -> Any:
        value, name = children["value"], header["name"]
        if not (dtype := loaded("torch", "dtype")):
            return value
        if name == "dtype":
            found = loaded("torch", "__dict__").get(value.removeprefix("torch."))
            return found if isinstance(found, dtype) else value
        try:
            return loaded("torch", "Size" if name == "Size" else "device")(value)
        except RuntimeError:  # A device that this torch does not know.
            return value


class _Namespace(Kind):
    name, form = "namespace", "fields"

    def has(self, node: Any) -> bool:
        return type(node) in (types.SimpleNamespace, loaded("argparse", "Namespace"))

    def children(self, node: Any) -> Children:
        return dict(vars(node))

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        import argparse

        return argparse.Namespace() if header["name"] == "Namespace" else types.SimpleNamespace()

    def fill(self, node: Any, children: Children) -> None:
        vars(node).update(children)


class _Dataclass(Kind):
    name, form = "dataclass", "fields"

    def has(self, node: Any) -> bool:
        return classes.is_data(type(node))

    def children(self, node: Any) -> Children:
        names = (each.name for each in dataclasses.fields(node))
        return {name: getattr(node, name) for name in names if hasattr(node, name)}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        kind = header["find_dataclass"](header["module"], header["name"], names)
        return kind() if kind is types.SimpleNamespace else object.__new__(kind)

    def copy(self, node: Any) -> Any:
        new = object.__new__(type(node))  # `copy.copy` fails on slots that are not set yet.
        getattr(new, "__dict__", {}).update(getattr(node, "__dict__", {}))
        return new

    def is_frozen(self, node: Any) -> bool:
        return bool(node.__dataclass_params__.frozen)

    def fill(self, node: Any, children: Children) -> None:
        for name, child in children.items():
            object.__setattr__(node, name, child)


class _Deque(Kind):
    name, form = "deque", "items"

    def has(self, node: Any) -> bool:
        return type(node) is collections.deque

    def children(self, node: Any) -> Children:
        return dict(enumerate(node))

    def options(self, node: Any) -> Header:
        return {"maxlen": node.maxlen}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        return collections.deque(maxlen=header["maxlen"])

    def fill(self, node: Any, children: Children) -> None:
        if node.maxlen is not None and len(children) > node.maxlen:
            raise ValueError(f"{len(children)} items are stored, and its maxlen is {node.maxlen}")
        node.clear()
        node.extend(children[place] for place in range(len(children)))


class _DefaultDict(Kind):
    name, form = "defaultdict", "items"

    def has(self, node: Any) -> bool:
        return type(node) is collections.defaultdict

    def children(self, node: Any) -> Children:
        return dict(node)

    def options(self, node: Any) -> Header:
        known = (name for name, each in _FACTORIES.items() if each is node.default_factory)
        return {"factory": next(known, None)}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        return collections.defaultdict(_FACTORIES.get(header["factory"]))

    def fill(self, node: Any, children: Children) -> None:
        node.clear()
        node.update(children)


_ATOMS = (_Path(), _Enum(), _Set(), _TorchValue())
_KINDS = {
    each.name: each
    for each in (
        *_ATOMS,
        *(_Namespace(), _Dataclass(), _Deque(), _DefaultDict()),
        *(generators.PythonGenerator(), generators.TorchGenerator()),
        *(generators.BitGenerator(), generators.NumPyGenerator(), generators.LegacyGenerator()),
    )
}


class Fields(dict[Any, Any]):
    """The children of an object by name, with the header that says what it was."""

    header: Header

    @staticmethod
    def of(header: Header, children: Children) -> Fields:
        record = Fields(children)
        record.header = header
        return record

    @staticmethod
    def kind_in(header: Header) -> Kind | None:
        """Return the kind that a stored header names, if this release knows it."""
        return _KINDS.get(header.get("kind", ""))

    def blank(self) -> Any:
        """Return an object that can take the children, or None if there can be none here."""
        kind = self.kind_in(self.header)
        return kind and kind.blank(self.header, tuple(self))

    def build(self) -> Any:
        """Return the object, or a dict of its children if it cannot be made here."""
        kind = self.kind_in(self.header)
        if isinstance(kind, Atom):
            return kind.make(self.header, self)
        if kind is None or (node := self.blank()) is None:
            return dict(self)
        kind.fill(node, self)
        return node


def kind_of(node: object) -> Kind | None:
    return next((each for each in _KINDS.values() if each.has(node)), None)


def is_atom(node: object) -> bool:
    """Tell whether an object is a record that is stored and restored whole, as a number is."""
    return any(each.has(node) for each in _ATOMS)


def record_of(node: object) -> Fields | None:
    """Take an object apart, if it is of a known kind."""
    if (kind := kind_of(node)) is None:
        return None
    header = {"kind": kind.name, "module": type(node).__module__, "name": type(node).__qualname__}
    return Fields.of(header | dict(kind.options(node)), kind.children(node))


def same_kind(own: Any, stored: Any) -> Any:
    """Return a stored value as one for the place of `own`. Raises ValueError if it is none.

    An enum's member is found by its name, since the class may have moved since it was saved.
    """
    if own is None or stored is None:
        return stored
    if isinstance(own, enum.Enum) and isinstance(stored, enum.Enum):
        name = stored.name or ""
        if (member := classes.member_of(type(own), name, stored.value)) is not None:
            return member
    elif kind_of(own) is kind_of(stored) and isinstance(own, str) == isinstance(stored, str):
        return stored
    raise ValueError(f"is {own!r:.60} here, but stored as {stored!r:.60}")
