"""Imitate the calls by which JAX, Flax, Haiku, joblib and torch rebuild what they pickle."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.pickle.stream import FileUnpickler
from tensorkeep.formats.pytorch import arrays, layout_of, layouts
from tensorkeep.formats.pytorch.allow_list import AllowList
from tensorkeep.formats.pytorch.pickles import Budget, Name, Record, is_dict, resolved
from tensorkeep.formats.pytorch.strings import LongString, byte_source
from tensorkeep.formats.pytorch.views import StorageView, sizes
from tensorkeep.formats.singlefile.nested import as_pinned
from tensorkeep.formats.singlefile.sources import ByteSource, read_all

_JAX = re.compile(r"(jax|jaxlib|flax|haiku|optax)\.")
_JAX_ARRAY = re.compile(r"jax\..*\.(_reconstruct_array|reconstruct_device_array)")
_FROZEN_DICTS = (
    "flax.core.frozen_dict.FrozenDict",
    "haiku._src.data_structures.FlatMapping",
    "haiku._src.data_structures.frozendict",
)
#: scikit-learn once had a copy of joblib inside it.
_JOBLIB = re.compile(r"(?:sklearn\.externals\.)?joblib\.numpy_pickle(?:_compat)?\.(\w+)Wrapper")
#: The bit of a pickled dtype's flags which says that it holds objects.
_HAS_OBJECTS = 1


class PickleLoader(AllowList):
    """Loads the pickles in one source, and keeps account of the arrays that they hold."""

    def __init__(self, source: ByteSource, budget: Budget) -> None:
        super().__init__(budget)
        self._stream = FileUnpickler(source, budget)
        self.storages: list[StorageView] = []
        self._has_jax = False

    @property
    def position(self) -> int:
        """Where the last pickle ended."""
        return self._stream.position

    def load(self, position: int) -> Any:
        """Return the pickle at `position`, which may not lie before the end of the last."""
        self._stream.skip(position - self._stream.position)
        return self._load(self.built)

    def contents(self, root: Any, notices: list[str]) -> layouts.Contents:
        framework = "jax" if self._has_jax else "torch" if self.storages else None
        # JAX sorts a dict's keys, and Python 2 kept them in no order.
        is_ordered = not (self._has_jax or self._stream.is_python_2)
        return layouts.Contents(
            root, self.tensors, self.storages, notices, framework=framework, is_ordered=is_ordered
        )

    def _load(self, built: Callable[[Record], None]) -> Any:
        return self._stream.load(self.call, built, self._refuse_persistent)

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        self._has_jax = self._has_jax or bool(_JAX.match(name))
        match name, args:
            case _, (Name(), _, tuple(state), _) if _JAX_ARRAY.fullmatch(name):
                super().built(array := Record(arrays.ARRAY, state=state))
                return array
            case _, (Record() as mapping,) if name in _FROZEN_DICTS and is_dict(mapping):
                return mapping
            case "torch.storage._load_from_bytes", (data,):
                return self._storage(byte_source(self._budget, data))
            case (("builtins.bytes" | "builtins.bytearray"), (LongString() as data,)):
                return LongString(data.source, "bytes")
            case (
                ("_codecs.encode" | "builtins.bytearray"),
                (LongString(kind="text") as text, "latin1" | "latin-1"),
            ):
                return LongString(text.source, "bytes")
        return super().call(name, args)

    def built(self, record: Record) -> None:
        self._has_jax = self._has_jax or bool(_JAX.match(record.name))
        if wrapper := _JOBLIB.fullmatch(record.name):
            self._read_joblib(record, wrapper[1])
        elif record.name in _FROZEN_DICTS:  # Early Flax pickled its attributes or its slots.
            record.value = _attributes(record).get("_dict")
        else:
            super().built(record)

    def _storage(self, source: ByteSource) -> StorageView:
        """Return the storage that torch has pickled as a legacy file of its own."""
        if layout_of(read_all(source, 0, min(source.size, 32))) != "legacy":
            raise ValueError("a storage does not begin as a torch file does")
        contents = layouts.read_legacy(as_pinned(source), self._budget)
        if contents.notices or not isinstance(contents.root, StorageView):
            raise ValueError("a storage is something else")
        self.storages += contents.storages
        return contents.root

    def _read_joblib(self, record: Record, kind: str) -> None:
        """Make a wrapper into the array that follows it in the file.

        That is a pickle if it holds objects, and otherwise u8 padding length | padding | values.
        """
        if kind != "NumpyArray":
            raise UnsupportedFormatError(
                "joblib 0.9 or earlier wrote it, with its arrays in files beside it. Open those, "
                "or load it with joblib and save it again."
            ).at(self._budget.path)
        facts = _attributes(record)
        dtype, shape = facts["dtype"], sizes(facts["shape"])
        if not (name := arrays.element_type(dtype)[0]) or facts["order"] not in ("C", "F"):
            raise ValueError("an array has no dtype or no order")
        if name[0] == "O" or (name[0] == "V" and dtype.state[7] & _HAS_OBJECTS):
            record.value = self._load(super().built)
            # `resolved` follows only one step.
            if isinstance(inner := record.value, Record):
                record.name, record.state, record.value = inner.name, inner.state, inner.value
            return
        if facts.get("numpy_array_alignment_bytes") is not None:
            self._stream.skip(self._stream.read(1)[0])
        data = self._stream.take(math.prod(shape) * arrays.item_bytes(name))
        record.name, record.state = arrays.ARRAY, (shape, dtype, facts["order"] == "F", data)
        super().built(record)

    def _refuse_persistent(self, identity: Any) -> NoReturn:
        raise UnsupportedFormatError(
            "its pickle refers to data outside it, as the data.pkl of an unzipped torch file does. "
            "Open the whole file, or use the program that wrote it."
        ).at(self._budget.path)


def _attributes(record: Record) -> dict[str, Any]:
    """Return the first few attributes or slots in the state of an object that has only a few."""
    state = record.state[-1] if type(record.state) is tuple else record.state
    pairs = state.pairs[:16] if is_dict(state) else ()
    return {name: resolved(value) for name, value in pairs if type(name) is str}
