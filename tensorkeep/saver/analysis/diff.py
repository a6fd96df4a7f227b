"""Compare two checkpoints: first decide which tensors are counterparts, then stream each pair."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep import validate
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.executor import Executor, Progress
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.values import Computed, Stored
from tensorkeep.regions import Region
from tensorkeep.saver.analysis.counterparts import Counterparts, DiffSide, find_counterparts
from tensorkeep.saver.analysis.describe import Role, TensorEntry
from tensorkeep.saver.analysis.diff_stats import Change, DiffStats
from tensorkeep.saver.analysis.inspect import as_json, plain_values
from tensorkeep.saver.analysis.selection import Patterns, Selection
from tensorkeep.saver.engine.computed import ComputedReader
from tensorkeep.saver.engine.moves import move_task, plan_moves
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import natural_order

if TYPE_CHECKING:
    from tensorkeep.saver.load_rules import Rules


@dataclass(frozen=True, slots=True, kw_only=True)
class DiffReport:
    """How checkpoint `b` differs from `a`. Keys are b's, except in `removed`."""

    a: str
    b: str
    added: Mapping[str, TensorInfo]
    removed: Mapping[str, TensorInfo]
    #: Counterparts of another shape or dtype, as they are in a and in b.
    reshaped: Mapping[str, tuple[TensorInfo, TensorInfo]]
    #: Largest change first, each with `count`, `size`, `max_abs` and `mean_abs`.
    changed: Mapping[str, Change]
    unchanged: tuple[str, ...]
    #: The tensors whose counterpart is in doubt, and why. They were not compared.
    undecided: Mapping[str, str]
    #: The leaves that are not tensors and differ, in a and in b. None stands for absence.
    values: Mapping[str, tuple[Any, Any]]
    #: For the tensors that a has under other keys, those keys.
    matched: Mapping[str, tuple[str, ...]]
    #: The keys of either that do not count, and why.
    ignored: Mapping[str, str]

    @property
    def equal(self) -> bool:
        found = (self.added, self.removed, self.reshaped, self.changed, self.undecided, self.values)
        return not any(found)

    def to_json(self) -> dict[str, Any]:
        """Return what `tensorkeep diff --json` prints."""

        def kind(info: TensorInfo) -> dict[str, Any]:
            return {"dtype": info.tf_dtype or info.dtype, "shape": list(info.shape)}

        return {
            "a": self.a,
            "b": self.b,
            "equal": self.equal,
            "added": {key: kind(info) for key, info in self.added.items()},
            "removed": {key: kind(info) for key, info in self.removed.items()},
            "reshaped": {k: {"a": kind(a), "b": kind(b)} for k, (a, b) in self.reshaped.items()},
            "changed": {key: as_json(asdict(change)) for key, change in self.changed.items()},
            "unchanged": list(self.unchanged),
            "undecided": dict(self.undecided),
            "values": {k: as_json({"a": a, "b": b}) for k, (a, b) in self.values.items()},
            "matched": as_json(self.matched),
            "ignored": dict(self.ignored),
        }


def diff(
    a: PathLike,
    b: PathLike,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    ignore_dtype: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    role: Role | Iterable[Role] | None = None,
    match: Literal["auto", "keys", "mapper"] = "auto",
    rules: Rules | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> DiffReport:
    """Compare two checkpoints of any formats, in bounded memory.

    Elements are equal if |a - b| <= atol + rtol * |b|, or if both are NaN. Tensors are paired by
    key where the two share most of their keys, and otherwise as `infer_mapping` would, after any
    `rules` have been applied to `a`. `match` forces either way. The filters are those of `inspect`.
    """
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
            raise InvalidArgumentError(f"{name} is {tolerance!r}, and must be 0 or more.")
    validate.choice("match", match, ("auto", "keys", "mapper"))
    if match == "keys" and rules is not None:
        raise InvalidArgumentError("Rules are for the mapper: leave out --match keys.")
    if rules is not None:
        from tensorkeep.saver.load_rules import rules_of

        rules = rules_of(rules, storage_options)
    selection = Selection(include, exclude, role)
    with (
        closing(open_reader(a, storage_options)) as first,
        closing(open_reader(b, storage_options)) as second,
    ):
        old, new = DiffSide.of(first), DiffSide.of(second)
        values = _other_values(first, second, rtol, atol)
        everything = [*old.entries.values(), *new.entries.values()]
        everything += map(_leaf, plain_values(first.index) | plain_values(second.index))
        selection.check(everything, f"{first.path} and {second.path}")
        found = find_counterparts(old, new, match, rules)
        pairs = {
            key: pair
            for key, pair in found.pairs.items()
            if selection.takes(new.entries[key], *(old.entries[each] for each in pair.sources))
        }
        # Stored numbers can be compared only if the same scales apply to both.
        unlike = {
            key: "it is quantized differently, or on one side only. Convert with --dtype float32"
            for key, pair in pairs.items()
            if pair.reader.index.origin.quantized.get(pair.key)
            != second.index.origin.quantized.get(key)
        }
        pairs = {key: pair for key, pair in pairs.items() if key not in unlike}
        infos = {key: (pair.info, second.tensors[key]) for key, pair in pairs.items()}
        comparable = [key for key in pairs if _comparable(*infos[key])]
        changed = _changes(found, second, comparable, rtol, atol, Executor(progress=progress))
    excused = set(comparable) if ignore_dtype else ()
    reshaped = {k: (x, y) for k, (x, y) in infos.items() if x != y and k not in excused}
    return DiffReport(
        a=first.path,
        b=second.path,
        added={k: second.tensors[k] for k in found.added if selection.takes(new.entries[k])},
        removed={k: first.tensors[k] for k in found.removed if selection.takes(old.entries[k])},
        reshaped=reshaped,
        changed=changed,
        unchanged=tuple(key for key in comparable if key not in changed and key not in reshaped),
        undecided=_undecided(found, old, new, selection) | unlike,
        values={key: both for key, both in values.items() if selection.takes(_leaf(key))},
        matched={key: pair.sources for key, pair in pairs.items() if pair.sources != (key,)},
        ignored=found.ignored,
    )


def _undecided(
    found: Counterparts, old: DiffSide, new: DiffSide, selection: Selection
) -> dict[str, str]:
    """Return the undecided keys that the filters choose, by their own entry or a candidate's."""
    takes_old = cache(lambda key: selection.takes(old.entries[key]))
    paired = found.paired_sources()
    rivals = grouped((frozenset(found.candidates[key]), key) for key in found.undecided)
    chosen = set[str]()
    for candidates, keys in rivals.items():
        wanted = [old.entries[each] for each in candidates if takes_old(each)]
        taken = [key for key in keys if selection.takes(new.entries[key], *wanted[:1])]
        # Excluded keys excuse only as much of A as they hold. The rest is gone, whichever it is.
        unpaired = sum(entry.info.size for entry in wanted if entry.key not in paired)
        has_surplus = unpaired > sum(new.entries[key].info.size for key in keys)
        chosen.update(keys if has_surplus and not taken else taken)
    return {key: why for key, why in found.undecided.items() if key in chosen}


def _leaf(key: str) -> TensorEntry:
    return TensorEntry(key=key, path=key, info=TensorInfo("string", ()))


def _comparable(a: TensorInfo, b: TensorInfo) -> bool:
    return a.shape == b.shape and (a.itemsize is None) == (b.itemsize is None)


def _changes(
    found: Counterparts, second: Reader, keys: list[str], rtol: float, atol: float, run: Executor
) -> dict[str, Change]:
    stats = {key: DiffStats(second.tensors[key].size, rtol, atol) for key in keys}

    def compare(key: str, old: Array, new: Array) -> Array:
        stats[key].add(old, new)
        return new

    readers, values = {"new": second}, {}
    for key in keys:
        pair, info = found.pairs[key], second.tensors[key]
        readers[side := str(id(pair.reader))] = pair.reader
        inputs = Stored(pair.info, pair.key, side), Stored(info, key, "new")
        values[key] = Computed(info, inputs, partial(compare, key), "a comparison", True)
    both = ComputedReader(Index({key: second.tensors[key] for key in keys}), values, readers)

    def runs_of(key: str) -> list[list[Region]]:
        whole = Region.whole(second.tensors[key].shape)
        both.check_size(key, whole)
        widest = max(each.info.itemsize or 0 for each in values[key].inputs)
        return [whole.slabs(widest or None)]

    moves = plan_moves(both, keys, runs_of, in_order=False)
    run.run((move_task(both, move, lambda blocks: None) for move in moves), waiting=both.threads)
    changes = [(key, change) for key in keys if (change := stats[key].result())]
    return dict(sorted(changes, key=lambda each: (-(each[1].max_abs or 0), natural_order(each[0]))))


def _other_values(first: Reader, second: Reader, rtol: float, atol: float) -> dict[str, Any]:
    def same(x: Any, y: Any) -> bool:
        if type(x) is float and type(y) is float and math.isfinite(x - y):
            return abs(x - y) <= atol + rtol * abs(y)
        return bool(x == y or (x != x and y != y))

    old, new = plain_values(first.index), plain_values(second.index)
    return {k: (old.get(k), new.get(k)) for k in old | new if not same(old.get(k), new.get(k))}
