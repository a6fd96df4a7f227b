"""Frozen TensorFlow graphs: one binary GraphDef message, whose weights are its Const nodes."""

from __future__ import annotations

import re
from contextlib import suppress

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.wire.fields import ENDLESS, SIZED, walk

__all__: list[str] = []

#: A node's first two fields: its name and its operation.
_NODE_START = {1: rb"[\w.][!-~]*", 2: rb"[A-Z_][\w>.-]*"}


class _GraphDef(FileFormat):
    name = "tf-graphdef"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        with suppress(ValueError):
            for number, wire_type, start, stop in walk(head, 0, ENDLESS):
                if wire_type != SIZED or number not in (1, 2, 4):  # Nodes, library and versions.
                    return False
                if number == 1:
                    found = zip(_NODE_START.items(), walk(head, start, stop), strict=False)
                    return len(_NODE_START) == sum(
                        field[:2] == (wanted, SIZED)
                        and bool(re.fullmatch(pattern, head[field[2] : field[3]]))
                        for (wanted, pattern), field in found
                    )
        return False

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.graphdef.reader import open_file

        return open_file(self.name, file)


GRAPHDEF = _GraphDef()
