"""Read the constant tensors of a TensorFlow Lite model, as they are stored."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from tensorkeep.dtypes import STRING, Array
from tensorkeep.executor import Task
from tensorkeep.formats import Index, limits
from tensorkeep.formats.operations.uses import graph_origin
from tensorkeep.formats.reader import Reader, ReadItem, damage, scatter
from tensorkeep.formats.singlefile.sources import PinnedFile, blaming, parsing
from tensorkeep.formats.singlefile.spans import Span, SpanReader
from tensorkeep.formats.tflite.encodings import decode_strings
from tensorkeep.formats.tflite.model import TFLiteConstant, TFLiteModel, read_model
from tensorkeep.formats.wire.encodings import NARROW_BITS, Unpacked
from tensorkeep.regions import Region
from tensorkeep.text import quoted

#: For each element of a sparse tensor: its position, and the copies that checking those takes.
_POSITION_BYTES = 32


def open_file(file: PinnedFile) -> Reader:
    """Read the tables of a model, and none of its weights."""
    errors = (ValueError, LookupError, TypeError)  # The last is flatbuffers' for a wild offset.
    with parsing(file.path, _problem, errors):
        model = read_model(file)
    return _TFLiteReader(file.path, model)


def _problem(error: Exception) -> str:
    cause = error if isinstance(error, ValueError) else "a table refers to what is not there"
    return f"it is cut short or damaged ({cause!s:.200})"


def _span(path: str, key: str, constant: TFLiteConstant) -> Span | None:
    """Check the size of a tensor's buffer. Return its span, unless it must be decoded whole."""
    info, buffer = constant.info, constant.buffer
    span, bits = None, NARROW_BITS.get(info.dtype)
    if info.nbytes is None:
        fits = 4 * (info.size + 2) <= buffer.size and not constant.sparsity
    elif constant.sparsity:
        fits = limits.can_expand(buffer.size, info.nbytes) and not bits
    elif bits:
        fits = buffer.size == -(-info.size * bits // 8)
        span = Span(Unpacked(buffer, bits), 0)
    else:
        fits, span = buffer.size == info.nbytes, Span(buffer.source, buffer.start)
    if not fits:
        problem = f"{buffer.size:,} stored bytes cannot be {info.dtype} of shape {info.shape}"
        raise damage(path, problem, [key])
    return span


class _TFLiteReader(SpanReader):
    flat = True
    checksummed = False

    def __init__(self, path: str, model: TFLiteModel) -> None:
        tensors = {key: constant.info for key, constant in model.constants.items()}
        spans = {k: s for k, each in model.constants.items() if (s := _span(path, k, each))}
        origin = graph_origin("tflite", model.operations, tensors, model.quantized, model.zeros)
        super().__init__("tflite", path, Index(tensors, origin=origin), spans)
        self._encoded = {key: each for key, each in model.constants.items() if key not in spans}
        self.notices = [
            f"{path!r} has {what}, which were not read: {quoted(names)}."
            for what, names in model.passed_over.items()
        ]

    def nbytes(self, key: str) -> int:
        is_text = self.tensors[key].dtype == STRING
        return self._encoded[key].buffer.size if is_text else super().nbytes(key)

    def is_sequential(self, key: str) -> bool:
        return key in self._encoded

    def held_bytes(self, key: str) -> int:
        if key not in self._encoded:
            return 0
        return 2 * self.nbytes(key) + _POSITION_BYTES * self.tensors[key].size

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        if key not in self._encoded:
            return super().stream(key, regions)
        whole = self._decode(key)
        return (region.view(whole) for region in regions)

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            yield Task.of(
                partial(self._fill, item), self.nbytes(item.key), self.held_bytes(item.key)
            )

    def _fill(self, item: ReadItem) -> None:
        values = self._decode(item.key)
        scatter(values, Region.whole(values.shape), [item])

    def _decode(self, key: str) -> Array:
        constant = self._encoded[key]
        decode = constant.sparsity.densify if constant.sparsity else decode_strings
        with blaming(key), parsing(self.path, lambda e: f"a tensor is damaged ({e})", keys=[key]):
            return decode(constant.buffer, constant.info)
