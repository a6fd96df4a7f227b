"""Apply a list of rules to a table, each to all of it or to the items that it concerns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkeep.errors import CheckpointError, RuleError
from tensorkeep.graph_mapping import slot_links
from tensorkeep.graph_mapping.patterns import prefix_of
from tensorkeep.graph_mapping.rules.narrowing import Narrowing
from tensorkeep.graph_mapping.rules.operations import (
    Cast,
    Concatenate,
    Drop,
    Fill,
    NoMatchError,
    Rename,
    Reorder,
    Reshape,
    Rule,
    Split,
    Stack,
    Transpose,
    Unstack,
    note_exact,
)
from tensorkeep.graph_mapping.table import Table

#: Up to this many rules, an index of the table would cost more than it saves.
_FEW_RULES = 8
_NOTHING_LEFT = "nothing would be left to write"


def apply_rules(table: Table, rules: Iterable[Rule], where: str) -> None:
    """Apply the rules to `table` in order. Raises RuleError, whose text begins with `where`."""
    rules = list(rules)
    if any(isinstance(rule, Cast) for rule in rules[1:]):
        note_exact(table)
    narrowing, narrow_from = None, 0 if len(rules) > _FEW_RULES else len(rules)
    for number, rule in enumerate(rules):
        try:
            if number >= narrow_from and (prefixes := _prefixes(rule, table)):
                if narrowing is None:
                    slot_links.link_slots(table)
                    narrowing = Narrowing(table)
                if _apply_narrowly(rule, narrowing, prefixes):
                    continue
                narrow_from = number + _FEW_RULES  # The next ones are likely to be alike.
            if narrowing is not None:
                narrowing.flush()
                narrowing = None
            if isinstance(rule, Fill):  # These change nothing here, and there can be thousands.
                rule._apply(table)
                continue
            slot_links.link_slots(table)
            rule._apply(table)
            table.check_keys()
            if not table.items:
                raise ValueError(_NOTHING_LEFT)
        except CheckpointError:
            raise
        except ValueError as error:
            raise RuleError(
                f"{rule}: {error}. Nothing was written. Correct or remove this rule; --dry-run "
                "shows the keys that the rules before it leave."
            ).at(where) from error
    if narrowing is not None:
        narrowing.flush()


def _prefixes(rule: Rule, table: Table) -> list[str]:
    """Return how the texts of all items that a rule concerns begin, or nothing if not known."""
    kinds: tuple[type, ...] = (Rename, Transpose, Reshape, Reorder, Cast)
    if table.root is None:  # In a graph these change the paths of other items too.
        kinds += (Drop, Split, Concatenate, Stack, Unstack)
    match = getattr(rule, "match", None) if type(rule) in kinds else None
    found = list(map(prefix_of, [match] if isinstance(match, str) else match or ()))
    return found if all(found) else []


def _apply_narrowly(rule: Rule, narrowing: Narrowing, prefixes: Sequence[str]) -> bool:
    """Apply a rule to the items that it concerns, or return False if it needs the whole table."""
    if narrowing.has_orphans or (isinstance(rule, Rename) and narrowing.meets_edges(prefixes)):
        return False
    try:
        narrowing.apply(rule._apply, prefixes)
    except NoMatchError:  # The nearest keys may be anywhere.
        return False
    if narrowing.is_empty():
        raise ValueError(_NOTHING_LEFT)
    return True
