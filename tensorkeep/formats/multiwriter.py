"""Writers whose data comes from several processes.

The coordinator's writer is told in `options.shards` which process has each piece, and gives a
`WritePlan` to each. That process's `RankWriter` makes its pieces durable, and its result says where
they are and holds their checksums. The coordinator commits once it has every result.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError
from tensorkeep.formats.index import Index
from tensorkeep.formats.storage import Storage
from tensorkeep.formats.writer import WriteOptions, Writer
from tensorkeep.origin import Origin
from tensorkeep.regions import Region
from tensorkeep.text import bullets

#: What a rank's writer tells the coordinator's. Only the format looks into it.
WriteResult = Any


@dataclass(frozen=True, slots=True)
class WritePlan:
    """What one process is to write. It holds no values and no credentials."""

    index: Index
    pieces: Mapping[str, Sequence[Region]]
    compression: str | None
    #: Makes the writer, given the checkpoint's storage and path as that process spells them.
    open: Callable[[Storage, str, WritePlan], RankWriter]


class RankWriter(Writer):
    """Writes one plan. Its `commit` makes the data durable and sets `result`."""

    result: WriteResult = None

    def __init__(self, storage: Storage, path: str, plan: WritePlan, marker: str) -> None:
        """Take a plan. `marker` is a file that the coordinator has made for this save."""
        self._storage, self._marker = storage, marker
        self._own = plan.pieces
        Writer.__init__(self, path, plan.index, WriteOptions(compression=plan.compression))

    def _create_files(self) -> None:
        if self._storage.kind(self._marker) != "file":
            raise FailedPreconditionError(
                "this process cannot see the save that another has begun there. Nothing was "
                "changed. Give them all the same path, on storage that they share."
            ).at(self.path)

    def pieces(self, key: str) -> Sequence[Region]:
        return self._own[key]

    def _abort(self) -> None:
        pass


class CoordinatorWriter(Writer):
    """A writer that can share its work. It takes values by `write` or as results, never both."""

    @abstractmethod
    def _opener(self, number: int) -> Callable[[Storage, str, WritePlan], RankWriter]:
        """Return what makes the writer of a plan. It must be able to be pickled."""

    @abstractmethod
    def _take(self, results: Sequence[WriteResult]) -> None: ...

    @abstractmethod
    def _indivisible(self, key: str) -> str | None:
        """Return why the tensor must be stored whole, if it must."""

    def plans(self) -> dict[int, WritePlan]:
        pieces: dict[int, dict[str, list[Region]]] = defaultdict(lambda: defaultdict(list))
        problems = {}
        for key, info in self.index.tensors.items():
            whole = [Region.whole(info.shape)]
            declared = self.options.pieces.get(key, whole)
            declared = [piece for piece in declared if piece.size] or declared[:1]
            owners = {piece: self.options.shard_of(key, piece) for piece in declared}
            reason = self._indivisible(key)
            if reason and len(set(owners.values())) > 1:
                problems[key] = reason
            for piece in whole if reason else self.pieces(key):
                pieces[owners.get(piece, owners[declared[0]])][key].append(piece)
        if problems:
            lines = bullets(f"{key!r}: {reason}." for key, reason in problems.items())
            raise InvalidArgumentError(
                "these are spread over several processes, and cannot be stored in "
                f"pieces:{lines}Nothing was written."
            ).at(self.path, problems)
        self._plan_count = len(pieces)
        return {n: self._plan(n, dict(own)) for n, own in sorted(pieces.items())}

    def _plan(self, number: int, pieces: Mapping[str, Sequence[Region]]) -> WritePlan:
        tensors = {key: self.index.tensors[key] for key in pieces}
        index = Index(tensors, origin=Origin(ties=self.index.origin.ties))
        return WritePlan(index, pieces, self.options.compression, self._opener(number))

    def accept(self, results: Sequence[WriteResult]) -> None:
        """Take the result of every plan, in their order, after which `commit` may be called."""
        if len(results) == self._plan_count and None not in results:
            self._take(results)
            self._pending.clear()
