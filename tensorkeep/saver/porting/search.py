"""Choose the new model's weights in the order of their use, so that its activations are the old's.

Each step takes the next piece with the fewest others that an activation needs with it, and tries
values made from the old pieces that are next in the same way. A value is right if the activation
then has the values of an old one, in any order. That leaves two things open, which show only later:
which of several layers on one input is which, and the order of a layer's outputs. So when no value
fits, the latest such choices are tried again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorkeep.executor import Progress
from tensorkeep.graph_mapping.values import Value
from tensorkeep.runtime.tracing.runner import TensorLibrary
from tensorkeep.saver.porting.candidates import Candidates
from tensorkeep.saver.porting.flow import Flow, members, union
from tensorkeep.saver.porting.outputs import Tolerance
from tensorkeep.saver.porting.pieces import WeightPiece
from tensorkeep.saver.porting.reference import Reference
from tensorkeep.saver.porting.reordering import Reach, Reorderer
from tensorkeep.saver.porting.replay import Replay
from tensorkeep.saver.porting.settling import Lessons, Settler
from tensorkeep.saver.porting.trail import END, Choice, Trail

#: How many values are tried at one place in the model, before the search gives up.
MAX_TRIALS = 7_500
_FEW, _SOME, _MANY = 24, 96, 1_800
#: How often the new model is recorded again, at most.
MAX_RECORDINGS = 256


class Search:
    """The keys in `fixed` keep those values.

    `record` records the new model again with some weights, which is needed where they choose its
    route, as a router does.
    """

    def __init__(
        self,
        old: Reference,
        new: Flow,
        backend: TensorLibrary,
        candidates: Candidates,
        tolerance: Tolerance,
        fixed: Mapping[str, Value] | None = None,
        record: Callable[[Mapping[str, Value]], Flow] | None = None,
    ) -> None:
        self._old, self._backend, self._candidates = old, backend, candidates
        self._tolerance, self._fixed, self._record = tolerance, fixed or {}, record
        self._lessons, self._reorderer, self._recordings = Lessons(), Reorderer(), 0
        self._start(new, {}, Choice())

    def _start(self, flow: Flow, chosen: Mapping[WeightPiece, Value], state: Choice) -> None:
        self._carried = {piece: x for piece, x in chosen.items() if piece not in flow.numbers}
        found = {flow.numbers[piece]: x for piece, x in chosen.items() if piece in flow.numbers}
        settled = union(1 << number for number in found)
        first = replace(state, values=found, settled=settled, closed=settled, pairing=None)
        replay = Replay(flow, self._backend, self._candidates.read)
        self.flow, self._trail = flow, Trail(self._old, flow, replay, self._tolerance, first)
        self._settler = Settler(self._trail, self._candidates, self._fixed, self._lessons)
        self._wanted = union(flow.needs[at] for at in flow.tape.outputs.values()) or ~0

    @property
    def chosen(self) -> dict[WeightPiece, Value]:
        found = self._trail.replay.chosen.items()
        return self._carried | {self.flow.pieces[number]: value for number, value in found}

    def run(
        self, until: int | None = None, trials: int = MAX_TRIALS, progress: Progress | None = None
    ) -> bool:
        """Settle every piece, or all that the node `until` needs. Tell whether that succeeded.

        If not, the piece at which it stopped gets its likeliest value.
        """
        if until is not None:
            self._wanted = self.flow.needs[until]
        while until is None or self._wanted & ~self._trail.state.settled:
            number = self._trail.next()
            self._trail.trials_left, self._settler.nearest = trials, None
            if number == END and not self._trail.differing():
                break
            if not (self._pass_over(number) or self._solve(number)):
                if number != END:
                    self._settler.guess(number)
                return False
            if progress:
                progress(self._trail.state.settled.bit_count(), len(self.flow.first))
        return True

    def _pass_over(self, number: int) -> bool:
        """If the outputs do not need a piece, settle it only if that is easy, and return True."""
        if number == END or self._wanted >> number & 1:
            return False
        if not self._settler.settle(number, "exact", _FEW):
            self._trail.change({}, passed_over=1 << number)
        return True

    def _solve(self, number: int) -> bool:
        """Get past a piece, or nearer to that, by the cheapest way that works."""
        settle = self._settler.settle
        return (
            self._step(number)
            or self._record_again()
            or settle(number, "named", _FEW)
            or self._reorder(number, "rotary")
            or self._backtrack(number, 1, "rotary")
            or self._reorder(number, "any")
            or settle(number, "exact", 2 * _SOME)
            or settle(number, "shuffled", 2 * _SOME)
            or settle(number, "loose", _MANY)
            or settle(number, "shuffled", _MANY)
            or settle(number, "loosest", 2 * _SOME)
            or self._backtrack(number, 1, "any")
            or self._settler.take_nearest()
        )

    def _step(self, number: int) -> bool:
        """Try what is quick: the reorderings that have worked, and the likeliest values."""
        settler = self._settler
        if (is_done := self._reorder(number, "usual")) or number == END:
            return is_done
        if self._is_stale():
            return settler.settle(number, "exact", _FEW)
        if settler.ends_early(number) and settler.settle(number, "alike", _FEW):
            return True
        is_loose = settler.kind(number) in self._lessons.loose_kinds
        if is_loose and settler.settle(number, "loose", _FEW):
            return True
        if not settler.fed_by(number)[0]:
            return settler.settle(number, "exact", _FEW)
        return settler.settle(number, "exact", _SOME) or settler.settle(number, "loose", _SOME)

    def _reorder(self, number: int, reach: Reach) -> bool:
        return self._reorderer.reorder(self._trail, number, reach, self._fixed)

    def _is_stale(self) -> bool:
        """Tell whether a choice of route has got all of its weights since the pass was recorded."""
        if self._record is None or self._recordings >= MAX_RECORDINGS:
            return False
        then, now = self._trail.steps[0].settled, self._trail.state.settled
        return any(needs & ~then and not needs & ~now for needs in self.flow.routes)

    def _record_again(self) -> bool:
        if not (self._record and self._is_stale()):
            return False
        chosen, self._recordings = self.chosen, self._recordings + 1
        self._start(self._record(self._candidates.wholes(chosen)), chosen, self._trail.state)
        return True

    def _backtrack(self, number: int, floor: int, reach: Reach) -> bool:
        """Try other old layers for the steps from `floor` on, the latest step first."""
        trail, settler = self._trail, self._settler
        steps, nearest = list(trail.steps), settler.nearest
        needs = union(self.flow.needs[at] for at in trail.stuck_at(number))
        for at, first, rival in self._rivals(steps, floor, needs):
            trail.rewind(at)
            is_other = settler.settle(first, "exact", _FEW, rival)
            if not is_other and settler.kind(first) in self._lessons.loose_kinds:
                is_other = settler.settle(first, "loose", _FEW, rival)
            if is_other and self._advance(number, at + 1, reach):
                taken = (step.pairing for step in trail.steps[at:] if step.pairing)
                self._lessons.ranks.update((x.signature, x.rank) for x in taken if x.rivals)
                return True
            trail.rewind(at)
            for step in steps[at:]:
                trail.push(step)
        settler.nearest = nearest
        return False

    def _rivals(
        self, steps: Sequence[Choice], floor: int, needs: int
    ) -> Iterator[tuple[int, int, int]]:
        """Give each step, its first piece and its other sources, unless both have met since."""
        old, met, taken = self._old.flow, list[int](), 0
        for at in reversed(range(floor, len(steps))):
            if pairing := steps[at].pairing:
                # A layer on another branch may have taken the source of one on this branch.
                is_behind = bool(pairing.targets & needs)
                for rival in (each for each in pairing.rivals if is_behind or each & taken):
                    both = rival | old.main(pairing.sources)
                    if self._trail.trials_left > 0 and all(both & ~each for each in met):
                        yield at, next(members(pairing.targets)), rival
                met.append(old.needs[steps[at].twin])
                taken |= pairing.sources if is_behind else 0

    def _advance(self, goal: int, floor: int, reach: Reach) -> bool:
        """Go on from a changed step, until the piece `goal` is settled."""
        while goal == END or not self._trail.state.settled >> goal & 1:
            number = self._trail.next()
            if number == END and not self._trail.differing():
                break
            is_past = self._pass_over(number) or self._step(number) or self._reorder(number, reach)
            if not (is_past or self._backtrack(number, floor, reach)):
                return False
        return True
