"""Match equal keys and object paths, and nothing else."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkeep.formats import Index, Reader
from tensorkeep.graph_mapping.rules import apply_rules
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.template import _by_path
from tensorkeep.graph_mapping.values import stored_in
from tensorkeep.saver.derived import DerivedReader
from tensorkeep.saver.opened import read_graph


@dataclass
class Match:
    sources: tuple[str, ...]


@dataclass
class MapReport:
    matches: dict[str, Match]
    open: dict[str, str]
    kept: dict[str, str]
    unused: tuple[str, ...]
    warnings: tuple[str, ...] = ()


@dataclass
class Mapped:
    reader: Reader
    report: MapReport


def plan_mapping(source: Reader, template: Reader, *, rules: Any, **_: bool) -> Mapped:
    theirs, ours = (Table(each.tensors, read_graph(each), {}) for each in (source, template))
    apply_rules(theirs, rules, source.path)
    values = {
        item.key: found[0].value
        for item, found in _by_path(theirs, ours).items()
        if len(found) == 1
        and found[0].value
        and item.value
        and found[0].value.info == item.value.info
    }
    matches = {k: Match(tuple(s.key for s in stored_in(v))) for k, v in values.items()}
    used = {key for match in matches.values() for key in match.sources}
    lacking = {item.key: "it has no source" for item in ours.items if item.key not in values}
    report = MapReport(matches, lacking, {}, tuple(k for k in source.tensors if k not in used))
    index = Index({key: value.info for key, value in values.items()})
    return Mapped(DerivedReader(index, values, {"source": source}), report)
