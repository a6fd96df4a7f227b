"""Restore a large tensor onto a device a slab at a time, so that the host never holds it whole.

It is read twice: once to check it, while nothing has changed, and once to assign it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

from tensorkeep import regions
from tensorkeep.dtypes import Array
from tensorkeep.executor import Steps, Task, current_limits
from tensorkeep.formats import Reader
from tensorkeep.regions import Region
from tensorkeep.saveable import Resident, Saveable

#: The most of the small tensors that waits on the host for a device.
STAGING_BYTES = 64 << 20


def streams(target: Saveable) -> bool:
    return isinstance(target, Resident) and target.streams()


def _slabs(reader: Reader, key: str, region: Region) -> Iterator[tuple[Region, Array]]:
    """Give `region` in slabs, which count from its own origin."""
    info = reader.tensors[key]
    reader.check_size(key, region)
    # Where only a pass over the whole tensor checks it, a pass for each slab would be quadratic.
    source = Region.whole(info.shape) if reader.is_sequential(key) else region
    slabs = source.slabs(info.itemsize)
    for slab, values in zip(slabs, reader.stream(key, slabs), strict=True):
        current_limits().check_deadline()
        if (shared := slab.intersect(region)) is not None:
            start = tuple(map(operator.sub, shared.start, region.start))
            yield Region(start, shared.shape), shared.view(values, slab)


def checking(reader: Reader, key: str, region: Region) -> Task:
    def steps() -> Steps:
        for _, values in _slabs(reader, key, region):
            yield values.nbytes

    return Task(steps(), memory_bytes=2 * regions.BLOCK_BYTES + reader.held_bytes(key), key=key)


def filling(reader: Reader, key: str, target: Saveable, note: Callable[[bool], None]) -> None:
    """Assign `target`. `note` is given False before anything changes, and True at the end."""
    assert isinstance(target, Resident)

    def blocks() -> Iterator[tuple[Region, Array]]:
        for block in _slabs(reader, key, target.region):
            note(False)
            yield block

    target.filler()(blocks())
    note(True)
