"""List a checkpoint's tensors with their sizes and roles and, on request, their statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal, get_args

from tensorkeep import tree, validate
from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Executor, Progress
from tensorkeep.formats import Index
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.records.kinds import is_atom, record_of
from tensorkeep.saver.analysis import describe, sizes
from tensorkeep.saver.analysis.describe import ROLES, Role, TensorEntry, TensorReport
from tensorkeep.saver.analysis.selection import Patterns, Selection
from tensorkeep.saver.analysis.verify import Damage, findings
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.skeletons import other_leaves
from tensorkeep.text import natural_order, tensors_and_size

if TYPE_CHECKING:
    from tensorkeep.saver.analysis.statistics import Statistics

Order = Literal["stored", "name", "size"]


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class InspectReport:
    """What `inspect` found. `path` is the checkpoint that the path resolved to.

    `tensors` has each key's `info`, `nbytes`, `name`, `path`, `role`, `tied_to` and `stats`.
    `stored_bytes` is the size of the files, and `size_notes` explain any gap from the total.
    """

    path: str
    format: str
    #: For each chosen key: `info`, `nbytes`, `name`, `path`, `role`, `slot_of`, `tied_to`, `stats`.
    tensors: Mapping[str, TensorReport]
    #: How many tensors the filters left out.
    left_out: int = 0
    #: The leaves of a tree that are not tensors, such as an epoch or a learning rate.
    values: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[Any, Any] = field(default_factory=dict)
    graph: ObjectGraph | None = None
    #: The damage that was met in the graph or, with `stats`, in the values.
    damage: tuple[Damage, ...] = ()
    #: The size of all the checkpoint's files, whatever the filters, or None if that is not known.
    stored_bytes: int | None = None
    #: Sentences on why that differs from the sum of the tensors' sizes.
    size_notes: tuple[str, ...] = ()

    def totals(self, role: Role | None = None) -> dict[str, int]:
        """Count the `tensors`, `elements` and `bytes` of one role, or of all.

        Bytes that several tensors share in the files count once.
        """
        found = [each for each in self.tensors.values() if role in (None, each.role)]
        return {
            "tensors": len(found),
            "elements": sum(each.info.size for each in found),
            "bytes": sum(each.own_bytes for each in found),
        }

    @property
    def parameters(self) -> int:
        """The number of elements in the weights, a tied variable counting once."""
        return self.totals("weights")["elements"]

    @property
    def not_finite(self) -> list[str]:
        """The keys whose statistics show a NaN or an infinity."""
        return [k for k, t in self.tensors.items() if t.stats and (t.stats.nan or t.stats.inf)]

    def to_json(self) -> dict[str, Any]:
        """Return what `tensorkeep inspect --json` prints."""
        return {
            "path": self.path,
            "format": self.format,
            "tensors": {key: tensor.to_json() for key, tensor in self.tensors.items()},
            "totals": self.totals(),
            "stored_bytes": self.stored_bytes,
            "size_notes": list(self.size_notes),
            "parameters": self.parameters,
            "roles": {role: self.totals(role) for role in ROLES},
            "values": as_json(self.values),
            "metadata": as_json(self.metadata),
            "damage": [each.to_json() for each in self.damage],
        }

    def to_html(self) -> str:
        """Return one self-contained page. It has histograms if the report does."""
        from tensorkeep.saver.analysis.page.inspection import inspection_page

        return inspection_page(self.to_json(), self.tensors, self.graph, self.left_out)

    def __repr__(self) -> str:
        amount = tensors_and_size(len(self.tensors), self.totals()["bytes"])
        return f"<InspectReport of {self.path!r}: {amount}, {self.parameters:,} parameters>"


def inspect(
    path: PathLike,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    role: Role | Iterable[Role] | None = None,
    sort: Order = "stored",
    stats: bool = False,
    histograms: bool = False,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> InspectReport:
    """Describe a checkpoint from its index and object graph.

    `include` and `exclude` are patterns for keys, scopes and variable names. `stats` also reads
    the chosen tensors, in bounded memory. `histograms` does the same, and adds a histogram to the
    statistics. Damage beyond the index does not raise, but is listed in the report.
    """
    selection = Selection(include, exclude, role)
    validate.choice("sort", sort, get_args(Order))
    with closing(open_reader(path, storage_options)) as reader:
        try:
            graph, errors = read_graph(reader), []
        except CorruptCheckpointError as error:
            graph, errors = None, [error]
        entries = list(describe.describe(reader.index, graph).values())
        selection.check(entries, reader.path)
        entries = [entry for entry in entries if selection.takes(entry)]
        keys = [entry.key for entry in entries]
        if sort != "stored":
            entries.sort(key=lambda entry: natural_order(entry.path))
        if sort == "size":
            entries.sort(key=lambda entry: -reader.nbytes(entry.key))
        measured: dict[str, Statistics] = {}
        if stats or histograms:
            from tensorkeep.saver.analysis.statistics import measure

            executor = Executor(progress=progress)
            measured, more = measure(reader, keys, executor, histograms=histograms)
            errors += more
        stored, shared = sizes.stored_bytes(reader), sizes.shared_bytes(reader, [*reader.tensors])
        notes = tuple(sizes.size_notes(reader, shared, stored))
        if len(keys) < len(reader.tensors):
            shared = sizes.shared_bytes(reader, keys)
        names = [each.name for each in fields(TensorEntry)]
        tensors = {
            entry.key: TensorReport(
                **{name: getattr(entry, name) for name in names},
                nbytes=reader.nbytes(entry.key),
                shared_bytes=shared.get(entry.key, 0),
                stats=measured.get(entry.key),
            )
            for entry in entries
        }
    return InspectReport(
        path=reader.path,
        format=reader.format,
        tensors=tensors,
        left_out=len(reader.tensors) - len(tensors),
        values=plain_values(reader.index),
        metadata=reader.index.shown_metadata(),
        graph=graph,
        damage=findings(errors),
        stored_bytes=stored,
        size_notes=notes,
    )


def plain_values(index: Index) -> dict[str, Any]:
    """Return the leaves of a checkpoint's tree that are neither tensors nor None."""
    leaves = (pair for skeleton in index.tree for pair in other_leaves(skeleton).items())
    return {key: tree.unflatten(leaf, {}) for key, leaf in leaves if leaf is not None}


def as_json(value: Any) -> Any:
    """Convert a value to strict JSON data. Bytes, complex numbers, NaN and infinity become text."""
    if isinstance(value, Mapping):
        return {str(as_json(key)): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, int) and value.bit_length() > 4096:  # Python will not print it in decimal.
        return hex(value)
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if (fields := record_of(value)) is not None:  # A path's text or a set's items stand for it.
        return as_json(fields.popitem()[1] if is_atom(value) else fields)
    return value
