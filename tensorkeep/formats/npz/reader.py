"""Read an npz archive.

NumPy would list a member that held our seal, so the seal lies between the last member and the
directory, where zip readers do not look. The archive's comment says where.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np

from tensorkeep import dtypes
from tensorkeep.errors import CorruptCheckpointError, UnsupportedFormatError
from tensorkeep.formats import Index, Origin, limits
from tensorkeep.formats.npy.arrays import DTYPE_ADVICE, MAX_NPY_HEADER, NpyArray, NpyReader
from tensorkeep.formats.pickle.objects import PickleLoader
from tensorkeep.formats.pytorch.arrays import ARRAY
from tensorkeep.formats.pytorch.pickles import DICT, MALFORMED, Budget, Record
from tensorkeep.formats.pytorch.trees import TreeBuilder
from tensorkeep.formats.reader import Reader, damage
from tensorkeep.formats.singlefile import seal
from tensorkeep.formats.singlefile.sources import MemorySource, PinnedFile, blaming
from tensorkeep.formats.singlefile.spans import Span
from tensorkeep.formats.singlefile.zips import Archive, Member
from tensorkeep.skeletons import flat_dict
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import bullets

#: The seal's offset, length and checksum.
COMMENT = b"tensorkeep %016x %016x %s"
_PLACE = rb" ([0-9a-f]{16}) ([0-9a-f]{16}) ([0-9a-f]{8})\Z"
#: A pickled member up to this size is held in memory, since each read would inflate it again.
_HELD_BYTES = 8 << 20


def member_name(key: str) -> str:
    """Return a key's name in the archive, escaped if unzip could follow it out of its folder."""
    leaves = re.search(r"\A([/\\]|[A-Za-z]:[/\\])|(\A|[/\\])\.\.[/\\]", key)
    return (quote(key, safe="") if leaves else key) + ".npy"


def _start_of(member: Member, file: PinnedFile, size: int) -> bytes:
    """Return a member's first bytes, unchecked if possible: damage to it then spares the rest."""
    return (
        file.read(member.start, min(size, member.size)) if member.is_stored else member.peek(size)
    )


def _array_in(member: Member, file: PinnedFile) -> NpyArray:
    array = NpyArray.parse(member, partial(_start_of, member, file), f"its member {member.name!r}")
    if 0 in array.shape:  # No later read would check it.
        member.peek(MAX_NPY_HEADER)
    return array


def open_file(file: PinnedFile) -> Reader:
    """Read the index of an npz archive from the headers of its members."""
    archive = Archive.open(file)
    sealed, seal_bytes = _seal_of(archive)
    saved = sealed.index.tensors if sealed else {}
    arrays, tensors, problems, objects = {}, {}, {}, {}
    escaped = {member_name(key): key for key in saved}
    for name, member in archive.members.items():
        if (key := name.removesuffix(".npy")) not in saved:
            key = escaped.get(name, key)
        if not name.endswith(".npy"):
            problems[key] = "it is not an array"
            continue
        with blaming(key):
            array = _array_in(member, file)
            if array.dtype.hasobject:
                objects[key] = (member, array.offset)
                continue
            if (dtype := _dtype_name(array.dtype, saved.get(key))) is None:
                problems[key] = f"its dtype is {array.dtype}"
                continue
            arrays[key] = array
            tensors[key] = TensorInfo(dtype, array.shape)
            array.check_size(member.size - array.offset)
    if problems:
        lines = bullets(f"{key!r}: {problem}" for key, problem in problems.items())
        message = f"these members cannot be read:{lines}{DTYPE_ADVICE}"
        raise UnsupportedFormatError(message).at(file.path, problems)
    # Text of no width takes no bytes, but each element is an object in memory.
    if not limits.can_expand(file.size, sum(8 * info.size for info in tensors.values())):
        raise damage(file.path, f"its {file.size:,} bytes cannot hold the arrays that it declares")
    index = Index(tensors, origin=Origin(format="npz"))
    spans, notices = dict[str, Span](), list[str]()
    if objects:
        index, spans, notices = with_pickled(file, index, objects)
    reader = NpyReader("npz", file.path, index, arrays, spans)
    reader.flat, reader.notices = not objects, [*archive.notices(seal_bytes), *notices]
    return reader if sealed is None else seal.SealedReader(reader, sealed, sealed.index)


def _dtype_name(dtype: np.dtype[Any], saved: TensorInfo | None) -> str | None:
    if dtype.kind == "V" and saved and saved.itemsize == dtype.itemsize:
        return saved.dtype
    return dtypes.dtype_name(dtype)


def _seal_of(archive: Archive) -> tuple[seal.Seal | None, int]:
    """Return the seal, if there is one, and its length."""
    file = archive.file
    tails = (file.read(max(end - 64, 0), min(end, 64)) for end in (file.size, archive.end))
    place = next(filter(None, (re.search(_PLACE, tail) for tail in tails)), None)
    if place is None and not archive.directory.comment.startswith(b"tensorkeep"):
        return None, 0
    if place is None:
        raise damage(file.path, "the end of this zip archive is cut short or damaged")
    text = file.read(archive.start + int(place[1], 16), int(place[2], 16)).decode("latin-1")
    entries = {seal.TEXT: text, seal.CHECKSUM: place[3].decode()}
    return seal.parse_seal(entries, file.path), len(text)


def with_pickled(
    file: PinnedFile, plain: Index, members: Mapping[str, tuple[Member, int]]
) -> tuple[Index, dict[str, Span], list[str]]:
    """Add the pickles, each at an offset of a member, to the index of the other arrays.

    Returns the index, where the arrays inside the pickles lie, and notices of what was left out.
    """
    items, tensors = flat_dict(plain.tensors, {})["dict"], dict(plain.tensors)
    spans, notices = {}, []
    budget = Budget(file.path, file.size)
    for key, (member, offset) in members.items():
        try:
            with blaming(key):
                is_held = member.size <= _HELD_BYTES
                source = MemorySource(file.path, member.read()) if is_held else member
                loader = PickleLoader(source, budget)
                root = loader.load(offset)
                builder = TreeBuilder(budget, tensors)
                skeleton, views = builder.build(Record(DICT, pairs=[(key, root)]))
        except CorruptCheckpointError:
            raise
        except MALFORMED as error:
            notices += [f"{file.path!r}: the pickled member {key!r} was not read ({error!s:.200})."]
            items.append([key, f"<{ARRAY}, not loaded>"])
            continue
        items += skeleton["dict"]
        notices += builder.notices(loader.tensors, loader.storages)
        for name, view in views.items():
            tensors[name], spans[name] = TensorInfo(view.dtype, view.shape), view.span()
    return replace(plain, tensors=tensors, tree=({"dict": items},)), spans, notices
