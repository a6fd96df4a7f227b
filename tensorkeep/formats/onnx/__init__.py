"""ONNX models: one ModelProto message, perhaps with its large tensors in files beside it."""

from __future__ import annotations

import re
from contextlib import suppress

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.wire.fields import ENDLESS, SIZED, walk

__all__: list[str] = []

_IR_VERSION, _MODEL_VERSION, _DOC, _GRAPH = 1, 5, 6, 7
#: The producer, its version and the domain. A SavedModel has a message as its field 2.
_TEXTS = (2, 3, 4)
#: The operator sets and the metadata, which some writers put before the graph.
_LISTS = (8, 14)
#: A graph begins with a node, its name, an initializer, a description or an input.
_GRAPH_STARTS = b"\x0a\x12\x2a\x52\x5a"


class _Onnx(FileFormat):
    name = "onnx"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        versioned = False
        with suppress(ValueError):
            for number, wire_type, start, stop in walk(head, 0, ENDLESS):
                if wire_type != (0 if number in (_IR_VERSION, _MODEL_VERSION) else SIZED):
                    return False
                if number == _IR_VERSION:
                    versioned = 0 < head[start] < 64
                elif number == _GRAPH:
                    return versioned and head[start : start + 1] in _GRAPH_STARTS
                elif number == _DOC and stop >= len(head):
                    return versioned and not re.search(rb"[\0-\x08]", head[start:])
                elif number in _TEXTS:
                    if re.search(rb"\A\n|[\0-\x08\x0e-\x1f]", head[start:stop]):
                        return False
                elif number not in (_MODEL_VERSION, _DOC, *_LISTS):
                    return False
        return False

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.onnx.reader import open_file

        return open_file(self.name, file)


ONNX = _Onnx()
