"""Find the layers next to a flattened feature map, when only one side has its channels first.

The same values are in another order there, unless the model's code permutes them. The shapes fit
either way, and only an exported graph or a Keras model's list of layers says whether it does.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorkeep.graph_mapping.inference import groups
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.fusions import QKV
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.layers import shape_of
from tensorkeep.graph_mapping.inference.units import Unit


@dataclass(frozen=True, slots=True)
class Flattening:
    """How a flattened feature map may have reordered a unit's features."""

    #: The feature map's channels.
    channels: int
    #: The parts that it reorders, each with the canonical axis.
    axes: dict[str, int]
    source_has_channels_first: bool
    #: Whether both sides show how they flatten, so that the features must be reordered.
    is_sure: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class _Connection:
    """A pair of layers, with its numbers of input and output features."""

    pair: Group
    kind: str
    inputs: int
    outputs: int

    @property
    def attends(self) -> bool:
        return any(unit.purpose in QKV for unit in self.pair.units)


def _link(pair: Group) -> _Connection | None:
    unit, traits = pair.targets[0], pair.sources[0].traits | pair.targets[0].traits
    if unit.kind == "conv":
        inputs, outputs = unit.shape[-2:][:: -1 if "transposed" in traits else 1]
        return _Connection(pair, "conv", inputs, outputs)
    if unit.kind == "matrix" and "table" in traits:
        return _Connection(pair, "table", 0, unit.shape[1])
    if unit.kind == "matrix":
        return _Connection(pair, "dense", *unit.shape[::-1])
    if unit.kind in ("dense", "lstm", "gru", "rnn"):
        return _Connection(pair, unit.kind, *unit.shape)
    return None


def _in_order(links: Sequence[_Connection]) -> list[_Connection] | None:
    for side in (0, 1):
        by_unit = {link.pair.units[side]: link for link in links}
        if order := groups.total_order(list(by_unit)):
            return [by_unit[unit] for unit in order]
    return None


def _ends(convs: Sequence[_Connection]) -> tuple[set[int], set[int]]:
    """Return the channels with which the convolutions may begin, and end."""
    # A depthwise convolution does not show its inputs, and mostly passes on what it gets.
    proper = [link for link in convs if link.inputs > 1 or link is convs[0]]
    taken, made = Counter(x.inputs for x in proper), Counter(x.outputs for x in proper)
    first, last = set(taken - made), set(made - taken)
    last |= {x.outputs for x in convs if x.inputs == 1 and x.outputs not in taken}
    if order := _in_order(convs):
        return first | {order[0].inputs}, {order[-1].outputs} | (last if len(last) > 1 else set())
    return first or set(taken), last or set(made)


def _readers(
    links: Sequence[_Connection], last: set[int], order: list[_Connection] | None
) -> Iterator[tuple[_Connection, int]]:
    """Give the layers that may read a flattened map, with its channels."""
    dense = [link for link in links if link.kind not in ("conv", "table")]
    made = Counter(link.outputs for link in links if link.kind != "conv")
    made.update(2 * link.outputs for link in links if link.kind in ("lstm", "gru", "rnn"))
    every = {link.outputs for link in links if link.kind == "conv"}
    before = dict(zip(order[1:], order, strict=False)) if order else {}

    def channels(link: _Connection) -> int:
        fitting = [c for c in (*sorted(last), *sorted(every)) if 1 < c < link.inputs]
        return next((c for c in fitting if link.inputs % c == 0), 0) or next(iter(fitting), 0)

    found = []
    for link in dense:
        previous = before.get(link)
        explained = link.inputs in last or made[link.inputs] > (link.inputs == link.outputs)
        if previous is not None and previous.kind == "conv":
            # A convolution between a transformer's layers leaves its features as they are.
            earlier = before.get(previous, previous)
            is_within = link.attends and (earlier.kind, earlier.outputs) == ("dense", link.inputs)
            if 1 < previous.outputs < link.inputs and not is_within:
                found.append((link, previous.outputs))
        elif not explained and not (previous and link.inputs in every) and channels(link):
            found.append((link, channels(link)))
    adjacent = (pair for pair in found if pair[0] not in before or before[pair[0]].kind == "conv")
    is_read = any(link.inputs % count == 0 for link, count in adjacent)
    if not is_read and not any(x.inputs in last for x in dense):
        # Something must read the last map, so a width that seemed explained is a coincidence.
        fitting = [x for x in dense if any(1 < c < x.inputs and x.inputs % c == 0 for c in last)]
        first = _in_order(fitting) if fitting and not order else None
        found += [(link, channels(link)) for link in (first[:1] if first else fitting)]
    widths = {link.inputs: count for link, count in found}
    yield from found
    for link in dense:  # Further heads on the same map.
        previous = before.get(link)
        if (
            link.inputs in widths
            and previous
            and (previous.outputs != link.inputs or link.kind != "dense")
        ):
            yield link, widths[link.inputs]


def _writers(
    links: Sequence[_Connection], first: set[int], order: list[_Connection] | None
) -> Iterator[tuple[_Connection, int]]:
    """Give the dense layers whose outputs may be reshaped into a map, with its channels."""
    after = dict(itertools.pairwise(order)) if order else {}
    taken = Counter(link.inputs for link in links)
    decodes = any("transposed" in unit.traits for link in links for unit in link.pair.units)
    attended = {link.inputs for link in links if link.attends}
    for link in (x for x in links if x.kind == "dense" and x.outputs not in attended):
        following = after.get(link)
        if following is not None and following.kind == "conv":
            # One that keeps the width is more likely grouped, and takes the features as they are.
            fitting = [following.inputs] * (following.outputs != link.outputs)
        elif taken[link.outputs] > (link.inputs == link.outputs) or (order and not following):
            fitting = []
        else:  # The few channels of an image say nothing, unless this model makes images.
            fitting = [c for c in sorted(set(taken) if decodes else first) if decodes or c > 3]
        for count in fitting:
            if 1 < count < link.outputs and link.outputs % count == 0:
                yield link, count


def flattenings(pairs: Sequence[Group], sides: Sequence[Evidence]) -> dict[Unit, Flattening]:
    """Return the template's units whose features may be in another order than the source's."""
    found = _between_frameworks(pairs, any(side.only_pools for side in sides))
    if sides[0].uses and all(side.shows_flattening for side in sides):
        for source, target in (pair.units for pair in pairs):
            use, guess = source.layer.use, found.get(target)
            if use and guess and (guess.channels, guess.axes) == (use.channels, {"kernel": 0}):
                found[target] = replace(guess, is_sure=True)
    return found | dict(_of_patches(pairs))


def _of_patches(pairs: Sequence[Group]) -> Iterator[tuple[Unit, Flattening]]:
    """Give the dense layers paired with convolutions, whose windows flatten in either order."""
    for source, target in (pair.units for pair in pairs):
        for unit in (each for each in (source, target) if "patches" in each.traits):
            channels = shape_of(unit.items[0])[1 if unit.channels_first else -2]
            yield target, Flattening(channels, {"kernel": 0}, unit is target)


def _between_frameworks(pairs: Sequence[Group], only_pools: bool) -> dict[Unit, Flattening]:
    links = [link for pair in pairs if (link := _link(pair))]
    convs = [link for link in links if link.kind == "conv"]
    crossing = any(len({unit.channels_first for unit in x.pair.units}) > 1 for x in convs)
    if not crossing:
        return {}
    from_first = any(link.pair.sources[0].channels_first for link in convs)
    (first, last), order = _ends(convs), _in_order(links)
    found, widths = dict[Unit, Flattening](), dict[int, int]()
    for link, channels in () if only_pools else _readers(links, last, order):
        found[link.pair.targets[0]] = Flattening(channels, {"kernel": 0}, from_first)
        widths[link.inputs] = channels
    for link, channels in () if only_pools else _writers(links, first, order):
        found[link.pair.targets[0]] = Flattening(channels, {"kernel": 1, "bias": 0}, from_first)
        widths[link.outputs] = channels
    for unit in (pair.targets[0] for pair in pairs):
        axes, rank = dict.fromkeys(unit.parts, 0), sum(side > 1 for side in unit.shape)
        if unit.is_norm and unit.shape[0] in widths and len(unit.shape) == 1:
            found[unit] = Flattening(widths[unit.shape[0]], axes, from_first)
        elif (unit.kind == "norm" and rank > 1) or (unit.kind == "other" and rank > 2):
            found[unit] = Flattening(0, axes, from_first)
    return found
