"""Split names into words and numbers, and order names by their numbers."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.grouping import grouped

_T = TypeVar("_T")


class Token(NamedTuple):
    """One word of a name, after synonyms are replaced, with the numbers that follow it."""

    word: str
    numbers: tuple[int, ...] = ()
    #: Whether it could be of a series `dense`, `dense_1`, in which the one with no number is first.
    in_series: bool = False


#: A name as tokens: `encoder.layers.0.norm` is (encoder), (layer 0), (norm).
Label = tuple[Token, ...]


def by_spelling(groups: str) -> dict[str, str]:
    """Map each word of comma-separated groups to the first word of its group."""
    return {word: group[0] for group in map(str.split, groups.split(",")) for word in group}


_SYNONYMS = by_spelling(customs.SYNONYMS)
_COMPOUNDS = [(re.compile(rf"(?<![a-z])({k})(?![a-z])"), v) for k, v in customs.COMPOUNDS.items()]
_GENERIC = frozenset({"", *customs.GENERIC.split()})
_FILLERS = frozenset({"", *customs.FILLERS.split()})
_AUTOMATIC = re.compile(customs.AUTOMATIC, re.IGNORECASE)
VAGUE = frozenset(customs.VAGUE.split())
QUALIFIERS = frozenset(customs.QUALIFIERS.split())


@lru_cache(maxsize=1 << 14)
def is_automatic(component: str) -> bool:
    """Tell whether this is a name that a framework generates, such as `dense_1`."""
    return _AUTOMATIC.fullmatch(component) is not None


def components(text: str) -> list[str]:
    return list(filter(None, text.replace(".", "/").split("/")))


def _tokens(component: str) -> Label:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", component).lower()
    spaced = re.sub(r"(?<=[a-z])(?<!block)(?<!stage)(?<!res)(?<!bn)[123]d(?![a-z])", "", spaced)
    for compound, meaning in _COMPOUNDS:
        spaced = compound.sub(meaning, spaced)
    # Letters count blocks as numbers do: block3a, block3b.
    spaced = re.sub(r"(?<=[0-9])[a-g](?![a-z0-9])", lambda m: f"_{ord(m[0]) - ord('a')}", spaced)
    tokens: list[Token] = []
    for word, digits in re.findall(r"([^\W\d_]+|[0-9]+x[0-9]+)|([0-9]{1,18})", spaced):
        if word or not tokens:
            tokens.append(Token(_SYNONYMS.get(word, word)))
        if digits:
            tokens[-1] = Token(tokens[-1].word, (*tokens[-1].numbers, int(digits)))
    if tokens and re.search(r"[^\W\d_](_[1-9][0-9]*)?\Z", component):
        tokens[-1] = tokens[-1]._replace(in_series=True)
    return tuple(tokens)


def label_of(parts: Iterable[str], *, series: bool = True) -> Label:
    """Return the tokens of a name's parts.

    A bare number goes with the word before it, so that `layers.0` reads as `layer_0` does.
    """
    return _label_of(tuple(parts), series)


@lru_cache(maxsize=1 << 14)
def _label_of(parts: tuple[str, ...], series: bool) -> Label:
    """Tokenize a prefix at a time: neighbouring keys share theirs, which the cache then has."""
    if not parts:
        return ()
    is_long = len(parts) > 64  # Halving keeps the recursion shallow.
    cut = len(parts) // 2 if is_long else len(parts) - 1
    label = _label_of(parts[:cut], series)
    rest = _label_of(parts[cut:], series) if is_long else _own_label(parts[-1], series)
    if label and rest and not rest[0].word:
        return (*label[:-1], Token(label[-1].word, label[-1].numbers + rest[0].numbers), *rest[1:])
    return label + rest


@lru_cache(maxsize=1 << 14)
def _own_label(part: str, series: bool) -> Label:
    tokens = _tokens(part)
    return tokens if series or is_automatic(part) else tuple(Token(*t[:2]) for t in tokens)


def ranked(*positions: int) -> Label:
    """Return a label of bare numbers, which sorts by `positions`."""
    return tuple(Token("", (position,)) for position in positions)


def distinctive_words(labels: Iterable[Label]) -> frozenset[str]:
    """Return the labels' words, without generic ones such as `dense` or `layer`."""
    return frozenset([token.word for label in labels for token in label]) - _GENERIC


def phrase(label: Label) -> str:
    """Write a label as text, in the form that the patterns of `customs` match."""
    return " ".join(filter(None, map(_phrase, label)))


@lru_cache(maxsize=1 << 14)
def _phrase(token: Token) -> str:
    """Write one token. Numbers above 9 become 9, so that a few phrases serve every block."""
    numbers = (str(min(number, 9)) for number in token.numbers)
    return " ".join(atom for atom in (token.word, *numbers) if atom not in _FILLERS)


def shared_length(labels: Sequence[Label] | Sequence[tuple[str, ...]]) -> int:
    """Return the length of the prefix that all of `labels` share."""
    first, last = min(labels), max(labels)
    for depth, token in enumerate(first):
        if token != last[depth]:
            return depth
    return len(first)


def _by_number(tokens: Sequence[Token]) -> dict[tuple[int, ...], int | None]:
    """Rank the numbers of tokens that share a word. None means that the rank is unknown.

    A token with no number has a rank only in a series such as `dense`, `dense_1`.
    """
    numbers = sorted({token.numbers for token in tokens})
    if any(a and a == b[: len(a)] for a, b in itertools.pairwise(numbers)):
        return dict.fromkeys(numbers)  # Nothing says whether block_1 comes before block_1_2.
    if numbers[0] or len(numbers) == 1 or all(token.in_series for token in tokens):
        return {each: rank for rank, each in enumerate(numbers)}
    return {each: rank - 1 if rank else None for rank, each in enumerate(numbers)}


def in_order(things: Sequence[_T], label: Callable[[_T], Label], start: int = 0) -> list[list[_T]]:
    """Sort `things` by the numbers in their labels, into runs that those numbers cannot order.

    The first `start` tokens of each label are ignored.
    """
    result, pending = [], [(list(things), start)]
    while pending:
        group, depth = pending.pop()
        if len(group) < 2:
            result.append(group)
            continue
        labels = list(map(label, group))
        depth = max(depth, shared_length(labels))
        if min(map(len, labels)) <= depth:
            result.append(group)
            continue
        tokens = [each[depth] for each in labels]
        if len({token.word for token in tokens}) > 1 or None in _by_number(tokens).values():
            result.append(group)
            continue
        parts = grouped(zip((token.numbers for token in tokens), group, strict=True))
        pending += ((parts[numbers], depth + 1) for numbers in sorted(parts, reverse=True))
    return result


def sequences(things: Sequence[_T], label: Callable[[_T], Label]) -> list[list[list[_T]]]:
    """Group `things` into numbered sequences, each sorted into runs by `in_order`.

    Things whose labels differ in a word, such as `conv_1` and `dense_1`, are in different
    sequences.
    """
    result, pending = [], [(list(things), 0)]
    while pending:
        group, depth = pending.pop()
        if len(runs := in_order(group, label, depth)) > 1:
            result.append(runs)
        elif len(group) > 1:
            depth = max(depth, shared_length([label(each) for each in group]))
            parts = defaultdict(list)
            for each in group:
                for token in label(each)[depth : depth + 1]:
                    parts[token.word, bool(token.numbers) or token.in_series].append(each)
            pending += ((part, depth + (len(parts) == 1)) for part in parts.values())
    return result


def renumbered(labels: Sequence[Label]) -> list[tuple[object, ...]]:
    """Drop the prefix that `labels` share, and replace each number with its rank among siblings."""
    shortest = min(map(len, labels))
    start = next((d for d in range(shortest) if len({x[d][:2] for x in labels}) > 1), shortest)
    labels = [label[start:] for label in labels]
    keys = [[(tuple(t[:2] for t in x[:d]), x[d].word) for d in range(len(x))] for x in labels]
    families = grouped(zip(itertools.chain(*keys), itertools.chain(*labels), strict=True))
    ranks = {key: _by_number(tokens) for key, tokens in families.items()}
    return [
        tuple((t.word, ranks[key][t.numbers]) for t, key in zip(label, found, strict=True))
        for label, found in zip(labels, keys, strict=True)
    ]
