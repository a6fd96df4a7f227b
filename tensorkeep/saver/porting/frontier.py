"""Find which pieces of the two models are next in their forward passes, and so may correspond."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.saver.porting.flow import Flow, members
from tensorkeep.saver.porting.reference import Reference

#: The most pieces that are settled in one step: all of a layer's experts, say.
_MAX_PIECES = 1024
#: How many ever larger sets around a piece are tried, and at how many activations each.
_MAX_SETS, _FIRST_NODES, _LAST_NODES = 4, 8, 3
#: How many pieces that have no counterpart a set may have.
_MAX_SPARE = 3


@dataclass(frozen=True, slots=True, eq=False)
class Pairing:
    """Some pieces of the new model, and the old pieces from which they might be made."""

    targets: int
    sources: int
    #: The activations that would show it: the new ones in order, and the old ones by size.
    nodes: Sequence[int]
    among: Mapping[int, Sequence[int]]
    #: The other old kernels that have the same sizes and take the same input.
    rivals: Sequence[int]
    #: Its position among those, and what is equal for the same choice in another block.
    rank: int
    signature: Hashable
    #: Whether both go on alike: into an activation function, a rotary embedding or neither.
    is_alike: bool = True


class Frontier:
    """Each method gives lists of pairings that are equally likely, the likeliest list first."""

    def __init__(self, old: Reference, new: Flow) -> None:
        self._old, self._new = old.flow, new
        self._sizes = old.by_size.keys()
        self._sets = sorted(new.activations.items(), key=lambda each: each[1][0])
        self._smallest_first = sorted(self._old.activations, key=int.bit_count)
        self._next: tuple[int, dict[int, list[int]]] = -1, {}

    def exact(self, number: int, settled: int, spent: int, fed_by: int) -> Iterator[list[Pairing]]:
        """Pair the sets that have as many values."""
        sources = self._fed(spent, fed_by)
        by_size = grouped((self._old.size(each), each) for each in sources if each)
        found = (
            [
                self._pairing(targets, nodes, each, spent)
                for each in by_size[self._new.size(targets)]
            ]
            for targets, nodes in self._targets(number, settled)
        )
        return self._first_few(found)

    def loose(
        self, number: int, settled: int, spent: int, fed_by: int, is_last_resort: bool = False
    ) -> Iterator[list[Pairing]]:
        """Pair the sets whose kernels have as many values, and then those of few pieces.

        As a last resort, several layers may have no source at all.
        """
        old, new, sources = self._old, self._new, self._fed(spent, fed_by)
        sets = list(self._targets(number, settled))
        shared = [1 << n for n in members(spent) if len(old.uses[n]) > 1]
        by_kernels = grouped((old.size(each & old.kernels), each) for each in sources if each)

        def classes(targets: int, nodes: list[int], options: Sequence[int]) -> list[list[Pairing]]:
            size = new.size(targets)
            found = grouped((abs(old.size(each) - size), each) for each in options)
            return [
                [self._pairing(targets, nodes, x, spent) for x in found[n]] for n in sorted(found)
            ]

        def alike(targets: int) -> list[int]:
            found = by_kernels[new.size(targets & new.kernels)]
            return [
                x
                for x in found
                if (x & ~old.kernels).bit_count() <= targets.bit_count() + _MAX_SPARE
            ]

        def others(targets: int) -> list[int]:
            few = [x for x in sources if x.bit_count() <= targets.bit_count() + _MAX_SPARE]
            sizes = {new.size(1 << n) for n in members(targets)}
            tied = [x | tie for tie in shared if old.size(tie) in sizes for x in few]
            tried = {0, *alike(targets)}
            return [each for each in (*tied, *few) if each not in tried]

        nearest = self._first_few(x for each in sets for x in classes(*each, alike(each[0])))
        yield from itertools.islice(nearest, 2)
        # The old model may do without a bias or a norm, unless it has one of that size next.
        early = int(any(new.size(x) not in map(old.size, sources) for x, _ in sets[:1]))
        for targets, nodes in sets[:early]:
            yield [self._pairing(targets, nodes, 0, spent)]
        yield from nearest
        for targets, nodes in sets[:_MAX_SETS]:
            yield from classes(targets, nodes, others(targets))
        for targets, nodes in sets[early:_MAX_SETS] if is_last_resort else ():
            yield [self._pairing(targets, nodes, 0, spent)]

    def named(self, number: int, settled: int, spent: int, fed_by: int) -> Iterator[list[Pairing]]:
        """Pair ever larger sets with all that is left, for values that need no choice of source."""
        left = (1 << len(self._old.pieces)) - 1 & ~spent
        for targets, nodes in itertools.islice(self._targets(number, settled), 2 * _MAX_SETS):
            size, sets = self._new.size(targets), self._sources(spent)
            own = [x for each in sets if 0 < self._old.size(each) <= size for x in sets[each]]
            yield [Pairing(targets, left, *self._witnesses(nodes, own, 0), (), 0, None)]

    @staticmethod
    def _first_few(found: Iterator[list[Pairing]]) -> Iterator[list[Pairing]]:
        useful = set[int]()
        for pairings in filter(None, found):
            useful.update(each.targets for each in pairings if each.nodes)
            if len(useful) > _MAX_SETS:
                return
            yield pairings

    def _targets(self, number: int, settled: int) -> Iterator[tuple[int, list[int]]]:
        """Give the sets of open pieces that an activation needs with this one, and those nodes."""
        start = bisect.bisect_left(self._sets, self._new.first[number], key=lambda x: x[1][0])
        found: dict[int, list[int]] = {}
        for needs, nodes in itertools.islice(self._sets, start, None):
            if needs >> number & 1:
                if (needs & ~settled).bit_count() > _MAX_PIECES or len(found) > _MAX_PIECES // 4:
                    break
                found.setdefault(needs & ~settled, []).extend(nodes)

        def rank(pieces: int) -> tuple[object, ...]:
            """A kernel and its bias come before the kernel alone, as they fit fewer old layers."""
            counts = (pieces & self._new.kernels).bit_count(), pieces.bit_count()
            return counts != (1, 2), counts[1]

        return ((pieces, found[pieces]) for pieces in sorted(found, key=rank))

    def _sources(self, spent: int) -> dict[int, list[int]]:
        """Return the sets of unspent old pieces that an activation needs, with what each needs."""
        if self._next[0] != spent:
            found = grouped((needs & ~spent, needs) for needs in self._smallest_first)
            first = self._old.activations
            sets = sorted(found.items(), key=lambda each: first[each[1][0]][0])
            self._next = spent, {k: x for k, x in sets if k.bit_count() <= _MAX_PIECES}
        return self._next[1]

    def _fed(self, spent: int, fed_by: int) -> list[int]:
        """Return the sets that come after the old pieces from which the layer's input is made."""
        sets = self._sources(spent).items()
        return [each for each, found in sets if any(not fed_by & ~needs for needs in found)]

    def _pairing(self, targets: int, nodes: Sequence[int], sources: int, spent: int) -> Pairing:
        old, sets = self._old, self._sources(spent)
        own = [needs for needs in sets.get(sources & ~spent, ()) if not sources & ~needs]

        def sizes(pieces: int) -> list[int]:
            return sorted(old.size(1 << n) for n in members(old.main(pieces)))

        alike = [old.main(sources)]
        if sources in sets:
            count, inputs = alike[0].bit_count(), {needs & spent for needs in own}
            same = (
                x for x in sets if old.main(x).bit_count() == count and sizes(x) == sizes(sources)
            )
            fed = (x for x in same if any(needs & spent in inputs for needs in sets[x]))
            alike = list(dict.fromkeys(map(old.main, fed)))
        kernels = members(self._new.main(targets))
        signature = len(alike), *(self._new.pieces[n].info.shape for n in kernels)
        rivals = [each for each in alike if each != old.main(sources)]
        is_alike = not own or self._new.sequel(self._new.needs[nodes[0]]) == old.sequel(own[0])
        witnesses, rank = self._witnesses(nodes, own, sources), alike.index(old.main(sources))
        return Pairing(targets, sources, *witnesses, rivals, rank, signature, is_alike)

    def _witnesses(
        self, nodes: Sequence[int], sets: Sequence[int], sources: int
    ) -> tuple[list[int], dict[int, list[int]]]:
        """Return a few of the new nodes, and by size the old ones that need these `sets`."""
        old = self._old
        theirs = (at for needs in sets for at in old.activations[needs])
        among = grouped(
            (old.nodes[at].size, at) for at in theirs if old.nodes[at].sketch is not None
        )
        found = [at for at in sorted(nodes) if self._new.nodes[at].size in among]
        if any(old.pieces[n].cuts for n in members(sources)):
            # A fused layer's whole output has the same values, whichever part is which.
            found = [at for at in found if not self._new.is_fused(at)]
        found = [at for at in found if not self._is_copy(at, found)]
        return sorted({*found[:_FIRST_NODES], *found[-_LAST_NODES:]}), among

    def _is_copy(self, at: int, others: Sequence[int]) -> bool:
        node = self._new.nodes[at]
        return (
            node.kind == "move"
            and node.inputs[0] in others
            and self._new.nodes[node.inputs[0]].size == node.size
        )

    def inputs(self, nodes: Sequence[int], settled: int) -> list[int]:
        """Return the latest activations before some nodes that need no open piece."""
        flow, found, pending = self._new, set(), list(nodes)
        for at in pending:
            # The other model may pad within its convolution.
            if flow.needs[at] & ~settled or "pad" in flow.nodes[at].name.lower():
                pending += (
                    x
                    for x in flow.nodes[at].inputs
                    if flow.nodes[x].is_activation and x not in pending
                )
            elif flow.nodes[at].is_floating:
                found.add(at)
        return sorted(found)

    def after_all(self, nodes: Sequence[int], settled: int, kernels: int) -> list[int]:
        """Return the last few activations before some nodes that need all the kernels they do."""
        flow, pending = self._new, self.inputs(nodes, settled)
        for at in pending:
            needs = flow.needs[at] & kernels
            found = (x for x in flow.nodes[at].inputs if needs and flow.needs[x] & kernels == needs)
            pending += (x for x in found if flow.nodes[x].is_activation and x not in pending)
        found = (x for x in pending if flow.needs[x] & kernels and flow.nodes[x].is_floating)
        return sorted(x for x in found if flow.nodes[x].size in self._sizes)[-_FIRST_NODES:]
