"""The old model as the new one is held against it: its weights, outputs and activations."""

from __future__ import annotations

from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.runtime.tracing import sketches
from tensorkeep.saver.porting.example import Example
from tensorkeep.saver.porting.flow import Flow
from tensorkeep.saver.porting.model import Model, floats_among
from tensorkeep.saver.porting.outputs import Tolerance


class Twin(NamedTuple):
    """The old model's activation whose values are nearest to one of the new model's."""

    #: The relative error of the values in any order, and of the arrays up to the order of axes.
    error: float
    array_error: float
    at: int

    def level(self, tolerance: float) -> int:
        """Return 2 for the same array, 1 for the same values in another order, and else 0."""
        if not self.error <= tolerance:
            return 0
        return 1 + (self.array_error <= min(max(30 * tolerance, 1e-3), 0.2))


NO_TWIN = Twin(np.inf, np.inf, -1)


@dataclass(frozen=True, eq=False)
class Reference:
    reader: Reader
    example: Example
    outputs: dict[str, Array]
    flow: Flow
    #: Those of its weights, if it is live.
    identities: Set[Hashable] = frozenset()

    @staticmethod
    def of(model: Model) -> Reference:
        """Run a model, and refuse an example that would prove nothing."""
        run = model.run()
        flow = Flow(run.tape)
        require_proof(model.name, run.outputs, flow)
        return Reference(model.reader(), model.example, run.outputs, flow, model.identities)

    def tolerances(
        self, new: Flow, rtol: float | None, atol: float | None
    ) -> tuple[Tolerance, Tolerance]:
        """Return the tolerance for the models' dtypes, and that for their recorded activations.

        The second is finer if half precision was recorded in full, and no weight is rounded.
        """
        flows = self.flow, new
        old_weights, new_weights = ({x.dtype for x in flow.nodes if x.key} for flow in flows)
        computed = {flow.nodes[x[0]].dtype for flow in flows for x in flow.activations.values()}
        given = (x.dtype.name for x in self.outputs.values() if dtypes.is_floating(x.dtype.name))
        usual = Tolerance.of([*old_weights, *new_weights, *computed, *given], rtol, atol)
        return usual, usual.for_layers_in(computed | (new_weights - old_weights))

    @cached_property
    def by_size(self) -> dict[int, list[int]]:
        """The nodes that have a sketch."""
        nodes = enumerate(self.flow.nodes)
        return dict(grouped((node.size, at) for at, node in nodes if node.sketch is not None))

    @cached_property
    def _sketches(self) -> Array:
        blank = np.zeros(sketches.LENGTH)
        return np.array([blank if x.sketch is None else x.sketch for x in self.flow.nodes])

    def twin(self, sketch: Array | None, among: Sequence[int]) -> Twin:
        """Return the nearest of some nodes, which have the size of the sketch's array."""
        if sketch is None or not len(among):
            return NO_TWIN
        others = self._sketches[among]
        errors, in_order = (
            sketches.value_errors(sketch, others),
            sketches.array_errors(sketch, others),
        )
        best = int(np.where(errors <= 2 * errors.min(), in_order, np.inf).argmin())
        return Twin(float(errors[best]), float(in_order[best]), among[best])

    def twins(self, at: int, tolerance: float) -> list[int]:
        """Return the nodes that have the same values as one of them."""
        among = self.by_size[self.flow.nodes[at].size]
        errors = sketches.value_errors(self._sketches[at], self._sketches[among])
        return [each for each, error in zip(among, errors, strict=True) if error <= tolerance]


def require_numbers(name: str, outputs: dict[str, Array]) -> None:
    """Refuse outputs whose equality would say too little."""
    floats = floats_among(outputs)
    if not floats:
        why = "has no floating-point outputs. Use its scores, and not only its choice"
    elif any(np.isnan(each).any() for each in floats):
        why = "has NaN among its outputs. Give an input in the range that it was trained on"
    elif not any(np.isfinite(each).any() for each in floats):
        why = "has only empty or infinite outputs. Give an input like those it was trained on"
    else:
        return
    raise InvalidArgumentError(f"The example proves nothing, as {name} {why}.")


def require_proof(name: str, outputs: dict[str, Array], flow: Flow) -> None:
    """Refuse outputs whose equality would say nothing of the weights."""
    require_numbers(name, outputs)
    if not flow.reached(outputs):
        raise InvalidArgumentError(
            f"The example proves nothing, as the outputs of {name} do not depend on its weights. "
            "Give a real or a random input, and not zeros."
        )
