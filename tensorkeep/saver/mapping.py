"""Map a checkpoint onto a template's keys, and explain the result."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any

from tensorkeep.collector import without_collections
from tensorkeep.errors import CheckpointError, Mismatch
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.match import refusal
from tensorkeep.graph_mapping.rules.apply import apply_rules
from tensorkeep.graph_mapping.rules.expressions import KEEP
from tensorkeep.graph_mapping.rules.rule_file import fill_rule
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.template.outcome import Outcome
from tensorkeep.graph_mapping.template.questions import Question
from tensorkeep.graph_mapping.values import Value, stored_in
from tensorkeep.keras_layout import TRAINED, texts, trained
from tensorkeep.saver.engine.computed import ComputedReader, reader_of, table_of
from tensorkeep.saver.load_rules import rules_of
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import counted, printable, quoted

if TYPE_CHECKING:
    from tensorkeep.graph_mapping.inference.sides import Side
    from tensorkeep.saver.load_rules import Rules

#: How much a refusal spells out. `map` lists it all.
_MAX_QUESTIONS_SHOWN = 48
_MAX_QUESTIONS_WITH_RULES = 12
_MAX_RULES_SHOWN = 6
_MAX_SETTINGS_BYTES = 16 << 20
BY_RUNNING = "If you can run both models, tensorkeep.port(old, new, example) settles open keys."


@dataclass(frozen=True, slots=True)
class Match:
    """The source's keys that fill one key, the expression for its value, and the evidence."""

    sources: tuple[str, ...]
    transform: str
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class MapReport:
    """How a source fills a template. Each of its keys is in `matches`, `open` or `kept`.

    An open key has no certain source: `candidates` and `questions` offer rules for those. A kept
    key needs none. `weak` lists the matches to check by eye, and `unused` the source's other keys.
    """

    source: str
    template: str
    matches: Mapping[str, Match]
    #: The keys with no source, or no certain one, each with the reason.
    open: Mapping[str, str]
    #: For open keys, the values of the `Fill` rules that would each settle it.
    candidates: Mapping[str, tuple[str, ...]]
    #: The keys that need no source and keep the template's value, each with the reason.
    kept: Mapping[str, str]
    #: The source's keys from which nothing is taken.
    unused: tuple[str, ...]
    warnings: tuple[str, ...]
    #: The open keys, a pattern at a time, with the rules that would settle each pattern.
    questions: tuple[Question, ...] = ()
    #: After `port` or a restore's `check`: the weights that the example did not prove, and why.
    unproved: Mapping[str, str] = field(default_factory=dict)
    #: The matched keys that rest on little but their order or shape, and so deserve a look.
    weak: tuple[str, ...] = ()
    #: For the source and the template: what the rules call a key, so that they fit other formats.
    _spellings: tuple[Mapping[str, str], Mapping[str, str]] = field(default=({}, {}), repr=False)

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for key, match in self.matches.items():
            yield f"{key}  <-  {match.transform}  ({match.reason})"
        for key, why in self.kept.items():
            yield f"{key}  keeps the template's value  ({why})"
        for question in self.questions:
            yield f"OPEN: {_asked(question, self.open)}."
            yield from (_inline(*rule) for rule in question.rules)
        yield from (f"Unproved: {key}  ({why})" for key, why in self.unproved.items())
        yield from (f"Unused: {key}" for key in self.unused)
        yield from (f"Warning: {text}" for text in self.warnings)
        yield (
            f"{counted(len(self.matches), 'key')} matched, {len(self.kept):,} kept, "
            f"{len(self.open):,} open; {len(self.unused):,} of the source's unused."
        )

    def to_toml(self) -> str:
        """Return rules that give this result, and in comments those that settle open keys."""
        lines = [printable(f"# From {self.source} to the keys of {self.template}.")]
        lines += (f"# {text}" for text in map(printable, self.warnings))
        for question in self.questions:
            lines += [
                "",
                printable(f"# OPEN: {_asked(question, self.open)}."),
                "# Complete one of these, and take away its # signs.",
            ]
            for rule in question.rules or [(question.pattern, KEEP)]:
                lines += ["#", *(f"# {line}" for line in fill_rule(*rule))]
        # A template may store a tied weight under only one of its keys, so they share a rule.
        tied = grouped((match.reason, key) for key, match in self.matches.items())
        aliases = {key: tied[f"tied to {key!r}"] for key in self.matches}
        skipped = {alias for each in aliases.values() for alias in each}
        for key, match in (pair for pair in self.matches.items() if pair[0] not in skipped):
            either = f"re:^(?:{'|'.join(map(re.escape, (key, *aliases[key])))})$"
            target = either if aliases[key] else self._spellings[1].get(key, key)
            value = match.transform
            for each in self._spellings[0].keys() & match.sources:
                value = value.replace(repr(each), repr(self._spellings[0][each]))
            note = f"; unproved, as {self.unproved[key]}" if key in self.unproved else ""
            lines += ["", printable(f"# {match.reason}{note}"), *fill_rule(target, value)]
        for key, why in self.kept.items():
            lines += ["", printable(f"# {why}"), *fill_rule(self._spellings[1].get(key, key), KEEP)]
        return "\n".join(lines) + "\n"


@dataclass(frozen=True, slots=True)
class Mapped:
    """A filled template, whose open and kept keys have the template's own values."""

    reader: ComputedReader
    report: MapReport
    mismatches: Mapping[str, Mismatch]
    #: The source's weights that nothing was made of, as the rules left them.
    left_out: Mapping[str, Value] = field(default_factory=dict)

    def refuse(self, *, partial: bool) -> None:
        """Raise for the open keys or, with `partial`, for those whose source does not fit."""
        tolerated = ("missing", "ambiguous") if partial else ()
        refused = {key: each for key, each in self.mismatches.items() if each.kind not in tolerated}
        if not refused:
            return
        report, found = self.report, list(refused.values())
        offered = {key for each in found if each.kind != "missing" for key in each.keys}
        advice = (
            "Nothing was written. `tensorkeep map --out` writes a rules file in which to settle "
            "them; other rules rename, transform, cast or exclude the source's tensors. With "
            "--partial, a key with no source or no certain one keeps the template's value."
        )
        if any(each.kind in ("missing", "ambiguous") for each in found):
            advice += f" {BY_RUNNING}"
        heading = f"{counted(len(found), 'key')} of the template cannot be filled"
        unused = [key for key in report.unused if key not in offered]
        raise refusal(
            report.source, heading, found, advice, unused, lines=refusal_lines(report, found)
        )


def refusal_lines(report: MapReport, problems: Iterable[Mismatch]) -> list[str]:
    """Return the lines of a refusal: one for each pattern of open keys, with its rules."""
    messages = dict.fromkeys(each.message for each in problems)
    asked = [each for each in report.questions if report.open[each.keys[0]] in messages]
    covered = {report.open[key] for question in asked for key in question.keys}
    lines = [message for message in messages if message not in covered]
    for number, question in enumerate(asked[:_MAX_QUESTIONS_SHOWN]):
        lines.append(_asked(question, report.open))
        rules = question.rules[:_MAX_RULES_SHOWN] if number < _MAX_QUESTIONS_WITH_RULES else ()
        lines += (_inline(*rule) for rule in rules)
    if others := sum(len(question.keys) for question in asked[_MAX_QUESTIONS_SHOWN:]):
        lines.append(f"and {others:,} more, which `tensorkeep map` lists")
    return lines


def _asked(question: Question, reasons: Mapping[str, str]) -> str:
    first = reasons[question.keys[0]]
    if len(question.keys) == 1:
        return first
    if "*" not in question.pattern:
        return f"{first}. The same goes for {quoted(question.keys[1:], 3)}"
    return f"{question.pattern} ({len(question.keys):,} keys). For example, {first}"


def _inline(key: str, value: str) -> str:
    return f"    rule = [{{ {', '.join(fill_rule(key, value)[1:])} }}]"


def _settings(reader: Reader) -> dict[str, Mapping[str, Any]]:
    """Read the files of settings in a checkpoint's folder. One that is not JSON says nothing."""
    found: dict[str, Mapping[str, Any]] = {}
    if reader.location is None:
        return found
    storage = reader.location.storage
    inside = [reader.path] * (storage.kind(reader.path) == "directory")
    for folder, name in product([*inside, os.path.dirname(reader.path)], customs.SETTINGS_FILES):
        path = storage.join(folder, name)
        with suppress(OSError, ValueError, RecursionError, CheckpointError):
            entries = json.loads(storage.read(path, _MAX_SETTINGS_BYTES))
            if isinstance(entries, dict):
                found[path] = entries
    return found


def side_of(reader: Reader, *, reads: bool) -> Side:
    from tensorkeep.graph_mapping.inference.evidence import Evidence
    from tensorkeep.graph_mapping.inference.sides import Side

    origin = reader.index.origin
    config = origin.config or "".join(texts(origin.attributes, "", "model_config"))
    evidence = Evidence(
        origin.framework,
        origin.order,
        origin.layer_names,
        origin.ties,
        config,
        list(origin.attributes),
        {g: trained(origin.attributes, g) for g, of in origin.attributes.items() if TRAINED in of},
        cache(lambda: _settings(reader)),
        reader.read if reads else None,
        origin.uses,
        origin.altered,
    )
    return Side.of(table_of(reader), evidence)


@without_collections()
def plan_mapping(
    source: Reader,
    template: Reader,
    *,
    rules: Rules | None = None,
    infer: bool = True,
    taken: Set[str] = frozenset(),
    prepare: Callable[[Table], None] = lambda table: None,
) -> Mapped:
    """Work out how a source fills a template, by rules, equal keys and inference.

    Without `infer`, inference only doubts equal keys and offers candidates. `taken` has the keys,
    after the rules, that the caller carries over by other means. `prepare` edits the source last.
    """
    # A restore by equal keys does without the mapper, and need not load it.
    from tensorkeep.graph_mapping.template.fill import fill_template

    ours, theirs = side_of(source, reads=infer), side_of(template, reads=infer)
    stored = {item: item.key for item in ours.table.items if item.value is None}
    apply_rules(ours.table, rules_of(rules), source.path)
    prepare(ours.table)
    leaves = {item.key: stored[item] for item in ours.table.items if item in stored}
    outcome = fill_template(ours, theirs, infer=infer, where=source.path, taken=taken)
    used = {key for keys, _, _ in outcome.matches.values() for key in keys}
    spare = (i for i in ours.table.items if i.key not in used and ours.is_weight(i))
    mapped = mapped_of(source, template, theirs.table, outcome, leaves)
    return replace(mapped, left_out={item.key: item.value for item in spare if item.value})


def mapped_of(
    source: Reader, template: Reader, filled: Table, outcome: Outcome, leaves: Mapping[str, str]
) -> Mapped:
    """Describe a filled template. `leaves` has the stored key of each leaf that is no tensor."""
    reader = reader_of(filled, {"source": source, "template": template})
    matches = {}
    for key, (keys, transform, reason) in outcome.matches.items():
        if key in reader.values:
            keys = tuple({s.key: None for s in stored_in(reader.values[key]) if s.side == "source"})
        else:
            keys, transform = (leaves[keys[0]],), repr(leaves[keys[0]])
        matches[key] = Match(keys, transform, reason)
    used = {GRAPH_KEY, *(key for match in matches.values() for key in match.sources)}
    report = MapReport(
        source=source.path,
        template=template.path,
        matches=matches,
        open={key: mismatch.message for key, mismatch in outcome.open.items()},
        candidates=outcome.candidates,
        kept=outcome.kept,
        unused=tuple(k for k in (*source.tensors, *source.index.other_leaves()) if k not in used),
        warnings=tuple(outcome.warnings),
        questions=tuple(outcome.questions),
        weak=tuple(outcome.weak),
    )
    return Mapped(reader, report, outcome.open)


def infer_mapping(
    source: PathLike,
    like: PathLike,
    *,
    rules: Rules | None = None,
    storage_options: StorageOptions = None,
) -> MapReport:
    """Work out how `convert` would fill the template `like` from `source`, reading no weights."""
    return map_files(source, like, rules, storage_options).report


def map_files(
    source: PathLike, like: PathLike, rules: Rules | None, storage_options: StorageOptions
) -> Mapped:
    """Plan the mapping between two checkpoints, and close them."""
    with (
        without_collections(),
        closing(open_reader(source, storage_options)) as opened,
        closing(open_reader(like, storage_options)) as template,
    ):
        return plan_mapping(opened, template, rules=rules_of(rules, storage_options))
