"""Fit a checkpoint to a Hugging Face template, which has stored each tied weight only once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tensorkeep import tied_heads
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping.rules.apply import apply_rules
from tensorkeep.graph_mapping.rules.operations import Cast, Rule
from tensorkeep.graph_mapping.table import Table
from tensorkeep.graph_mapping.values import Value
from tensorkeep.saver.engine.computed import reader_of, table_of
from tensorkeep.saver.mapping import Mapped, plan_mapping


def plan_model_folder(source: Reader, template: Reader, *, rules: Sequence[Rule]) -> Mapped:
    """Map as any template is filled, but let a cast change its dtype, and pass over tied copies."""
    if casts := [rule for rule in rules if isinstance(rule, Cast) and rule.match is None]:
        apply_rules(cast := table_of(template), casts, template.path)
        template = reader_of(cast, {"source": template})
    keys, copies = template.tensors, dict[str, Value]()

    def unwrap(table: Table) -> None:
        prefix = _prefix_of([item.key for item in table.items if item.value], template)
        if prefix is None or table.root is not None:
            return
        present, aside = {item.key for item in table.items}, []
        for item in (each for each in table.items if each.key.startswith(prefix)):
            name = item.key.removeprefix(prefix)
            if (
                item.value
                and name not in keys
                and (tied_heads.table_for(name, keys) or tied_heads.bias_twin(name) in keys)
            ):
                aside.append(item)
                copies[name] = item.value
            elif name in keys and name not in present:
                item.key = name
        table.remove(aside)
        table.check_keys()

    mapped = plan_mapping(source, template, rules=rules, prepare=unwrap)
    return replace(mapped, left_out={**mapped.left_out, **copies})


def _prefix_of(keys: Sequence[str], template: Reader) -> str | None:
    """Return the one prefix, which may be empty, under which most of the template's keys lie."""
    starts = ((key, cut.end()) for key in keys for cut in re.finditer(r"\A|[/.]", key))
    counts = Counter(key[:start] for key, start in starts if key[start:] in template.tensors)
    found = [prefix for prefix, count in counts.items() if 2 * count > len(template.tensors)]
    return found[0] if len(found) == 1 else None
