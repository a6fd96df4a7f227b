"""Shuffle the outputs of the latest layers, where what is computed from them does not agree.

Queries and keys in the other rotary layout have the right values, and so has a convolution before
another kind of pixel shuffle. Only what follows shows that their order is wrong.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from tensorkeep.graph_mapping.inference.layouts import Shuffle, shuffles
from tensorkeep.graph_mapping.values import Value
from tensorkeep.regions import Shape
from tensorkeep.saver.porting.flow import members, union
from tensorkeep.saver.porting.trail import LATEST, Trail

#: Which shuffles are tried: those that have worked, those of a rotary embedding, or all.
Reach = Literal["usual", "rotary", "any"]
_MAX_TRIALS = 1500


class _Reordering(NamedTuple):
    shuffle: Shuffle
    axis: int
    #: Which of the latest kernels it is for.
    places: tuple[int, ...]


class Reorderer:
    def __init__(self) -> None:
        #: The reorderings that were right, by the shapes of the latest kernels.
        self._usual: dict[Hashable, list[_Reordering]] = {}

    def reorder(self, trail: Trail, number: int, reach: Reach, fixed: Iterable[str]) -> bool:
        """Take the first reordering after which the piece's input agrees better, if any."""
        if reach == "usual" and not self._usual:
            return False
        flow, stuck = trail.flow, trail.stuck_at(number)
        recent = trail.recent(stuck) & ~union(flow.by_key.get(key, 0) for key in fixed)
        kernels = [n for n in members(recent & flow.kernels) if n in trail.replay.chosen][-LATEST:]
        shapes = tuple(flow.pieces[n].info.shape for n in kernels)
        if not kernels or (reach == "usual" and shapes not in self._usual):
            return False
        nodes = trail.frontier.after_all(stuck, trail.state.settled, union(1 << n for n in kernels))

        def levels(trial: Mapping[int, Value]) -> list[int]:
            """Return how well each node agrees, the last first."""
            found = [
                x.level(trail.close_enough) for x in trail.twins(nodes, trial, trail.old.by_size)
            ]
            return [0] * (len(nodes) - len(found)) + found[::-1]

        if not nodes or (before := levels({}))[0] == 2:
            return False
        usual = self._usual.get(shapes, [])
        ways = usual if reach == "usual" else _reorderings(shapes, trail.sides(stuck), reach)
        trials = ((way, _reordered(trail, kernels, recent, way)) for way in ways)
        for way, trial in itertools.islice((each for each in trials if each[1]), _MAX_TRIALS):
            if trail.trials_left <= 0:
                break
            if levels(trial) > before:
                trail.change(trial)
                self._usual[shapes] = list(dict.fromkeys([*usual, way]))
                return True
        return False


def _reorderings(shapes: Sequence[Shape], sides: set[int], reach: Reach) -> Iterator[_Reordering]:
    """Give each shuffle for each axis that may be the outputs', for pairs of kernels first."""
    found = shuffles({side for shape in shapes for side in shape}, sides)
    counts = sorted(range(1, len(shapes) + 1), key=lambda count: count != 2)
    if reach == "rotary":
        found, counts = [x for x in found if x.is_rotary and x.rows * x.columns == x.period], [2]
    places = [each for n in counts for each in itertools.combinations(range(len(shapes)), n)]
    axes = (0, -1, 1)[: max(map(len, shapes))]
    return itertools.starmap(_Reordering, itertools.product(found, axes, places))


def _reordered(
    trail: Trail, latest: Sequence[int], recent: int, way: _Reordering
) -> dict[int, Value]:
    """Shuffle one axis of some kernels, and the biases and norms that follow each of them."""
    flow, chosen, shuffle = trail.flow, trail.replay.chosen, way.shuffle
    kernels = [latest[place] for place in way.places]
    if any(chosen[number].info.shape[way.axis] % shuffle.period for number in kernels):
        return {}
    trial = {number: shuffle.apply(chosen[number], way.axis) for number in kernels}
    for number in (n for n in members(recent & ~flow.kernels) if n in chosen):
        behind, shape = (
            flow.needs[flow.uses[number][0]] & recent & flow.kernels,
            chosen[number].info.shape,
        )
        for axis in [axis for axis, side in enumerate(shape) if side > 1][-1:]:
            if behind.bit_length() - 1 in kernels and shape[axis] % shuffle.period == 0:
                trial[number] = shuffle.apply(chosen[number], axis)
    return trial
