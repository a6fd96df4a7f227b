"""Find the pickle and the storages in each of the three file layouts of torch.save.

zip      NAME/data.pkl, NAME/data/KEY for each storage, and NAME/byteorder.
legacy   Five pickles: a magic number, a version, facts about the machine, the object, and a list
         of keys. Then for each key, u64 count | elements.
tar      From torch 0.1, in which some well-known vision models are still published. Its members
         are `storages`, `tensors` and `pickle`.
"""

from __future__ import annotations

import io
import re
import struct
import tarfile
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep.formats.pytorch.allow_list import AllowList, storage_dtype, tensor, whole
from tensorkeep.formats.pytorch.pickles import Budget, InertUnpickler, is_dict
from tensorkeep.formats.pytorch.views import StorageBlock, StorageView, itemsize, size
from tensorkeep.formats.reader import damage, unread_bytes
from tensorkeep.formats.singlefile.sources import PinnedFile, as_file
from tensorkeep.formats.singlefile.zips import Archive, Member
from tensorkeep.text import quoted
from tensorkeep.tree import Skeleton

_LEGACY_VERSION = 1001
#: The members that hold no storage: torch's own records, and what zipping on a Mac adds.
_RECORDS = re.compile(r"\A__MACOSX/|\A[^/]*/(data\.pkl|version|byteorder|\..*)\Z")


@dataclass(frozen=True, slots=True)
class Contents:
    """What a file holds: the unpickled `root`, and what is needed to read and check it."""

    root: Any
    #: Every tensor that the pickle made, and every storage, so that none can go unreported.
    tensors: Sequence[StorageView]
    storages: Sequence[StorageView]
    notices: Sequence[str]
    checksummed: bool = False
    members: Sequence[Member] = ()
    framework: str | None = "torch"
    metadata: Skeleton = None
    #: Whether its tensors may be in the order of the model's layers.
    is_ordered: bool = True


class _StorageResolver:
    """Gives the storage, or in a legacy file the class, that a persistent id stands for."""

    def __init__(self) -> None:
        self.found: dict[str, StorageView] = {}

    def __call__(self, identity: Any) -> Any:
        match identity:
            case ("module", kind, _, _):
                return kind
            case ("storage", kind, str(key), _, count, *window) if len(key) < 99:
                dtype = storage_dtype(kind)
                nbytes = size(count) * itemsize(dtype)
                if key not in self.found:
                    self.found[key] = whole(StorageBlock(nbytes), dtype)
                if self.found[key].block.nbytes != nbytes:
                    raise ValueError("one storage is given two sizes")
                storage = whole(self.found[key].block, dtype)
                if window and window[0] is not None:
                    _, offset, length = window[0]
                    return tensor(storage, offset, (length,), (1,))
                return storage
        raise ValueError("it refers to something that is not a storage")


class TorchArchive:
    """A zip archive as torch writes it. In its one folder, NAME.pkl has its storages in NAME/."""

    def __init__(self, archive: Archive, budget: Budget) -> None:
        self._archive, self._budget, self._path = archive, budget, archive.file.path
        members = archive.members
        pickles = [name for name in members if re.fullmatch(r"[^/]*/data\.pkl", name)]
        if len(pickles) != 1:
            problem = f"it has {len(pickles)} members called data.pkl rather than one"
            raise damage(self._path, problem)
        self.folder = pickles[0].removesuffix("data.pkl")
        self._storages: dict[str, StorageView] = {}
        # Told to compute no checksums, torch writes zero for them all.
        self._checksummed = any(member.checksum for member in members.values())
        if not self._checksummed:
            for member in members.values():
                member.waive_checksum()
        record = members.get(f"{self.folder}byteorder")
        if record is None:  # An old file has none, but damage may also have renamed it.
            for name, member in members.items():
                if not name.startswith(f"{self.folder}data/"):
                    member.peek(0)
        self._order = b"little" if record is None else record.read()
        if self._order not in (b"little", b"big"):
            raise damage(self._path, "its byte order is neither little nor big")

    def unpickle(self, name: str, allowed: AllowList) -> Any:
        """Return what the member NAME.pkl holds."""
        members, storages = self._archive.members, _StorageResolver()
        data = members[f"{self.folder}{name}.pkl"].read()
        root = InertUnpickler(io.BytesIO(data), len(data), self._budget).load(
            allowed.call, allowed.built, storages
        )
        for key, storage in storages.found.items():
            block, source = storage.block, members.get(f"{self.folder}{name}/{key}")
            if source is None or source.size != block.nbytes:
                raise damage(self._path, f"its storage {key!r} is missing or of the wrong size")
            block.source, block.big_endian = source, self._order == b"big"
            self._storages[source.name] = storage
        return root

    def contents(self, root: Any, allowed: AllowList, known: Container[str] = ()) -> Contents:
        """Describe the archive, with a notice of members that are neither used nor `known`."""
        members, notices = self._archive.members, self._archive.notices()
        others = (name for name in members if name not in self._storages and name not in known)
        if unread := [name for name in others if not _RECORDS.search(name)]:
            notices += [f"{self._path!r}: its pickle does not use its members {quoted(unread)}."]
        found = list(self._storages.values())
        return Contents(
            root, allowed.tensors, found, notices, self._checksummed, list(members.values())
        )


def read_zip(file: PinnedFile, budget: Budget) -> Contents:
    archive, allowed = TorchArchive(Archive.open(file), budget), AllowList(budget)
    return archive.contents(archive.unpickle("data", allowed), allowed)


class _CountedStorage:
    """A `ByteSource` for a storage in a legacy file, where its element count precedes it.

    The count is checked on the first read, so that opening the file need not seek to each one.
    """

    in_one_pass = False

    def __init__(self, file: PinnedFile, start: int, storage: StorageView) -> None:
        self.path = file.path
        self.size = storage.block.nbytes
        self._file = file
        self._start = start
        self._unchecked: int | None = storage.shape[0]

    def read_into(self, offset: int, out: memoryview) -> None:
        with self._file.opened() as file:
            if (count := self._unchecked) is not None:
                if file.read(self._start, 8) != count.to_bytes(8, "little"):
                    raise damage(self.path, "a storage is not of the size that its pickle declares")
                self._unchecked = None
            file.read_into(self._start + 8 + offset, out, None)


def read_legacy(file: PinnedFile, budget: Budget) -> Contents:
    stream = InertUnpickler(as_file(file), file.size, budget)
    stream.load()
    if stream.load() != _LEGACY_VERSION:
        raise ValueError(f"its version is not {_LEGACY_VERSION}")
    machine = stream.load()
    big_endian = is_dict(machine) and ("little_endian", False) in machine.pairs
    storages, allowed = _StorageResolver(), AllowList(budget)
    root = stream.load(allowed.call, allowed.built, storages)
    keys = stream.load()
    listed = {key for key in keys if type(key) is str and key in storages.found}
    if not len(keys) == len(listed) == len(storages.found):
        raise ValueError("its list of storages is not that of its tensors")
    position = stream.position
    for storage in map(storages.found.__getitem__, keys):
        storage.block.source = _CountedStorage(file, position, storage)
        # torch turns elements to little-endian, but sees only bytes in an untyped storage.
        storage.block.big_endian = big_endian and storage.itemsize == 1
        position += 8 + storage.block.nbytes
    _check_length(file, position)
    notices = unread_bytes(file.path, position, file.size, "after its last storage")
    return Contents(root, allowed.tensors, list(storages.found.values()), notices)


def read_tar(file: PinnedFile, budget: Budget) -> Contents:
    members, end = _tar_members(file)

    def opened(name: str) -> InertUnpickler:
        return InertUnpickler(as_file(file, *members[name]), members[name][1], budget)

    found: dict[int, StorageView] = {}
    stream = opened("storages")
    for _ in range(size(stream.load())):
        key, _, kind = stream.load()
        dtype = storage_dtype(kind)
        nbytes = int.from_bytes(stream.read(8), "little") * itemsize(dtype)
        block = StorageBlock(nbytes, file, members["storages"][0] + stream.position)
        stream.skip(nbytes)
        found[size(key)] = whole(block, dtype)
    for key, parent, offset, length in stream.load():
        found[size(key)] = tensor(found[size(parent)], offset, (length,), (1,))
    tensors, stream = [], opened("tensors")
    for _ in range(size(stream.load())):
        key, parent, _ = stream.load()
        # i32 rank | 4 unused bytes | i64 sides | i64 strides | i64 offset
        (rank,) = struct.unpack("<i4x", stream.read(8))
        *numbers, offset = (n for (n,) in struct.iter_unpack("<q", stream.read(16 * rank + 8)))
        # Rank 0 then meant a tensor with no elements.
        shape, strides = numbers[:rank] or [0], numbers[rank:] or [1]
        found[size(key)] = tensor(found[size(parent)], offset, shape, strides)
        tensors.append(found[key])

    def persistent(identity: Any) -> Any:
        return identity[0] if type(identity) is tuple else found[int(identity)]

    allowed = AllowList(budget)
    root = opened("pickle").load(allowed.call, allowed.built, persistent)
    # A tar archive ends with zeros, up to the end of a record.
    padding = file.read(end, min(file.size - end, tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE))
    end += len(padding) - len(padding.lstrip(b"\0"))
    notices = unread_bytes(file.path, end, file.size, "after its tar archive")
    return Contents(root, tensors + allowed.tensors, [], notices)


def _tar_members(file: PinnedFile) -> tuple[dict[str, tuple[int, int]], int]:
    """Return each member's start and size, and where the last one ends.

    tarfile.open would read extended headers of any size.
    """
    members: dict[str, tuple[int, int]] = {}
    position = 0
    for _ in range(8):  # Four members, each perhaps after an extended header.
        if not any(header := file.read(position, tarfile.BLOCKSIZE)):
            break
        try:
            entry = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        except tarfile.TarError as error:
            raise ValueError(f"a tar header is invalid: {error}") from error
        members[entry.name] = (position + tarfile.BLOCKSIZE, size(entry.size))
        position += tarfile.BLOCKSIZE + entry.size + -entry.size % tarfile.BLOCKSIZE
    _check_length(file, position)
    return members, position


def _check_length(file: PinnedFile, needed: int) -> None:
    if needed > file.size:
        raise damage(file.path, f"it has {file.size:,} of {needed:,} bytes, so it is cut short")
