"""Read names as people write them: words, the numbers that go with them, and synonyms."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")


class Token(NamedTuple):
    word: str
    numbers: tuple[int, ...] = ()
    #: Whether it could be of a series `dense`, `dense_1`, in which the one with no number is first.
    in_series: bool = False


Label = tuple[Token, ...]


def _table(text: str) -> dict[str, str]:
    groups = (group.split() for group in text.split(","))
    return {word: group[0] for group in groups for word in group}


_SYNONYMS = _table(
    "query q wq, key k wk, value v wv, output out o wo outputs, attention attn att mha, "
    "embedding embeddings embed emb embedder, position pos positional positions, token tok tokens, "
    "backward bw bwd reverse, forward fw fwd, encoder enc encoders, decoder dec decoders, "
    "projection proj, layer layers, block blocks, conv convs convolution, input inputs"
)
#: The kind of a layer or a container, which says nothing of which one it is.
_GENERIC = re.compile(
    r"|dense|linear|lin|fc|fully|connected|einsum|general|conv|layer|block|norm|normalization|ln|bn"
    r"|batch|batchnorm|layernorm|model|module|net|network|sequential|functional|params|state|dict"
    r"|with|weights|operations|cell|rnn|lstm|gru|basic|multi|self|vars|variable|tower|orig|mod|l"
)
#: Words whose meaning depends on what the other layers are called.
VAGUE = frozenset({"hidden", "projection", "head", "mid", "middle", "inner", "features", "body"})
#: The names that frameworks give to layers that were not named.
_AUTOMATIC = re.compile(
    r"(dense|einsum_dense|fully_connected|linear|(depthwise_|separable_)?conv(olution)?(\dd)?"
    r"(_?transpose)?|(batch|layer|group|rms|instance)_?norm(alization)?|embed(ding)?|p_re_lu"
    r"|(basic_|simple_|optimized)?(lstm|gru|rnn)(_?cell)?|bidirectional|time_distributed"
    r"|multi_?head_?(dot_?product_?)?attention|sequential|functional|variable|normalization"
    r"|layer_with_weights|_operations|_layers)([_-]\d+)?",
    re.IGNORECASE,
)


@lru_cache(maxsize=1 << 14)
def is_automatic(component: str) -> bool:
    return _AUTOMATIC.fullmatch(component) is not None


def components(text: str) -> list[str]:
    return [part for part in re.split(r"[/.]", text) if part]


@lru_cache(maxsize=1 << 14)
def _tokens(component: str) -> Label:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", component).lower()
    spaced = re.sub(r"(?<=[a-z])[123]d(?![a-z])", "", spaced)
    tokens: list[Token] = []
    for word, digits in re.findall(r"([^\W\d_]+)|([0-9]{1,18})", spaced):
        if word or not tokens:
            tokens.append(Token(_SYNONYMS.get(word, word)))
        if digits:
            tokens[-1] = Token(tokens[-1].word, (*tokens[-1].numbers, int(digits)))
    if tokens and re.search(r"[^\W\d_](_[1-9][0-9]*)?\Z", component):
        tokens[-1] = tokens[-1]._replace(in_series=True)
    return tuple(tokens)


def label_of(parts: Iterable[str], *, series: bool = True) -> Label:
    """A bare number goes with the word before it, so that `layers.0` reads as `layer_0` does."""
    label: list[Token] = []
    for part, token in ((each, token) for each in parts for token in _tokens(each)):
        if label and not token.word:
            label[-1] = Token(label[-1].word, label[-1].numbers + token.numbers)
        else:
            label.append(token if series or is_automatic(part) else token._replace(in_series=False))
    return tuple(label)


def ranked(*positions: int) -> Label:
    return tuple(Token("", (position,)) for position in positions)


def telling_words(labels: Iterable[Label]) -> frozenset[str]:
    words = {token.word for label in labels for token in label}
    return frozenset(word for word in words if not _GENERIC.fullmatch(word))


def _by_number(tokens: Sequence[Token]) -> dict[tuple[int, ...], int | None]:
    """Rank the numbers that go with one word. Having none is a rank only in a series."""
    numbers = sorted({token.numbers for token in tokens})
    if numbers[0] or len(numbers) == 1 or all(token.in_series for token in tokens):
        return {each: rank for rank, each in enumerate(numbers)}
    return {each: rank - 1 if rank else None for rank, each in enumerate(numbers)}


def in_order(things: Sequence[_T], label: Callable[[_T], Label]) -> list[list[_T]]:
    """Cut `things` into consecutive groups, as finely as the numbers in their labels allow."""
    result, pending = [], [(list(things), 0)]
    while pending:
        group, depth = pending.pop()
        labels = [label(each) for each in group]
        if len(group) < 2 or any(len(each) <= depth for each in labels):
            result.append(group)
            continue
        tokens = [each[depth] for each in labels]
        ranks = _by_number(tokens)
        if len({token.word for token in tokens}) > 1 or None in ranks.values():
            result.append(group)
            continue
        parts = defaultdict(list)
        for each, token in zip(group, tokens, strict=True):
            parts[token.numbers].append(each)
        pending += ((parts[numbers], depth + 1) for numbers in sorted(parts, reverse=True))
    return result


def renumbered(labels: Sequence[Label]) -> list[tuple[object, ...]]:
    """Drop the prefix that `labels` share, and put each number's rank among its siblings for it."""
    shortest = min(map(len, labels))
    start = next((d for d in range(shortest) if len({x[d][:2] for x in labels}) > 1), shortest)
    labels = [label[start:] for label in labels]
    families = defaultdict(list)
    keys = [[(tuple(t[:2] for t in x[:d]), x[d].word) for d in range(len(x))] for x in labels]
    for label, found in zip(labels, keys, strict=True):
        for token, key in zip(label, found, strict=True):
            families[key].append(token)
    ranks = {key: _by_number(tokens) for key, tokens in families.items()}
    return [
        tuple((t.word, ranks[key][t.numbers]) for t, key in zip(label, found, strict=True))
        for label, found in zip(labels, keys, strict=True)
    ]
