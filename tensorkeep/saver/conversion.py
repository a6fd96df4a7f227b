"""Convert a checkpoint to another format, other keys, other shapes or all of these."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError, RuleError
from tensorkeep.executor import Executor, Progress
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.finding import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping import rekeying
from tensorkeep.graph_mapping.rule_file import parse_rules
from tensorkeep.graph_mapping.rules import Rule, apply_rules
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.template import fill_template
from tensorkeep.graph_mapping.values import Computed, Side, Stored, Value, is_local, stored_in
from tensorkeep.saver.derived import DerivedReader
from tensorkeep.saver.opened import read_graph
from tensorkeep.saver.transfer import Target, announce, copy, write_options
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import quoted

Rules = PathLike | Rule | Iterable[Rule]

_MAX_RULES_BYTES = 64 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvertReport:
    """What was written, or in a dry run would be. `source` is what the source path resolved to."""

    source: str
    target: str
    format: str
    tensor_count: int
    nbytes: int
    tensors: Mapping[str, TensorInfo]
    #: For each key, how its value is made, in words.
    plan: Mapping[str, str]
    #: The source's keys from which nothing was taken.
    unused: tuple[str, ...]
    #: The keys that kept the template's value, each with the reason.
    kept: Mapping[str, str]


def load_rules(path: PathLike) -> list[Rule]:
    """Read a TOML rules file."""
    storage, text = storage_for(path)
    try:
        data = storage.read(text, _MAX_RULES_BYTES + 1)
    except FileNotFoundError as error:
        raise RuleError(
            f"{text}: there is no such rules file. Check the path.", path=text
        ) from error
    if len(data) > _MAX_RULES_BYTES:
        raise RuleError(
            f"{text}: this is over 64 MiB, so no rules file. Check the path.", path=text
        )
    return parse_rules(data, text)


def convert(
    source: PathLike,
    target: PathLike,
    *,
    format: str | None = None,
    keys: Literal["names", "objects"] | None = None,
    like: PathLike | None = None,
    rules: Rules | None = None,
    partial: bool = False,
    ambiguous: Literal["refuse", "paths"] = "refuse",
    save_counter: bool = False,
    overwrite: bool = False,
    compression: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
    target_storage_options: StorageOptions = None,
) -> ConvertReport:
    """Copy a checkpoint, checking it on the way. A failure changes nothing.

    `rules` (a TOML file, or `Rule`s) apply first. Then `keys="names"` keys tensors by variable name
    and drops the graph, refusing names that several carry unless `ambiguous="paths"`; or
    `keys="objects"` builds a graph from the names, with a `save_counter` if asked; or `like` gives
    the result a template's keys and graph. With `partial`, a key with no source keeps its value.

    `progress` is called with the bytes done and the bytes in all. `storage_options` serve every
    URL, except that `target_storage_options`, if given, serve the target's.
    """
    _check_choice("keys", keys, (None, "names", "objects"))
    _check_choice("ambiguous", ambiguous, ("refuse", "paths"))
    if like is not None and (keys or save_counter):
        raise InvalidArgumentError(
            "A template decides the keys: leave out --keys and --save-counter."
        )
    if partial and like is None:
        raise InvalidArgumentError("--partial is about a template: add --like, or leave it out.")
    chosen = _rules_of(rules)
    options = write_options(overwrite, compression, max_shard_size)
    if target_storage_options is None:
        target_storage_options = storage_options
    destination = Target.at(target, format, options, target_storage_options)
    with ExitStack() as stack:
        opened = stack.enter_context(closing(open_reader(source, storage_options)))
        readers: dict[Side, Reader] = {"source": opened}
        values: dict[str, Value] = {key: Stored(info, key) for key, info in opened.tensors.items()}
        reader, kept = opened, {}
        if chosen or keys or save_counter or like is not None:
            table = _table_of(opened)
            apply_rules(table, chosen, opened.path)
            if like is not None:
                readers["template"] = stack.enter_context(
                    closing(open_reader(like, storage_options))
                )
                filled = _table_of(readers["template"])
                kept = fill_template(table, filled, partial=partial, where=opened.path)
                table = filled
            elif keys == "names":
                rekeying.to_names(table, paths_if_ambiguous=ambiguous == "paths", where=opened.path)
            elif keys == "objects":
                rekeying.to_objects(table)
            if save_counter:
                rekeying.add_save_counter(table, opened.path)
            index, values = _result(table, readers)
            reader = DerivedReader(index, values, readers)
        if dry_run:
            destination.check(reader.index)
        else:
            written = copy(reader, destination, Executor(progress=progress))
            announce(destination)
            destination = replace(destination, path=written)
    return _report(opened, reader, destination, values, kept)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{name} is {value!r}, and must be one of {quoted(choices)}.")


def _rules_of(rules: Rules | None) -> list[Rule]:
    if isinstance(rules, str | bytes | os.PathLike):
        return load_rules(rules)
    found = [] if rules is None else list(rules) if isinstance(rules, Iterable) else [rules]
    if strangers := [each for each in found if not isinstance(each, Rule)]:
        raise InvalidTypeError(
            f"rules must be a path or a list of rules, not {strangers[0]!r:.60}."
        )
    return found


def _other_leaves(index: Index) -> dict[str, tree.Skeleton]:
    return {k: leaf for skeleton in index.tree for k, leaf in tree.other_leaves(skeleton).items()}


def _table_of(reader: Reader) -> Table:
    return Table(reader.tensors, read_graph(reader), _other_leaves(reader.index))


def _result(table: Table, readers: Mapping[Side, Reader]) -> tuple[Index, dict[str, Value]]:
    """Return the index of what `table` has become, and how each tensor is made."""
    side: Side = "template" if "template" in readers else "source"
    layout = readers[side].index
    values: dict[str, Value] = {}
    if table.root is not None:
        info = TensorInfo(dtypes.STRING, ())
        values[GRAPH_KEY] = Stored(info, GRAPH_KEY, side)
        if table.rewired:
            graph = np.array(table.rewire().to_bytes(), object)
            values[GRAPH_KEY] = Computed(info, (), lambda: graph, "a new object graph")
    values |= {item.key: item.value for item in table.items if item.value is not None}
    others = {item.key: item.leaf for item in table.items if item.value is None}

    # A tree keeps its form while its keys stay. Otherwise its leaves go into one flat dict.
    same_keys = (
        values.keys() <= layout.tensors.keys() and others.keys() <= _other_leaves(layout).keys()
    )
    same_keys &= all(v.info.itemsize or v.info == layout.tensors.get(k) for k, v in values.items())
    skeleton = tree.edited(layout.tree[0], values, others) if layout.tree and same_keys else ()
    if others and not skeleton:
        skeleton = (tree.flat_dict(values, others),)
    origin = layout.origin
    if side == "source":
        moves = {stored_in(v)[0].key: key for key, v in values.items() if is_local(v)}
        origin = origin.rekeyed(moves)
        if any(moves.get(key) != key for key in layout.tensors) or len(moves) < len(values):
            origin = replace(origin, attributes={})  # They would describe keys that are gone.
    tensors = {key: value.info for key, value in values.items()}
    return Index(tensors, skeleton, readers["source"].index.metadata, origin), values


def _report(
    source: Reader,
    result: Reader,
    target: Target,
    values: Mapping[str, Value],
    kept: Mapping[str, str],
) -> ConvertReport:
    used = {s.key for value in values.values() for s in stored_in(value) if s.side == "source"}
    before, after = _other_leaves(source.index), _other_leaves(result.index)
    lost_leaves = [key for key in before if key not in after] if len(after) < len(before) else []
    return ConvertReport(
        source=source.path,
        target=target.path,
        format=target.format.name_for(result.index),
        tensor_count=len(values),
        nbytes=sum(map(result.nbytes, values)),
        tensors=dict(result.tensors),
        plan={key: str(value) for key, value in values.items()},
        unused=(*(k for k in source.tensors if k not in used and k != GRAPH_KEY), *lost_leaves),
        kept=kept,
    )
