"""Sum up the keys that a mapping leaves open, a pattern at a time, with rules that settle each."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.graph_mapping.patterns import Pattern
from tensorkeep.graph_mapping.rules import fills
from tensorkeep.graph_mapping.rules.expressions import KEEP
from tensorkeep.graph_mapping.table import Names

#: Checking a rule passes over every key, so only this many patterns get one that is checked.
_MAX_PATTERNS = 50
#: A rule that lists more numbers than this is too long to read.
_MAX_LISTED = 64
#: A number that counts blocks: `.3.`, `_3/`, or the `3` of `layer3.0`. Not that of `fc1.weight`.
_COUNT = re.compile(r"(?<![a-zA-Z0-9])[0-9]+(?=.*[/.])|[0-9]+(?=[/.][0-9]+[/.])")
#: A value whose stars are all in its one key.
_ONE_KEY = re.compile(r"[^'*]*'[^']*'[^'*]*")
#: Keras leaves the number off the first of a series: dense, dense_1.
_NUMBERS = re.compile(r"([0-9]+)"), re.compile(r"(_[0-9]+(?=/)|(?<![0-9])(?=/)|[0-9]+)")


@dataclass(frozen=True, slots=True)
class Question:
    """A group of unmatched keys, such as one weight of every block, and rules to fill them."""

    #: The main keys of those layers as a pattern, or the key if there is one.
    pattern: str
    keys: tuple[str, ...]
    #: The targets and values of `Fill` rules that would each settle them, the likeliest first.
    rules: tuple[tuple[str, str], ...]


def questions(
    reasons: Mapping[str, str],
    followers: Mapping[str, str],
    candidates: Mapping[str, Sequence[str]],
    source: Names,
    template: Names,
) -> list[Question]:
    """Group the open keys, which are asked about together only if their `reasons` are equal.

    `followers` maps a bias or the like to its layer's main key, whose rule settles it too.
    """
    groups: dict[object, list[str]] = defaultdict(list)
    following = defaultdict(list)
    for key, reason in reasons.items():
        if key in followers:
            following[followers[key]].append(key)
        else:
            groups[_COUNT.sub("*", key).replace("_*", ""), reason].append(key)
    result = []
    for number, keys in enumerate(groups.values()):
        choices = [candidates.get(key, (KEEP,)) for key in keys]
        pattern, counts = _starred(keys)
        is_checked = len(keys) > 1 and number < _MAX_PATTERNS and pattern != ""
        target = _target(pattern, counts, keys, template) if is_checked else ""
        rules = []
        for values in itertools.zip_longest(*choices, fillvalue=""):
            value, numbers = _starred(values) if target else ("", [])
            wanted = dict(zip(keys, values, strict=True))
            is_parallel = target == pattern and numbers == counts and _ONE_KEY.fullmatch(value)
            if value and (is_parallel or _gives(target, value, wanted, source, template)):
                rules.append((target, value))
            elif values[0]:
                rules.append((keys[0], values[0]))
        every = (each for key in keys for each in (key, *following[key]))
        result.append(Question(pattern or keys[0], tuple(every), tuple(rules)))
    return result


def _starred(texts: Sequence[str]) -> tuple[str, list[tuple[str, ...]]]:
    """Return the texts with a star for each number in which they differ, and those numbers.

    Returns no text if they differ in more than that.
    """
    for numbers in _NUMBERS:
        rows = list(map(numbers.split, texts))
        if len(set(map(len, rows))) == 1:
            columns = list(zip(*rows, strict=True))
            varies = [len(set(column)) > 1 for column in columns]
            if not any(varies[::2]):
                text = "".join("*" if v else c[0] for c, v in zip(columns, varies, strict=True))
                return text, list(itertools.compress(columns, varies))
    return "", []


def _target(
    pattern: str, counts: Sequence[Sequence[str]], keys: Sequence[str], template: Names
) -> str:
    """Return a pattern for just these keys, if there is one. It lists their numbers if it must."""
    tried, numbers = [pattern], [dict.fromkeys(each) for each in counts]
    if sum(map(len, numbers)) <= _MAX_LISTED:
        listed = [f"({'|'.join(each)})" for each in numbers]
        pieces = itertools.zip_longest(map(re.escape, pattern.split("*")), listed, fillvalue="")
        tried.append(f"re:^{''.join(itertools.chain(*pieces))}$")
    exact = (x for x in tried if {i.key for i in template.matching(Pattern(x))} == set(keys))
    return next(exact, "")


def _gives(
    target: str, value: str, wanted: Mapping[str, str], source: Names, template: Names
) -> bool:
    try:
        found = fills.expanded(target, value, source, template)
    except ValueError:
        return False
    return {item.key: text for item, text in found.items()} == wanted
