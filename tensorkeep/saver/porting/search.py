"""Choose the new model's weights in the order of their use, so that its activations are the old's.

Each step takes the next piece with the fewest others that an activation needs with it, and tries
values made from the old pieces that are next in the same way. A value is right if the activation
then has the values of an old one, in any order. That leaves two things open, which show only later:
which of several layers on one input is which, and the order of a layer's outputs. So when no value
fits, the latest such choices are tried again.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference.arrangements import Arrangement
from tensorkeep.graph_mapping.inference.layouts import Shuffle, shuffles
from tensorkeep.graph_mapping.values import Value
from tensorkeep.runtime.tracing.runner import Backend
from tensorkeep.runtime.tracing.sketches import sketch_of
from tensorkeep.saver.porting.candidates import Candidates
from tensorkeep.saver.porting.flow import Flow, members, union
from tensorkeep.saver.porting.frontier import Frontier, Pairing
from tensorkeep.saver.porting.outputs import Tolerance, compare_outputs
from tensorkeep.saver.porting.pieces import WeightPiece
from tensorkeep.saver.porting.reference import NO_TWIN, Reference, Twin
from tensorkeep.saver.porting.replay import Replay

#: How many values are tried at one place in the model: by each way, and by all ways together.
_MAX_TRIALS = {"named": 8, "exact": 200, "loose": 2000, "shuffled": 1500, "reordered": 1500}
MAX_TRIALS, _FEW, _BATCH = 7_500, 24, 12
_Attempt = tuple[Pairing, Arrangement]
#: How much worse than the activations before it an activation may agree.
_GROWTH = 8
#: How many of the latest layers, and of the latest activations, a second look takes in.
_LAYERS = 4
#: Stands for the outputs, where the number of a piece is expected.
_END = -1


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class _Step:
    """One choice, and the state of the search after it."""

    values: Mapping[int, Value] = field(default_factory=dict)
    #: The new pieces that have a value or were passed over, and the old ones that are spent.
    settled: int = 0
    spent: int = 0
    #: The new pieces whose outputs' order a later layer has confirmed.
    closed: int = 0
    error: float = 0.0
    pairing: Pairing | None = None
    #: The old activation that confirmed it.
    twin: int = -1


class Search:
    """`record` records the new model again with some weights, if its route depends on them."""

    def __init__(
        self,
        old: Reference,
        new: Flow,
        backend: Backend,
        candidates: Candidates,
        tolerance: Tolerance,
        max_trials: int = MAX_TRIALS,
        *,
        fixed: Mapping[str, Value] = {},
        record: Callable[[Mapping[str, Value]], Flow] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        self._old, self._backend, self._candidates = old, backend, candidates
        self._tolerance, self._record, self._progress = tolerance, record, progress
        self._fixed, self._max_trials = fixed, max_trials
        self.trials = self._limit = 0
        #: For each piece that has a value, the layer at which a pass confirmed it.
        self.places: dict[WeightPiece, str] = {}
        #: The reorderings that were right, by the shapes of the kernels that they were for.
        self._reorderings: dict[Hashable, list[tuple[Shuffle, int, tuple[int, ...]]]] = {}
        #: Which of several old layers on one input was right, where the first was not.
        self._ranks: dict[Hashable, int] = {}
        self._nearest: tuple[Twin, Pairing, Arrangement] | None = None
        #: For each kind of operation, whether its weights have needed the "loose" way.
        self._ways: dict[str, str] = {}
        #: Whether the first values offered have so far been from the right sources.
        self._trusts_names = True
        self._feeding: tuple[int, _Step | None, bool, int] = _END, None, False, 0
        self._start(new, {}, _Step())

    def _start(self, flow: Flow, chosen: Mapping[WeightPiece, Value], state: _Step) -> None:
        self._flow, self._frontier = flow, Frontier(self._old, flow)
        self._replay = Replay(flow, self._backend, self._candidates.read)
        self._carried = {piece: x for piece, x in chosen.items() if piece not in flow.numbers}
        found = {flow.numbers[piece]: x for piece, x in chosen.items() if piece in flow.numbers}
        self._recorded = settled = union(1 << number for number in found)
        self._steps: list[_Step] = []
        self._push(replace(state, values=found, settled=settled, closed=settled, pairing=None))
        outputs = [flow.needs[at] for at in flow.tape.outputs.values()]
        self._wanted = union(outputs) or ~0

    @property
    def chosen(self) -> dict[WeightPiece, Value]:
        return self._carried | {self._flow.pieces[n]: x for n, x in self._replay.chosen.items()}

    @property
    def _state(self) -> _Step:
        return self._steps[-1]

    def _push(self, step: _Step) -> None:
        self._steps.append(step)
        self._replay.choose(step.values)

    def _rewind(self, length: int) -> None:
        undone = {n: None for step in self._steps[length:] for n in step.values}
        del self._steps[length:]
        earlier = {n: x for step in self._steps for n, x in step.values.items() if n in undone}
        self._replay.choose(undone | earlier)

    def run(self, until: int | None = None) -> bool:
        """Settle every piece, or all that the node `until` needs. Tell whether that succeeded.

        If not, the piece at which it stopped gets its likeliest value.
        """
        if until is not None:
            self._wanted = self._flow.needs[until]
        while until is None or self._wanted & ~self._state.settled:
            number, self._limit, self._nearest = self._next(), self.trials + self._max_trials, None
            if number == _END and not self._differing():
                break
            if number != _END and not self._wanted >> number & 1:
                self._settle_if_easy(number)
            elif not self._solve(number):
                self._guess(number)
                return False
            if self._progress:
                used = [n for n, uses in enumerate(self._flow.uses) if uses]
                self._progress(self._state.settled.bit_count(), len(used))
        return True

    def _settle_if_easy(self, number: int) -> None:
        """Settle a piece that the outputs do not need, or pass over it."""
        if not self._settle(number, "exact"):
            self._push(replace(self._later(), settled=self._state.settled | 1 << number))

    def _later(self) -> _Step:
        return replace(self._state, values={}, pairing=None)

    def _next(self) -> int:
        settled = self._state.settled
        number = (~settled & (settled + 1)).bit_length() - 1
        return number if number < len(self._flow.pieces) and self._flow.uses[number] else _END

    def _differing(self) -> list[int]:
        """Return the nodes of the outputs that are not yet those of the old model."""
        nodes = self._flow.tape.outputs
        arrays = dict(self._replay.arrays(list(nodes.values()), {}))
        if len(arrays) < len(set(nodes.values())):
            return list(nodes.values())
        outputs = {name: arrays[at] for name, at in nodes.items()}
        found = compare_outputs(self._old.outputs, outputs, self._tolerance)
        return [nodes[name] for name in found.differing]

    def _solve(self, number: int) -> bool:
        """Get past a piece, or nearer to that, by the cheapest way that works."""
        return (
            self._step(number)
            or self._record_again()
            or self._settle(number, "named")
            or self._reorder(number, "rotary")
            or self._backtrack(number, 1, "rotary")
            or self._reorder(number, "any")
            or self._settle(number, "exact")
            or self._settle(number, "shuffled", most=8 * _FEW)
            or self._settle(number, "loose")
            or self._settle(number, "shuffled")
            or self._backtrack(number, 1, "any")
            or self._take_nearest()
        )

    def _step(self, number: int) -> bool:
        """Try what is quick: the reorderings that have worked, and the likeliest values."""
        if self._reorder(number, "usual"):
            return True
        if number == _END:
            return False
        if self._is_stale():
            return self._settle(number, "exact", most=_FEW)
        kind = self._flow.nodes[self._flow.first[number]].kind
        if self._ways.get(kind) == "loose" and self._settle(number, "loose", most=_FEW):
            return True
        if not self._fed_by(number)[0]:
            return self._settle(number, "exact", most=_FEW)
        return any(self._settle(number, way, most=4 * _FEW) for way in ("exact", "loose"))

    @property
    def _close_enough(self) -> float:
        tolerance = self._tolerance
        return min(max(tolerance.rounding, _GROWTH * self._state.error), tolerance.of_layers)

    def _twins(
        self, nodes: Sequence[int], trial: Mapping[int, Value], among: Mapping[int, Sequence[int]]
    ) -> Iterator[Twin]:
        """Give each node's twin `among` the old nodes of its size. `nodes` are in order."""
        self.trials += bool(trial)
        for _, array in self._replay.arrays(nodes, trial):
            yield self._old.twin(sketch_of(array), among.get(array.size, ()))

    def _levels(self, nodes: Sequence[int], trial: Mapping[int, Value]) -> list[int]:
        twins = self._twins(nodes, trial, self._old.by_size)
        return [*(x.level(self._close_enough) for x in twins), *[0] * len(nodes)][: len(nodes)]

    def _fed_by(self, number: int) -> tuple[bool, int]:
        """Tell whether what a piece is applied to has twins, and which old pieces those need."""
        if self._feeding[:2] != (number, self._state):
            inputs = self._frontier.inputs(self._flow.uses[number][:1], self._state.settled)
            twins = list(self._twins(inputs, {}, self._old.by_size))
            found = [each.at for each in twins if each.level(self._close_enough)]
            needs = union(self._old.flow.needs[at] for at in found) & self._state.spent
            self._feeding = number, self._state, len(found) == len(inputs), needs
        return self._feeding[2:]

    def _attempts(
        self, number: int, way: str, only: int = 0, *, blind: bool = False
    ) -> Iterator[_Attempt]:
        return _interleaved(self._rows(number, way, only, blind))

    def _rows(self, number: int, way: str, only: int, blind: bool) -> Iterator[Iterator[_Attempt]]:
        """Give the attempts with each old layer, the likeliest layer first."""
        state, candidates, frontier = self._state, self._candidates, self._frontier
        main = frontier.main
        find = {"loose": frontier.loose, "named": frontier.named}.get(way, frontier.exact)
        for found in find(number, state.settled, state.spent, self._fed_by(number)[1]):
            pairings = [x for x in found if only in (0, main(x.sources)) and (x.nodes or blind)]
            offers: list[Callable[..., Iterator[Arrangement]]] = [
                candidates.given,
                candidates.inferred,
                partial(candidates.arranged, exact=way == "exact"),
            ]
            if way == "named":
                offers = offers[:1]
            elif way == "shuffled" and pairings:
                lengths = {n for x in self._pieces(pairings[0])[0] for n in x.info.shape}
                offers = [partial(candidates.shuffled, shuffles=self._shuffles(number, lengths))]

            def rank(each: Pairing) -> tuple[bool, ...]:
                """Call order decides, unless names or another order have been right so far."""
                is_named = self._trusts_names and any(candidates.given(*self._pieces(each)))
                return self._ranks.get(each.signature) != each.rank, not each.is_alike, not is_named

            keys = self._old.flow.keys
            layers = grouped(((*keys(main(x.sources))[:1],), x) for x in sorted(pairings, key=rank))
            yield from (self._offered(each, offers) for each in layers.values())

    def _offered(
        self, pairings: Sequence[Pairing], offers: Sequence[Callable[..., Iterator[Arrangement]]]
    ) -> Iterator[tuple[Pairing, Arrangement]]:
        for offer in offers:
            rows = [zip(itertools.repeat(each), offer(*self._pieces(each))) for each in pairings]
            yield from (each for row in itertools.zip_longest(*rows) for each in row if each)

    def _pieces(self, pairing: Pairing) -> tuple[list[WeightPiece], list[WeightPiece]]:
        targets = [self._flow.pieces[n] for n in members(pairing.targets)]
        return targets, [self._old.flow.pieces[n] for n in members(pairing.sources)]

    def _trial(self, pairing: Pairing, found: Arrangement) -> dict[int, Value]:
        trial = dict(zip(members(pairing.targets), found.values, strict=True))
        pieces = ((number, self._flow.pieces[number]) for number in trial)
        return trial | {n: x.of(self._fixed[x.key]) for n, x in pieces if x.key in self._fixed}

    def _settle(self, number: int, way: str, only: int = 0, most: int = 0) -> bool:
        """Give a piece, and those that go with it, the first values that an old activation confirms."""
        limit, seen = min(self._limit, self.trials + (most or _MAX_TRIALS[way])), set()
        tries = 0
        for pairing, found in self._attempts(number, way, only) if number != _END else ():
            if self.trials >= limit or tries > _MAX_TRIALS[way]:
                break
            tries += 1
            trial = self._trial(pairing, found)
            if (text := (pairing.sources, *map(str, trial.values()))) not in seen:
                seen.add(text)
                for twin in self._twins(pairing.nodes, trial, pairing.among):
                    if twin.error <= self._close_enough:
                        self._take(twin, pairing, self._turned(twin, pairing, found))
                        if self._flow.size(pairing.targets) != self._old.flow.size(pairing.sources):
                            self._ways[self._flow.nodes[self._flow.first[number]].kind] = way
                        return True
                    if not only and 2 * twin.error < (self._nearest or [NO_TWIN])[0].error:
                        self._nearest = twin, pairing, found
        return False

    def _turned(self, twin: Twin, pairing: Pairing, found: Arrangement) -> Arrangement:
        """Turn a convolution's window, if that puts the values that it gives in the right order.

        A transposed convolution whose windows do not overlap gives the same values either way.
        """
        is_window = (
            self._flow.nodes[self._flow.first[next(members(pairing.targets))]].kind == "convolution"
        )
        for other in (
            self._candidates.turned(found)
            if is_window and twin.level(self._close_enough) < 2
            else ()
        ):
            twins = self._twins(pairing.nodes, self._trial(pairing, other), pairing.among)
            if any(each.level(self._close_enough) == 2 for each in twins):
                return other
        return found

    def _take(self, twin: Twin, pairing: Pairing, found: Arrangement) -> None:
        state, flow, node = self._state, self._flow, pairing.nodes[0]
        before = flow.needs[node] & ~pairing.targets if pairing.targets & flow.kernels else 0
        step = _Step(
            values=self._trial(pairing, found),
            settled=state.settled | pairing.targets,
            spent=state.spent | self._old.flow.needs[twin.at],
            closed=state.closed | before,
            error=max(state.error, twin.error),
            pairing=pairing,
            twin=twin.at,
        )
        self._push(step)
        self._candidates.confirm(found.labels)
        if all(flow.pieces[n].key in self._candidates.first for n in step.values):
            self._trusts_names &= any(self._candidates.given(*self._pieces(pairing)))
        for number in members(pairing.targets):
            self.places[flow.pieces[number]] = flow.nodes[flow.first[number]].layer

    def _take_nearest(self) -> bool:
        """Take a value that agrees less well than those before it, but within the tolerance."""
        if self._nearest is None or self._nearest[0].error > self._tolerance.of_layers:
            return False
        self._take(*self._nearest)
        return True

    def _guess(self, number: int) -> None:
        if (
            number != _END
            and self._trusts_names
            and self._flow.pieces[number].key in self._candidates.first
        ):
            return
        attempts = (
            self._attempts(number, way, blind=True) for way in ("exact", "loose") if number != _END
        )
        for pairing, found in itertools.islice(itertools.chain(*attempts), 1):
            self._push(replace(self._later(), values=self._trial(pairing, found)))

    def _is_stale(self) -> bool:
        """Tell whether a choice of route, such as a router's, has got its weights since the pass."""
        settled = self._state.settled
        routes = self._frontier.routes if self._record else ()
        return any(not needs & ~settled and needs & ~self._recorded for needs in routes)

    def _record_again(self) -> bool:
        if not (self._record and self._is_stale()):
            return False
        chosen = self.chosen
        self._start(self._record(self._candidates.wholes(chosen)), chosen, self._state)
        return True

    def _stuck_at(self, number: int) -> list[int]:
        return self._differing() if number == _END else self._flow.uses[number][:1]

    def _backtrack(self, number: int, floor: int, reach: str) -> bool:
        """Try other old layers on the same input for the steps from `floor` on, the latest first."""
        steps, nearest = list(self._steps), self._nearest
        needs = union(self._flow.needs[at] for at in self._stuck_at(number))
        for at, rival in self._rivals(steps, floor, needs):
            self._rewind(at)
            pairing = steps[at].pairing
            assert pairing
            first = next(members(pairing.targets))
            way = (
                "exact"
                if self._flow.size(pairing.targets) == self._old.flow.size(pairing.sources)
                else "loose"
            )
            is_other = self._settle(first, "exact", rival, _FEW) or (
                way == "loose" and self._settle(first, way, rival, _FEW)
            )
            if is_other and self._advance(number, at + 1, reach):
                taken = (step.pairing for step in self._steps[at:] if step.pairing)
                self._ranks.update((each.signature, each.rank) for each in taken if each.rivals)
                return True
            self._rewind(at)
            for step in steps[at:]:
                self._push(step)
        self._nearest = nearest
        return False

    def _rivals(self, steps: Sequence[_Step], floor: int, needs: int) -> Iterator[tuple[int, int]]:
        """Give each step's other sources, unless an activation since has taken in both."""
        met, taken = list[int](), 0
        for at in reversed(range(floor, len(steps))):
            if pairing := steps[at].pairing:
                # A layer on another branch may have taken the source of one on this branch.
                is_behind = pairing.targets & needs
                for rival in (each for each in pairing.rivals if is_behind or each & taken):
                    both = rival | self._frontier.main(pairing.sources)
                    if all(both & ~each for each in met) and self.trials < self._limit:
                        yield at, rival
                met.append(self._old.flow.needs[steps[at].twin])
                taken |= pairing.sources * bool(is_behind)

    def _advance(self, goal: int, floor: int, reach: str) -> bool:
        """Go on from a changed step, until the piece `goal` is settled."""
        while goal == _END or not self._state.settled >> goal & 1:
            number = self._next()
            if number == _END and not self._differing():
                break
            if number != _END and not self._wanted >> number & 1:
                self._settle_if_easy(number)
            elif not (
                self._step(number)
                or self._reorder(number, reach)
                or self._backtrack(number, floor, reach)
            ):
                return False
        return True

    def _shuffles(self, number: int, lengths: set[int]) -> list[Shuffle]:
        """Return the shuffles that the shapes of both models' latest activations suggest."""
        flow, state = self._flow, self._state
        end = max(self._stuck_at(number), default=0)
        kernels = flow.kernels & state.settled & ~state.closed & flow.needs[end]
        start = min((flow.uses[n][0] for n in [*members(kernels)][-_LAYERS:]), default=0)
        twins = [step.twin for step in self._steps[-_LAYERS:] if step.pairing] or [0]
        old = self._old.flow.nodes[min(twins) : max(twins) + 2 * (end - start) + 20]
        nodes = (node for node in (*flow.nodes[start : end + 1], *old) if node.is_activation)
        return shuffles(lengths, {side for node in nodes for side in node.shape})

    def _reorder(self, number: int, reach: str) -> bool:
        """Shuffle the outputs of some of the latest layers, if later activations then agree better."""
        if (by_habit := reach == "usual") and not self._reorderings:
            return False
        flow, state, stuck = self._flow, self._state, self._stuck_at(number)
        recent = state.settled & ~state.closed & union(flow.needs[at] for at in stuck)
        recent &= ~union(flow.by_key.get(key, 0) for key in self._fixed)
        kernels = [n for n in members(recent & flow.kernels) if n in self._replay.chosen][-_LAYERS:]
        shapes = tuple(flow.pieces[n].info.shape for n in kernels)
        if not kernels or (by_habit and shapes not in self._reorderings):
            return False
        probes = self._frontier.after_all(stuck, state.settled, union(1 << n for n in kernels))
        levels = self._levels(probes, {})
        if not probes or levels[-1] == 2:
            return False
        ways: Iterable[tuple[Shuffle, int, tuple[int, ...]]] = self._reorderings.get(shapes, [])
        if not by_habit:
            sizes = sorted(range(1, len(kernels) + 1), key=lambda size: size != 2)
            subsets = [
                x for size in sizes for x in itertools.combinations(range(len(kernels)), size)
            ]
            found = self._shuffles(number, {side for shape in shapes for side in shape})
            if reach == "rotary":
                found = [x for x in found if x.is_rotary and x.rows * x.columns == x.period]
                subsets = [each for each in subsets if len(each) == 2]
            ways = itertools.product(found, (0, -1, 1)[: max(map(len, shapes))], subsets)
        limit = min(self._limit, self.trials + _MAX_TRIALS["reordered"])
        for way in itertools.takewhile(lambda _: self.trials < limit, ways):
            trial = self._reordered([kernels[n] for n in way[2]], recent, *way[:2])
            if trial and self._levels(probes, trial)[::-1] > levels[::-1]:
                self._push(replace(self._later(), values=trial))
                self._reorderings.setdefault(shapes, []).extend([way] * (not by_habit))
                return True
        return False

    def _reordered(
        self, kernels: Sequence[int], recent: int, shuffle: Shuffle, axis: int
    ) -> dict[int, Value]:
        """Shuffle one axis of some kernels, and the biases and norms that follow each of them."""
        flow, chosen, trial = self._flow, self._replay.chosen, {}
        if any(chosen[n].info.shape[axis] % shuffle.period for n in kernels):
            return {}
        for number in (n for n in members(recent & ~flow.kernels) if n in chosen):
            behind = flow.needs[flow.uses[number][0]] & recent & flow.kernels
            shape = chosen[number].info.shape
            long = [axis for axis, side in enumerate(shape) if side > 1][-1:]
            if behind.bit_length() - 1 in kernels and long and shape[long[0]] % shuffle.period == 0:
                trial[number] = shuffle.apply(chosen[number], long[0])
        return trial | {n: shuffle.apply(chosen[n], axis) for n in kernels}


def _interleaved(rows: Iterator[Iterator[_Attempt]]) -> Iterator[_Attempt]:
    """Take from each row in turn, and from the n-th row an n-th as often as from the first."""
    pending: list[tuple[int, int, Iterator[_Attempt] | None]] = [(1, 1, None)]
    while pending:
        cost, number, row = heapq.heappop(pending)
        if row is None and (row := next(rows, None)) is not None:
            heapq.heappush(pending, (number + 1, number + 1, None))
        count = 0
        for count, each in enumerate(itertools.islice(row or (), _BATCH), 1):  # noqa: B007
            yield each
        if count == _BATCH:
            heapq.heappush(pending, (cost + number, number, row))
