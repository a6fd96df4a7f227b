"""TensorFlow Lite (LiteRT) models, of which the constant tensors are read.

u32 offset of the model | "TFL3" | the flatbuffer | buffers, if over 2 GB | perhaps a zip of labels
"""

from __future__ import annotations

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile.format import FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []


class _TFLite(FileFormat):
    name = "tflite"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def open_file(self, file: PinnedFile) -> Reader:
        try:
            import tflite  # noqa: F401
        except ImportError as error:
            raise UnsupportedFormatError(
                f"a TensorFlow Lite model needs a package that is not installed ({error}). "
                "Run: pip install 'tensorkeep[tflite]'"
            ).at(file.path) from error
        from tensorkeep.formats.tflite.reader import open_file

        return open_file(file)


TFLITE = _TFLite()
