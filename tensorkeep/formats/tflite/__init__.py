"""TensorFlow Lite (LiteRT) models, of which the constant tensors are read.

u32 offset of the model | "TFL3" | the flatbuffer | buffers, if over 2 GB | perhaps a zip of labels
"""

from __future__ import annotations

from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile.format import FileFormat, require_extra
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []


class _TFLite(FileFormat):
    name = "tflite"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def open_file(self, file: PinnedFile) -> Reader:
        require_extra(self.name, file.path)
        from tensorkeep.formats.tflite.reader import open_file

        return open_file(file)


TFLITE = _TFLite()
