"""Write a remote file that commits something, although answers get lost and requests arrive late.

Where the service allows it, every such write names the version that it replaces. A copy that was
held up in the network is then refused, and cannot bring back a manifest whose data is gone.
"""

from __future__ import annotations

import os
from contextlib import suppress

from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import (
    ANY,
    DIRECTORY,
    PART_BYTES,
    Content,
    HiddenError,
    ObjectStore,
    ResentError,
    part_of,
    size_of,
)

_TRIES = 20


def write(objects: ObjectStore, key: str, content: Content, expected: Stat | None) -> None:
    """Store a file if it has the `expected` version. If no answer says whether that worked, look.

    FileExistsError means that the file is not ours and never will be. After any other failure, the
    write may still arrive.
    """
    mark = os.urandom(8).hex()
    for _ in range(3):
        try:
            objects.put(key, content, expected, mark)
        except FileExistsError as error:
            if not objects.resends:
                raise
            if _is_ours(objects, key, present := _version(objects, key), content, mark):
                return
            if not isinstance(error, ResentError) or expected not in (present, ANY):
                raise
        except (PermissionError, Warning):
            raise
        except Exception:
            with suppress(Exception):
                present = _version(objects, key)
                if present != expected and _is_ours(objects, key, present, content, mark):
                    return
            raise
        else:
            return
    raise OSError("the service keeps dropping the upload")


def replace(objects: ObjectStore, key: str, content: Content) -> Stat | None:
    """Store a file in the place of whatever is there, and return that one's version if known."""
    for _ in range(_TRIES):
        present = _version(objects, key) if objects.guarantees.compare_and_swap else ANY
        try:
            write(objects, key, content, present)
            return None if present == ANY else present
        except FileExistsError as error:
            # If ours came first, the other writer may have deleted the data that it names.
            if isinstance(error, ResentError):
                raise OSError("its answer was lost, and another writer has replaced it") from None
    raise OSError("other writers keep replacing it")


def _version(objects: ObjectStore, key: str) -> Stat | None:
    with suppress(HiddenError):
        return None if (stat := objects.stat(key)) == DIRECTORY else stat
    return None


def _is_ours(
    objects: ObjectStore, key: str, present: Stat | None, content: Content, mark: str
) -> bool:
    """Tell by its mark whether a file came from our write or, if it has none, by its bytes."""
    if present is None or present.size != size_of(content):
        return False
    if found := objects.mark_of(key):
        return found == mark
    return all(
        objects.get(key, start, start + PART_BYTES, present)
        == (part_of(content, start, PART_BYTES), present)
        for start in range(0, present.size, PART_BYTES)
    )
