"""The names of a pytree's children, and a pytree of Linen variables that changes in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


def name_of(entry: Any) -> Any:
    """Return the key, the attribute or the index of one step of a path in a pytree."""
    return next(
        (getattr(entry, a) for a in ("key", "name", "idx") if hasattr(entry, a)), str(entry)
    )


@dataclass(frozen=True, slots=True)
class Variables:
    """A Linen model's dict of variables, whose arrays a restore replaces within that very dict."""

    tree: Any
    #: The module that is bound to them, if there is one.
    bound: Any = None

    def load(self, new: Mapping[str, Any]) -> None:
        _update(self.tree, new)
        if self.bound is not None:  # What its `setup` has read would be out of date.
            scope = self.bound.scope.rewound()
            fresh = self.bound.clone(parent=scope, _deep_clone=True, _reset_names=True)
            vars(self.bound).clear()
            vars(self.bound).update(vars(fresh))


def _update(old: Any, new: Mapping[str, Any]) -> None:
    for name, child in new.items():
        if isinstance(old[name], dict):
            _update(old[name], child)
        else:
            old[name] = child
