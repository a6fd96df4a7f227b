"""Decide which tensor of one checkpoint is to be compared with which of another."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tensorkeep.formats import Reader
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.graph_mapping.grouping import grouped_sides
from tensorkeep.graph_mapping.match import match_keys
from tensorkeep.graph_mapping.names import keys_by_name, object_path
from tensorkeep.graph_mapping.values import Stored
from tensorkeep.saver.analysis import describe
from tensorkeep.saver.analysis.describe import TensorEntry
from tensorkeep.saver.engine.computed import ComputedReader, read_graph
from tensorkeep.tensors import GRAPH_KEY, TensorInfo

if TYPE_CHECKING:
    from tensorkeep.saver.load_rules import Rules
    from tensorkeep.saver.mapping import Mapped

#: What saving by object adds to a model.
_OF_OBJECTS = re.compile(r"save_counter|.*/\.ATTRIBUTES/OBJECT_CONFIG_JSON", re.DOTALL)
_ONE_SIDED = "bookkeeping that only one of them has"
_UNPLACED = "A has optimizer state of this size too, but not all state could be traced to a weight"


@dataclass(frozen=True, slots=True)
class DiffSide:
    reader: Reader
    graph: ObjectGraph | None
    #: Every tensor but the graph.
    entries: dict[str, TensorEntry]

    @staticmethod
    def of(reader: Reader) -> DiffSide:
        graph = read_graph(reader)
        entries = describe.describe(reader.index, graph)
        if graph is not None:
            del entries[GRAPH_KEY]
        return DiffSide(reader, graph, entries)


@dataclass(frozen=True, slots=True)
class Pair:
    """The old side of a comparison: `key` of `reader`, which is made from the stored `sources`."""

    reader: Reader
    key: str
    sources: tuple[str, ...]

    @property
    def info(self) -> TensorInfo:
        return self.reader.tensors[self.key]


@dataclass(slots=True)
class Counterparts:
    """Each key of the new side is in one of `pairs`, `added`, `undecided` and `ignored`."""

    pairs: dict[str, Pair] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    undecided: dict[str, str] = field(default_factory=dict)
    #: For each undecided key, the old side's keys that may be its counterpart.
    candidates: dict[str, list[str]] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)

    def paired_sources(self) -> set[str]:
        """Return the old side's keys that are part of a pair."""
        return {source for pair in self.pairs.values() for source in pair.sources}

    def doubted_sources(self) -> set[str]:
        """Return the old side's keys that may be the counterpart of an undecided key."""
        return set[str]().union(*self.candidates.values())


def find_counterparts(
    old: DiffSide, new: DiffSide, match: str, rules: Rules | None
) -> Counterparts:
    found = Counterparts()
    if match == "mapper" or rules is not None or (match == "auto" and not _same_scheme(old, new)):
        if match == "auto" and rules is None:
            found.pairs = _by_name(old, new)
        _by_mapper(old, new, rules, found)
    else:
        found.pairs = {key: _stored(old, key) for key in new.entries if key in old.entries}
        found.removed = [key for key in old.entries if key not in new.entries]
        found.added = [key for key in new.entries if key not in old.entries]
    if old.graph is not None or new.graph is not None:
        found.ignored[GRAPH_KEY] = "the object graph"
        extras = (k for k in found.added + found.removed if _OF_OBJECTS.fullmatch(object_path(k)))
        found.ignored |= dict.fromkeys(extras, _ONE_SIDED)
    for keys in (found.added, found.removed):
        keys[:] = [key for key in keys if key not in found.ignored]
    return found


def _stored(old: DiffSide, key: str) -> Pair:
    return Pair(old.reader, key, (key,))


def _same_scheme(old: DiffSide, new: DiffSide) -> bool:
    """Tell whether two checkpoints share most keys, so that a new key means a new tensor."""

    def shared(role: str | None) -> bool:
        ours, theirs = (
            {key for key, entry in side.entries.items() if role in (None, entry.role)}
            for side in (old, new)
        )
        return 2 * len(ours & theirs) >= min(len(ours), len(theirs))

    has_weights = all(any(e.role == "weights" for e in s.entries.values()) for s in (old, new))
    return shared("weights" if has_weights else None) and shared("optimizer")


def _by_name(old: DiffSide, new: DiffSide) -> dict[str, Pair]:
    """Pair a name-based side with an object-based one, if names alone account for every weight."""
    if (old.graph is None) == (new.graph is None):
        return {}
    named, objects = (old, new) if old.graph is None else (new, old)
    found = match_keys(dict.fromkeys(named.entries), keys_by_name(objects.graph, objects.entries))
    links = {key: name for name, key in found.keys.items()}
    for side, linked in ((objects, links.keys()), (named, set(links.values()))):
        if any(e.role == "weights" and key not in linked for key, e in side.entries.items()):
            return {}
    if named is old:
        return {key: _stored(old, name) for key, name in links.items()}
    return {name: _stored(old, key) for key, name in links.items()}


def _by_mapper(old: DiffSide, new: DiffSide, rules: Rules | None, found: Counterparts) -> None:
    mapped = _mapped(old, new, rules)
    settled = found.paired_sources()
    for key, match in mapped.report.matches.items():
        if key not in new.entries or not all(each in old.entries for each in match.sources):
            continue  # A leaf that is not a tensor.
        # Adam's beta1_power can be worked out from a count of steps, but not to the last bit.
        if "_power" in key and new.entries[key].is_bookkeeping and not _is_copy(mapped, key):
            continue
        if new.entries[key].is_bookkeeping or not settled.intersection(match.sources):
            found.pairs.setdefault(key, Pair(mapped.reader, key, match.sources))
    if rules is None and any(each.kind == "ambiguous" for each in mapped.mismatches.values()):
        _pair_backwards(old, new, found)
    for key, problem in mapped.mismatches.items():
        keys = [each for each in problem.keys if each in old.entries]
        if key in found.pairs or key not in new.entries or problem.kind == "missing" or not keys:
            continue
        misfit = problem.kind != "ambiguous" and len(keys) == 1
        if misfit and old.entries[keys[0]].info.shape != new.entries[key].info.shape:
            found.pairs[key] = _stored(old, keys[0])
        else:
            found.undecided[key], found.candidates[key] = problem.message, keys
    _list_the_rest(old, new, found)
    found.ignored |= {k: why for k, why in mapped.report.kept.items() if k in found.added}
    _doubt_optimizer_state(old, new, found)


def _list_the_rest(old: DiffSide, new: DiffSide, found: Counterparts) -> None:
    taken, doubted = Counter[str](), found.doubted_sources()
    for pair in found.pairs.values():
        taken.update(dict.fromkeys(pair.sources, pair.info.size))
    for key, entry in old.entries.items():
        # A fused tensor of which only a part was compared has not been accounted for.
        if key not in doubted and (key not in taken or taken[key] < entry.info.size):
            found.removed.append(key)
    found.added = [k for k in new.entries if k not in found.pairs and k not in found.undecided]
    repeats = [k for k in found.removed if any(o in taken for o in old.entries[k].tied_to)]
    found.ignored |= dict.fromkeys(repeats, "tied to a tensor that was compared")
    for side, keys in ((old, found.removed), (new, found.added)):
        own = [key for key in keys if side.entries[key].is_bookkeeping]
        found.ignored |= dict.fromkeys(own, _ONE_SIDED)


def _doubt_optimizer_state(old: DiffSide, new: DiffSide, found: Counterparts) -> None:
    """Call optimizer state that is left on both sides undecided, unless its weights are known."""

    def state(side: DiffSide, keys: list[str]) -> list[TensorEntry]:
        entries = (side.entries[key] for key in keys if key not in found.ignored)
        return [entry for entry in entries if entry.role == "optimizer"]

    removed, added = state(old, found.removed), state(new, found.added)
    if all(entry.slot_of for entry in removed + added):
        return
    for ours, theirs in grouped_sides((removed, added), lambda entry: entry.info.size).values():
        if len(ours) == len(theirs):  # Otherwise some state really was added or removed.
            keys = [entry.key for entry in ours]
            for entry in theirs:
                found.undecided[entry.key], found.candidates[entry.key] = _UNPLACED, keys
    doubted = found.doubted_sources()
    found.added = [key for key in found.added if key not in found.undecided]
    found.removed = [key for key in found.removed if key not in doubted]


def _is_copy(mapped: Mapped, key: str) -> bool:
    return isinstance(mapped.reader.values.get(key), Stored)


def _pair_backwards(old: DiffSide, new: DiffSide, found: Counterparts) -> None:
    """Add the pairs that only a mapping from the new side to the old can settle."""
    mapped = _mapped(new, old, None)
    used = found.paired_sources()
    for key, match in mapped.report.matches.items():
        if key in old.entries and key not in used and _is_copy(mapped, key):
            found.pairs.setdefault(match.sources[0], _stored(old, key))


def _mapped(old: DiffSide, new: DiffSide, rules: Rules | None) -> Mapped:
    """Map the old side onto the new, whatever their dtypes."""
    from tensorkeep.saver.mapping import plan_mapping

    mapped = plan_mapping(old.reader, new.reader, rules=rules)
    recast = {
        key: replace(old.entries[problem.keys[0]].info, shape=new.entries[key].info.shape)
        for key, problem in mapped.mismatches.items()
        if problem.kind == "dtype" and key in new.entries and problem.keys[0] in old.entries
    }
    if not recast:
        return mapped
    index = replace(new.reader.index, tensors={**new.reader.tensors, **recast})
    values = {key: Stored(info, key) for key, info in index.tensors.items()}
    template = ComputedReader(index, values, {"source": new.reader})
    return plan_mapping(old.reader, template, rules=rules)
