"""Read HDF5. A worker finds the datasets and decodes the chunked ones; the rest are read in place.

The HDF5 library never runs in this process, and no file stays open in it between reads.
"""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep import dtypes, keras_layout, regions
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointWarning, CorruptCheckpointError
from tensorkeep.executor import Task, batches
from tensorkeep.formats import Index
from tensorkeep.formats.hdf5 import process
from tensorkeep.formats.hdf5.datasets import Dataset, SizeLimit, parent_groups
from tensorkeep.formats.hdf5.frames import Message
from tensorkeep.formats.packing import from_span
from tensorkeep.formats.reader import Reader, ReadItem, damage, stream_parts, unread_bytes
from tensorkeep.formats.singlefile import seal
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile, blaming
from tensorkeep.formats.singlefile.spans import Span, SpanReader
from tensorkeep.formats.singlefile.zips import Archive, Member
from tensorkeep.keras_layout import KERAS_ZIP
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo, shared_info
from tensorkeep.text import quoted

#: Past this many blocks decoded for one slab, it is better to hold the chunks for the next.
_MAX_BLOCKS_PER_SLAB = 3
WEIGHTS, CONFIG = "model.weights.h5", "config.json"


class _Hdf5Reader(SpanReader):
    flat = True

    def __init__(
        self, format: str, source: ByteSource, index: Index, datasets: Mapping[str, Dataset]
    ) -> None:
        spans = {
            key: Span(source, each.offset, big_endian=each.big_endian)
            for key, each in datasets.items()
            if each.offset is not None
        }
        super().__init__(format, source.path, index, spans)
        self.other_members: Sequence[Member] = ()
        self._source = source
        self._datasets = datasets
        self._limit = SizeLimit(source.path, source.size)
        suspect = [key for key, each in datasets.items() if each.absent_bytes or each.bad_index]
        covered = isinstance(source, Member) or all(d.checksummed for d in datasets.values())
        self.checksummed = covered and not suspect
        # Reading one of these whole is an error, so its notice waits for a read of a region.
        self._oversized = {
            k for k in suspect if self._limit.size_problem(datasets[k], self._whole(k))
        }
        self.notices = self._notices_of([k for k in suspect if k not in self._oversized])

    def _whole(self, key: str) -> Region:
        return Region.whole(self.tensors[key].shape)

    def _notices_of(self, keys: Sequence[str]) -> list[str]:
        found = []
        if absent := [key for key in keys if self._datasets[key].absent_bytes]:
            found.append(
                f"{self.path!r} does not store some or all of the values of {quoted(absent, 50)}, "
                "so those read as the fill value, usually 0. Unless they were never written, "
                "chunks are missing from its index: copy it again from its source or a backup."
            )
        if wrong := [key for key in keys if self._datasets[key].bad_index]:
            found.append(
                f"{self.path!r} lists chunks of {quoted(wrong, 50)} whose place, size or filters "
                "do not fit, so their values may be wrong. Copy it again from its source or a "
                "backup."
            )
        return found

    def nbytes(self, key: str) -> int:
        nbytes = self.tensors[key].nbytes
        return self._datasets[key].stored_bytes if nbytes is None else nbytes

    def check_size(self, key: str, region: Region) -> None:
        super().check_size(key, region)
        self._limit.check(key, self._datasets[key], region)
        if key in self._oversized:
            for notice in self._notices_of([key]):
                warnings.warn(notice, CheckpointWarning, stacklevel=2)
            self._oversized.discard(key)

    def check_tasks(self) -> Iterable[Task]:
        return (Task.of(member.check) for member in self.other_members)

    def is_sequential(self, key: str) -> bool:
        return self.held_bytes(key) > 0

    def held_bytes(self, key: str) -> int:
        """Return the size of a row of chunks, if every slab in that row would decode much of it."""
        dataset, info = self._datasets[key], self.tensors[key]
        if not (dataset.chunks and info.itemsize and info.size):
            return 0
        slab = Region.whole(regions.slab_shape(info.shape, info.itemsize))
        if dataset.decoded_bytes(slab) <= _MAX_BLOCKS_PER_SLAB * regions.BLOCK_BYTES:
            return 0
        return min(dataset.chunks[0], info.shape[0]) * math.prod(info.shape[1:]) * info.itemsize

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        if not self.is_sequential(key) or len(regions) == 1:
            return super().stream(key, regions)
        whole = self._whole(key)
        boxes_in = partial(whole.tiles, self._datasets[key].box_shape(whole))
        return stream_parts(
            map(partial(self.item, key), regions), boxes_in, partial(self.read, key)
        )

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        wanted = (item for item in items if item.out.size)
        for group, nbytes in batches(wanted, lambda item: item.out.nbytes, regions.BLOCK_BYTES):
            yield Task.of(partial(self._decode, group), nbytes, nbytes)

    def _decode(self, items: Sequence[ReadItem]) -> None:
        """Fill `items` with values that the worker decodes, one box of chunks at a time."""
        boxes = [(item, box) for item in items for box in self._boxes(item)]
        text_bytes = Counter[str]()
        done = 0

        def deliver(message: Message, payload: memoryview) -> None:
            nonlocal done
            if message["box"] < done:
                return
            item, box = boxes[done]
            if item.out.dtype == object:  # Only now is their size known: many can share one text.
                text_bytes[item.key] += len(payload)
                self._limit.add(item.key, 0, text_bytes[item.key], text_bytes[item.key])
            info = TensorInfo(self.tensors[item.key].dtype, box.shape)
            if info.nbytes not in (None, len(payload)):
                raise damage(self.path, "its values are not of the size that it declares")
            box.view(item.out, item.region)[...] = from_span(payload, info)
            done += 1

        wanted = [
            (item.key, box.start, box.shape, self._datasets[item.key].decoded_bytes(box))
            for item, box in boxes
        ]
        try:
            process.ask(self._source, {"boxes": wanted}, deliver)
        except CorruptCheckpointError:
            with blaming(boxes[min(done, len(boxes) - 1)][0].key):
                raise

    def _boxes(self, item: ReadItem) -> Iterator[Region]:
        shape = self._datasets[item.key].box_shape(item.region)
        for box in self._whole(item.key).tiles(shape, item.region):
            yield box.intersect(item.region) or box


def open_file(file: PinnedFile) -> Reader:
    """Read the index of an HDF5 file."""
    return _open(file, None, "after the end of its HDF5 data")[0]


def open_archive(file: PinnedFile) -> Reader:
    """Open a `.keras` file. Its weights pass the archive's checksum before they are parsed."""
    archive = Archive.open(file)
    members = archive.members
    members[WEIGHTS].check()
    reader, inner = _open(members[WEIGHTS], KERAS_ZIP, f"at the end of its member {WEIGHTS!r}")
    config = members[CONFIG].read() if CONFIG in members else b""
    origin = replace(
        reader.index.origin,
        format=KERAS_ZIP,
        framework="keras",
        config=config.decode(errors="replace"),
    )
    reader.index = replace(reader.index, origin=origin)
    reader.notices = [*archive.notices(), *reader.notices]
    inner.other_members = list(members.values())
    return reader


def weights_index(archive: Archive) -> Index:
    """Return the index of a `.keras` file that has been opened before, without checking it all."""
    archive.members[WEIGHTS].waive_checksum()
    return _open(archive.members[WEIGHTS], KERAS_ZIP, "")[0].index


def _open(source: ByteSource, format: str | None, trailing: str) -> tuple[Reader, _Hdf5Reader]:
    """Return the reader for the user, and the one inside it, which differ if there is a seal.

    `trailing` says, in a notice, where any bytes after the HDF5 data lie.
    """
    scanned: Message = {}
    process.ask(source, {}, lambda message, _: scanned.update(message))
    sealed = seal.parse_seal(scanned["seal"], source.path)
    datasets = {key: Dataset(**fields) for key, fields in scanned["datasets"].items()}
    ties = tuple(map(tuple, scanned["ties"]))
    origin = replace(keras_layout.origin_of(datasets, scanned["attributes"]), ties=ties)
    if lost := [key for key in origin.order if key not in datasets]:
        raise damage(source.path, "it lists weights that it does not hold", lost)
    keys = dict.fromkeys([*origin.order, *datasets])
    index = Index({k: _info(source.path, k, datasets[k], sealed) for k in keys}, origin=origin)
    reader = _Hdf5Reader(format or str(origin.format), source, index, datasets)
    reader.notices = [
        *reader.notices,
        *_group_link_notices(source.path, scanned["group_links"], datasets),
        *unread_bytes(source.path, 0, scanned["start"], "before its HDF5 data"),
        *unread_bytes(source.path, scanned["end"], source.size, trailing),
    ]
    if sealed is None:
        return reader, reader
    saved = sealed.index.origin
    if origin.format == keras_layout.PLAIN:
        meaningful = origin.attributes if any(origin.attributes.values()) else {}
        origin = replace(saved, attributes=meaningful)
    else:
        origin = replace(origin, config=saved.config)
    return seal.SealedReader(reader, sealed, replace(sealed.index, origin=origin)), reader


def _info(path: str, key: str, dataset: Dataset, sealed: seal.Seal | None) -> TensorInfo:
    if dataset.dtype is not None:
        return shared_info(dataset.dtype, tuple(dataset.shape))
    saved = sealed and sealed.index.tensors.get(key)
    if not saved or saved.itemsize != dataset.element_bytes or saved.dtype in dtypes.NUMPY:
        raise seal.changed(path, "its tensors are not those that were saved", [key])
    return shared_info(saved.dtype, tuple(dataset.shape))


def _group_link_notices(
    path: str, group_links: Mapping[str, str], keys: Iterable[str]
) -> list[str]:
    """Return a notice of second links to groups, under which no keys are listed.

    A link to one of its own ancestors is left out, since it adds no useful name.
    """
    if not group_links:
        return []
    groups = parent_groups(keys)
    links = [
        link
        for link, group in group_links.items()
        if group in groups and not link.startswith(f"{group}/")
    ]
    notice = (
        f"{path!r} has second links to groups, and lists no keys under them: {quoted(links)}. "
        f"Read their tensors under {quoted(group_links[link] for link in links)}."
    )
    return [notice] if links else []
