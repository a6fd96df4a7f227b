"""The interface by which every format is read."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep import regions, tree
from tensorkeep.allocation import new_array
from tensorkeep.dtypes import Array
from tensorkeep.errors import (
    CorruptCheckpointError,
    InvalidArgumentError,
    LaterReleaseError,
    MissingKeyError,
    ResourceExhaustedError,
    UnintelligibleError,
)
from tensorkeep.executor import INLINE, Executor, Limits, Steps, Task, batches, by_tensor
from tensorkeep.formats.index import Index
from tensorkeep.lazy import np
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import counted, quoted

if TYPE_CHECKING:
    from tensorkeep.formats.registry import Location


@dataclass(slots=True)  # Not frozen, which would treble the cost of making one.
class ReadItem:
    """Put `region` of the tensor `key` into `out`, which has its shape and dtype."""

    key: str
    region: Region
    out: Array


class Extent(NamedTuple):
    """The bytes from a tensor's first element to its last, in a file or other `block`."""

    block: Hashable
    start: int
    stop: int
    #: The block's size, if it holds nothing but tensors' values, as a torch storage does.
    block_bytes: int = 0


class Reader(ABC):
    """An open checkpoint. Every method is thread-safe.

    A format implements `read_tasks`. Whatever checksums it has are checked before a task ends, so
    a value is right once its read has returned; after a failure, `out` holds nothing of use.
    """

    #: Whether the format is a flat table of keys, even where it carries a tree in its metadata.
    flat = False
    #: Whether every value is checked against a stored checksum.
    checksummed = True
    #: How many threads suit its storage, if that is remote.
    threads = 0
    #: Where it was opened, if it has files.
    location: Location | None = None
    #: If it lends a session's variables, that session's bounds on the threads and time of a save.
    session_limits: Limits | None = None
    #: The damage of each shard that was left out, if it was opened with `allow_missing`.
    lost_shards: Sequence[CorruptCheckpointError] = ()
    #: Sentences on what its files hold or lack beyond its tensors. Opening warns of each.
    notices: Sequence[str] = ()
    #: The files and folders that it is stored in, unless that is just `path`.
    stored_paths: Sequence[str] = ()

    def __init__(self, format: str, path: str, index: Index) -> None:
        self.format = format
        self.path = path
        self.index = index

    @abstractmethod
    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        """Plan the reading of `items`, which have been checked, as tasks for any threads."""

    def check_tasks(self) -> Iterable[Task]:
        """Plan the checks of whatever reading every tensor would leave unchecked."""
        return ()

    def scan_tasks(self, wanted: Sequence[tuple[str, Region]]) -> Iterable[Task]:
        """Plan a pass that raises what reading these regions would, and keeps no values."""

        def in_order(key: str, region: Region) -> Steps:
            yield from (values.nbytes for _, values in self.slabs(key, region))

        def read(group: list[tuple[str, Region]]) -> None:
            self.fill([self.item(*each) for each in group])

        def size(part: tuple[str, Region]) -> int:
            return part[1].size * (self.tensors[part[0]].itemsize or 0)

        parts = []
        for key, region in wanted:
            slabs = region.slabs(self.tensors[key].itemsize)
            if len(slabs) > 1 and self.is_sequential(key):
                held = 2 * regions.BLOCK_BYTES + self.held_bytes(key)
                yield Task(in_order(key, region), 0, held, key)
            else:
                parts += [(key, slab) for slab in slabs]
        for group, nbytes in batches(parts, size, regions.BLOCK_BYTES // 4):
            yield Task.of(partial(read, group), 0, 2 * nbytes)

    def can_read_twice(self, key: str) -> bool:
        """Tell whether a second read is cheap, and needs only the files that the first opened."""
        at = self.location
        return at is not None and at.format.can_read_twice and not at.storage.remote

    def is_stored_once(self, key: str, other: str) -> bool:
        """Tell whether two keys are known to name the same stored values."""
        return key == other

    def stored_extent(self, key: str) -> Extent | None:
        """Return where a tensor is stored, if the format lets tensors overlap."""
        return None

    def check_size(self, key: str, region: Region) -> None:
        """Raise if the files cannot hold what the index declares. Called before allocating."""

    def is_sequential(self, key: str) -> bool:
        """Tell whether one pass with `stream` is much cheaper than a read for each region."""
        return False

    def held_bytes(self, key: str) -> int:
        """Return the memory that reading any of the tensor takes, if that is more than a block."""
        return 0

    def save_id(self) -> object:
        """Return what tells this save from another at its path, or None if nothing stored does."""
        return None

    def close(self) -> None:
        """Release any open files."""

    @cached_property
    def save_version(self) -> object:
        """A value that tells this checkpoint from one that has replaced it, on any machine."""
        if (found := self.save_id()) is not None or self.location is None:
            return found
        return int(self.location.storage.modified(self.path) * 1e6), len(self.tensors)

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self.index.tensors

    def info(self, key: str) -> TensorInfo:
        if isinstance(key, str) and key in self.tensors:
            return self.tensors[key]
        nearest = difflib.get_close_matches(str(key), self.tensors)
        hint = f"The nearest are {quoted(nearest)}." if nearest else "List them with `inspect`."
        raise MissingKeyError(f"{key!r} is not among its keys. {hint}").at(self.path, [key])

    def nbytes(self, key: str) -> int:
        """Return the size of a tensor's values. For strings this includes their stored lengths."""
        return self.tensors[key].nbytes or 0

    def item(
        self,
        key: str,
        region: Region | None = None,
        out: Array | None = None,
        *,
        lasting: bool = False,
    ) -> ReadItem:
        """Check a request, and allocate its result unless `out` is given.

        A `lasting` result is for the user to keep. Any other is better off in recycled memory.
        """
        info = self.info(key)
        if region is None:
            region = Region.whole(info.shape)
        elif not region.fits(info.shape):
            raise InvalidArgumentError(
                f"{region} is outside {key!r}, which has shape {info.shape}."
            ).at(self.path, [key])
        self.check_size(key, region)
        dtype = info.numpy_dtype
        if out is None:
            try:
                out = (new_array if lasting else np.empty)(region.shape, dtype)
            except (MemoryError, ValueError) as error:
                raise ResourceExhaustedError(
                    f"{key!r} ({info.dtype}, shape {region.shape}) does not fit in memory. Read "
                    "it a region at a time."
                ).at(self.path, [key]) from error
        elif (out.shape, out.dtype) != (region.shape, dtype) or not out.flags.writeable:
            raise InvalidArgumentError(
                f"to read {key!r}, out must be a writable {dtype} array of shape {region.shape}; "
                f"it is {out.dtype} of shape {out.shape}."
            ).at(self.path, [key])
        return ReadItem(key, region, out)

    def keyed_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        """Plan the reading of `items`, each task naming its tensor if a thread limit needs that."""
        return by_tensor(self.read_tasks, items, lambda i: i.key, self.nbytes, regions.BLOCK_BYTES)

    def fill(self, items: Sequence[ReadItem], executor: Executor = INLINE) -> list[Array]:
        """Read `items` and return their arrays."""
        executor.run(self.keyed_tasks(items), waiting=self.threads)
        return [item.out for item in items]

    def read(self, key: str, region: Region | None = None, out: Array | None = None) -> Array:
        """Return `region` of the tensor (all of it by default), in `out` or in a new array."""
        return self.fill([self.item(key, region, out)])[0]

    def load(self, executor: Executor) -> dict[str, Array]:
        """Return every tensor, in memory that is the caller's own."""
        values = self.fill([self.item(key, lasting=True) for key in self.tensors], executor)
        return dict(zip(self.tensors, values, strict=True))

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        """Return whole tensors, in any strides and byte order, for a caller that only looks."""
        return self.fill([self.item(key) for key in keys])

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        """Give each of `regions` in turn, as `borrow` would.

        Given slabs that make up the tensor in order, a sequential reader makes one pass and may
        find damage only at the last. The caller must not commit to any until the stream has ended.
        """
        for region in regions:
            yield self.read(key, region)

    def slabs(self, key: str, region: Region) -> Iterator[tuple[Region, Array]]:
        """Give `region` in slabs, in C order, each with its values as `stream` gives them."""
        info = self.tensors[key]
        self.check_size(key, region)
        parts = region.slabs(info.itemsize)
        # Where only a pass over the whole tensor checks it, one for each slab would be quadratic.
        if len(parts) > 1 and self.is_sequential(key):
            parts = Region.whole(info.shape).slabs(info.itemsize)
        for part, values in zip(parts, self.stream(key, parts), strict=True):
            if (shared := part.intersect(region)) is not None:
                yield shared, shared.view(values, part)


@contextmanager
def filling(region: Region, items: Sequence[ReadItem]) -> Iterator[Array]:
    """Give contiguous memory to read `region` into, whose values then reach `items`.

    Where it can be, that is the destination itself, and nothing is copied.
    """
    first = items[0]
    if len(items) == 1 and (first.region == region or first.region.intersect(region) == region):
        view = region.view(first.out, first.region)
        if view.flags.c_contiguous:
            yield view
            return
    block = np.empty(region.shape, first.out.dtype)
    yield block
    scatter(block, region, items)


def scatter(values: Array, region: Region, items: Iterable[ReadItem]) -> None:
    """Copy `values`, which hold `region`, into each of `items` that wants some of them."""
    for item in items:
        if item.region is region or item.region == region:
            item.out[...] = values
        elif (shared := region.intersect(item.region)) is not None:
            shared.view(item.out, item.region)[...] = shared.view(values, region)


DAMAGE_ADVICE = "Copy the checkpoint again from its source or a backup."


def damage(path: str, problem: str, keys: Iterable[str] = ()) -> CorruptCheckpointError:
    """Return the error for a file that has `problem`, on which the tensors `keys` depend."""
    keys = list(keys)
    message = f"{describe_damage(path, problem, keys)} {DAMAGE_ADVICE}"
    return CorruptCheckpointError(message, path=path, keys=keys, problem=problem)


def stored_tree(path: str, skeleton: tree.Skeleton, arrays: Mapping[str, Array] | None) -> Any:
    """Unflatten a checkpoint's skeleton, and report a malformed one as damage at `path`."""
    try:
        return tree.unflatten(skeleton, arrays)
    except ValueError as error:
        raise damage(path, f"the tree is invalid: {error}") from error


def needs_upgrade(path: str, problem: str) -> LaterReleaseError:
    """Return the error for a whole file that uses something which this release does not know."""
    return LaterReleaseError(f"{problem}. Upgrade tensorkeep.").at(path)


def unintelligible(path: str, problem: str, keys: Iterable[str] = ()) -> UnintelligibleError:
    """Return the error for an index that has `problem` although it passes its checksum."""
    keys = list(keys)
    advice = "It passes its checksum, so a later release may have written it. Upgrade tensorkeep."
    message = f"{describe_damage(path, problem, keys)} {advice}"
    return UnintelligibleError(message, path=path, keys=keys, problem=problem)


def unread_bytes(path: str, start: int, stop: int, place: str) -> list[str]:
    """Return a notice, if there are any, of bytes in a file that belong to nothing in it."""
    notice = (
        f"{path!r} has {counted(stop - start, 'byte')} {place} (from byte {start:,}), which were "
        "not read. If several files were joined, cut them apart."
    )
    return [notice] if stop > start else []


def describe_damage(path: str, problem: str, keys: Sequence[str]) -> str:
    return f"{path}: {problem}." + (f" This affects {quoted(keys, 50)}." if keys else "")


def stream_parts(
    items: Iterable[ReadItem],
    parts_in: Callable[[Region], Iterable[Region]],
    decode: Callable[[Region], Array],
) -> Iterator[Array]:
    """Fill each of `items` in turn. If they are slabs in order, each part is decoded once.

    A part is held until the slabs have passed its last row, since only then can none return to it.
    """
    held: dict[Region, Array] = {}
    for item in items:
        row = item.region.start[:1]
        held = {part: values for part, values in held.items() if part.stop[:1] > row}
        for part in parts_in(item.region):
            if part not in held:
                held[part] = decode(part)
            scatter(held[part], part, [item])
        yield item.out
