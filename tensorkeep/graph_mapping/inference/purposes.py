"""Infer each layer's purpose, and its position in the forward pass, from its name.

The names are looked up in the tables of `customs`.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import lru_cache

from tensorkeep.graph_mapping import customs, words
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS, Layer, shape_of
from tensorkeep.graph_mapping.words import Label, Token
from tensorkeep.regions import Shape

_SHORTCUT = re.compile(customs.PROJECTION_SHORTCUT)


def annotated(layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers with their purposes, and with a label for the "custom" ordering."""
    feed_forward = dict(_feed_forward(layers))
    orders = [_custom_order(layers, ordering) for ordering in NAME_LABELS]
    _, order, whole = max(orders, key=lambda found: found[0])
    return [
        replace(
            layer,
            labels=layer.labels | {"custom": order[layer]} if layer in order else layer.labels,
            purpose=feed_forward.get(layer) or _purpose(layer),
            is_placed=layer in whole,
        )
        for layer in layers
    ]


def _main_shape(layer: Layer) -> Shape:
    """Return the shape of the layer's largest tensor, without leading sides of 1."""
    if "kernel" in layer.tensors:
        return shape_of(layer.tensors["kernel"])
    shape = max(map(shape_of, layer.tensors.values()), key=len)
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape


@lru_cache(maxsize=1 << 12)
def _by_ending(phrase: str, rank: int, is_lone: bool, is_batch_norm: bool) -> str:
    """Return the purpose that the end of a layer's phrase gives it, or ""."""
    in_block = bool(re.search("[0-9]", phrase))
    rows = {
        **(customs.TABLES if rank == 2 and is_lone else {}),
        **(customs.HEADS if rank == 2 and not in_block else {}),
        **(customs.BRANCHES if in_block and (rank > 2 or is_batch_norm) else {}),
        **(customs.NORMS if rank == 1 else {}),
    }
    found = (name for name, row in rows.items() if re.search(rf"(\A| )({row})\Z", phrase))
    purpose = next(found, "")
    is_table = rank == 2 and is_lone and re.search(r"embedding( [0-9]+)?\Z", phrase)
    return purpose or ("table" if is_table else "")


def _purpose(layer: Layer) -> str:
    facts = len(_main_shape(layer)), len(layer.tensors) == 1, "mean" in layer.tensors
    if (facts[0] > 2 or facts[2]) and _SHORTCUT.search(".".join(layer.path)):
        return "shortcut"
    phrases = (words.phrase(layer.labels[c]) for c in NAME_LABELS if c in layer.labels)
    found = {_by_ending(phrase, *facts) for phrase in phrases} - {""}
    found = found - {"table"} or found
    return found.pop() if len(found) == 1 else ""


def _feed_forward(layers: Sequence[Layer]) -> Iterator[tuple[Layer, str]]:
    """Find the gate, up and down projections among the matrices of each scope."""
    scopes: dict[object, dict[str, Layer]] = defaultdict(dict)
    for layer in (each for each in layers if each.path and len(_main_shape(each)) == 2):
        scope = layer.path[:-1]
        block, name = _own_phrase(layer.path[-1], not scope)
        if _could_be_a_block(scope) or _could_be_a_block(layer.path[-1:], -1):
            scopes[scope, block][name] = layer
    for found in scopes.values():
        for names in _feed_forward_names(tuple(found)):
            *widening, narrowing = (_main_shape(found[name]) for name in names)
            is_fused = len(names) == 2 and math.prod(widening[0]) == 2 * math.prod(narrowing)
            if set(widening) == {narrowing[::-1]} or is_fused:
                purposes = ("gate", "up", "down") if len(names) == 3 else ("widening", "down")
                yield from zip((found[name] for name in names), purposes, strict=True)
                break


@lru_cache(maxsize=1 << 10)
def _could_be_a_block(scope: tuple[str, ...], end: int | None = None) -> bool:
    return any(t.numbers or t.word in ("mlp", "expert") for t in words.label_of(scope)[:end])


@lru_cache(maxsize=1 << 10)
def _own_phrase(name: str, is_flat: bool) -> tuple[Label, str]:
    """Return the block that a flat name such as `block_3_gate` begins with, and the rest."""
    own = words.label_of([name])
    cut = max((n + 1 for n, token in enumerate(own[:-1]) if token.numbers and is_flat), default=0)
    return own[:cut], words.phrase(
        tuple(Token(t.word * (t.word != "mlp"), t.numbers) for t in own[cut:])
    )


@lru_cache(maxsize=1 << 10)
def _feed_forward_names(names: tuple[str, ...]) -> list[list[str]]:
    """Return, for each row of `FEED_FORWARD` that fits, the names that it selects.

    A row with no gate must account for every name.
    """
    others = [name for name in names if "attention" not in name]
    result = []
    for row in customs.FEED_FORWARD:
        found = [[n for n in names if re.fullmatch(each, n)] for each in row if each is not None]
        if all(len(each) == 1 for each in found) and (len(found) == 3 or len(others) == 2):
            result.append([name for (name,) in found])
    return result


def _custom_order(
    layers: Sequence[Layer], ordering: str
) -> tuple[int, dict[Layer, Label], set[Layer]]:
    """Label the layers by their usual positions in a forward pass.

    Wherever names branch at a word whose position `customs` knows, that position is put before the
    word. Returns how many were put in, the labels, and the layers whose whole names are explained.
    """
    labels = {layer: layer.labels[ordering] for layer in layers if ordering in layer.labels}
    result, count, whole = dict(labels), 0, set[Layer]()
    pending = [list(labels.items())] if len(labels) > 1 else []
    while pending:
        group = pending.pop()
        depth = words.shared_length([label for _, label in group])
        children: dict[object, list[tuple[Layer, Label]]] = defaultdict(list)
        group = [(layer, label[depth:]) for layer, label in group if len(label) > depth]
        branches = grouped((rest[0].word, rest) for _, rest in group)
        is_fork = len(branches) > 1
        stacks = {word for word, found in branches.items() if is_fork and _is_stack(found)}
        for layer, rest in group:
            if is_fork and (place := _place_of(layer, ordering, rest, stacks)):
                count += 1
                start = result[layer][: -len(rest)]
                result[layer] = (*start, Token("", place[:1]), *(() if place[1] else rest))
                whole.update([layer] * place[1])
            if layer not in whole:
                children[rest[0][:2]].append((layer, rest[1:]))
        pending += (each for each in children.values() if len(each) > 1)
    return count, result if count else {}, whole


def _is_stack(labels: Sequence[Label]) -> bool:
    """Tell whether these layers lie in numbered blocks, as those under `layers` or `layer1` do."""
    return len(labels) > 1 and any(token.numbers for label in labels for token in label[:-1])


def _place_of(
    layer: Layer, ordering: str, rest: Label, stacks: Set[str]
) -> tuple[int, bool] | None:
    """Return the usual position for the `rest` of a layer's label, and if it explains all of it."""
    phrase, is_top = words.phrase(rest), len(rest) == len(layer.labels[ordering])
    is_norm = "norm" in phrase and len(_main_shape(layer)) == 1
    # Keras calls its first norm `layer_normalization`, wherever it stands.
    is_named = phrase != "norm" or ordering in layer.chosen or layer.spelling == ".weight"
    # In a model of a few layers and no blocks, people call them anything.
    if not (phrase and is_named and (stacks or is_norm or not is_top)):
        return None
    return _place(phrase, is_norm, rest[0].word in stacks, bool(stacks))


@lru_cache(maxsize=1 << 12)
def _place(phrase: str, is_norm: bool, is_stack: bool, has_stack: bool) -> tuple[int, bool] | None:
    if is_norm and "norm" in phrase.split():
        bare = " ".join(word for word in phrase.split() if word != "norm")
        if not bare:
            return customs.BARE_NORM_PLACES[has_stack], True
        for row, place in customs.NORM_PLACES.items():
            if re.fullmatch(row, bare):
                return place, True
        if not has_stack and not re.search("[0-9]", phrase):
            return None
    if has_stack and not is_stack and re.fullmatch(customs.STEM, phrase):
        return min(customs.PLACES.values()), False
    for row, place in customs.PLACES.items():
        if re.match(rf"({row})\b", phrase):
            return place, False
    return (customs.STACK, False) if is_stack else None
