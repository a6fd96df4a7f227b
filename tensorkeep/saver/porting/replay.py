"""Compute tensors of a recorded pass again with other weights, without touching the model."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.graph_mapping.values import Value
from tensorkeep.runtime.tracing.runner import TensorLibrary
from tensorkeep.saver.porting.flow import Flow, members, union

#: How much of the latest activations is kept. An earlier one is computed again if it is needed.
CACHE_BYTES = 64 << 20


class Replay:
    """Runs just the operations between what it has kept and the nodes that are asked for."""

    def __init__(self, flow: Flow, backend: TensorLibrary, read: Callable[[Value], Array]) -> None:
        self._flow, self._backend, self._read = flow, backend, read
        #: The value of each piece that has one, by its number.
        self.chosen: dict[int, Value] = {}
        self._cache: OrderedDict[int, Any] = OrderedDict()
        self._bytes = 0

    def choose(self, found: Mapping[int, Value | None]) -> None:
        """Give pieces their values, or with None take them away."""
        changed = union(1 << number for number in found if number in self.chosen)
        for at in [at for at in self._cache if self._flow.needs[at] & changed] if changed else ():
            self._drop(at)
        for number, value in found.items():
            if value is None:
                del self.chosen[number]
            else:
                self.chosen[number] = value

    def arrays(
        self, wanted: Sequence[int], trial: Mapping[int, Value]
    ) -> Iterator[tuple[int, Array]]:
        """Give the wanted nodes in order, with the `trial` values in place of the chosen ones.

        It stops at an operation that fails, as one may where the model's route depends on values.
        """
        flow, tried, targets = self._flow, union(1 << number for number in trial), set(wanted)
        known, todo, pending = {}, set(), list(targets)
        for at in pending:
            if at in self._cache and not flow.needs[at] & tried:
                self._cache.move_to_end(at)
                known[at] = self._cache[at]
            elif at not in todo:
                todo.add(at)
                pending += flow.nodes[at].inputs
        waiting = Counter(each for at in todo for each in flow.nodes[at].inputs)
        needed = union(map(flow.taken, targets))
        needed |= union(flow.taken(each, at) for at in todo for each in flow.nodes[at].inputs)
        if any(number not in trial and number not in self.chosen for number in members(needed)):
            return
        run: object = None
        for at in sorted(todo | targets):
            node = flow.nodes[at]
            if at in todo and node.run:
                for each in (x for x in node.inputs if x not in known):
                    known[each] = self._weight(each, needed, trial)
                try:
                    if node.run is not run:
                        run, results = node.run, node.run([known[x] for x in node.inputs])
                    known[at] = results[node.place]
                except Exception:
                    return
                is_whole = not flow.taken(at) & ~needed
                if node.is_activation and is_whole and not flow.needs[at] & tried:
                    self._keep(at, known[at])
                waiting.subtract(node.inputs)
                for each in (x for x in node.inputs if not waiting[x]):
                    known.pop(each, None)
            if at in targets:
                tensor = self._weight(at, needed, trial) if node.key else known[at]
                yield at, self._backend.array(tensor)

    def _weight(self, at: int, needed: int, trial: Mapping[int, Value]) -> Any:
        node, flow = self._flow.nodes[at], self._flow
        assert node.make
        found = {n: trial.get(n) or self.chosen[n] for n in members(flow.by_key[node.key] & needed)}
        if at not in flow.splits:
            return node.make(self._read(*found.values()))
        whole = np.zeros(node.shape, dtypes.numpy_dtype(node.dtype))
        for number, value in found.items():
            flow.pieces[number].put(self._read(value), whole)
        return node.make(whole)

    def _keep(self, at: int, tensor: Any) -> None:
        self._cache[at] = tensor
        self._bytes += self._size(at)
        while self._bytes > CACHE_BYTES and len(self._cache) > 8:
            self._drop(next(iter(self._cache)))

    def _drop(self, at: int) -> None:
        del self._cache[at]
        self._bytes -= self._size(at)

    def _size(self, at: int) -> int:
        node = self._flow.nodes[at]
        return node.size * dtypes.ITEM_SIZES.get(node.dtype, 8)
