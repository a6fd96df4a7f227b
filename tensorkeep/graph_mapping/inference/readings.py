"""Choose how to read each layer, going by what the other side has.

A layer can have several readings: a 1x1 convolution may stand for a dense layer, or one kernel for
three. The one that the other side has most use for is taken, and of equals the first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, tee

from tensorkeep.graph_mapping.inference import words
from tensorkeep.graph_mapping.inference.conventions import Conventions, Reading
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.layers import Layer
from tensorkeep.graph_mapping.inference.parts import Unit

_NO_USE, _LAST_RESORT, _SAME_FORM, _SAME_PARTS, _SAME_PURPOSE = range(5)


class _Offer:
    """What one side has."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        units = list(chain(*readings))
        self._forms = {unit.form for unit in units}
        self._signatures = {unit.signature for unit in units}
        self._bare = {unit.signature for unit in units if "" in unit.layer.tensors}
        self._units = units
        self._purposes = {(unit.form, unit.purpose) for unit in units if unit.purpose}

    @cached_property
    def _named(self) -> set[tuple[object, frozenset[str]]]:
        return {(unit.form, unit.layer.own_words - words.VAGUE) for unit in self._units}

    def use_for(self, reading: Reading) -> int:
        first = reading[0]
        if not all(unit.form in self._forms for unit in reading):
            return _NO_USE
        if "apart" in first.traits:  # A tensor with no role may stand for a part of a layer.
            is_bare = all(unit.signature in self._bare for unit in reading)
            return _SAME_PARTS if is_bare else _LAST_RESORT
        if all((unit.form, unit.purpose) in self._purposes for unit in reading):
            return _SAME_PURPOSE
        if first.is_fused and not first.purpose:
            is_named = all((u.form, frozenset([u.suffix[0].word])) in self._named for u in reading)
            return _SAME_PARTS if is_named else _NO_USE
        if first.is_fused:
            return _LAST_RESORT
        return _SAME_PARTS if all(u.signature in self._signatures for u in reading) else _SAME_FORM

    def best(self, readings: Iterator[Reading]) -> Reading:
        best, most = list[Unit](), -1
        for reading in readings:
            # A fused layer that the other side has no use for is better left whole.
            if (use := self.use_for(reading)) > most or (most == _NO_USE and best[0].is_fused):
                best, most = reading, use
            if most >= _SAME_PARTS + ("unoriented" in reading[0].traits):
                break
        return best


def _usual(readings: Iterator[Reading]) -> Iterator[Reading]:
    """Give a layer's first reading and, if that cuts it up, the first that leaves it whole."""
    for reading in islice(readings, 8):
        yield reading
        if not reading[0].is_fused:
            return


def units_of(
    source: tuple[Sequence[Layer], Evidence], template: tuple[Sequence[Layer], Evidence]
) -> tuple[list[Unit], list[Unit]]:
    """Read the layers of the source and of the template as units."""
    theirs = [tee(each) for each in map(Conventions(*template).readings, template[0])]
    offer = _Offer(reading for each, _ in theirs for reading in _usual(each))
    ours = list(map(offer.best, map(Conventions(*source).readings, source[0])))
    offer = _Offer(ours)
    return list(chain(*ours)), [unit for _, each in theirs for unit in offer.best(each)]
