"""Give the next piece, and those that go with it, values that an old activation confirms."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference.arrangements import Arrangement
from tensorkeep.graph_mapping.inference.layouts import Exchange, Shuffle, exchanges, shuffles
from tensorkeep.graph_mapping.values import Value
from tensorkeep.saver.porting.candidates import Candidates
from tensorkeep.saver.porting.flow import members, union
from tensorkeep.saver.porting.frontier import Pairing
from tensorkeep.saver.porting.pieces import WeightPiece
from tensorkeep.saver.porting.reference import NO_TWIN, Twin
from tensorkeep.saver.porting.trail import END, Choice, Trail

#: Which values are tried: the files' own for ever larger sets of pieces, those of sources with as
#: many values, those with an axis shuffled, those of other sources that go on alike, those of any
#: other sources, or those too that need no source.
Way = Literal["named", "exact", "shuffled", "alike", "loose", "loosest"]
_Attempt = tuple[Pairing, Arrangement]
_Offer = Callable[[Sequence[WeightPiece], Sequence[WeightPiece]], Iterator[Arrangement]]
#: How many values from one old layer are tried before the next has its turn.
_BATCH = 12


@dataclass
class Lessons:
    """What earlier layers have shown, which decides only what is tried first."""

    #: Which of several old layers on one input was right, by the pairing's signature.
    ranks: dict[Hashable, int] = field(default_factory=dict)
    #: The kinds of operation whose weights have had more or fewer values than their sources.
    loose_kinds: set[str] = field(default_factory=set)
    #: Whether the values that the files gave have so far been from the right sources.
    trusts_names: bool = True


class Settler:
    """The keys in `fixed` take no other values than those."""

    def __init__(
        self, trail: Trail, candidates: Candidates, fixed: Mapping[str, Value], lessons: Lessons
    ) -> None:
        self._trail, self._flow, self._candidates = trail, trail.flow, candidates
        self._fixed, self._lessons = fixed, lessons
        #: The value that came nearest, of those that failed.
        self.nearest: tuple[Twin, Pairing, Arrangement] | None = None
        self._feeding: tuple[int, Choice | None, bool, int] = END, None, False, 0

    def kind(self, number: int) -> str:
        """Return the kind of the operation that takes a piece."""
        return self._flow.nodes[self._flow.first[number]].kind

    def fed_by(self, number: int) -> tuple[bool, int]:
        """Tell whether what a piece is applied to has twins, and which old pieces those need."""
        trail = self._trail
        if self._feeding[:2] != (number, trail.state):
            inputs = trail.frontier.inputs(trail.stuck_at(number), trail.state.settled)
            twins = trail.twins(inputs, {}, trail.old.by_size)
            found = [each.at for each in twins if each.level(trail.close_enough)]
            needs = union(trail.old.flow.needs[at] for at in found) & trail.state.spent
            self._feeding = number, trail.state, len(found) == len(inputs), needs
        return self._feeding[2:]

    def ends_early(self, number: int) -> bool:
        """Tell whether a piece's layer goes into an activation function, and no exact source does.

        The old layer then gets a further bias first, as a recurrent layer's gate may.
        """
        if self.kind(number) not in ("product", "convolution"):
            return False
        state, flow = self._trail.state, self._flow
        found = next(
            self._trail.frontier.exact(number, state.settled, state.spent, self.fed_by(number)[1]),
            [],
        )
        is_activated = any(
            flow.sequel(flow.needs[at]) == "activation" for x in found for at in x.nodes[:1]
        )
        return is_activated and not any(each.is_alike for each in found)

    def settle(self, number: int, way: Way, most: int, only: int = 0) -> bool:
        """Take the first of `most` values that is confirmed. `only` limits the old kernels."""
        if number == END:
            return False
        trail, seen = self._trail, set[object]()
        for pairing, found in itertools.islice(self._attempts(number, way, only), 4 * most):
            if trail.trials_left <= 0 or len(seen) >= most:
                break
            trial = self._trial(pairing, found)
            text = pairing.sources, *map(str, trial.values())
            for twin in () if text in seen else trail.twins(pairing.nodes, trial, pairing.among):
                if twin.error <= trail.close_enough:
                    self._take(twin, pairing, self._turned(number, twin, pairing, found))
                    return True
                if not only and 2 * twin.error < (self.nearest or [NO_TWIN])[0].error:
                    self.nearest = twin, pairing, found
            seen.add(text)
        return False

    def take_nearest(self) -> bool:
        """Take a value that agrees less well than those before it, if within the tolerance."""
        if self.nearest is None or self.nearest[0].error > self._trail.tolerance.of_layers:
            return False
        self._take(*self.nearest)
        return True

    def guess(self, number: int) -> None:
        """Give a piece its likeliest value, unconfirmed, unless the files have one to believe."""
        key = self._flow.pieces[number].key
        if not (self._lessons.trusts_names and key in self._candidates.first):
            ways: tuple[Way, ...] = ("exact", "loose")
            attempts = (self._attempts(number, way, 0, is_blind=True) for way in ways)
            for pairing, found in itertools.islice(itertools.chain(*attempts), 1):
                self._trail.change(self._trial(pairing, found))

    def _attempts(
        self, number: int, way: Way, only: int, *, is_blind: bool = False
    ) -> Iterator[_Attempt]:
        """Give the values to try. With `is_blind` there need be no activation to confirm them."""
        state, frontier, old = self._trail.state, self._trail.frontier, self._trail.old.flow
        finders = {"named": frontier.named, "loose": frontier.loose, "alike": frontier.loose}
        finders["loosest"] = partial(frontier.loose, is_last_resort=True)
        find = finders.get(way, frontier.exact)

        def rows() -> Iterator[Iterator[_Attempt]]:
            for found in find(number, state.settled, state.spent, self.fed_by(number)[1]):
                usable = [x for x in found if only in (0, old.main(x.sources))]
                if way == "alike":
                    usable = [x for x in usable if x.is_alike and x.sources & old.kernels]
                pairings = sorted((x for x in usable if x.nodes or is_blind), key=self._rank)
                layers = grouped(((*old.keys(old.main(x.sources))[:1],), x) for x in pairings)
                yield from (self._offered(number, way, each) for each in layers.values())

        return _interleaved(rows())

    def _rank(self, pairing: Pairing) -> tuple[bool, ...]:
        """Order old layers on one input. Where nothing here tells, they stay in call order."""
        is_named = self._lessons.trusts_names and self._is_given(pairing)
        is_usual = self._lessons.ranks.get(pairing.signature) == pairing.rank
        return not is_usual, not pairing.is_alike, not is_named

    def _is_given(self, pairing: Pairing) -> bool:
        return any(self._candidates.given(*self._pieces(pairing)))

    def _offered(self, number: int, way: Way, pairings: Sequence[Pairing]) -> Iterator[_Attempt]:
        """Give the values from one old layer: what the files say, then what the shapes allow."""
        candidates = self._candidates
        offers: list[_Offer] = [candidates.given]
        if way == "shuffled":
            lengths = {side for each in self._pieces(pairings[0])[0] for side in each.info.shape}
            stuck = self._trail.stuck_at(number)
            found: list[Shuffle | Exchange] = [
                *exchanges(self._trail.joins(stuck)),
                *shuffles(lengths, self._trail.sides(stuck)),
            ]
            offers = [partial(candidates.shuffled, shuffles=found)]
        elif way != "named":
            offers += [candidates.inferred, partial(candidates.arranged, exact=way == "exact")]
        for offer in offers:
            rows = [zip(itertools.repeat(each), offer(*self._pieces(each))) for each in pairings]
            yield from (each for row in itertools.zip_longest(*rows) for each in row if each)

    def _pieces(self, pairing: Pairing) -> tuple[list[WeightPiece], list[WeightPiece]]:
        targets = [self._flow.pieces[n] for n in members(pairing.targets)]
        return targets, [self._trail.old.flow.pieces[n] for n in members(pairing.sources)]

    def _trial(self, pairing: Pairing, found: Arrangement) -> dict[int, Value]:
        trial = dict(zip(members(pairing.targets), found.values, strict=True))
        pieces = ((number, self._flow.pieces[number]) for number in trial)
        return trial | {n: x.of(self._fixed[x.key]) for n, x in pieces if x.key in self._fixed}

    def _turned(self, number: int, twin: Twin, pairing: Pairing, found: Arrangement) -> Arrangement:
        """Turn a convolution's window, if that puts the values that it gives in the right order.

        A transposed convolution whose windows do not overlap gives the same values either way.
        """
        trail = self._trail
        if self.kind(number) == "convolution" and twin.level(trail.close_enough) < 2:
            for other in self._candidates.turned(found):
                twins = trail.twins(pairing.nodes, self._trial(pairing, other), pairing.among)
                if any(each.level(trail.close_enough) == 2 for each in twins):
                    return other
        return found

    def _take(self, twin: Twin, pairing: Pairing, found: Arrangement) -> None:
        state, flow, old = self._trail.state, self._flow, self._trail.old.flow
        before = flow.needs[pairing.nodes[0]] & ~pairing.targets
        step = Choice(
            values=self._trial(pairing, found),
            settled=state.settled | pairing.targets,
            spent=state.spent | old.needs[twin.at],
            closed=state.closed | (before if pairing.targets & flow.kernels else 0),
            error=max(state.error, twin.error),
            pairing=pairing,
            twin=twin.at,
        )
        self._trail.push(step)
        self._candidates.confirm(found.labels)
        if flow.size(pairing.targets) != old.size(step.spent & ~state.spent):
            self._lessons.loose_kinds.add(self.kind(next(members(pairing.targets))))
        if self._candidates.first.keys() >= set(flow.keys(pairing.targets)):
            self._lessons.trusts_names &= self._is_given(pairing)


def _interleaved(rows: Iterator[Iterator[_Attempt]]) -> Iterator[_Attempt]:
    """Take from each row in turn, and from the n-th row an n-th as often as from the first."""
    pending: list[tuple[int, int, Iterator[_Attempt] | None]] = [(1, 1, None)]
    while pending:
        cost, number, row = heapq.heappop(pending)
        if row is None and (row := next(rows, None)) is not None:
            heapq.heappush(pending, (number + 1, number + 1, None))
        count = 0
        for each in itertools.islice(row or (), _BATCH):
            count += 1
            yield each
        if count == _BATCH:
            heapq.heappush(pending, (cost + number, number, row))
