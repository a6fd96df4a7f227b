"""Fill a new model from an old one, and prove by running both that it is right."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tensorkeep import dtypes
from tensorkeep.errors import InvalidArgumentError, Mismatch, MismatchError
from tensorkeep.executor import Progress
from tensorkeep.formats.storage import StorageOptions
from tensorkeep.graph_mapping.rules.expressions import KEEP
from tensorkeep.graph_mapping.rules.operations import Cast, Fill, Rule, StripOptimizer
from tensorkeep.graph_mapping.values import Stored, Value, stored_in
from tensorkeep.saver.engine.read import ReadGroup
from tensorkeep.saver.load_rules import Rules, rules_of
from tensorkeep.saver.mapping import MapReport
from tensorkeep.saver.porting.candidates import Candidates
from tensorkeep.saver.porting.compare import CompareReport, both, compared
from tensorkeep.saver.porting.flow import Flow
from tensorkeep.saver.porting.model import Model
from tensorkeep.saver.porting.undo import undone_on_failure
from tensorkeep.saver.porting.outputs import Tolerance
from tensorkeep.saver.porting.reference import Reference, dtypes_of
from tensorkeep.saver.porting.search import Search
from tensorkeep.saver.progress import progress_bar
from tensorkeep.saver.state.assign import assign_tree
from tensorkeep.saver.state.plan import Fit, fit
from tensorkeep.saver.state.source import Source
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import counted, quoted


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
        both(old, new, example, new_example, (rtol, atol), storage_options) as (reference, model),
    ):
        if why := model.runner.cannot_fill:
            raise InvalidArgumentError(f"new cannot be filled: {why}.")
        with undone_on_failure(model.runner.state):
            return _Porter(reference, model, given).run(rtol, atol, progress)


class _Porter:
    def __init__(self, old: Reference, new: Model, rules: Sequence[Rule]) -> None:
        self._old, self._new, self._rules = old, new, rules
        self._template = new.reader()

    def run(self, rtol: float | None, atol: float | None, progress: Progress | None) -> MapReport:
        old, new = self._old, self._new
        first = self._plan({}, self._rules)
        values = {key: x for key, x in first.reader.values.items() if key != GRAPH_KEY}
        reasons = {key: match.reason for key, match in first.report.matches.items()}
        fixed = {key: x for key, x in values.items() if reasons[key].startswith("rule")}
        for key, why in first.report.kept.items():
            if why.startswith("rule") and why != f"rule: {_MISFIT}":
                fixed[key] = Stored(self._template.tensors[key], key, "template")
        present = {x.key for value in first.view.source.made.values() for x in stored_in(value)}
        candidates = Candidates(
            old.reader, self._template, values | fixed, old.reader.tensors.keys() - present
        )
        flow = Flow(new.record(probes=False))
        tolerance = Tolerance.of(old.dtypes | dtypes_of(flow), rtol, atol)
        search = Search(
            old,
            flow,
            new.runner.backend,
            candidates,
            tolerance,
            fixed=fixed,
            record=self._record_with,
            progress=progress,
        )
        search.run()
        learnt = candidates.wholes(search.chosen)
        for piece, layer in search.places.items():
            if piece.key not in fixed:
                reasons[piece.key] = (
                    f"equal activations at {layer!r}" if layer else "equal activations"
                )
        del search, flow
        # What the user's rules made of the source is in the values, which name its stored keys.
        settled = (values if self._rules else {}) | fixed | learnt
        final = self._plan(settled, ())
        if doubtful := self._doubtful(learnt, values, final):
            final = self._plan(settled | {key: None for key in doubtful if key not in fixed}, ())
        self._assign(final)
        verdict = compared(old, new, rtol, atol, is_searched=True)
        if not verdict.equal:
            raise _refusal(verdict)
        return self._report(
            final, {key: reasons[key] for key in settled if key in reasons}, verdict
        )

    def _plan(self, settled: Mapping[str, Value | None], rules: Sequence[Rule]) -> Fit:
        """Plan a restore with these values, where None keeps the model's own, and infer the rest."""
        old, new = self._old.reader, self._new
        found: list[Rule] = [Fill(key, _text(x), place=_NO_SOURCE) for key, x in settled.items()]
        found += rules
        if Source.of(old, found).optimizer_keys:
            found.append(StripOptimizer())
        own = new.dtypes
        if {x.dtype for x in old.tensors.values() if x.shape and dtypes.is_floating(x.dtype)} - set(
            own
        ):
            found.append(Cast(max(own, key=dtypes.ITEM_SIZES.__getitem__)))
        options = {"in_place": True, "partial": True, "infer": True, "as_objects": new.as_objects}
        try:
            return fit(Source.of(old, found), new.runner.state, **options)
        except MismatchError as error:
            keys = {each.name for each in error.mismatches} & self._template.tensors.keys()
            found += (Fill(key, KEEP, place=_MISFIT) for key in keys)
            return fit(Source.of(old, found), new.runner.state, **options)

    def _assign(self, planned: Fit) -> None:
        assign_tree(planned, ReadGroup())
        self._new.refresh()

    def _record_with(self, learnt: Mapping[str, Value]) -> Flow:
        self._assign(self._plan(learnt, ()))
        return Flow(self._new.record(probes=False))

    def _doubtful(
        self, learnt: Mapping[str, Value], first: Mapping[str, Value], final: Fit
    ) -> list[str]:
        """Return the keys that only names and order pair, if the pass has shown that those mislead."""
        if all(_sources([x]) == _sources([first.get(key, x)]) for key, x in learnt.items()):
            return []
        spent, tensors = _sources(learnt.values()), self._old.reader.tensors
        left = Counter(x.size for key, x in tensors.items() if key not in spent and x.shape)
        return [
            key
            for key, match in final.report.matches.items()
            if key not in learnt
            and any(x not in spent and left[tensors[x].size] > 1 for x in match.sources)
        ]

    def _report(self, final: Fit, reasons: Mapping[str, str], verdict: CompareReport) -> MapReport:
        report = final.report
        matches = {
            key: replace(x, reason=reasons.get(key, x.reason)) for key, x in report.matches.items()
        }
        kept = {key: why.removeprefix("rule: ") for key, why in report.kept.items()} | dict(
            report.open
        )
        warnings = list(verdict.notes)
        if left := [key for key in kept if key in verdict.unproved]:
            warnings.append(f"{quoted(left)} got no value, and stayed as they were.")
        if verdict.unproved:
            warnings.append(
                f"The example did not prove {counted(len(verdict.unproved), 'weight')}. Give one "
                "that reaches them, or check them by hand."
            )
        used = {key: None for match in matches.values() for key in match.sources}
        floats = (key for key in used if dtypes.is_floating(self._old.reader.tensors[key].dtype))
        arrays = ((key, self._old.reader.borrow([key])[0]) for key in floats)
        if blank := [
            key
            for key, x in arrays
            if x.size > 1 and x.flat[0] == x.flat[-1] and (x == x.flat[0]).all()
        ]:
            warnings.append(
                f"{quoted(blank, 3)} hold one value throughout, as untrained weights do, so no pass "
                "tells them from others like them. Make rules for other checkpoints from trained ones."
            )
        return replace(
            report,
            matches=matches,
            kept=kept,
            open={},
            candidates={},
            questions=(),
            warnings=tuple(warnings),
            unproved=verdict.unproved,
        )


_NO_SOURCE, _MISFIT = "it has no certain source", "its source does not fit"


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
