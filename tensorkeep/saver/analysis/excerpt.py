"""Read a few values of a tensor to show them, in bounded memory however large the tensor is."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.errors import AmbiguousError, InvalidArgumentError, MissingKeyError
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.regions import Region, Shape, bounding_box
from tensorkeep.saver.analysis import describe
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import bullets, nearest_hint

#: How many elements an abridged axis keeps at each end.
EDGE = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Excerpt:
    """The values of `tensor[index]`, or only their edges if there are too many to show."""

    key: str
    info: TensorInfo
    #: The shape of `tensor[index]`.
    shape: Shape
    #: If abridged, each long axis has its two ends, with one element between them for the rest.
    values: Array
    abridged: bool


def excerpt(
    path: PathLike,
    name: str,
    index: tuple[Any, ...],
    *,
    limit: int,
    storage_options: StorageOptions = None,
) -> Excerpt:
    """Return `tensor[index]`, abridged if it has over `limit` elements."""
    with closing(open_reader(path, storage_options)) as reader:
        key = _key_of(reader, name)
        info = reader.tensors[key]
        try:
            box, inner = bounding_box(index, info.shape)
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"the slice does not fit {key!r}, which has shape {list(info.shape)} ({error}). "
                "Choose another."
            ).at(reader.path, [key]) from error
        axes = [
            range(low, high)[part if isinstance(part, slice) else slice(None)]
            for low, high, part in zip(box.start, box.stop, inner, strict=False)
        ]
        kept = [isinstance(part, slice) for part in inner[:-1]]
        shape = tuple(len(axis) for axis, keep in zip(axes, kept, strict=True) if keep)
        if not math.prod(shape):
            values, abridged = np.empty(0, info.numpy_dtype), False
        else:
            abridged = math.prod(shape) > limit
            picks = [
                np.array([*a[: EDGE + 1], *a[-EDGE:]] if abridged and len(a) > 2 * EDGE else a)
                for a in axes
            ]
            values = _gather(reader, key, box, picks)
            values = values.reshape([n for n, keep in zip(values.shape, kept, strict=True) if keep])
    return Excerpt(key=key, info=info, shape=shape, values=values, abridged=abridged)


def _key_of(reader: Reader, name: str) -> str:
    """Return the key of the one tensor that has `name` as its key, path or variable name."""
    if name in reader.tensors:
        return name
    entries = describe.describe(reader.index, read_graph(reader)).values()
    keys = [entry.key for entry in entries if name in (entry.path, entry.name)]
    keys = keys or [entry.key for entry in entries if object_path(name) in entry.other_paths]
    if len(keys) > 1:
        raise AmbiguousError(
            f"{reader.path}: {name!r} could mean several tensors:{bullets(keys)}Give one of these.",
            path=reader.path,
            candidates=keys,
        )
    if not keys:
        hint = nearest_hint(name, {text for e in entries for text in (e.path, e.name) if text})
        raise MissingKeyError(
            f"no tensor has the key, path or name {name!r}{hint}. List them with `inspect --flat`."
        ).at(reader.path, [name])
    return keys[0]


def _gather(reader: Reader, key: str, box: Region, picks: list[Array]) -> Array:
    """Return the elements at every combination of `picks`, which lie within `box`."""
    info = reader.tensors[key]
    reader.check_size(key, box)

    def inside(slab: Region) -> list[Array]:
        bounds = zip(picks, slab.start, slab.stop, strict=True)
        return [np.flatnonzero((low <= each) & (each < high)) for each, low, high in bounds]

    slabs = box.slabs(info.itemsize)
    if len(slabs) > 1 and reader.is_sequential(key):
        reader.check_size(key, Region.whole(info.shape))
        slabs = Region.whole(info.shape).slabs(info.itemsize)
    else:
        slabs = [slab for slab in slabs if all(map(len, inside(slab)))]
    out = np.empty([len(each) for each in picks], info.numpy_dtype)
    for slab, block in zip(slabs, reader.stream(key, slabs), strict=True):
        places = inside(slab)
        sources = [p[at] - low for p, at, low in zip(picks, places, slab.start, strict=True)]
        # The ellipsis keeps rank 0 an array.
        here, there = list[Any]((*np.ix_(*each), ...) for each in (places, sources))
        out[here] = block[there]
    return out
