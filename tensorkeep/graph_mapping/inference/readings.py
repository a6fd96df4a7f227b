"""Choose one reading for each layer: the one that best fits the other side's layers.

A layer can have several readings: a 1x1 convolution may stand for a dense layer, or one kernel for
three. Of readings that fit equally well, the first is taken.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

from tensorkeep.graph_mapping import words
from tensorkeep.graph_mapping.inference import fusions
from tensorkeep.graph_mapping.inference.conventions import Conventions
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.kernels import Reading
from tensorkeep.graph_mapping.inference.layers import Layer
from tensorkeep.graph_mapping.inference.units import Unit

_NO_USE, _LAST_RESORT, _SAME_FORM, _SAME_PARTS, _SAME_PURPOSE = range(5)


class _Inventory:
    """The units that one side has, against which the other side's readings are ranked."""

    def __init__(self, readings: Iterable[Reading], rivals: Iterable[Reading]) -> None:
        """Count the units. `rivals` are the other side's usual readings, which want them too."""
        units = list(chain(*readings))
        self._forms = Counter(unit.form for unit in units)
        self._taken = Counter(unit.form for unit in chain(*rivals))
        self._signatures = {unit.signature for unit in units}
        self._bare = {unit.signature for unit in units if "" in unit.layer.tensors}
        self._units = units
        self._purposes = {(unit.form, unit.purpose) for unit in units if unit.purpose}

    @cached_property
    def _named(self) -> set[tuple[object, frozenset[str]]]:
        return {(unit.form, unit.layer.own_words - words.VAGUE) for unit in self._units}

    def fit(self, reading: Reading) -> int:
        """Rank how well a reading of the other side fits these units. Higher is better."""
        first = reading[0]
        if not all(unit.form in self._forms for unit in reading):
            return _NO_USE
        if "apart" in first.traits:  # A tensor with no role may stand for a part of a layer.
            is_bare = all(unit.signature in self._bare for unit in reading)
            is_spare = all(self._forms[u.form] > self._taken[u.form] for u in reading[-1:])
            return _SAME_PARTS if is_bare else _LAST_RESORT if is_spare else _NO_USE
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
            if (use := self.fit(reading)) > most or (most == _NO_USE and best[0].is_fused):
                best, most = reading, use
            if most >= _SAME_PARTS + ("unoriented" in reading[0].traits):
                break
        return (most == _NO_USE and self._cut_up(best[0])) or best

    def _cut_up(self, whole: Unit) -> Reading:
        """Cut a layer of unknown name into unnamed parts, if the other side has such to spare."""
        for names in (("gate", "up"), fusions.QKV) if whole.is_linear else ():
            form = "linear", (whole.inputs, whole.outputs / len(names))
            is_wanted = all((form, name) in self._purposes for name in names)
            if is_wanted and self._forms[form] > self._taken[form] and not whole.is_table:
                return fusions.unnamed_parts(whole, len(names))
        return []


def _read(
    layers: Sequence[Layer], evidence: Evidence
) -> tuple[list[Reading], list[Iterator[Reading]]]:
    """Return the usual readings, and an iterator over each layer's readings.

    For a fused layer, both the split and the whole readings count as usual.
    """
    usual, every = list[Reading](), list[Iterator[Reading]]()
    for readings in map(Conventions(layers, evidence).readings, layers):
        first = [next(readings)]
        while first[-1][0].is_fused and (following := next(readings, None)):
            first.append(following)
        usual += first
        every.append(chain(first, readings))
    return usual, every


def units_of(
    source: tuple[Sequence[Layer], Evidence], template: tuple[Sequence[Layer], Evidence]
) -> tuple[list[Unit], list[Unit]]:
    """Read the layers of the source and of the template as units."""
    (our_usual, ours), (their_usual, theirs) = _read(*source), _read(*template)
    chosen = list(map(_Inventory(their_usual, our_usual).best, ours))
    return list(chain(*chosen)), list(chain(*map(_Inventory(chosen, their_usual).best, theirs)))
