"""Read a torch file: list its tensors, and read each from its storage."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.executor import INLINE, Task
from tensorkeep.formats import Index, Origin, Reader, ReadItem, limits
from tensorkeep.formats.pytorch import layouts
from tensorkeep.formats.pytorch.pickles import MALFORMED, Budget, EndOfPickleError
from tensorkeep.formats.pytorch.trees import TreeBuilder
from tensorkeep.formats.pytorch.views import StorageView
from tensorkeep.formats.reader import Extent
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.formats.singlefile.spans import SpanReader
from tensorkeep.formats.singlefile.zips import Member
from tensorkeep.tensors import TensorInfo

_LAYOUTS = {"zip": layouts.read_zip, "legacy": layouts.read_legacy, "tar": layouts.read_tar}


def open_file(file: PinnedFile, layout: str) -> Reader:
    """Read the index of a torch file whose `layout` is "zip", "legacy" or "tar"."""
    return open_pickled("torch", file, _LAYOUTS[layout])


def open_pickled(
    format: str,
    file: PinnedFile,
    read: Callable[[PinnedFile, Budget], layouts.Contents],
    *,
    plain_objects: bool = False,
) -> Reader:
    """Read the index of a file of any format whose contents `read` unpickles."""
    budget = Budget(file.path, file.size)
    builder = TreeBuilder(budget, plain_objects=plain_objects)
    with parsing(file.path, _describe, MALFORMED):
        contents = read(file, budget)
        skeleton, views = builder.build(contents.root)
    tensors = {key: TensorInfo(view.dtype, view.shape) for key, view in views.items()}
    _check_expansion(file, tensors)
    origin = Origin(
        format=format,
        framework=contents.framework,
        order=tuple(tensors) if contents.is_ordered else (),
        ties=_ties(views),
        transient=tuple(dict.fromkeys(key for key in builder.transient if key in tensors)),
        versions=builder.versions,
    )
    index = _with_notes(Index(tensors, (skeleton,), contents.metadata, origin), contents.members)
    reader = _TorchReader(format, file.path, index, views, contents.members)
    reader.checksummed = contents.checksummed
    reader.notices = [*contents.notices, *builder.notices(contents.tensors, contents.storages)]
    return reader


def _with_notes(index: Index, members: Sequence[Member]) -> Index:
    """Add the metadata and the origin of a file that we wrote, whose layouts may not be torch's."""
    for member in (each for each in members if each.name.endswith("/.tensorkeep")):
        with parsing(member.path, lambda error: f"its notes are malformed ({error})", MALFORMED):
            saved = index.with_notes(json.loads(member.read()))
        is_known = saved.origin.format or saved.origin.framework
        origin = replace(saved.origin, ties=index.origin.ties) if is_known else index.origin
        return replace(saved, origin=origin)
    return index


def _describe(error: Exception) -> str:
    detail = (
        f"{error}"
        if type(error) in (ValueError, EndOfPickleError)
        else f"{type(error).__name__}: {error}"
    )
    return f"its pickle is cut short or damaged ({detail[:200]})"


class _TorchReader(SpanReader):
    def __init__(
        self,
        format: str,
        path: str,
        index: Index,
        views: Mapping[str, StorageView],
        members: Sequence[Member],
    ) -> None:
        super().__init__(format, path, index, {key: view.span() for key, view in views.items()})
        self._views = views
        self._members = members

    def stored_extent(self, key: str) -> Extent:
        view = self._views[key]
        return Extent(view.block, view.offset, view.offset + view.stored_bytes, view.block.nbytes)

    def check_tasks(self) -> Iterable[Task]:
        read = {view.block.source for view in self._views.values() if view.stored_bytes}
        return (Task.of(member.check) for member in self._members if member not in read)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        plain = []
        for item in items:
            view = self._views[item.key]
            if view.conjugated or view.negated:
                yield Task.of(partial(self._fill_flagged, item, view), item.out.nbytes)
            else:
                plain.append(item)
        yield from super().read_tasks(plain)

    def _fill_flagged(self, item: ReadItem, view: StorageView) -> None:
        """Read a tensor, and apply the conjugation or negation that torch left pending."""
        INLINE.run(super().read_tasks([item]))
        if view.conjugated and item.out.dtype.kind == "c":
            np.conjugate(item.out, out=item.out)
        if view.negated:
            np.negative(item.out, out=item.out)


def _ties(views: Mapping[str, StorageView]) -> tuple[tuple[str, ...], ...]:
    """Return the groups of keys that are the same view of the same storage."""
    groups = defaultdict(list)
    for key, view in views.items():
        if view.stored_bytes:
            groups[view.identity()].append(key)
    return tuple(tuple(keys) for keys in groups.values() if len(keys) > 1)


def _check_expansion(file: PinnedFile, tensors: Mapping[str, TensorInfo]) -> None:
    """Raise if all the tensors together are impossibly large for the file.

    Views repeat a storage at no cost in the file, so checking each one alone is not enough.
    """
    sizes = {key: info.nbytes or 0 for key, info in tensors.items()}
    if not limits.can_expand(file.size, sum(sizes.values())):
        largest = max(sizes, key=sizes.__getitem__)
        raise UnsupportedFormatError(
            f"its tensors come to over {limits.MAX_EXPANSION:,} times the size of the file, which "
            f"is the limit. The largest is {largest!r}, of shape {tensors[largest].shape}. If "
            "that is right, save it again with .contiguous()."
        ).at(file.path, [largest])
