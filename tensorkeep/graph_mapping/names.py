"""From variable names to the keys of an object-based checkpoint, and back."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensorkeep.errors import AmbiguousError
from tensorkeep.graph_mapping.graph import VARIABLE_SUFFIX, ObjectGraph
from tensorkeep.text import bullets, quoted


class KeyMapping(dict[str, str]):
    """{variable name: checkpoint key}, in which the last key with a name wins, as in TensorFlow.

    Unlike TensorFlow it remembers the losers: `ambiguous` has every key of each such name.
    Assigning a name its key settles it, and adds the name to `chosen`.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        pairs = list(pairs)
        super().__init__(pairs)
        self.ambiguous = {name: keys for name, keys in _grouped(pairs).items() if len(keys) > 1}
        self.chosen: set[str] = set()

    @classmethod
    def of(cls, graph: ObjectGraph) -> KeyMapping:
        return cls((attribute.full_name, attribute.key) for attribute in graph.attributes())

    def __setitem__(self, name: str, key: str) -> None:
        super().__setitem__(name, key)
        self.ambiguous.pop(name, None)
        self.chosen.add(name)

    def update(self, *others: Any, **more: str) -> None:
        for name, key in dict(*others, **more).items():
            self[name] = key

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"ambiguous": dict(self.ambiguous), "chosen": set(self.chosen)}
        return KeyMapping, (list(self.items()),), state

    def copy(self) -> KeyMapping:
        return copy.copy(self)


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for name, key in pairs:
        groups[name][key] = None
    return {name: list(keys) for name, keys in groups.items()}


def describe_ambiguity(ambiguous: Mapping[str, list[str]]) -> str:
    return bullets(f"{name!r}: {quoted(keys)}" for name, keys in ambiguous.items())


def variable_names(graph: ObjectGraph) -> dict[str, str]:
    """Return {key: variable name} for the keys that have a name."""
    return {each.key: each.full_name for each in graph.attributes() if each.full_name}


def object_path(key: str) -> str:
    """Return a variable's key without its suffix. Other keys need theirs to stay distinct."""
    return key.removesuffix(VARIABLE_SUFFIX)


def keys_by_name(graph: ObjectGraph | None, keys: Collection[str]) -> dict[str, list[str]]:
    """Return every text that can stand for a tensor, with all the keys that it could mean.

    That is a key itself, a variable's name, and the object path of a variable whose name does not
    single it out: whatever `name_based_keys` would call the tensor.
    """
    pairs = [(key, key) for key in keys]
    if graph is not None:
        named = [(each.full_name, each.key) for each in graph.attributes() if each.full_name]
        unique = {found[0] for found in _grouped(named).values() if len(found) == 1}
        pairs += named
        pairs += [(object_path(key), key) for key in keys if key not in unique]
    return _grouped(pairs)


def name_based_keys(
    names: Mapping[str, str], *, paths_if_ambiguous: bool, where: str
) -> dict[str, str]:
    """Return {key: its key in a name-based checkpoint}, given each key's name or ""."""
    new_keys = {key: name or object_path(key) for key, name in names.items()}

    def shared() -> dict[str, list[str]]:
        groups = _grouped((name, key) for key, name in new_keys.items())
        return {name: found for name, found in groups.items() if len(found) > 1}

    advice = (
        "To give these tensors their object paths and name the rest, add --ambiguous paths "
        "(ambiguous='paths'). To keep every key and the graph, leave out --keys names."
    )
    if paths_if_ambiguous:
        new_keys.update((key, object_path(key)) for found in shared().values() for key in found)
        advice = "Their object paths clash too. To keep every key, leave out --keys names."
    if clashes := shared():
        raise AmbiguousError(
            f"{where}: these names are ambiguous, as each belongs to several tensors:"
            f"{describe_ambiguity(clashes)}Nothing was written. {advice}",
            path=where,
            keys=clashes,
            candidates=(key for found in clashes.values() for key in found),
        )
    return new_keys
