"""Stream a tensor whose stored parts can only be decoded whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from tensorkeep.dtypes import Array
from tensorkeep.formats.reader import ReadItem, scatter
from tensorkeep.regions import Region


def stream_parts(
    items: Iterable[ReadItem],
    parts_in: Callable[[Region], Iterable[Region]],
    decode: Callable[[Region], Array],
) -> Iterator[Array]:
    """Fill each of `items` in turn. If they are slabs in order, each part is decoded once.

    A part is held until the slabs have passed its last row, since only then can none return to it.
    """
    held: dict[Region, Array] = {}
    for item in items:
        row = item.region.start[:1]
        held = {part: values for part, values in held.items() if part.stop[:1] > row}
        for part in parts_in(item.region):
            if part not in held:
                held[part] = decode(part)
            scatter(held[part], part, [item])
        yield item.out
