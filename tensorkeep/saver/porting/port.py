"""Fill a new model from an old one, and prove by running both that it is right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep import dtypes
from tensorkeep.errors import InvalidArgumentError, Mismatch, MismatchError
from tensorkeep.executor import Progress
from tensorkeep.formats import Reader
from tensorkeep.formats.storage import StorageOptions
from tensorkeep.graph_mapping.rules.expressions import KEEP
from tensorkeep.graph_mapping.rules.operations import Cast, Fill, Rule, StripOptimizer
from tensorkeep.graph_mapping.table import EITHER
from tensorkeep.graph_mapping.values import Stored, Value, stored_in
from tensorkeep.saver.engine.computed import table_of
from tensorkeep.saver.engine.read import ReadGroup
from tensorkeep.saver.load_rules import Rules, rules_of
from tensorkeep.saver.mapping import MapReport
from tensorkeep.saver.porting.candidates import Candidates
from tensorkeep.saver.porting.compare import CompareReport, both, compared
from tensorkeep.saver.porting.flow import Flow
from tensorkeep.saver.porting.model import Model
from tensorkeep.saver.porting.outputs import Tolerance
from tensorkeep.saver.porting.reference import Reference
from tensorkeep.saver.porting.search import Search
from tensorkeep.saver.porting.undo import undone_on_failure
from tensorkeep.saver.progress import progress_bar
from tensorkeep.saver.state.assign import assign_tree
from tensorkeep.saver.state.plan import Fit, fit
from tensorkeep.saver.state.source import Source
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import counted, quoted

_RULE, _NO_SOURCE, _MISFIT = "rule: ", "it has no certain source", "its source does not fit"
_COARSE = (
    "The layers were matched in half precision, which can hide a small fault. Port in float32 if "
    "the models fit, and use those rules."
)


def port(
    old: object,
    new: object,
    example: object = None,
    *,
    new_example: object = None,
    rules: Rules | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    storage_options: StorageOptions = None,
) -> MapReport:
    """Fill the weights of `new` from those of `old`, so that both give the same outputs.

    It begins with what `rules`, names and shapes settle, and lets the order of the calls and equal
    activations decide the rest, or overrule the names. If the outputs cannot be made equal, it
    raises MismatchError with the finding of `compare`, and `new` is as it was. The arguments are
    as for `compare`.

    The report's `unproved` has the weights on which the outputs did not depend. Its `to_toml()`
    gives rules with which `convert` repeats the result, for the keys that `save` writes.
    """
    given = rules_of(rules, storage_options)
    with (
        progress_bar("Porting", of_bytes=False) as progress,
        both(old, new, (example, new_example), (rtol, atol), storage_options) as (reference, model),
    ):
        if why := model.runner.cannot_fill:
            raise InvalidArgumentError(f"new cannot be filled: {why}.")
        if shared := reference.identities & model.identities:
            raise InvalidArgumentError(
                f"old and new share {counted(len(shared), 'weight')}, so filling one would change "
                "the other. Give new weights of its own."
            )
        with undone_on_failure(model.runner.state):
            return _port(reference, model, given, (rtol, atol), progress)


def _port(
    old: Reference,
    new: Model,
    rules: Sequence[Rule],
    bounds: tuple[float | None, float | None],
    progress: Progress | None,
) -> MapReport:
    template, first = new.reader(), _plan(old, new, {}, rules)
    given = {key: value for key, value in first.reader.values.items() if key != GRAPH_KEY}
    reasons = {key: match.reason for key, match in first.report.matches.items()}
    fixed = {key: value for key, value in given.items() if reasons[key].startswith(_RULE)}
    for key, why in first.report.kept.items():
        if why.startswith(_RULE) and why != _RULE + _MISFIT:
            fixed[key] = Stored(template.tensors[key], key, "template")
    dropped = old.reader.tensors.keys() - _sources(first.view.source.made.values())
    candidates = Candidates(old.reader, template, given | fixed, dropped)

    def record(learnt: Mapping[str, Value]) -> Flow:
        if learnt:
            _assign(new, _plan(old, new, learnt))
        return Flow(new.record())

    flow = record({})
    for tolerance in dict.fromkeys(old.tolerances(flow, *bounds)[::-1]):
        search = Search(old, flow, new.runner.backend, candidates, tolerance, fixed, record)
        if search.run(progress=progress):
            break
    learnt = candidates.wholes(search.chosen)
    for key in learnt.keys() - fixed.keys():
        layer = search.flow.layer_of(key)
        reasons[key] = f"equal activations at {layer!r}" if layer else "equal activations"
    del search, flow  # They hold activations.
    # What the user's rules made of the source is in these values, which name its stored keys.
    settled: dict[str, Value | None] = {**(given if rules else {}), **fixed, **learnt}
    final = _plan(old, new, settled)
    if any(str(value) != str(given.get(key, value)) for key, value in learnt.items()):
        unsure = _among_lookalikes(old, final.report, learnt | fixed)
        final = _plan(old, new, settled | dict.fromkeys(unsure)) if unsure else final
    _assign(new, final)
    verdict = compared(old, new, *bounds, is_searched=True)
    if not verdict.equal:
        raise _refusal(verdict)
    if tolerance.rounding > Tolerance.of(["float32"]).rounding:
        verdict = replace(verdict, notes=(*verdict.notes, _COARSE))
    report = _report(old, final.report, {k: x for k, x in reasons.items() if k in settled}, verdict)
    return replace(report, _spellings=(_spellings(old.reader), _spellings(template)))


def _spellings(reader: Reader) -> dict[str, str]:
    """Return each key of a graph with its variable's name, by which other files know it."""
    items = table_of(reader).items
    counts = Counter(item.name for item in items)
    named = (x for x in items if counts[x.name] == 1 and "/" in x.name)
    return {item.key: f"{item.key}{EITHER}{item.name}" for item in named}


def _plan(
    old: Reference, new: Model, settled: Mapping[str, Value | None], rules: Sequence[Rule] = ()
) -> Fit:
    """Plan a restore with these values, where None keeps the model's own, and infer the rest."""
    found = [*(Fill(key, _text(x), place=_NO_SOURCE) for key, x in settled.items()), *rules]
    if Source.of(old.reader, found).optimizer_keys:
        found.append(StripOptimizer())
    stored = {info.dtype for info in old.reader.tensors.values() if info.shape}
    if any(map(dtypes.is_floating, stored - new.dtypes.keys())):
        found.append(Cast(max(new.dtypes, key=dtypes.ITEM_SIZES.__getitem__)))
    plan = partial(fit, in_place=True, partial=True, infer=True, as_objects=new.as_objects)
    try:
        return plan(Source.of(old.reader, found), new.runner.state)
    except MismatchError as error:
        misfits = {each.name for each in error.mismatches} & new.reader().tensors.keys()
        found += (Fill(key, KEEP, place=_MISFIT) for key in misfits)
        return plan(Source.of(old.reader, found), new.runner.state)


def _assign(new: Model, planned: Fit) -> None:
    assign_tree(planned, ReadGroup())
    new.refresh()


def _among_lookalikes(old: Reference, report: MapReport, sure: Mapping[str, Value]) -> list[str]:
    """Return the other keys whose source is one of several of its size that are left.

    Once a pass has overruled the names anywhere, they are not believed for these.
    """
    spent = _sources(sure.values())
    left = {key: x.size for key, x in old.reader.tensors.items() if key not in spent and x.shape}
    counts = Counter(left.values())
    return [
        key
        for key, match in report.matches.items()
        if key not in sure and any(counts[left[x]] > 1 for x in match.sources if x in left)
    ]


def _report(
    old: Reference, report: MapReport, reasons: Mapping[str, str], verdict: CompareReport
) -> MapReport:
    matches = {k: replace(x, reason=reasons.get(k, x.reason)) for k, x in report.matches.items()}
    kept = {key: why.removeprefix(_RULE) for key, why in report.kept.items()} | {**report.open}
    warnings = list(verdict.notes)
    if left := [key for key, why in report.kept.items() if why.startswith(_RULE)] + [*report.open]:
        warnings.append(f"With no value from old, these are as they were: {quoted(left)}.")
    if verdict.unproved:
        warnings.append(
            f"The example did not prove {counted(len(verdict.unproved), 'weight')}. Give one that "
            "reaches them, or check them by hand."
        )
    stored = old.reader.tensors
    if crossed := [
        k
        for k, x in matches.items()
        if k in stored and x.sources and k not in x.sources and "tied" not in x.reason
    ]:
        warnings.append(
            f"Old has the keys {quoted(crossed, 4)} too, but the pass took others for them. If "
            "that is not meant, see that both models return their outputs in the same order."
        )
    used = {key: None for match in matches.values() for key in match.sources}
    if blank := [key for key in used if key in old.flow.by_key and _is_blank(old.reader, key)]:
        warnings.append(
            f"No pass tells apart weights that hold one value throughout, as untrained ones do: "
            f"{quoted(blank, 3)}. Make the rules for other checkpoints from trained weights."
        )
    settled = replace(report, matches=matches, kept=kept, open={}, candidates={}, questions=())
    return replace(settled, warnings=tuple(warnings), unproved=verdict.unproved, weak=())


def _is_blank(reader: Reader, key: str) -> bool:
    (array,) = reader.borrow([key])
    return array.size > 1 and array.flat[0] == array.flat[-1] and bool(array.min() == array.max())


def _text(value: Value | None) -> str:
    is_kept = value is None or (isinstance(value, Stored) and value.side == "template")
    return KEEP if is_kept else str(value)


def _sources(values: Iterable[Value]) -> set[str]:
    return {each.key for value in values for each in stored_in(value) if each.side == "source"}


def _refusal(verdict: CompareReport) -> MismatchError:
    layer = verdict.first_difference or ""
    return MismatchError(
        f"No way to fill new gives the outputs of old. With the likeliest weights:\n{verdict}\n"
        "Nothing was changed. Make that layer compute what the old model does, give its weights "
        "with rules, or allow the difference with rtol.",
        mismatches=[Mismatch("outputs", layer, (), verdict.explanation)],
    )
