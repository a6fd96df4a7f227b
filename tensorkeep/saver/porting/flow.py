"""Which pieces of the weights each tensor of a forward pass is computed from.

A set of pieces is an integer, with a bit for each piece in the order of their first use.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.runtime.tracing.tape import Tape, TapeNode
from tensorkeep.saver.porting.pieces import WeightPiece
from tensorkeep.saver.porting.splits import WeightSplit, splits_of
from tensorkeep.tensors import TensorInfo


def members(pieces: int) -> Iterator[int]:
    """Give the number of each piece of a set, from the lowest up."""
    while pieces:
        lowest = pieces & -pieces
        yield lowest.bit_length() - 1
        pieces ^= lowest


def union(sets: Iterable[int]) -> int:
    result = 0
    for each in sets:
        result |= each
    return result


def users_of(nodes: Sequence[TapeNode]) -> list[list[int]]:
    users: list[list[int]] = [[] for _ in nodes]
    for at, node in enumerate(nodes):
        for each in dict.fromkeys(node.inputs):
            users[each].append(at)
    return users


class Flow:
    """A tape with its weights in pieces. A stored tape cannot be run, and brings its `splits`."""

    def __init__(self, tape: Tape, splits: Mapping[int, WeightSplit] | None = None) -> None:
        self.tape, self.nodes, self.users = tape, tape.nodes, users_of(tape.nodes)
        self.splits = splits_of(self.nodes, self.users) if splits is None else splits
        #: For each node that is still a weight or on its way to being sliced, its pieces by key.
        holds: dict[int, dict[str, list[WeightPiece]]] = defaultdict(dict)
        for at, node in enumerate(self.nodes):
            if node.key:
                split = self.splits.get(at, WeightSplit([()], {at: [0]}))
                own = [
                    WeightPiece(node.key, TensorInfo(node.dtype, node.shape), x)
                    for x in split.pieces
                ]
                for each, numbers in split.held.items():
                    holds[each][node.key] = [own[number] for number in numbers]
        #: For each piece, the activations that are the first to depend on it, use by use.
        uses: dict[WeightPiece, list[int]] = defaultdict(list)
        waiting: dict[int, list[WeightPiece]] = {}
        for at, node in enumerate(self.nodes):
            found = [(piece, at) for each in node.inputs for piece in waiting.get(each, ())]
            for each in (x for x in node.inputs if x in holds):
                pieces = (
                    p for k, own in holds[each].items() if k not in holds.get(at, ()) for p in own
                )
                found += (
                    (piece, each if self.nodes[each].is_activation else at) for piece in pieces
                )
            if not node.is_activation:
                waiting[at] = list({piece: None for piece, _ in found})
            for piece, use in found if node.is_activation else ():
                uses[piece] += [use] * (use not in uses[piece][-1:])
        every = (piece for found in holds.values() for each in found.values() for piece in each)
        entries = {
            key: at
            for at in sorted(holds, reverse=True)
            for key in holds[at]
            if self.nodes[at].is_activation
        }
        in_order = sorted(uses, key=lambda piece: (uses[piece][0], entries.get(piece.key, 0)))
        self.pieces = list(dict.fromkeys((*in_order, *every)))
        self.numbers = {piece: number for number, piece in enumerate(self.pieces)}
        self.uses = [uses[piece] for piece in self.pieces]
        self.holds = {
            at: {key: union(1 << self.numbers[p] for p in found) for key, found in each.items()}
            for at, each in holds.items()
        }
        #: For each node, the pieces that its value depends on.
        self.needs: list[int] = []
        passed: list[int] = []
        for at, node in enumerate(self.nodes):
            passed.append(union(passed[each] | self.taken(each, at) for each in node.inputs))
            self.needs.append(passed[at] | self.taken(at))

    def taken(self, held_by: int, user: int | None = None) -> int:
        """Return the pieces that one node holds, but for those that its `user` still holds."""
        still = self.holds.get(user, ()) if user is not None else ()
        return union(x for key, x in self.holds.get(held_by, {}).items() if key not in still)

    def is_fused(self, at: int) -> bool:
        """Tell whether a node holds several pieces of one weight."""
        return any(pieces.bit_count() > 1 for pieces in self.holds.get(at, {}).values())

    @cached_property
    def by_key(self) -> dict[str, int]:
        """The pieces of each weight."""
        found = grouped((piece.key, 1 << number) for number, piece in enumerate(self.pieces))
        return {key: union(bits) for key, bits in found.items()}

    @cached_property
    def activations(self) -> dict[int, list[int]]:
        """The floating-point nodes that depend on the example, by the pieces that they need."""
        used = (at for at, users in enumerate(self.users) if users or at in self._outputs)
        found = (at for at in used if self.nodes[at].is_activation and self.nodes[at].is_floating)
        return dict(grouped((self.needs[at], at) for at in found))

    def sequel(self, needs: int) -> str:
        """Say roughly what is done to a layer's output before anything else is mixed in."""
        kinds = self._kinds.get(needs, [])
        others = [kind for kind in kinds if kind not in ("move", "slice", "add", "product")]
        return "activation" if "activation" in kinds else "rotation" * (len(others) > 1)

    @cached_property
    def _kinds(self) -> dict[int, list[str]]:
        nodes = zip(self.needs, self.nodes, strict=True)
        return grouped((needs, node.kind) for needs, node in nodes if node.is_activation)

    @cached_property
    def _outputs(self) -> set[int]:
        """An operation's unused results, such as a norm's mean, may not depend on its weights."""
        return {*self.tape.outputs.values()} or {len(self.nodes) - 1}

    @cached_property
    def first(self) -> dict[int, int]:
        """For each piece that is used, the first activation that needs it."""
        found, seen = {}, 0
        for at in (at for at, node in enumerate(self.nodes) if node.is_activation):
            found.update(dict.fromkeys(members(self.needs[at] & ~seen), at))
            seen |= self.needs[at]
        return found

    @cached_property
    def kernels(self) -> int:
        """The pieces that multiply a layer's input, or in which it is looked up."""
        return union(
            1 << number
            for number, at in self.first.items()
            if self.nodes[at].kind in ("product", "convolution", "lookup")
            if self.pieces[number].whole.shape[1:]
        )

    def main(self, pieces: int) -> int:
        """Return the kernels among some pieces or, if there is none, all of them."""
        return pieces & self.kernels or pieces

    @cached_property
    def routes(self) -> set[int]:
        """What each integer or truth value needs, by which the model's code may choose a route."""
        return {
            self.needs[at]
            for at, node in enumerate(self.nodes)
            if node.from_weights and node.is_activation and node.kind != "padding"
            if node.dtype.startswith(("int", "uint", "bool"))
        }

    def size(self, pieces: int) -> int:
        return sum(size * (pieces & found).bit_count() for size, found in self._by_size.items())

    @cached_property
    def _by_size(self) -> dict[int, int]:
        found = grouped((piece.info.size, 1 << n) for n, piece in enumerate(self.pieces))
        return {size: union(bits) for size, bits in found.items()}

    def layer_of(self, key: str) -> str:
        """Return the layer that first uses a weight."""
        used = (self.first[n] for n in members(self.by_key.get(key, 0)) if n in self.first)
        return next((self.nodes[at].layer for at in used), "")

    def keys(self, pieces: int) -> list[str]:
        return list({self.pieces[number].key: None for number in members(pieces)})

    def reached(self, outputs: Iterable[str]) -> int:
        """Return the pieces on which these outputs were seen to depend, for this example."""
        live = {self.tape.outputs[name] for name in outputs if name in self.tape.outputs}
        pieces = union(map(self.taken, live))
        for at in reversed(range(len(self.nodes))):
            node = self.nodes[at]
            if at in live and not node.is_constant:
                inputs = [each for each in node.inputs if each not in node.ignored]
                inputs = [each for each in inputs if not self.nodes[each].is_constant]
                live.update(inputs)
                pieces |= union(self.taken(each, at) for each in inputs)
        return pieces
