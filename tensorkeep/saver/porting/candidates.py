"""Offer values for some pieces of the new model, given the old model's pieces that may serve."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import weights
from tensorkeep.graph_mapping.inference.answers import Doubt
from tensorkeep.graph_mapping.inference.arrangements import Arrangement, arrangements
from tensorkeep.graph_mapping.inference.layers import Layer
from tensorkeep.graph_mapping.inference.layouts import Exchange, Shuffle, layouts
from tensorkeep.graph_mapping.table import Values
from tensorkeep.graph_mapping.values import Stored, Value
from tensorkeep.saver.mapping import side_of
from tensorkeep.saver.porting.pieces import WeightPiece, joined

_Pieces = Sequence[WeightPiece]


class Candidates:
    """`first` has a value to begin with for some keys: what the files' evidence settles, say.

    The sources in `dropped` are never offered.
    """

    def __init__(
        self, old: Reader, new: Reader, first: Mapping[str, Value], dropped: Set[str] = frozenset()
    ) -> None:
        self.first, self._dropped = first, dropped
        self._readers = {"source": old, "template": new}
        self._read_small = lru_cache(maxsize=64)(self._read)
        sides = [side_of(each, reads=True) for each in (old, new)]
        self._descriptions, self._get = [x.description() for x in sides], Values(sides[1].table)
        self._layers = [
            {item.key: layer for layer in each.layers for item in layer.tensors.values()}
            for each in self._descriptions
        ]
        self._infer = lru_cache(maxsize=64)(self._answers)
        #: For each choice that a pass has confirmed, how many had been confirmed by then.
        self.habits: dict[Hashable, int] = {}
        self._clock = itertools.count(1)

    def confirm(self, labels: Sequence[Hashable]) -> None:
        self.habits.update(dict.fromkeys(labels, next(self._clock)))

    def _read(self, side: str, key: str) -> Array:
        return self._readers[side].borrow([key])[0]

    def read(self, value: Value) -> Array:
        def stored(each: Stored) -> Array:
            return (self._read if each.info.size >> 18 else self._read_small)(each.side, each.key)

        with np.errstate(all="ignore"):  # A wrong candidate may divide by zero.
            return values.evaluate(value, stored)

    def given(self, targets: _Pieces, sources: _Pieces) -> Iterator[Arrangement]:
        """Give the values of `first`, if they are made from these sources."""
        found = [self.first[piece.key] for piece in targets if piece.key in self.first]
        taken = {x.key for each in found for x in values.stored_in(each) if x.side == "source"}
        if len(found) == len(targets) and taken <= {piece.key for piece in sources}:
            yield from self._fitted(targets, list(map(WeightPiece.of, targets, found)))

    def inferred(self, targets: _Pieces, sources: _Pieces) -> Iterator[Arrangement]:
        """Give what inference answers when it is shown only the layers that these pieces are of."""
        layers = (
            tuple(dict.fromkeys(own[piece.key] for piece in side if piece.key in own))
            for own, side in zip(self._layers, (sources, targets), strict=True)
        )
        answers = self._infer(*layers)
        options = [answers.get(piece.key, []) for piece in targets]
        for number in range(max(map(len, options)) * all(options)):
            found = [
                x.of(each[min(number, len(each) - 1)])
                for x, each in zip(targets, options, strict=True)
            ]
            yield from self._fitted(targets, found)
            # Shown only a norm, inference cannot know that a bias comes before it.
            taken = {x.key for each in found for x in values.stored_in(each)}
            for bias in (x.of(Stored(x.whole, x.key)) for x in sources if x.key not in taken):
                for n in (
                    n for n, x in enumerate(found) if x.info == bias.info and not x.info.shape[1:]
                ):
                    less = values.combined("subtract", [found[n], bias])
                    yield from self._fitted(targets, [*found[:n], less, *found[n + 1 :]])

    def _answers(self, *layers: Sequence[Layer]) -> dict[str, list[Value]]:
        pairs = zip(self._descriptions, layers, strict=True)
        old, new = (replace(whole, layers=own, ties=(), labels={}) for whole, own in pairs)
        result: dict[str, list[Value]] = {}
        found = weights.infer(old, new, {}) if all(layers) else None
        for item, answer in found.answers.items() if found else ():
            for recipe in (
                answer.candidates if isinstance(answer, Doubt) else filter(None, [answer])
            ):
                with suppress(ValueError):
                    value = None if recipe.keeps else recipe.value(self._get)
                    if value and item.value and value.info.shape == item.value.info.shape:
                        result.setdefault(item.key, []).append(value)
        return result

    def arranged(self, targets: _Pieces, sources: _Pieces, *, exact: bool) -> Iterator[Arrangement]:
        """Give what the shapes allow."""
        own = [piece.of(Stored(piece.whole, piece.key, "template")) for piece in targets]
        given = [piece.of(Stored(piece.whole, piece.key)) for piece in sources]
        for each in arrangements(own, given, self.habits, exact=exact):
            yield from self._fitted(targets, *each)

    def shuffled(
        self, targets: _Pieces, sources: _Pieces, shuffles: Sequence[Shuffle | Exchange]
    ) -> Iterator[Arrangement]:
        """Give the likeliest layouts with one axis shuffled, or with a window flipped."""
        plain = list(itertools.islice(self.arranged(targets, sources, exact=True), 24))
        most = max(len(piece.info.shape) for piece in targets)
        main = [n for n, piece in enumerate(targets) if len(piece.info.shape) == most]
        shape = targets[main[0]].info.shape
        for each in plain[:4]:
            yield from self.turned(each)
        changes = [
            (x, axis) for x in shuffles for axis in range(most) if shape[axis] % x.period == 0
        ]
        changes.sort(key=lambda each: -self.habits.get(each, 0))
        ranks = itertools.product(range(len(changes)), range(len(plain)))
        for at, base in sorted(ranks, key=lambda pair: (pair[0] + 1) * (pair[1] + 1) ** 2):
            (shuffle, axis), found = changes[at], list(plain[base].values)
            with suppress(ValueError):
                for n in main:
                    found[n] = shuffle.apply(found[n], axis)
                yield Arrangement(found, (*plain[base].labels, changes[at]))

    @staticmethod
    def turned(found: Arrangement) -> Iterator[Arrangement]:
        """Give a convolution's kernel with its window, on the first axes or the last, flipped."""
        for n, value in enumerate(found.values):
            rank = len(value.info.shape)
            for window in (range(rank - 2), range(2, rank)) if rank > 2 else ():
                options = [values.flipped(value, window)]
                if len(window) == 2 and len({value.info.shape[axis] for axis in window}) == 1:
                    axes = [sum(window) - axis if axis in window else axis for axis in range(rank)]
                    options += [values.transposed(each, axes) for each in (value, *options)]
                for each in options:
                    yield found._replace(values=[*found.values[:n], each, *found.values[n + 1 :]])

    def _fitted(
        self, targets: _Pieces, found: Sequence[Value], labels: tuple[Hashable, ...] = ()
    ) -> Iterator[Arrangement]:
        if self._dropped.isdisjoint(
            x.key for v in found for x in values.stored_in(v) if x.side == "source"
        ):
            pairs = zip(targets, found, strict=True)
            yield Arrangement(
                [values.cast(v, p.whole.dtype, repr(p.key)) for p, v in pairs], labels
            )

    def wholes(self, chosen: Mapping[WeightPiece, Value]) -> dict[str, Value]:
        """Return the value of each key whose pieces all have one, as simply as it can be put."""
        result = {}
        for key, pieces in grouped((piece.key, piece) for piece in chosen).items():
            if sum(piece.info.size for piece in pieces) == pieces[0].whole.size:
                result[key] = joined({piece: chosen[piece] for piece in pieces})
                if pieces[1:]:
                    result[key] = self._simplified(key, result[key])
        return result

    def _simplified(self, key: str, value: Value) -> Value:
        """Return a shorter expression, if there is one that is equal for random inputs."""
        stored = {(x.side, x.key): x for x in values.stored_in(value)}
        options, shape = [self.first[key]] if key in self.first else [], value.info.shape
        for only in (
            x for x in stored.values() if len(stored) == 1 and x.info.size == value.info.size
        ):
            options += (each.apply(only, shape) for each in layouts(only.info.shape, shape))
        random = np.random.default_rng(0)
        arrays = {
            name: random.random(x.info.shape, np.float32).astype(x.info.numpy_dtype, copy=False)
            for name, x in (stored.items() if options else ())
        }

        def read(each: Stored) -> Array:
            return arrays[each.side, each.key]

        for option in (values.cast(each, value.info.dtype, repr(key)) for each in options):
            with suppress(KeyError):
                if np.array_equal(values.evaluate(option, read), values.evaluate(value, read)):
                    return option
        return value
