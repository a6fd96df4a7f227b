"""What `inspect` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep.saver.opened import OpenCheckpoint
from tensorkeep.text import byte_size, counted, printable


def describe(checkpoint: OpenCheckpoint, names: Mapping[str, str]) -> dict[str, Any]:
    """Return the listing as JSON data. `names` goes from keys to variable names."""
    tensors = {
        key: {
            "name": names.get(key),
            "dtype": info.dtype,
            **({"tf_dtype": info.tf_dtype} if info.tf_dtype else {}),
            "shape": list(info.shape),
            "bytes": checkpoint.nbytes(key),
        }
        for key, info in checkpoint.tensors.items()
    }
    totals = {
        "tensors": len(tensors),
        "elements": sum(info.size for info in checkpoint.tensors.values()),
        "bytes": sum(checkpoint.nbytes(key) for key in tensors),
    }
    return {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "tensors": tensors,
        "totals": totals,
    }


def table(listing: Mapping[str, Any]) -> Iterator[str]:
    """Give the listing as lines. Keys are never cut or wrapped, so that they can be grepped."""
    rows = [("KEY", "VARIABLE NAME", "DTYPE", "SHAPE", "SIZE")]
    rows += [
        (
            printable(key),
            printable(entry["name"] or ""),
            entry.get("tf_dtype", entry["dtype"]),
            str(entry["shape"]),
            byte_size(entry["bytes"]),
        )
        for key, entry in listing["tensors"].items()
    ]
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    named = any(row[1] for row in rows[1:])
    columns = (0, 1, 2, 3) if named else (0, 2, 3)
    yield f"{printable(listing['path'])} ({listing['format']})"
    yield ""
    for row in rows:
        yield "  ".join([*(row[i].ljust(widths[i]) for i in columns), row[4].rjust(widths[4])])
    totals = listing["totals"]
    yield ""
    yield (
        f"Total: {counted(totals['tensors'], 'tensor')}, "
        f"{counted(totals['elements'], 'element')}, {byte_size(totals['bytes'])}"
    )
