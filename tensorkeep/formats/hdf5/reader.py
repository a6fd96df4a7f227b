"""Read HDF5. h5py finds the datasets and decodes the chunked ones; the rest are read in place.

h5py is given a file object and never a path, and no file stays open in it between reads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import h5py
import numpy as np

from tensorkeep import dtypes, regions
from tensorkeep.errors import CheckpointError
from tensorkeep.executor import Task, batches
from tensorkeep.formats import limits, seal
from tensorkeep.formats.hdf5 import layouts
from tensorkeep.formats.hdf5.survey import Dataset, Survey
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader, ReadItem, damage
from tensorkeep.formats.sources import PinnedFile, Source, as_file, blaming
from tensorkeep.formats.spans import Span, SpanReader
from tensorkeep.formats.zips import Archive, Member
from tensorkeep.regions import Region


@contextmanager
def _opened(stream: IO[bytes], path: str) -> Iterator[Any]:
    try:
        with h5py.File(stream, "r") as file:
            yield file
    except CheckpointError:
        raise
    except Exception as error:  # h5py gives HDF5's failures as many kinds of exception.
        cause = "cut short" if "truncated file" in str(error) else "damaged"
        raise damage(path, f"this HDF5 file is {cause} ({error!s:.200})") from error


class _Reader(SpanReader):
    flat = True

    def __init__(
        self, format: str, source: Source, index: Index, datasets: Mapping[str, Dataset]
    ) -> None:
        spans = {
            key: Span(source, each.offset, big_endian=each.big_endian)
            for key, each in datasets.items()
            if each.offset is not None
        }
        super().__init__(format, source.path, index, spans)
        self.checksummed = all(each.checksummed for each in datasets.values())
        self.other_members: Sequence[Member] = ()
        self._source = source
        self._datasets = datasets

    def nbytes(self, key: str) -> int:
        nbytes = self.tensors[key].nbytes
        return self._datasets[key].stored_bytes if nbytes is None else nbytes

    def check_size(self, key: str, region: Region) -> None:
        super().check_size(key, region)
        dataset = self._datasets[key]
        needed = max(region.size * max(dataset.element_bytes, 1), dataset.chunk_bytes)
        if not limits.can_expand(min(dataset.stored_bytes, self._source.size), needed):
            problem = f"{dataset.stored_bytes:,} stored bytes cannot be the {needed:,} declared"
            raise damage(self.path, problem, [key])

    def check_tasks(self) -> Iterable[Task]:
        for member in self.other_members:
            yield Task.of(partial(member.read_into, 0, memoryview(bytearray())))

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        wanted = (item for item in items if item.out.size)
        for group, nbytes in batches(wanted, lambda item: item.out.nbytes, regions.BLOCK_BYTES):
            yield Task.of(partial(self._decode, group), nbytes, nbytes)

    def _decode(self, items: Sequence[ReadItem]) -> None:
        for item in items:
            with blaming(item.key), _opened(as_file(self._source), self.path) as file:
                box = tuple(map(slice, item.region.start, item.region.stop))
                values = np.asarray(file[item.key][box] if box else file[item.key][...])
                if item.out.dtype == object:
                    values = dtypes.as_strings(values)
                elif values.dtype.kind == "V":
                    values = values.view(item.out.dtype)
                elif not values.dtype.isnative:
                    values = dtypes.swapped(values).view(item.out.dtype)
                item.out[...] = values


def open_file(file: PinnedFile) -> Reader:
    return _open(file, as_file(file), None)[0]


def open_archive(file: PinnedFile) -> Reader:
    """Open a `.keras` file. Its weights pass the archive's checksum before any is returned."""
    members = Archive(file).members
    weights = members["model.weights.h5"]
    stream = as_file(file, weights.start, weights.size) if weights.is_stored else as_file(weights)
    reader, inner = _open(weights, stream, "keras-zip")
    config = members["config.json"].read() if "config.json" in members else b""
    origin = replace(
        reader.index.origin,
        format="keras-zip",
        framework="keras",
        config=config.decode(errors="replace"),
    )
    reader.index, reader.checksummed = replace(reader.index, origin=origin), True
    inner.other_members = list(members.values())
    return reader


def _open(source: Source, stream: IO[bytes], format: str | None) -> tuple[Reader, _Reader]:
    with _opened(stream, source.path) as file:
        survey = Survey(file, source.path)
    origin = replace(layouts.origin_of(survey.datasets, survey.attributes), ties=survey.ties())
    if lost := [key for key in origin.order if key not in survey.datasets]:
        raise damage(source.path, "it lists weights that it does not hold", lost)
    keys = dict.fromkeys([*origin.order, *survey.datasets])
    index = Index({key: survey.datasets[key].info for key in keys}, origin=origin)
    reader = _Reader(format or str(origin.format), source, index, survey.datasets)
    sealed = seal.parse_seal(survey.seal, source.path)
    if sealed is None:
        return reader, reader
    saved = sealed.index.origin
    if origin.format == layouts.PLAIN:
        meaningful = origin.attributes if any(origin.attributes.values()) else {}
        origin = replace(saved, attributes=meaningful)
    else:
        origin = replace(origin, config=saved.config)
    return seal.SealedReader(reader, sealed, replace(sealed.index, origin=origin)), reader
