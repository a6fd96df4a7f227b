"""Readers with no files of their own, which let a save and a conversion be one plain copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats.index import Index, Origin
from tensorkeep.formats.reader import Reader, ReadItem, scatter
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Skeleton


class MemoryReader(Reader):
    """Arrays in memory, lent to the writer without a copy."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        tree: tuple[Skeleton, ...] = (),
        metadata: Skeleton = None,
    ) -> None:
        tensors = {
            key: TensorInfo(str(dtypes.dtype_name(array.dtype)), array.shape)
            for key, array in arrays.items()
        }
        super().__init__("memory", "<memory>", Index(tensors, tree, metadata))
        self._arrays = arrays

    def nbytes(self, key: str) -> int:
        array = self._arrays[key]
        return array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            array = self._arrays[item.key]
            copy = partial(scatter, array, Region.whole(array.shape), [item])
            yield Task.of(copy, item.out.nbytes)

    def borrow(self, keys: Sequence[str]) -> list[Array]:
        return [self._arrays[key] for key in keys]

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        return (region.view(self._arrays[key]) for region in regions)


class RenamedReader(Reader):
    """Some tensors of another reader under new keys, as a flat table."""

    def __init__(self, source: Reader, new_keys: Mapping[str, str]) -> None:
        """`new_keys` goes from each old key that is kept to its new one."""
        old = source.index.origin
        origin = Origin(
            format=old.format,
            framework=old.framework,
            order=tuple(new_keys[key] for key in old.order if key in new_keys),
            layer_names={new_keys[k]: v for k, v in old.layer_names.items() if k in new_keys},
            ties=tuple(tuple(new_keys[k] for k in tie if k in new_keys) for tie in old.ties),
        )
        tensors = {new: source.tensors[key] for key, new in new_keys.items()}
        index = Index(tensors, metadata=source.index.metadata, origin=origin)
        super().__init__(source.format, source.path, index)
        self.sequential = source.sequential
        self._source = source
        self._old_keys = {new: key for key, new in new_keys.items()}

    def nbytes(self, key: str) -> int:
        return self._source.nbytes(self._old_keys[key])

    def check_size(self, key: str, region: Region) -> None:
        self._source.check_size(self._old_keys[key], region)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        return self._source.read_tasks([replace(i, key=self._old_keys[i.key]) for i in items])

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        return self._source.stream(self._old_keys[key], regions)
