"""Format the report of `inspect` as a table or a tree, with notes and totals."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from tensorkeep.saver.analysis.describe import ROLES, TensorReport
from tensorkeep.saver.analysis.inspect import InspectReport, as_json
from tensorkeep.saver.analysis.outline import Scope, folded, outline
from tensorkeep.text import abridged, byte_size, counted, printable, quoted
from tensorkeep.tools.terminal import Screen, Style, columns, cut, kind, number

if TYPE_CHECKING:
    from tensorkeep.saver.analysis.statistics import Statistics

_STATISTICS = ("min", "max", "mean", "std", "zeros", "nan", "inf")
_MOST_NOTES = 8
#: The last two columns of a tree: elements and size.
_AMOUNTS_WIDTH = 19


def listing(report: InspectReport, body: Iterable[str], screen: Screen) -> Iterator[str]:
    """Yield all the lines: a title, the `body` (a table or a tree), the notes and the totals."""
    yield from screen.wrapped(f"{report.path} ({report.format})", "bold")
    yield ""
    yield from body
    yield ""
    yield from _notes(report, screen)
    yield from _summary(report, screen)


def table(report: InspectReport, screen: Screen, *, stats: bool) -> Iterator[str]:
    """Give a line for each tensor. Keys are never cut or wrapped, so that they can be grepped."""
    extra = _STATISTICS if stats else ()
    rows = [["KEY", "VARIABLE NAME", "DTYPE", "SHAPE", "SIZE", *map(str.upper, extra)]]
    for key, tensor in report.tensors.items():
        info = tensor.info
        row = [printable(key), printable(tensor.name or ""), info.tf_dtype or info.dtype]
        row += [str(list(info.shape)), byte_size(tensor.nbytes)]
        rows.append(row + ([*_figures(tensor.stats).values()] if stats else []))
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    shown = [i for i in range(len(widths)) if i != 1 or any(row[1] for row in rows[1:])]
    styles: list[Style] = ["faint", *(_style_of(each.stats) for each in report.tensors.values())]
    for row, style in zip(rows, styles, strict=True):
        line = "  ".join((row[i].ljust if i < 4 else row[i].rjust)(widths[i]) for i in shown)
        yield screen.paint(line, style)


def _figures(stats: Statistics | None) -> dict[str, str]:
    """Format each statistic, with enough digits to tell the minimum from the maximum."""
    digits = 4
    if stats and stats.min is not None and stats.max is not None and stats.min < stats.max:
        ratio = max(-stats.min, stats.max) / (stats.max - stats.min)
        digits = min(17, max(4, math.ceil(math.log10(ratio or 1)) + 2))
    values = {name: getattr(stats, name, None) for name in _STATISTICS}
    return {
        name: "-" if value is None else number(value, 4 if name == "std" else digits)
        for name, value in values.items()
    }


def _style_of(stats: Statistics | None) -> Style:
    return "red" if stats and (stats.nan or stats.inf) else ""


class TreeListing:
    """Draws scopes as a tree whose rows fit the screen."""

    def __init__(self, screen: Screen, *, depth: int | None, fold: bool, by_size: bool) -> None:
        self._screen = screen
        self._depth, self._fold, self._by_size = depth, fold, by_size
        self._width = min(screen.width, 120)
        self._guides = ("├ ", "└ ", "│ ") if screen.unicode else ("|-", "`-", "| ")

    def lines(self, report: InspectReport) -> Iterator[str]:
        heading = f"{'':{self._width - _AMOUNTS_WIDTH}}{'COUNT':>8}{'SIZE':>11}"
        yield self._screen.paint(heading, "faint")
        yield from self._branches(outline(report.tensors.values()).children, "", 1, repeated=False)

    def _branches(
        self, scopes: Sequence[Scope], indent: str, depth: int, *, repeated: bool
    ) -> Iterator[str]:
        groups = folded(scopes) if self._fold else [(scope.name, [scope]) for scope in scopes]
        if self._by_size:
            groups.sort(key=lambda group: -sum(scope.nbytes for scope in group[1]))
        middle, end, line = self._guides if depth > 1 else ("", "", "")
        for position, (name, members) in enumerate(groups, 1):
            last, scope = position == len(groups), members[0]
            beneath = (indent + (" " * len(line) if last else line))[: self._width // 3]
            opened = bool(scope.children) and depth != self._depth
            opened &= not (self._fold and scope.tensor and _only_slots(scope.children))
            lead, below = end if last else middle, self._guides[2] if opened else "  "
            many = repeated or len(members) > 1
            yield from self._row(name, members, indent + lead, beneath + below, many)
            if opened:
                yield from self._branches(scope.children, beneath, depth + 1, repeated=many)

    def _row(
        self, name: str, members: list[Scope], lead: str, indent: str, repeated: bool
    ) -> Iterator[str]:
        scope, tensor, paint = members[0], members[0].tensor, self._screen.paint
        count, elements = (len(members) * each for each in (scope.count, scope.elements))
        what = kind(tensor.info) if tensor else counted(count, "tensor")
        if tensor and scope.children:
            more = scope.count - 1
            what += f" +{counted(more, 'slot') if _only_slots(scope.children) else more}"
        amounts = f"{_short(elements):>8}{byte_size(sum(s.nbytes for s in members)):>11}"
        name = printable(name) + (f"  x{len(members)}" if len(members) > 1 else "")
        notes = list(_remarks(tensor, repeated)) if tensor else []
        if len(what) > self._width // 2 - 8:
            what, notes = "", [what, *notes]
        room = self._width - _AMOUNTS_WIDTH - len(what) - 2

        *earlier, label = cut(lead + name, self._width, indent)
        if columns(label) > room:
            earlier, label = [*earlier, label], indent
        yield from earlier
        beside = ""
        if notes and columns(label + printable(notes[0])) + 2 <= room:
            beside = f"  {printable(notes.pop(0))}"
        label += paint(beside, "faint") + " " * (room + 2 - columns(label + beside))
        yield label + paint(what, "" if tensor else "faint") + amounts
        below: list[tuple[str, Style]] = [(note, "faint") for note in notes]
        if tensor and tensor.stats:
            below += [(_statistics(tensor.stats), _style_of(tensor.stats))]
        for text, style in below:
            for part in cut(printable(text), self._width - len(indent)) if text else ():
                yield indent + paint(part, style)


def _only_slots(scopes: Sequence[Scope]) -> bool:
    return all((not s.tensor or s.tensor.slot_of) and _only_slots(s.children) for s in scopes)


def _remarks(tensor: TensorReport, repeated: bool) -> Iterator[str]:
    if tensor.name and tensor.name != tensor.path:
        yield f"({tensor.name}{', ...' if repeated else ''})"
    if tensor.tied_to:
        yield f"tied to {quoted(tensor.tied_to, 3)}"


def _statistics(stats: Statistics) -> str:
    if stats.min is not None and stats.min == stats.max:
        parts = [f"{'others' if stats.nan or stats.inf else 'all'} {number(stats.min, 7)}"]
    else:
        figures = list(_figures(stats).items())[:4]
        parts = [f"{name} {text}" for name, text in figures if text != "-"]
        parts += [f"zeros {stats.zeros:,}"] * bool(stats.zeros)
    not_finite = [
        f"{name} {count:,}" for name, count in [("NaN", stats.nan), ("inf", stats.inf)] if count
    ]
    return "  ".join(not_finite + parts)


def _short(count: int) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:,}"


def _notes(report: InspectReport, screen: Screen) -> Iterator[str]:
    for title, values in (("Metadata", report.metadata), ("Other values", report.values)):
        pairs = [f"{key:.60}={value!r:.60}" for key, value in as_json(values).items()]
        if pairs:
            yield from screen.wrapped(f"{title}: {quoted(pairs, _MOST_NOTES, str)}")
    schemes = report.metadata.get("quantization")
    if keys := [key for key in report.tensors if isinstance(schemes, dict) and key in schemes]:
        yield from screen.wrapped(f"Quantized, and shown as stored: {quoted(keys, _MOST_NOTES)}")
    if tied := [each for each in report.tensors.values() if each.tied_to and each.role != "tied"]:
        most = _MOST_NOTES if screen.is_terminal else sys.maxsize
        for tensor in tied[:most]:
            first, more = abridged([tensor.path, *tensor.tied_to], most)
            yield from screen.wrapped(f"Tied: {' = '.join(first)} {more}".rstrip())
        if len(tied) > most:
            yield f"Tied: {len(tied) - most:,} more, which --json lists"
    if flagged := report.not_finite:
        paths = quoted(report.tensors[key].path for key in flagged)
        yield from screen.wrapped(
            f"NaN or infinity in {counted(len(flagged), 'tensor')}: {paths}", "red"
        )
    elif not report.damage and any(tensor.stats for tensor in report.tensors.values()):
        yield "No NaN or infinity."


def _summary(report: InspectReport, screen: Screen) -> Iterator[str]:
    totals = report.totals()
    disk = "unknown" if report.stored_bytes is None else byte_size(report.stored_bytes)
    whole = ", with what is filtered out" * bool(report.left_out)
    yield from screen.wrapped(" ".join([f"On disk: {disk}{whole}.", *report.size_notes]))
    for role in ROLES:
        if (found := report.totals(role))["tensors"]:
            amount = counted(found["elements"], "parameter" if role == "weights" else "element")
            yield (
                f"{role:<10}{counted(found['tensors'], 'tensor'):>15}{amount:>29}"
                f"{byte_size(found['bytes']):>12}{found['bytes'] / max(totals['bytes'], 1):>8.1%}"
            )
    yield from screen.wrapped(
        f"Total: {counted(totals['tensors'], 'tensor')}, "
        f"{counted(totals['elements'], 'element')}, {byte_size(totals['bytes'])}"
        + (f" ({report.left_out:,} more filtered out)" if report.left_out else ""),
        "bold",
    )
