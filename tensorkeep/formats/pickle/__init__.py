"""Read plain pickles of arrays, and joblib's files, without running anything in them.

`stream` leaves the long strings in the file, `objects` knows what JAX, Flax, Haiku, joblib and
torch put into a pickle, and the rest is the torch format's unpickler.
"""

from __future__ import annotations

import io
import re
import zlib
from contextlib import suppress

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.pytorch import layout_of
from tensorkeep.formats.singlefile.format import HEAD_BYTES, FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []

#: gzip, and zlib as joblib writes it.
DEFLATED = re.compile(rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]")
#: For zlib: either of the two.
ANY_HEADER = 32 + zlib.MAX_WBITS

_MAGIC = re.compile(rb"\x80[\x02-\x05]")
_DCP = re.compile(rb"(?s)(\x80.(\x95.{8})?)?(c|\x8c.)torch\.distributed\.checkpoint")
#: Protocols 0 and 1 have no magic. They begin with a container or a class, and soon memoize one.
_OLD_START = re.compile(rb"[(\]}c]")
_OLD_MEMO = re.compile(rb"[dlt\n]p[01]\n|[\]}t\n]q[\0\1]|cnumpy\.")
#: A pickle with a magic number that parses this far is one, whatever follows.
_CONVINCING_BYTES = 16


def begins_pickle(head: bytes) -> bool:
    """Tell whether `head` is a pickle, or the start of one."""
    has_magic = bool(_MAGIC.match(head))
    if not has_magic and not _OLD_START.match(head):
        return False
    from tensorkeep.formats.pytorch import pickles

    stream = pickles.InertUnpickler(io.BytesIO(head), len(head), pickles.Budget("", len(head)))
    try:
        stream.load()
    except pickles.EndOfPickleError:
        return has_magic or bool(_OLD_MEMO.search(head))
    except pickles.MALFORMED:
        return has_magic and stream.position > _CONVINCING_BYTES
    return has_magic or stream.position == len(head) or bool(_OLD_MEMO.search(head))


class _Pickle(FileFormat):
    name = "pickle"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if DEFLATED.match(head):
            with suppress(zlib.error):
                head = zlib.decompressobj(ANY_HEADER).decompress(head, HEAD_BYTES)
        return not layout_of(head) and not _DCP.match(head) and begins_pickle(head)

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.pickle.reader import open_file

        return open_file(file)


PICKLE = _Pickle()
