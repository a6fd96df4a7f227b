"""A forward pass as a graph of tensors, each of which can be computed again from other weights.

The graph has only what depends on a weight or on the example. Whatever else an operation takes is
a constant of that operation. No activation is kept, only its sketch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import ResourceExhaustedError
from tensorkeep.regions import Shape
from tensorkeep.runtime.tracing.kinds import kind_of
from tensorkeep.runtime.tracing.sketches import sketch_of

MAX_NODES = 500_000
#: Computes the tensors that an operation gives from those that it takes.
Function = Callable[[Sequence[Any]], Sequence[Any]]


class Tensors(Protocol):
    """Carries one framework's tensors to NumPy and back."""

    def dtype(self, tensor: Any) -> str: ...

    def array(self, tensor: Any) -> Array: ...

    def maker(self, like: Any) -> Callable[[Array], Any]:
        """Return what makes a tensor on the device of `like`, without keeping `like` alive."""


@dataclass(slots=True, eq=False)
class TapeNode:
    """One tensor: a weight, an array of the example, or the result of an operation."""

    #: The operation, as its framework calls it.
    name: str
    shape: Shape
    dtype: str
    #: The path of the innermost layer that was running.
    layer: str = ""
    inputs: tuple[int, ...] = ()
    #: For a weight, its key.
    key: str = ""
    #: Whether it comes from the example or from a product, and so is no mere form of a weight.
    is_activation: bool = False
    from_weights: bool = False
    #: The small constant of a norm or of a sum, or else 0.
    epsilon: float = 0
    #: The inputs that were changed as a test, to no effect.
    ignored: tuple[int, ...] = ()
    #: Only a floating-point activation that has no NaN and is not constant has one.
    sketch: Array | None = None
    is_constant: bool = False
    #: The operation, which gives this tensor at `place`. A stored tape has none.
    run: Function | None = None
    place: int = 0
    make: Callable[[Array], Any] | None = None

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_floating(self) -> bool:
        return dtypes.is_floating(self.dtype)


@dataclass(eq=False)
class Tape:
    """The nodes in the order in which they were computed, and the node of each output by name."""

    nodes: list[TapeNode] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)


class Recorder:
    """Builds a tape from the operations that a framework reports. A constant's node is None.

    With `probes` it runs each operation again with each input changed, to see which it ignores.
    """

    def __init__(self, tensors: Tensors, example: Sequence[Array], *, probes: bool) -> None:
        self.tape, self._tensors, self._probes = Tape(), tensors, probes
        self._example, self._layer = example, ""

    @contextmanager
    def layer(self, path: str) -> Iterator[None]:
        """Put the operations of this block down to a layer."""
        outer, self._layer = self._layer, path
        try:
            yield
        finally:
            self._layer = outer

    def weight(self, key: str, tensor: Any) -> int:
        return self._add(self._node("weight", tensor, key=key, from_weights=True))

    def outside(self, tensor: Any) -> int | None:
        """Add a tensor that no operation made, if it has the values of an array of the example."""
        alike = [each for each in self._example if each.size == math.prod(tensor.shape)]
        if not alike or self._tensors.dtype(tensor) not in dtypes.ITEM_SIZES:
            return None
        array = self._tensors.array(tensor).copy()
        if not any(np.array_equal(np.sort(array, None), np.sort(x, None)) for x in alike):
            return None
        node = self._node("example", tensor, is_activation=True)
        node.run = partial(_given, node.make, array)
        node.sketch = sketch_of(array) if node.is_floating else None
        return self._add(node)

    def operation(
        self,
        name: str,
        run: Function,
        inputs: Sequence[tuple[int | None, Any]],
        outputs: Sequence[Any],
        numbers: Sequence[object] = (),
    ) -> list[int | None]:
        """Add an operation's `outputs`, and return their nodes. Each input has its node."""
        nodes, kind = self.tape.nodes, kind_of(name)
        is_product = kind in ("product", "convolution")
        if is_product and self._multiplies_zeros(inputs):
            inputs = [(at if len(x.shape) < 2 else None, x) for at, x in inputs]
            is_product = False
        taken = tuple(at for at, _ in inputs if at is not None)
        if kind == "shape" or not taken:
            return [None] * len(outputs)
        run = partial(_with_constants, run, [x if at is None else None for at, x in inputs])
        scalars = (x for at, x in inputs if at is None and not len(x.shape) and self._is_float(x))
        found = (*numbers, *map(self._tensors.array, scalars)) if kind in ("add", "norm") else ()
        small = [float(x) for x in found if isinstance(x, float | np.ndarray) and 0 < x < 0.5]
        facts: dict[str, Any] = {
            "inputs": taken,
            "is_activation": is_product or any(nodes[at].is_activation for at in taken),
            "from_weights": any(nodes[at].from_weights for at in taken),
            "epsilon": small[-1] if small else 0,
        }
        ignored: dict[int, list[bool]] = {}
        if self._probes and kind not in ("move", "slice"):
            tensors = [x for at, x in inputs if at is not None]
            # A kernel or a table has an effect on any real input, and a copy of it would be large.
            is_sure = (is_product or kind == "lookup") and not any(
                nodes[x].is_constant for x in taken
            )
            for place, at in enumerate(taken):
                if taken.count(at) == 1 and (nodes[at].is_activation or not is_sure):
                    ignored[at] = self._unchanged(run, nodes[at], place, tensors, outputs)
        result: list[int | None] = []
        for place, tensor in enumerate(outputs):
            node, first = self._node(name, tensor, run=run, place=place, **facts), nodes[taken[0]]
            node.ignored = tuple(at for at, same in ignored.items() if same and same[place])
            if node.is_activation and node.is_floating:
                is_moved = kind == "move" and len(taken) == len(inputs) == 1
                is_moved &= (first.size, first.dtype) == (node.size, node.dtype)
                array = self._tensors.array(tensor)
                node.sketch = sketch_of(array, first.sketch if is_moved else None)
                node.is_constant = node.sketch is None and bool(
                    (array.ravel() == array.flat[:1]).all()
                )
            result.append(self._add(node))
        return result

    def _multiplies_zeros(self, inputs: Sequence[tuple[int | None, Any]]) -> bool:
        """Tell whether a kernel can have no effect, as on the first state of a recurrent layer."""
        if any(at is not None and self.tape.nodes[at].is_activation for at, _ in inputs):
            return False
        constants = (x for at, x in inputs if at is None and len(x.shape) > 1 and self._is_float(x))
        return not all(self._tensors.array(each).any() for each in constants)

    def _unchanged(
        self,
        run: Function,
        node: TapeNode,
        place: int,
        tensors: Sequence[Any],
        outputs: Sequence[Any],
    ) -> list[bool]:
        """Tell of each output whether it stays the same if the input at `place` is changed."""
        array = self._tensors.array
        if not (node.from_weights and node.is_floating and node.make):
            return []
        try:
            changed = node.make(_changed(array(tensors[place])))
            found = run([*tensors[:place], changed, *tensors[place + 1 :]])
            return [np.array_equal(array(a), array(b)) for a, b in zip(found, outputs, strict=True)]
        except Exception:  # An operation that rejects the change has not ignored it.
            return []

    def _is_float(self, tensor: Any) -> bool:
        return dtypes.is_floating(self._tensors.dtype(tensor))

    def _node(self, name: str, tensor: Any, **facts: Any) -> TapeNode:
        shape, dtype = tuple(map(int, tensor.shape)), self._tensors.dtype(tensor)
        return TapeNode(name, shape, dtype, self._layer, make=self._tensors.maker(tensor), **facts)

    def _add(self, node: TapeNode) -> int:
        if len(self.tape.nodes) >= MAX_NODES:
            raise ResourceExhaustedError(
                f"a forward pass has over {MAX_NODES:,} operations. Give a shorter example."
            )
        self.tape.nodes.append(node)
        return len(self.tape.nodes) - 1


def _given(make: Any, array: Array, inputs: Sequence[Any]) -> list[Any]:
    return [make(array)]


def _with_constants(
    run: Function, constants: Sequence[Any], others: Sequence[Any]
) -> Sequence[Any]:
    rest = iter(others)
    return run([next(rest) if each is None else each for each in constants])


def _changed(array: Array) -> Array:
    """Change every value, and not all alike, so that no norm or softmax can undo it."""
    flat = np.array(array, np.promote_types(array.dtype, np.float32), order="C").reshape(-1)
    step = float(np.abs(flat[:: 1 + flat.size // 1024]).mean()) or 1.0
    flat *= 1.25
    flat += step / 4
    flat[::7] += step
    return flat.astype(array.dtype, copy=False).reshape(array.shape)
