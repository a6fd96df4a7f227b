"""The pages of `map --html` and `diff --html`: two trees, and what links their tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.rules.rule_file import fill_rule
from tensorkeep.saver.analysis.describe import TensorReport
from tensorkeep.saver.analysis.page.document import document, tree_data
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import counted

if TYPE_CHECKING:
    from tensorkeep.saver.analysis.diff import DiffReport
    from tensorkeep.saver.analysis.inspect import InspectReport
    from tensorkeep.saver.mapping import Mapped

#: Each page's statuses, the most urgent first, with their colours in page.css.
_MAP = {
    "open": "bad",
    "candidate": "doubtful",
    "weak": "doubtful",
    "unused": "doubtful",
    "matched": "good",
    "kept": "other",
    "unused state": "other",
}
_DIFF = {
    "reshaped": "bad",
    "undecided": "doubtful",
    "changed": "bad",
    "part of changed": "doubtful",
    "added": "weights",
    "removed": "tied",
    "identical": "good",
    "within tolerance": "good",
    "not compared": "other",
}


@dataclass(frozen=True, slots=True)
class _Row:
    """What became of one key. Those on the right name their `sources` on the left."""

    status: str
    sources: Sequence[str] = ()
    #: Terms and texts, or lines to copy, for its details. A few words may go in its row as `note`.
    facts: Sequence[tuple[str, str | Sequence[str]]] = ()
    note: str = ""
    #: Blocks are folded together only if this agrees too, apart from its numbers.
    pattern: str = ""
    #: A folded block shows the member in which this is largest.
    amount: float = 0


def map_page(mapped: Mapped, source: InspectReport, template: InspectReport) -> str:
    """Return the page for a mapping, given descriptions of its two checkpoints."""
    report, right = mapped.report, dict[str, _Row]()
    for question in report.questions:
        offers = [("to settle it", fill_rule(*rule)) for rule in question.rules]
        for key in question.keys:
            problem = mapped.mismatches[key]
            sources = () if problem.kind == "missing" else problem.keys
            right[key] = _Row("open", sources, [("problem", problem.message), *offers])
    weak = set(report.weak)
    for key, match in report.matches.items():
        facts = [("value", match.transform), ("evidence", match.reason)]
        facts += [("check", "The pairing rests on little more than order or shape.")] * (
            key in weak
        )
        steps = ", ".join(re.findall(r"(\w+)\(", re.sub("'[^']*'", "", match.transform)))
        status = "weak" if key in weak else "matched"
        right[key] = _Row(status, match.sources, facts, steps, match.transform)
    for key, why in report.kept.items():
        right[key] = _Row("kept", facts=[("keeps the template's value", why)])
    offered = {key for finding in right.values() for key in finding.sources}
    weights = {key for key, tensor in source.tensors.items() if tensor.role == "weights"}
    left = {
        key: _Row("unused" if key in weights else "unused state")
        for key in report.unused
        if key not in offered
    }
    sides = {"source": (source, left), "template": (template, right)}
    heading = "Every key of the template has a value"
    heading += f", {len(weak):,} on weak evidence" * bool(weak)
    if report.open:
        heading = f"No certain source for {counted(len(report.open), 'key')} of the template"
    return _page(heading, sides, _MAP, report.warnings)


def diff_page(
    report: DiffReport, a: InspectReport, b: InspectReport, *, tolerant: bool, is_filtered: bool
) -> str:
    """Return the page for a comparison, given descriptions of its two checkpoints."""

    def paired(status: str, key: str, **more: Any) -> _Row:
        return _Row(status, report.matched.get(key, (key,)), **more)

    same = "within tolerance" if tolerant else "identical"
    left = {key: _Row("removed") for key in report.removed}
    right = {key: paired(same, key) for key in report.unchanged}
    right |= {key: _Row("added") for key in report.added}
    right |= {k: _Row("undecided", facts=[("why", why)]) for k, why in report.undecided.items()}
    for key, change in report.changed.items():
        facts, note = [("differ", f"{change.count:,} of {change.size:,} elements")], ""
        if change.max_abs is not None and change.mean_abs is not None:
            facts += [("difference", f"at most {change.max_abs:.4g}, mean {change.mean_abs:.4g}")]
            note = f"max {change.max_abs:.3g}"
        amount = min(change.max_abs or 0, 1e308)
        right[key] = paired("changed", key, facts=facts, note=note, amount=amount)
    for key, infos in report.reshaped.items():
        told = " → ".join(f"{info.tf_dtype or info.dtype} {list(info.shape)}" for info in infos)
        values = right[key].facts if key in right else ()
        right[key] = paired("reshaped", key, facts=[("changed", told), *values])
    for key, (old, new) in report.values.items():
        facts = [
            ("value", " → ".join("absent" if x is None else f"{x!r:.200}" for x in (old, new)))
        ]
        if new is None:
            left[key] = _Row("removed", facts=facts)
        else:
            right[key] = _Row(
                "added" if old is None else "changed", [key] * (old is not None), facts
            )
    taken = {key for finding in right.values() for key in finding.sources}
    for side, found, others in () if is_filtered else ((a, left, taken), (b, right, set())):
        for key in side.tensors.keys() - found.keys() - others:
            why = report.ignored.get(key, "it is not known which tensor of B it is")
            status = "not compared" if key in report.ignored else "undecided"
            found[key] = _Row(status, facts=[("why", why)])
    heading = f"The checkpoints {'are equal' if report.equal else 'differ'}"
    heading += " in what the filters chose" * is_filtered
    return _page(heading, {"A": (a, left), "B": (b, right)}, _DIFF, ())


def _page(
    heading: str,
    sides: Mapping[str, tuple[InspectReport, Mapping[str, _Row]]],
    statuses: Mapping[str, str],
    notes: Iterable[str],
) -> str:
    (first, left), (second, right) = sides.values()
    order = list(statuses)
    users = grouped((source, key) for key, found in right.items() for source in found.sources)
    mirrored = {
        source: min((right[key] for key in keys), key=lambda found: order.index(found.status))
        for source, keys in users.items()
    }
    left = {k: _Row(_as_source(x), amount=x.amount) for k, x in mirrored.items()} | dict(left)
    ours, theirs = _rows(first, left), _rows(second, right)
    numbers = {key: number for number, key in enumerate(ours)}

    def side(
        report: InspectReport, rows: Mapping[str, TensorReport], findings: Mapping[str, _Row]
    ) -> dict[str, Any]:
        extras = {
            key: {
                "status": found.status,
                "sources": [numbers[each] for each in found.sources if each in numbers],
                "facts": found.facts,
                "note": found.note,
                "amount": found.amount,
                **({} if key in report.tensors else {"dtype": "not a tensor", "shape": ""}),
            }
            for key, found in findings.items()
        }
        marks = {k: (x.status, re.sub(r"_?\d+", "", x.pattern)) for k, x in findings.items()}
        return {"path": report.path, **tree_data(rows, extras, marks)}

    data = {
        "heading": heading,
        "names": list(sides),
        "sides": [side(first, ours, left), side(second, theirs, right)],
        "statuses": dict(statuses),
        "notes": list(notes),
    }
    return document("comparison", f"{first.path} → {second.path}", data)


def _as_source(row: _Row) -> str:
    """Return the status on the left of a key from which `row` comes, or may come."""
    if row.status == "changed" and len(row.sources) > 1:  # Its own values may all be the same.
        return "part of changed"
    return "candidate" if row.status == "open" else row.status


def _rows(report: InspectReport, findings: Mapping[str, _Row]) -> dict[str, TensorReport]:
    """Return an entry for each key that has a finding, even if it is not a tensor's."""
    rows = {k: x for k, x in report.tensors.items() if k in findings and k != GRAPH_KEY}
    for key in (key for key in findings if key not in report.tensors):
        rows[key] = TensorReport(key=key, path=key, info=TensorInfo("string", ()), nbytes=0)
    return rows
