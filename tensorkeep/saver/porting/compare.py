"""Run two models on one example, and say whether and where their outputs part."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkeep.errors import InvalidTypeError
from tensorkeep.formats.storage import StorageOptions
from tensorkeep.saver.porting.causes import Diagnosis, Finding
from tensorkeep.saver.porting.example import Example
from tensorkeep.saver.porting.flow import Flow, members
from tensorkeep.saver.porting.model import Model
from tensorkeep.saver.porting.outputs import Tolerance, compare_outputs
from tensorkeep.saver.porting.reference import Reference, require_proof
from tensorkeep.saver.porting.trace import open_trace
from tensorkeep.saver.progress import progress_bar
from tensorkeep.text import counted, printable, quoted

#: How many layers the table shows before the first difference, and after it.
_BEFORE, _AFTER = 6, 3
_PLAIN = ("weight", "channel order", "epsilon", "activation")


class LayerComparison(NamedTuple):
    """One call of one of the new model's layers, against the old model's nearest activation."""

    path: str
    shape: tuple[int, ...]
    #: Relative, and estimated. It is infinite if no old activation has as many values.
    error: float
    #: "equal", "reordered" (the same values in another order) or "differs".
    verdict: str


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class CompareReport:
    """What `compare` found. It is true if the outputs are equal, and prints as a table.

    `first_difference` names the layer where the models diverge, and `cause` and `explanation` say
    why. Each of `layers` has a `path`, a `shape`, an `error` and a `verdict`. `unproved` lists the
    weights that the example did not test.
    """

    equal: bool
    #: The largest difference between the outputs, over the largest of the old values.
    error: float
    #: The path of the layer of `new` from which on the two differ.
    first_difference: str | None = None
    #: "weight", "channel order", "epsilon", "padding", "activation", "attention", "normalization"
    #: or "unknown", and a sentence about that.
    cause: str | None = None
    explanation: str = ""
    layers: tuple[LayerComparison, ...] = ()
    #: The keys of the weights of `new` on which the outputs do not depend for this example.
    unproved: Mapping[str, str]
    #: Which outputs were not compared, or not as they stood.
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        where = "equal" if self.equal else f"differs at {self.first_difference!r} ({self.cause})"
        return f"<CompareReport: {where}, error {self.error:.1e}>"

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        found = (x.path == self.first_difference and x.verdict != "equal" for x in self.layers)
        marked = next(itertools.compress(itertools.count(), found), None)
        start = max((len(self.layers) - _AFTER if marked is None else marked) - _BEFORE, 0)
        shown = self.layers[start : start + _BEFORE + 1 + _AFTER]
        width = max(map(len, ["Layer", *(each.path for each in shown)]))
        shapes = max(map(len, ["Shape", *(str(each.shape) for each in shown)]))
        yield from [f"{'Layer':{width}}  {'Shape':{shapes}}  Error"] * bool(shown)
        yield from [f"({counted(start, 'earlier layer')})"] * bool(start)
        for number, (path, shape, error, verdict) in enumerate(shown, start):
            size = f"{error:.1e}" if math.isfinite(error) else "-"
            mark = "  <- first difference" * (number == marked)
            yield f"{path:{width}}  {shape!s:{shapes}}  {size:7}  {verdict}{mark}"
        if rest := len(self.layers) - start - len(shown):
            yield f"({counted(rest, 'later layer')})"
        if self.equal:
            yield f"The outputs are equal, to {self.error:.1e} of their largest value."
        else:
            size = f" by {self.error:.1e} of their largest value" * math.isfinite(self.error)
            where = f" from {self.first_difference!r} on" * bool(self.first_difference)
            yield f"The outputs differ{size}. The models part{where or ' outside any layer'}."
            yield f"Likely cause: {self.cause}. {self.explanation}"
        yield from self.notes
        if self.unproved and self.equal:
            yield f"This example does not prove {quoted(self.unproved)}."


def compare(
    old: object,
    new: object,
    example: object = None,
    *,
    new_example: object = None,
    rtol: float | None = None,
    atol: float | None = None,
    storage_options: StorageOptions = None,
) -> CompareReport:
    """Run two models in inference mode, and report whether their outputs are equal.

    If not, the report names the layer of `new` where they diverge, and the likely cause.
    A model is a torch module, a Keras model, a tf.Module, an NNX module, or a Linen module as
    (module, variables). It may also be a method of one, or (model, function), where the function
    takes the model and the example. `old` may be the path of a `trace`, which has its own example.

    `example` is a tuple of arguments or a dict of keywords, and `new` gets `new_example` if that is
    given. Outputs are equal if they differ by at most atol + rtol * |old|. By default `rtol` goes
    by the dtype, and `atol` is `rtol` times the largest value.
    """
    with progress_bar("Comparing", of_bytes=False) as progress:
        passes, total = itertools.count(1), 3 if isinstance(old, str | os.PathLike) else 6
        tick = (lambda: progress(next(passes), total)) if progress else tuple
        with both(old, new, (example, new_example), (rtol, atol), storage_options, tick) as found:
            return compared(*found, rtol, atol)


@contextmanager
def both(
    old: object,
    new: object,
    examples: tuple[object, object],
    bounds: tuple[float | None, float | None],
    options: StorageOptions,
    on_pass: Callable[[], object] = tuple,
) -> Iterator[tuple[Reference, Model]]:
    """Check the arguments, and give the old model after its run, and the new one ready to run."""
    Tolerance.of((), *bounds)
    given, own = (None if each is None else Example.of(each) for each in examples)
    if isinstance(old, str | os.PathLike):
        with open_trace(old, given, options) as reference:
            yield reference, Model(new, "new", own or given or reference.example, on_pass)
    elif given is None:
        raise InvalidTypeError("An example is needed: a tuple of arguments, or a dict of keywords.")
    else:
        models = Model(old, "old", given, on_pass), Model(new, "new", own or given, on_pass)
        yield Reference.of(models[0]), models[1]


def compared(
    old: Reference, new: Model, rtol: float | None, atol: float | None, *, is_searched: bool = False
) -> CompareReport:
    """Run the new model, and compare. With `is_searched`, no better weights are to be found."""
    run = new.run()
    flow = Flow(run.tape)
    tolerance, fine = old.tolerances(flow, rtol, atol)
    found = compare_outputs(old.outputs, run.outputs, tolerance)
    diagnosis = Diagnosis(old, new, flow)

    def nodes(names: tuple[str, ...]) -> list[int]:
        own = [run.tape.outputs[name] for name in names if name in run.tape.outputs]
        return own or [len(flow.nodes) - 1]

    finding = None
    if not found.equal:
        parting = diagnosis.parting(nodes(found.differing), tolerance)
        finding = diagnosis.finding(parting, may_be_a_weight=not is_searched)
        tolerance = parting.tolerance
    elif rtol is None and atol is None:
        # A small error is taken for rounding, unless it begins at once and for a plain reason.
        strict = replace(fine, rtol=fine.rounding, is_strict=True)
        small = compare_outputs(old.outputs, run.outputs, strict)
        if not small.equal:
            parting = diagnosis.parting(_parts_of(flow, nodes(small.differing)), fine)
            suspected = diagnosis.finding(parting) if parting.is_sudden else None
            if suspected and suspected.cause in _PLAIN:
                found, finding, tolerance = small, suspected, parting.tolerance
    if found.equal:
        require_proof(new.name, {name: run.outputs[name] for name in found.errors}, flow)
    return CompareReport(
        equal=found.equal,
        error=found.error,
        first_difference=finding.layer if finding else None,
        cause=finding.cause if finding else None,
        explanation=finding.explanation if finding else "",
        layers=tuple(_layers(flow, diagnosis, tolerance, finding)),
        unproved=unproved(flow, found.errors),
        notes=(
            *[f"{found.misfit[:1].upper()}{found.misfit[1:]}."] * bool(found.misfit),
            *found.notes,
        ),
    )


def _parts_of(flow: Flow, outputs: list[int]) -> list[int]:
    """Add to some outputs what they are joined from, whose small values may hide among large."""
    for at in outputs:
        if flow.nodes[at].kind in ("join", "move"):
            outputs += (each for each in flow.nodes[at].inputs if each not in outputs)
    return outputs


def unproved(flow: Flow, outputs: Mapping[str, object]) -> dict[str, str]:
    """Return the keys of the weights that these outputs do not depend on, with the reason."""
    reached, result = flow.reached(outputs), {}
    for key, pieces in flow.by_key.items():
        if pieces & ~reached:
            is_used = any(flow.uses[number] for number in members(pieces))
            why = (
                "the outputs do not depend on it for this example"
                if is_used
                else "the example never reached it"
            )
            result[key] = "the outputs depend on only a part of it" if pieces & reached else why
    return result


def _layers(
    flow: Flow, diagnosis: Diagnosis, tolerance: Tolerance, finding: Finding | None
) -> Iterator[LayerComparison]:
    """Give a row for each call of a layer that calls no other, and one for the finding."""
    nodes = sorted(itertools.chain(*flow.activations.values()))
    paths = {flow.nodes[at].layer for at in nodes}
    outer = {"", *(path[:n] for path in paths for n, char in enumerate(path) if char in "./")}
    for path, found in itertools.groupby(nodes, lambda at: flow.nodes[at].layer):
        own = list(found)
        is_found = finding is not None and finding.at in own
        if path not in outer or is_found:
            at = finding.at if finding and is_found and path in outer else own[-1]
            twin = diagnosis.twins[at]
            level = twin.level(tolerance.of_layers)
            is_aligned = level == 2 or (not level and twin.array_error < 0.5)
            yield LayerComparison(
                finding.layer if finding and is_found else path,
                flow.nodes[at].shape,
                twin.array_error if is_aligned else twin.error,
                ("differs", "reordered", "differs" if is_found else "equal")[level],
            )
