"""Open a checkpoint, to list its tensors and read them on request."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

from tensorkeep.dtypes import Array
from tensorkeep.errors import (
    CheckpointError,
    CheckpointWarning,
    FailedPreconditionError,
    InvalidArgumentError,
    NoObjectGraphError,
)
from tensorkeep.executor import Executor
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping import KeyMapping, ObjectGraph
from tensorkeep.graph_mapping.names import describe_ambiguity, variable_names
from tensorkeep.regions import Region, bounding_box
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.tensors import GRAPH_KEY, TensorInfo


class OpenCheckpoint:
    """What `tensorkeep.open` returns. Values are read when asked for, from any thread."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._closed = False

    @property
    def format(self) -> str:
        return self._reader.format

    @property
    def path(self) -> str:
        """The checkpoint that the path resolved to."""
        return self._reader.path

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return MappingProxyType(self._reader.tensors)

    @cached_property
    def graph(self) -> ObjectGraph | None:
        """The object graph, or None if the checkpoint is not object-based."""
        return read_graph(self._open_reader())

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        """What was saved as `metadata`, and under "quantization" any quantized tensor's scales."""
        return self._reader.index.shown_metadata()

    def nbytes(self, key: str) -> int:
        """Return a tensor's size in bytes, which for strings includes their stored lengths."""
        self._reader.info(key)
        return self._reader.nbytes(key)

    def read(self, key: str, region: object = None) -> Array:
        """Return a tensor, or `tensor[region]`, as a new array whose checksums have passed.

        `region` is a `Region` or a basic NumPy index. Strings and variants are arrays of bytes.
        """
        reader = self._open_reader()
        shape = reader.info(key).shape
        if region is None or isinstance(region, Region):
            return reader.fill([reader.item(key, region)], Executor())[0]
        try:
            box, inner = bounding_box(region, shape)
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"{region!r} is not a region of {key!r}, which has shape {shape} ({error}). Give "
                "a tuple of slices."
            ).at(self.path, [key]) from error
        values: Array = self.read(key, box)[inner]
        return values if values.flags.c_contiguous else values.copy()

    def close(self) -> None:
        self._closed = True
        self._reader.close()

    def _open_reader(self) -> Reader:
        if self._closed:
            raise FailedPreconditionError(f"{self.path} was closed. Open it again.", path=self.path)
        return self._reader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.path!r} of {len(self.tensors)} tensors>"

    def _repr_html_(self) -> str:
        """Return a table of the first few tensors, for a notebook."""
        from tensorkeep.saver.analysis.page.notebook import short_table

        names: dict[str, str] = {}
        with suppress(CheckpointError):  # The index is worth seeing without the graph.
            names = variable_names(self.graph) if self.graph else {}
        return short_table(self._reader, names)


def open(path: PathLike, *, storage_options: StorageOptions = None) -> OpenCheckpoint:
    """Open the checkpoint that `path` means, in any format, reading only its index.

    For a URL, `storage_options` are the arguments of its fsspec file system.
    """
    return OpenCheckpoint(open_reader(path, storage_options))


def read_key_mapping(path: PathLike, storage_options: StorageOptions) -> tuple[str, KeyMapping]:
    """Return the checkpoint that `path` means, and its mapping."""
    with open(path, storage_options=storage_options) as checkpoint:
        graph, where = checkpoint.graph, checkpoint.path
    if graph is None:
        raise NoObjectGraphError(
            f"{where} has no object graph, so it is name-based: its keys are already the names. "
            "Use them as they are.",
            path=where,
            keys=[GRAPH_KEY],
        )
    return where, KeyMapping.of(graph)


def object_graph_key_mapping(
    path: PathLike, *, storage_options: StorageOptions = None
) -> KeyMapping:
    """Return {variable name: checkpoint key} for an object-based checkpoint, as TensorFlow does.

    Where several keys carry one name the last wins. TensorFlow says nothing of that; this warns,
    and lists them in the result's `ambiguous`.
    """
    where, mapping = read_key_mapping(path, storage_options)
    if mapping.ambiguous:
        warnings.warn(
            f"{where!r}: these names are ambiguous, and the mapping has only the last key of each:"
            f"{describe_ambiguity(mapping.ambiguous)}Use their keys, listed in `.ambiguous`.",
            CheckpointWarning,
            stacklevel=2,
        )
    return mapping
