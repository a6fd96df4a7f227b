"""Read the constants of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.executor import Task
from tensorkeep.formats import Index, limits
from tensorkeep.formats.packing import LENGTH_BYTES
from tensorkeep.formats.reader import ReadItem, damage, scatter
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import ByteSource, PinnedFile, blaming, parsing
from tensorkeep.formats.singlefile.spans import Span, SpanReader
from tensorkeep.formats.wire.encodings import Repeated, Unpacked
from tensorkeep.lazy import np
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo

#: The longest list that counts as a setting of an operation.
SHORT = 64

parsing_graph = partial(
    parsing,
    describe=lambda error: f"it is cut short or damaged ({error})",
    errors=(ValueError, RecursionError),
)


def is_small_integer(info: TensorInfo) -> bool:
    """Tell whether a tensor is of integers of at most 8 bits, as quantized weights are."""
    return info.itemsize == 1 and "int" in info.dtype


@dataclass(frozen=True, slots=True)
class GraphConstant:
    """A tensor of a graph, whose elements are in `source`, or else in `strings`."""

    info: TensorInfo
    source: ByteSource | None = None
    #: The last is repeated to fill the shape.
    strings: Sequence[bytes] = ()
    #: About how many of its bytes are repetitions that the file does not hold.
    unstored: int = 0

    def values(self) -> Array:
        """Return all of a tensor that is known to be of a reasonable size."""
        if self.source is None:
            flat = np.empty(self.info.size, object)
            flat[: len(self.strings)] = self.strings
            flat[len(self.strings) :] = self.strings[-1:] or [b""]
        else:
            self.check()
            flat = np.empty(self.info.size, self.info.numpy_dtype)
            if flat.size:
                self.source.read_into(0, dtypes.byte_view(flat))
        return flat.reshape(self.info.shape)

    def check(self) -> None:
        """Raise if there are more or fewer varints than elements, which takes a pass over them."""
        source, most = self.source, self.info.nbytes or 0
        least = most
        if isinstance(source, Unpacked):
            least = most = -(-self.info.size * source.bits // 8)
            source = source.source
        elif isinstance(source, Repeated):
            least, source = 0, source.source
        if source and not least <= source.size <= most:
            problem = f"its values do not make up {self.info.dtype} of shape {self.info.shape}"
            raise damage(source.path, problem)


class GraphReader(SpanReader):
    checksummed = False

    def __init__(
        self, format: str, file: PinnedFile, index: Index, constants: Mapping[str, GraphConstant]
    ) -> None:
        spans = {key: _span(each.source) for key, each in constants.items() if each.source}
        super().__init__(format, file.path, index, spans)
        self._constants, self._file_bytes = constants, file.size
        self._unstored = sum(each.unstored for each in constants.values())

    def check_size(self, key: str, region: Region) -> None:
        constant = self._constants[key]
        if constant.unstored > 1 << 10:  # The small ones stay readable beside a vast one.
            limits.check_unstored(self.path, 0, self._unstored, self._file_bytes)
        with blaming(key):
            constant.check()

    def nbytes(self, key: str) -> int:
        each = self._constants[key]
        stored = sum(LENGTH_BYTES + len(string) for string in each.strings)
        return super().nbytes(key) if each.source else stored + each.unstored

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        return (Task.of(partial(self._fill_strings, item), self.nbytes(item.key)) for item in items)

    def _fill_strings(self, item: ReadItem) -> None:
        values = self._constants[item.key].values()
        scatter(values, Region.whole(values.shape), [item])


def _span(source: ByteSource) -> Span:
    """Name the file itself where possible, so that small neighbours share a read."""
    return Span(source.source, source.start) if isinstance(source, Window) else Span(source, 0)
