"""Find where two forward passes part for good, and the likely cause."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensorkeep.graph_mapping.values import Stored, stored_in
from tensorkeep.runtime.tracing.tape import TapeNode
from tensorkeep.saver.porting.candidates import Candidates
from tensorkeep.saver.porting.flow import Flow, members, union
from tensorkeep.saver.porting.model import Model
from tensorkeep.saver.porting.outputs import Tolerance
from tensorkeep.saver.porting.reference import NO_TWIN, Reference
from tensorkeep.saver.porting.search import MAX_TRIALS, Search
from tensorkeep.text import quoted

#: An error that is so many times that of an operation's inputs is not one of rounding.
_JUMP = 20
#: How many operations from the parting on are looked at for its cause.
_SPAN = 24
_SYNONYMS = {"logistic": "sigmoid", "erf": "gelu", "erfc": "gelu", "max": "relu"}


@dataclass(frozen=True, slots=True)
class Finding:
    """The node at which the passes part, its layer, a word for the cause, and a sentence."""

    at: int
    layer: str
    cause: str
    explanation: str


class Parting(NamedTuple):
    at: int
    #: The activations before it agree up to its `of_layers`.
    tolerance: Tolerance
    #: Whether the error rises there at once, as that of rounding seldom does.
    is_sudden: bool


class Diagnosis:
    """Holds each activation of the new model against the nearest of the old one's."""

    def __init__(self, old: Reference, new: Model, flow: Flow) -> None:
        self._old, self._new, self._flow = old, new, flow
        self._nodes = flow.nodes
        self.twins = [
            NO_TWIN if x.sketch is None else old.twin(x.sketch, old.by_size.get(x.size, ()))
            for x in flow.nodes
        ]

    def parting(self, outputs: Sequence[int], tolerance: Tolerance) -> Parting:
        """Return the first node from which the outputs are never right again.

        A small fault may pass the tolerance only some layers on, so several bounds are tried. The
        one at which the error rises most steeply counts.
        """
        rounding, found = tolerance.rounding, dict[float, Parting]()
        for bound in np.geomspace(tolerance.of_layers, rounding, 3).tolist():
            root, own = self._root(outputs, bound), replace(tolerance, of_layers=bound)
            if self.twins[root].level(bound) == 1:
                return Parting(root, own, True)
            before = max((self.twins[at].error for at in self._agreeing(root, bound)), default=0)
            rise = self.twins[root].error / max(before, rounding / 10)
            found.setdefault(rise, Parting(root, own, rise > _JUMP))
        return found[max(found)]

    def _root(self, outputs: Sequence[int], bound: float) -> int:
        nodes, lost, undone = self._nodes, set(outputs), set[int]()
        for at in reversed(range(len(nodes))):
            agrees = self.twins[at].error <= bound
            if at in lost and not agrees:
                lost.update(x for x in nodes[at].inputs if self.twins[x].error > bound)
            if (agrees and self._flow.users[at]) or at in undone:
                undone.update(nodes[at].inputs)
        found = [at for at in lost if _is_weighted(nodes[at])]
        found = [at for at in found if self.twins[at].error > bound] or found
        return min(set(found) - undone or found or outputs)

    def _agreeing(self, at: int, bound: float) -> list[int]:
        """Return the nearest nodes before one that have the values of old ones."""
        found, pending = [], list(self._nodes[at].inputs)
        for each in pending:
            if self.twins[each].error <= bound:
                found.append(each)
            elif self._nodes[each].is_activation:
                pending += (x for x in self._nodes[each].inputs if x not in pending)
        return found

    def finding(self, parting: Parting, *, may_be_a_weight: bool = True) -> Finding:
        root, tolerance, _ = parting
        weighted = self._next(root, lambda at: bool(self._flow.needs[at] & ~self._before(at)))
        found = self._of_weights(weighted, tolerance) if may_be_a_weight else None
        return found or self._of_code(root, tolerance)

    def _before(self, at: int) -> int:
        """Return the pieces that a node's activations need, leaving out those that it takes."""
        inputs = (x for x in self._nodes[at].inputs if self._nodes[x].is_activation)
        return union(self._flow.needs[each] & ~self._flow.taken(each) for each in inputs)

    def _next(self, start: int, test: Callable[[int], bool]) -> int | None:
        """Return the first node that passes a test, of `start` and those computed from it."""
        found = {start}
        for at in range(start, len(self._nodes)):
            if at in found:
                if test(at):
                    return at
                found.update(self._flow.users[at])
        return None

    def _of_weights(self, until: int | None, tolerance: Tolerance) -> Finding | None:
        """Search from the model's own weights, and name the first that has to change, if any do."""
        flow, reader = self._flow, self._new.reader()
        own = {key: Stored(info, key, "template") for key, info in reader.tensors.items()}
        candidates = Candidates(self._old.reader, reader, own)
        search = Search(self._old, flow, self._new.runner.backend, candidates, tolerance)
        if not search.run(until, MAX_TRIALS // 3):
            return None
        chosen = search.chosen
        for number in members(flow.needs[until] if until else (1 << len(flow.pieces)) - 1):
            piece = flow.pieces[number]
            if piece not in chosen:
                continue
            has, needs = map(candidates.read, (piece.of(own[piece.key]), chosen[piece]))
            if np.array_equal(has, needs):
                continue
            at, sources = flow.first[number], {x.key: x for x in stored_in(chosen[piece])}
            layer = self._new.runner.owner(piece.key) or self._layer(at)
            if np.array_equal(np.sort(has, None), np.sort(needs, None)):
                why = f"has the right values in another order, and should be {chosen[piece]}"
                return Finding(at, layer, "channel order", f"The weight {piece.key!r} {why}.")
            twins = (x for x in flow.pieces if x.info.shape == needs.shape and x != piece)
            holders = (
                x.key for x in twins if np.array_equal(candidates.read(x.of(own[x.key])), needs)
            )
            wanted = f"the old model's {quoted(sources)}" if sources else str(chosen[piece])
            why = f"The weight {piece.key!r} should have the values of {wanted}"
            if (other := next(holders, None)) and needs.min() < needs.max():
                why += f". They are in {other!r}, so the two may be swapped"
            return Finding(at, layer, "weight", f"{why}.")
        return None

    def _layer(self, at: int) -> str:
        """Return a node's layer or, for the model's own code, the next layer."""
        found = self._next(at, lambda each: bool(self._nodes[each].layer))
        return "" if found is None else self._nodes[found].layer

    def _of_code(self, root: int, tolerance: Tolerance) -> Finding:
        old, node, bound = self._old.flow, self._nodes[root], tolerance.of_layers
        before = self._agreeing(root, bound)
        twins = {x for at in before for x in self._old.twins(self.twins[at].at, bound)}
        matched = {twin.at for twin in self.twins if twin.error <= tolerance.rounding}
        starts = [x for at in sorted(twins) for x in old.users[at] if x not in twins | matched]
        ours, theirs = _span(self._flow, [root]), _span(old, starts)
        ours += (self._nodes[x] for x in node.inputs if self.twins[x].error > bound)
        # The variance plus a tiny epsilon passes for the variance.
        ours += (self._nodes[at] for at in before if self._nodes[at].kind == "add")
        theirs += (old.nodes[at] for at in twins if old.nodes[at].kind == "add")
        cause, why = _cause(ours, theirs)
        is_moved = any(self.twins[at].level(bound) == 1 for at in before)
        if self.twins[root].error <= bound or (is_moved and cause == "padding"):
            cause = "channel order"
            why = "The values are the old model's in another order: see to permutes and reshapes"
        if not node.layer and self._layer(root):
            why += ". It is in the model's own code, not in that layer"
        return Finding(root, self._layer(root), cause, f"{why}.")


def _is_weighted(node: TapeNode) -> bool:
    return node.is_activation and node.from_weights and node.is_floating


def _span(flow: Flow, starts: Iterable[int]) -> list[TapeNode]:
    """Return what follows some nodes within their layers, and what that computes from weights."""
    found = list(starts)
    for at in found:
        node = flow.nodes[at]
        later = [
            x for x in flow.users[at] if node.is_activation and flow.nodes[x].layer == node.layer
        ]
        earlier = [x for x in node.inputs if not flow.nodes[x].is_activation]
        found += [x for x in (*later, *earlier) if x not in found and len(found) < _SPAN]
    return [flow.nodes[at] for at in found]


def _cause(ours: Sequence[TapeNode], theirs: Sequence[TapeNode]) -> tuple[str, str]:
    """Guess the cause from the operations at which the new model and the old one part."""

    def names(nodes: Sequence[TapeNode], *kinds: str) -> list[str]:
        return list({node.name: None for node in nodes if node.kind in kinds})

    new, old = (next((x.epsilon for x in side if x.epsilon), 0) for side in (ours, theirs))
    is_norm = all(names(side, "norm") for side in (ours, theirs))
    if is_norm and not np.isclose(new, old, rtol=1e-2, atol=0):
        return "epsilon", f"The norm's epsilon is {new:.3g}, and the old model's is {old:.3g}"
    computed = ([x for x in side if x.kind not in ("move", "slice", "")] for side in (ours, theirs))
    kinds = [side[0].kind for side in computed if side]
    if "activation" not in kinds:
        if {"convolution", "padding"}.intersection(kinds):
            why = (
                "No layout of its weights fits"
                if "convolution" in kinds
                else "It may pool in another way"
            )
            return "padding", f"{why}: see to padding, stride and dilation"
        if _attends(ours) or (kinds[:1] == ["product"] and _attends(theirs)):
            return "attention", "See to the number of heads, the scale, the mask and rotary angles"
        if is_norm:
            return "normalization", "It is another kind of norm, or has other axes or groups"
        if kinds in (["product"] * 2, ["lookup"] * 2):
            return "weight", "No weight of the old model, in any layout, gives its output here"
    has, had = map(_function_of, (ours, theirs))
    if has == had == "none":
        return "unknown", f"The old model has nothing that gives what its {ours[0].name} does"
    how = "with other options or another input" if has == had else f"where the old model has {had}"
    return "activation", f"The activation function is {has}, {how}"


def _attends(nodes: Sequence[TapeNode]) -> bool:
    """Tell whether these are an attention, and not a softmax alone."""
    names = [node.name.lower() for node in nodes if node.kind == "attention"]
    last = max((n for n, node in enumerate(nodes) if node.kind == "attention"), default=len(nodes))
    return any("attention" in x for x in names) or any(x.kind == "product" for x in nodes[last:])


def _function_of(nodes: Sequence[TapeNode]) -> str:
    """Name the activation function that some operations make, in one way for all frameworks."""
    every = {node.name.lower().removesuffix("v2") for node in nodes}
    if "tanh" in every and every & {"pow", "integer_pow"}:
        return "gelu in its tanh form"
    kinds = ("activation", "attention")
    found = (node.name.lower() for node in nodes if node.kind in kinds)
    return ", ".join(dict.fromkeys(_SYNONYMS.get(each, each) for each in found)) or "none"
