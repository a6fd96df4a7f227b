"""The choices of a search so far, which can be taken back, and how the activations then agree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorkeep.graph_mapping.values import Value
from tensorkeep.runtime.tracing.sketches import sketch_of
from tensorkeep.saver.porting.flow import Flow, members, union
from tensorkeep.saver.porting.frontier import Frontier, Pairing
from tensorkeep.saver.porting.outputs import Tolerance, compare_outputs
from tensorkeep.saver.porting.reference import Reference, Twin
from tensorkeep.saver.porting.replay import Replay

#: Stands for the outputs, where the number of a piece is expected.
END = -1
#: How many of the latest layers a second look takes in.
LATEST = 4
#: How much worse than the activations before it an activation may agree.
_GROWTH = 8
#: A trial counts once more for each so many values that it puts in.
_VALUES_PER_TRIAL = 1 << 21


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Choice:
    """One choice, and the state of the search after it."""

    values: Mapping[int, Value] = field(default_factory=dict)
    #: The new pieces that have a value or were passed over, and the old ones that are spent.
    settled: int = 0
    spent: int = 0
    #: The new pieces whose outputs' order a later layer has confirmed.
    closed: int = 0
    #: The largest error of any activation that has confirmed a choice.
    error: float = 0.0
    pairing: Pairing | None = None
    #: The old activation that confirmed this one.
    twin: int = -1


class Trail:
    """The steps taken on one recorded pass of the new model."""

    def __init__(
        self, old: Reference, flow: Flow, replay: Replay, tolerance: Tolerance, first: Choice
    ) -> None:
        self.old, self.flow, self.replay, self.tolerance = old, flow, replay, tolerance
        self.frontier, self.steps = Frontier(old, flow), list[Choice]()
        #: How many more values may be tried before the search gives up at its present place.
        self.trials_left = 0
        self.push(first)

    @property
    def state(self) -> Choice:
        return self.steps[-1]

    def push(self, step: Choice) -> None:
        self.steps.append(step)
        self.replay.choose(step.values)

    def change(self, values: Mapping[int, Value], passed_over: int = 0) -> None:
        """Add a step that pairs no pieces."""
        settled = self.state.settled | passed_over
        self.push(replace(self.state, values=values, settled=settled, pairing=None))

    def rewind(self, length: int) -> None:
        undone = {n: None for step in self.steps[length:] for n in step.values}
        del self.steps[length:]
        earlier = {n: x for step in self.steps for n, x in step.values.items() if n in undone}
        self.replay.choose(undone | earlier)

    def next(self) -> int:
        """Return the first piece that is not settled."""
        number = next(members(~self.state.settled))
        return number if number < len(self.flow.pieces) and self.flow.uses[number] else END

    @property
    def close_enough(self) -> float:
        """The error that rounding explains at this depth."""
        tolerance = self.tolerance
        return min(max(tolerance.rounding, _GROWTH * self.state.error), tolerance.of_layers)

    def twins(
        self, nodes: Sequence[int], trial: Mapping[int, Value], among: Mapping[int, Sequence[int]]
    ) -> Iterator[Twin]:
        """Give each node's twin `among` the old nodes of its size. `nodes` are in order."""
        size = sum(each.info.size for each in trial.values())
        self.trials_left -= bool(trial) + size // _VALUES_PER_TRIAL
        for _, array in self.replay.arrays(nodes, trial):
            yield self.old.twin(sketch_of(array), among.get(array.size, ()))

    def differing(self) -> list[int]:
        """Return the nodes of the outputs that are not yet those of the old model."""
        nodes = self.flow.tape.outputs
        arrays = dict(self.replay.arrays(list(nodes.values()), {}))
        if len(arrays) < len(set(nodes.values())):
            return list(nodes.values())
        outputs = {name: arrays[at] for name, at in nodes.items()}
        found = compare_outputs(self.old.outputs, outputs, self.tolerance)
        return [nodes[name] for name in found.differing]

    def stuck_at(self, number: int) -> list[int]:
        """Return the nodes that are wrong while a piece has no value that fits."""
        return self.differing() if number == END else self.flow.uses[number][:1]

    def recent(self, nodes: Sequence[int]) -> int:
        """Return the pieces behind some nodes whose outputs may yet be in the wrong order."""
        needs = union(self.flow.needs[at] for at in nodes)
        return needs & self.state.settled & ~self.state.closed

    def joins(self, nodes: Sequence[int]) -> Iterator[list[int]]:
        """Give the lengths of the parts of the latest concatenations before some nodes."""
        every, end = self.flow.nodes, max(nodes, default=0)
        found = (x for x in every[end::-1] if x.kind == "join" and x.is_activation and x.size)
        for node in itertools.islice(found, 2):
            parts = [
                every[at].shape for at in node.inputs if len(every[at].shape) == len(node.shape)
            ]
            for axis, length in enumerate(node.shape):
                if len(parts) > 1 and sum(each[axis] for each in parts) == length:
                    yield [each[axis] for each in parts]

    def sides(self, nodes: Sequence[int]) -> set[int]:
        """Return the lengths of the axes of both models' latest activations, up to some nodes."""
        flow, end = self.flow, max(nodes, default=0)
        kernels = [*members(self.recent(nodes) & flow.kernels)][-LATEST:]
        start = min((flow.first[number] for number in kernels), default=0)
        twins = [step.twin for step in self.steps[-LATEST:] if step.pairing] or [0]
        # The old model may take more operations to do the same.
        old = self.old.flow.nodes[min(twins) : max(twins) + 2 * (end - start) + 20]
        found = (node for node in (*flow.nodes[start : end + 1], *old) if node.is_activation)
        return {side for node in found for side in node.shape}
