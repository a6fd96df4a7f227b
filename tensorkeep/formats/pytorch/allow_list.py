"""Imitate the calls in a pickle that build a tensor or a plain value.

None of them is run. Any other call stays a `Record`, which becomes a placeholder.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from tensorkeep.dtypes import ITEM_SIZES
from tensorkeep.formats.pytorch import arrays
from tensorkeep.formats.pytorch.pickles import (
    DICT,
    STEP_BYTES,
    Budget,
    Name,
    Record,
    is_dict,
    resolved,
)
from tensorkeep.formats.pytorch.views import BITS, StorageBlock, StorageView, itemsize, size

META = "meta tensor"

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Bool": "bool",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "bits4x2",
    "QUInt2x4": "bits2x4",
    "Untyped": "uint8",
    "_Untyped": "uint8",
}
_PARAMETERS = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
#: Before torch 0.3, a tensor was its class and a state.
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?(Double|Float|Half|Long|Int|Short|Char|Byte)Tensor")
_LAYOUTS = ("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
_CONSTANTS = {
    f"torch.{name}"
    for name in (
        *(*ITEM_SIZES, *BITS, *_LAYOUTS, "qint8", "quint8", "qint32", "quint4x2", "quint2x4"),
        *("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams"),
    )
}


def is_constant(name: Name) -> bool:
    """Tell whether `name` is one of the constants of torch, such as a dtype or a layout."""
    return name.text in _CONSTANTS


def storage_dtype(kind: Any) -> str:
    """Return the dtype of a storage class such as torch.FloatStorage."""
    name = kind.text.rpartition(".")[2] if isinstance(kind, Name) else ""
    # TorchScript also names storages that have no class in Python, such as UInt16Storage.
    element = name.removesuffix("Storage")
    dtype = _STORAGES.get(element, element.lower())
    if dtype not in ITEM_SIZES and dtype not in BITS:
        raise ValueError(f"{name!r} is not a known kind of storage")
    return dtype


def whole(block: StorageBlock, dtype: str) -> StorageView:
    """Return a view of all of a storage, as one row of `dtype`."""
    return StorageView(block, dtype, (block.nbytes // itemsize(dtype),), (1,))


def tensor(
    storage: Any, offset: Any, shape: Any, strides: Any, dtype: str | None = None, flags: Any = None
) -> StorageView:
    """Return the view of `storage` that the arguments of torch's `_rebuild_tensor` describe."""
    if not isinstance(storage, StorageView) or storage.strides != (1,):
        raise ValueError("a tensor has no storage")
    dtype = dtype or storage.dtype
    view = StorageView(
        storage.block, dtype, shape, strides, storage.offset + size(offset) * itemsize(dtype)
    )
    if flags is not None:
        if not is_dict(flags) or any(name not in ("conj", "neg") for name, _ in flags.pairs[:3]):
            raise ValueError("a tensor has flags that are not known")
        # torch goes by the presence of a flag, whatever its value.
        names = [name for name, _ in flags.pairs[:3]]
        view.conjugated, view.negated = "conj" in names, "neg" in names
        if names and (dtype in BITS or dtype == "bool"):
            raise ValueError(f"a lazily conjugated or negated {dtype} tensor cannot be read")
    return view


def _composite(name: str, **named: Any) -> Record:
    """Return a record of the parts of a tensor that is no plain array, such as a sparse one."""
    return Record(name, state=Record(DICT, pairs=list(named.items())))


class AllowList:
    """The `call` and `built` hooks of `InertUnpickler.load` for torch and NumPy pickles."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        #: Every tensor that was made.
        self.tensors: list[StorageView] = []

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        """Return what calling `name` would give if it is on the list, or else a `Record`."""
        module, _, function = name.rpartition(".")
        if module in ("torch._utils", "torch._tensor", "torch.tensor"):
            found = self._torch(function, args)
        elif module.startswith(("numpy.core.", "numpy._core.")):
            found = self._numpy(function, args)
        else:
            found = self._plain(name, args)
        if isinstance(found, StorageView):
            self.tensors.append(found)
        return Record(name, args) if found is None else found

    def built(self, record: Record) -> None:
        """Set the value of a record whose state shows it to be an array or a tensor."""
        state = record.state
        if type(state) is not tuple or not state:
            return
        if record.name == arrays.ARRAY:
            record.value = arrays.from_state(self._budget, state)
        elif _OLD_TENSOR.fullmatch(record.name) and len(state) == 4:
            record.value = tensor(*state)
        elif record.name in _PARAMETERS and isinstance(data := resolved(state[0]), StorageView):
            record.value = data  # Otherwise the state is flags, and the call had the data.
        if isinstance(record.value, StorageView):
            self.tensors.append(record.value)

    def _torch(self, function: str, args: tuple[Any, ...]) -> Any:
        match function, args:
            case "_rebuild_tensor", (storage, offset, shape, strides):
                return tensor(storage, offset, shape, strides)
            case "_rebuild_tensor_v2", _ if len(args) in (6, 7):
                return tensor(args[0], args[1], args[2], args[3], None, *args[6:])
            case "_rebuild_tensor_v3", _ if len(args) in (7, 8):
                if (dtype := _dtype(args[6])) in ITEM_SIZES or dtype in BITS:
                    return tensor(args[0], args[1], args[2], args[3], dtype, *args[7:])
            case "_rebuild_parameter", (data, _, _):
                return data
            case "_rebuild_parameter_with_state", (data, _, _, state):
                return _with_state(data, state)
            case (("_rebuild_from_type" | "_rebuild_from_type_v2"), (Name(inner), _, given, state)):
                if type(given) is tuple and "from_type" not in inner:
                    return _with_state(self.call(inner, given), state)
            case (
                ("_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy"),
                (data, kind, _, _),
            ):
                if isinstance(data := resolved(data), StorageView) and data.dtype == _dtype(kind):
                    return data
                return _composite("tensor of another dtype", data=data, dtype=kind)
            case "_rebuild_wrapper_subclass", (Name(subclass), _, _, _, _, _, _, _):
                return Record(subclass)
            case "_rebuild_meta_tensor_no_storage", _:
                return Record(META)
            case "_rebuild_qtensor", (
                StorageView() as storage,
                offset,
                shape,
                strides,
                quantizer,
                _,
                _,
            ):
                if storage.dtype in BITS:  # Several numbers to a byte.
                    layout = {"offset": offset, "size": shape, "stride": strides}
                    return _composite(
                        "quantized tensor", packed=storage, **layout, quantizer=quantizer
                    )
                integers = tensor(storage, offset, shape, strides)
                return _composite("quantized tensor", int_repr=integers, quantizer=quantizer)
            case "_rebuild_sparse_tensor", (
                layout,
                (indices, StorageView() as values, tuple(shape), *_),
            ):
                return _composite(
                    "sparse tensor", layout=layout, indices=indices, values=values, size=shape
                )
            case "_rebuild_sparse_tensor", (layout, (compressed, plain, values, shape)):
                named = {"compressed_indices": compressed, "plain_indices": plain}
                return _composite(
                    "sparse tensor", layout=layout, **named, values=values, size=shape
                )
        return None

    def _numpy(self, function: str, args: tuple[Any, ...]) -> Any:
        match function:
            case "_reconstruct":
                return Record(arrays.ARRAY)
            case "_frombuffer":
                found = arrays.from_buffer(self._budget, *args)
                return Record(arrays.ARRAY) if found is None else found
            case "scalar":
                return arrays.scalar(self._budget, *args)
        return None

    def _plain(self, name: str, args: tuple[Any, ...]) -> Any:
        match name, args:
            case (("collections.OrderedDict" | "builtins.dict"), ()):
                return Record(DICT)
            case "collections.defaultdict", _:
                return Record(DICT)
            case "collections.OrderedDict", (list(pairs),):  # From Python 2.
                self._budget.spend(len(pairs))
                return Record(DICT, pairs=[(key, value) for key, value in pairs])
            case "collections.Counter", (counts,) if is_dict(counts):
                return counts
            case (("builtins.set" | "builtins.frozenset"), (list(items),)):
                return items
            case "collections.deque", (() | ((), _)):
                return []
            case "torch.Size", (tuple(shape),):
                return shape
            case "torch.device", (str(kind), *index) if len(kind) < 100 and len(index) < 2:
                return ":".join([kind, *(str(size(number)) for number in index)])
            case "torch.serialization._get_layout", (str(layout),):
                return layout
            case "builtins.complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case (("builtins.bytes" | "builtins.bytearray"), (() | (bytes(),))):
                return args[0] if args else b""
            case (("_codecs.encode" | "builtins.bytearray"), (str(text), "latin1" | "latin-1")):
                self._budget.spend(len(text) // STEP_BYTES)
                return text.encode("latin-1")
            case "copyreg._reconstructor", (Name(kind), Name("builtins.tuple"), tuple(members)):
                return Record(kind, members)  # As later protocols give a named tuple.
            case "copyreg._reconstructor", (Name(kind), Name("builtins.list"), list(items)):
                return Record(kind, items=items)
            case "copyreg._reconstructor", (Name(kind), Name("builtins.dict"), Record(pairs=pairs)):
                return Record(kind, pairs=pairs)
            case "copyreg._reconstructor", (Name(kind), Name("builtins.object"), None):
                return Record(kind)
            case (("copyreg._reconstructor" | "copyreg.__newobj__"), (Name(kind), *rest)):
                self._budget.spend(len(rest))
                return Record(kind, tuple(rest))
            case _, (data, *_) if name in _PARAMETERS and isinstance(resolved(data), StorageView):
                return Record(name, value=resolved(data))
        return None


def _dtype(name: Any) -> str:
    return name.text.removeprefix("torch.") if isinstance(name, Name) else ""


def _with_state(node: Any, state: Any) -> Any:
    if isinstance(node, StorageView):
        return replace(node, state=state if node.state is None else (node.state, state))
    if isinstance(node, Record) and node.state is None:
        node.state = state
    elif isinstance(node, Record):
        node.args = (node.args, state)
    return node
