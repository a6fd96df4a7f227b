"""Write TensorBoard's event files. Each is a sequence of records, with no header:

    u64 length | u32 crc(length) | payload | u32 crc(payload)    (little-endian, masked CRC-32C)

A payload is an Event message. TensorBoard stops at a short final record, so a kill harms nothing.
"""

from __future__ import annotations

import itertools
import os
import re
import socket
import struct
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np

from tensorkeep import protos
from tensorkeep.dtypes import Array
from tensorkeep.formats import Storage
from tensorkeep.formats.checksums import crc32c, masked

protos.declare(
    {
        "Histogram": [
            *("1 double min", "2 double max", "3 double num", "4 double sum"),
            *("5 double sum_squares", "6 packed double bucket_limit", "7 packed double bucket"),
        ],
        "SummaryValue": ["1 string tag", "2 float simple_value", "5 Histogram histo"],
        "Summary": ["1 repeated SummaryValue value"],
        "Event": [
            *("1 double wall_time", "2 int64 step"),
            *("3 string file_version", "5 Summary summary"),
        ],
    }
)

#: A remote file cannot be appended to, so it is uploaded whole at this interval. At this size, a
#: new file is started.
_UPLOAD_SECONDS, _UPLOAD_BYTES = 30, 1 << 20
#: Values are sorted as doubles, this many at a time.
_BATCH = 1 << 20

_file_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class SummaryHistogram:
    """The fields of TensorBoard's HistogramProto."""

    min: float
    max: float
    num: float
    sum: float
    sum_squares: float
    #: Each bucket's upper edge, which belongs to the next.
    bucket_limit: list[float]
    bucket: list[float]


@cache
def _edges() -> Array:
    """Return TensorFlow's bucket edges: growing by a tenth from 1e-12 to 1e20, mirrored about 0."""
    growing = itertools.accumulate(itertools.repeat(1.1), float.__mul__, initial=1e-12)
    positive = np.array([*itertools.takewhile(lambda x: x < 1e20, growing), np.finfo(float).max])
    return np.concatenate([-positive[::-1], [0], positive])


def histogram(blocks: Iterable[Array]) -> SummaryHistogram | None:
    """Return the histogram of the finite values, or None if there are none."""
    edges = _edges()
    below = np.zeros(len(edges))
    low, high, total, squares = np.inf, -np.inf, 0.0, 0.0
    for flat in (block.reshape(-1) for block in blocks):
        for start in range(0, flat.size, _BATCH):
            with np.errstate(all="ignore"):
                values = flat[start : start + _BATCH].astype(float)
                values = np.sort(values[np.isfinite(values)])
                total, squares = total + values.sum(), squares + np.square(values).sum()
            if values.size:
                low, high = min(low, values[0]), max(high, values[-1])
                below += [*np.searchsorted(values, edges[:-1]), values.size]
    if not below[-1]:
        return None
    counts = np.diff(below, prepend=0)
    # A run of empty buckets is stored as its last.
    kept = (counts > 0) | np.append(counts[1:] > 0, True)
    return SummaryHistogram(
        low, high, below[-1], total, squares, edges[kept].tolist(), counts[kept].tolist()
    )


def _record(**fields: object) -> bytes:
    payload = protos.message_class("Event")(**fields).SerializeToString()
    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", masked(crc32c(part))) for part in (length, payload))


class EventWriter:
    """Appends events to a file in `directory`. It is not thread-safe.

    It holds no file open, so a forked process has nothing to inherit.
    """

    def __init__(self, storage: Storage, directory: str) -> None:
        self._storage = storage
        self._directory = directory
        self._path: str | None = None
        #: Locally, the size of the file. Remotely, how much of `_data` it has.
        self._written = 0
        self._data = b""
        self._uploaded_at = -np.inf

    def add(self, step: int, now: float, values: Mapping[str, float | SummaryHistogram]) -> None:
        summary = [
            {
                "tag": tag.encode(errors="backslashreplace").decode(),
                **(
                    {"histo": asdict(x)} if isinstance(x, SummaryHistogram) else {"simple_value": x}
                ),
            }
            for tag, x in values.items()
        ]
        if self._path is None:
            host = re.sub(r"[^\w.-]", "_", socket.gethostname())
            name = f"events.out.tfevents.{int(now):010}.{host}.{os.getpid()}.{next(_file_numbers)}"
            self._path = self._storage.join(self._directory, name + ".v2")
            self._data, self._written = _record(wall_time=now, file_version="brain.Event:2"), 0
        self._data += _record(wall_time=now, step=step, summary={"value": summary})
        if not self._storage.remote:
            self._append(self._path)
        elif abs(now - self._uploaded_at) >= _UPLOAD_SECONDS:
            self._uploaded_at = now
            self.flush()

    def _append(self, path: str) -> None:
        storage, self._path = self._storage, None  # After a torn record, a new file is begun.
        if not self._written:
            storage.make_directories(self._directory)
        with storage.edit(path) if self._written else storage.create(path) as file:
            file.seek(self._written)
            file.write(self._data)
        self._path, self._written, self._data = path, self._written + len(self._data), b""

    def flush(self) -> None:
        """Upload any events that a remote file lacks. A local file is always up to date."""
        if self._storage.remote and self._path and len(self._data) > self._written:
            self._storage.replace_file(self._path, self._data)
            self._written = len(self._data)
            if self._written >= _UPLOAD_BYTES:
                self._path = None
