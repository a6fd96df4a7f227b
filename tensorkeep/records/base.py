"""The interface of one kind of record."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

#: The `kind` of a record, the `module` and `name` of its class, and whatever the kind adds.
#: One that was read also has `find_dataclass`: `classes.dataclass`, cached for its tree.
Header = Mapping[str, Any]
Children = Mapping[Any, Any]


class Kind:
    """Recognises some objects, and goes from one to its children and back."""

    name: ClassVar[str]
    #: How a restore changes one. An *atom* is replaced whole, as a number is. *Fields* are
    #: restored one by one. *Items* become those that are stored, however many. A *state* is set.
    form: ClassVar[Literal["atom", "fields", "items", "state"]]

    def has(self, node: Any) -> bool:
        raise NotImplementedError

    def children(self, node: Any) -> Children:
        raise NotImplementedError

    def options(self, node: Any) -> Header:
        """Return what the header needs besides the class."""
        return {}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        """Return an object for `fill`, or None if this process cannot make one."""
        raise NotImplementedError

    def fill(self, node: Any, children: Children) -> None:
        """Give this very object other children."""
        raise NotImplementedError

    def is_frozen(self, node: Any) -> bool:
        return False

    def rebuild(self, node: Any, children: Children) -> Any:
        """Return an object like `node` with other children."""
        self.fill(new := self.copy(node), children)
        return new

    def copy(self, node: Any) -> Any:
        return copy.copy(node)


class Atom(Kind):
    form = "atom"

    def make(self, header: Header, children: Children) -> Any:
        raise NotImplementedError
