"""Convert a checkpoint to another format, other keys, other shapes or all of these."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Literal

from tensorkeep import validate
from tensorkeep.collector import without_collections
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError, RuleError
from tensorkeep.executor import Executor, Progress
from tensorkeep.formats import Format, Index, Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.reader import damage
from tensorkeep.formats.registry import default_format
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.rules import rekeying
from tensorkeep.graph_mapping.rules.apply import apply_rules
from tensorkeep.graph_mapping.rules.operations import Rule
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.values import Stored, Value, stored_in
from tensorkeep.saver.analysis.verify import damaged_keys
from tensorkeep.saver.engine.computed import ComputedReader, read_graph, reader_of, table_of
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import ONE_WRITER, Target, write
from tensorkeep.saver.load_rules import Rules, rules_of
from tensorkeep.saver.mapping import Mapped, MapReport, plan_mapping
from tensorkeep.saver.model_folder import plan_model_folder
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import quoted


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
    #: What must agree between the two models although no tensor holds it, and state that was lost.
    warnings: tuple[str, ...] = ()
    #: The source's damaged keys that `skip_damaged` left out, each with its problem.
    skipped: Mapping[str, str] = field(default_factory=dict)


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
    skip_damaged: bool = False,
    progress: Progress | None = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
    target_storage_options: StorageOptions = None,
    scheduler: str | None = None,
) -> ConvertReport:
    """Copy a checkpoint, checking it on the way. A failure changes nothing.

    `rules` (a TOML file, or `Rule`s) apply first. Then `keys="names"` keys tensors by variable name
    and drops the graph, refusing names that several carry unless `ambiguous="paths"`; or
    `keys="objects"` builds a graph from the names, with a `save_counter` if asked; or `like` gives
    the result a template's keys and graph, inferring the mapping. With `partial`, a key with no
    certain source keeps its value. `skip_damaged` leaves out the tensors that fail their checks.

    `progress` is called with the bytes done and the bytes in all. `storage_options` serve every
    URL, except that `target_storage_options`, if given, serve the target's. With the address of a
    Dask `scheduler`, its workers read the source and write the target, which must be native.
    """
    validate.choice("keys", keys, (None, "names", "objects"))
    validate.choice("ambiguous", ambiguous, ("refuse", "paths"))
    if like is not None and (keys or save_counter):
        raise InvalidArgumentError(
            "A template decides the keys: leave out --keys and --save-counter."
        )
    if partial and like is None:
        raise InvalidArgumentError("--partial is about a template: add --like, or leave it out.")
    chosen = rules_of(rules, storage_options)
    if target_storage_options is None:
        target_storage_options = storage_options
    destination = Target.at(
        target, format, target_storage_options, overwrite, compression, max_shard_size
    )
    with ExitStack() as stack:
        with without_collections():
            inputs = [
                stack.enter_context(closing(open_reader(path, storage_options, allow_missing=lax)))
                for path, lax in ((source, skip_damaged), (like, False))
                if path is not None
            ]
            opened = inputs[0]
            lost = {key: error.problem for error in opened.lost_shards for key in error.keys}
            skipped = damaged_keys(opened, Executor(progress=progress)) if skip_damaged else {}
            derive = functools.partial(
                _derived,
                destination.format,
                skipped,
                chosen,
                keys,
                ambiguous,
                save_counter,
                partial,
            )
            reader, (whole, mapped) = derive(*inputs)
        mapping = mapped.report if mapped else None
        if mapping is not None and mapping.open and not mapping.matches.keys() & reader.tensors:
            message = (
                f"No tensor of the template {mapping.template!r} has a source in {opened.path!r}, "
                "so the result has only the template's own values. See `tensorkeep map`."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        group = ONE_WRITER
        if scheduler is not None:
            from tensorkeep.saver.distributed.workers import WorkerGroup

            _require_default_format(destination)
            group = WorkerGroup(scheduler, inputs, derive)
        if destination.format is not default_format():  # Workers must be able to pickle that.
            destination = _with_model(destination, inputs[-1], whole, reader, mapped)
        if dry_run:
            destination.check(reader.index)
        else:
            strategy = Strategy(per_tensor=skip_damaged, progress=progress)
            destination = replace(destination, path=write(reader, destination, strategy, group))
    return replace(_report(whole, reader, destination, mapping), skipped=lost | skipped)


def _derived(
    format: Format,
    skipped: Mapping[str, str],
    rules: Sequence[Rule],
    keys: str | None,
    ambiguous: str,
    save_counter: bool,
    partial: bool,
    opened: Reader,
    template: Reader | None = None,
) -> tuple[Reader, tuple[Reader, Mapped | None]]:
    """Return a reader of the result, with that of the source's whole tensors and any mapping."""
    whole = _without(opened, skipped) if skipped else opened
    if template is not None:
        plan = plan_model_folder if format.is_model_folder else plan_mapping
        mapped = plan(whole, template, rules=rules)
        mapped.refuse(partial=partial)
        return mapped.reader, (whole, mapped)
    if not (rules or keys or save_counter):
        return whole, (whole, None)
    table = table_of(whole)
    apply_rules(table, rules, opened.path)
    if table.fills:
        raise RuleError(f"{opened.path}: a fill rule is about a template's key. Add --like.")
    if keys == "names":
        rekeying.to_names(table, paths_if_ambiguous=ambiguous == "paths", where=opened.path)
    elif keys == "objects":
        rekeying.to_objects(table)
    if save_counter:
        rekeying.add_save_counter(table, opened.path)
    return reader_of(table, {"source": whole}, keep_tree=format.needs_tree), (whole, None)


def _with_model(
    target: Target, model: Reader, source: Reader, result: Reader, mapped: Mapped | None
) -> Target:
    """Plan the target, telling its format where the model's other files are, and what was lost."""
    values = result.values.values() if isinstance(result, ComputedReader) else ()
    adapters = (x.reader.location for each in values for x in stored_in(each) if x.reader)
    spare = mapped.left_out if mapped else {}
    index = Index({key: value.info for key, value in spare.items()})
    options = replace(
        target.options,
        model=model.location,
        adapter=next(adapters, None),
        left_out=ComputedReader(index, spare, {"source": source}),
    )
    return replace(target, options=options).planned(result)


def _require_default_format(target: Target) -> None:
    if target.format is not default_format():
        raise InvalidArgumentError(
            f"workers convert to the native format only, and this would be {target.format.name}. "
            "Choose another ending, or leave the scheduler out."
        ).at(target.path)


def _without(reader: Reader, damaged: Mapping[str, str]) -> Reader:
    """Leave out the damaged tensors, and cut them out of the graph if that is whole."""
    graph = None if GRAPH_KEY in damaged else read_graph(reader)
    table = Table.of(reader.tensors, graph, reader.index.other_leaves(), reader.index.origin)
    table.remove([item for item in table.items if item.key in damaged])
    if graph is not None:
        table.rewire()  # This also cuts out the variables that have no tensor.
    if not any(item.value for item in table.items):
        raise damage(
            reader.path, "every tensor is damaged, so there is nothing to salvage", damaged
        )
    return reader_of(table, {"source": reader})


def _report(
    source: Reader, result: Reader, target: Target, mapping: MapReport | None
) -> ConvertReport:
    values: Mapping[str, Value] = {key: Stored(info, key) for key, info in source.tensors.items()}
    if isinstance(result, ComputedReader) and result is not source:
        values = result.values
    used = {s.key for value in values.values() for s in stored_in(value) if s.side == "source"}
    before, after = source.index.other_leaves(), result.index.other_leaves()
    lost_leaves = [key for key in before if key not in after] if len(after) < len(before) else []
    unused = (*(k for k in source.tensors if k not in used and k != GRAPH_KEY), *lost_leaves)
    values = {key: value for key, value in values.items() if key not in target.options.omitted}
    notes = mapping.warnings if mapping else ()
    if quantized := result.index.origin.quantized:
        notes += (
            f"{quoted(quantized)} stay quantized, so other programs will not find the weights "
            "there. To dequantize them, add --dtype float32.",
        )
    return ConvertReport(
        source=source.path,
        target=target.path,
        format=target.format.name_for(result.index),
        tensor_count=len(values),
        nbytes=sum(map(result.nbytes, values)),
        tensors={key: result.tensors[key] for key in values},
        plan={key: str(value) for key, value in values.items()},
        unused=mapping.unused if mapping else unused,
        kept={**mapping.kept, **mapping.open} if mapping else {},
        warnings=notes,
    )
