"""Run torch modules, and record their operations with a dispatch mode."""

from __future__ import annotations

import importlib
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks import arrays
from tensorkeep.runtime.frameworks.torch import identity, is_lazy, overwrite
from tensorkeep.runtime.tracing.runner import Pass, Runner, Scope, TensorLibrary, scoped_calls
from tensorkeep.runtime.tracing.tape import Recorder

#: A tensor's shape, strides and offset in its storage.
_Geometry = tuple[Any, Any, int]


class TorchBackend(TensorLibrary):
    def __init__(self, *, widens: bool = False) -> None:
        self._widens = widens

    def widened(self) -> TensorLibrary:
        return TorchBackend(widens=True)

    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def array(self, tensor: Any) -> Array:
        return arrays.from_torch(tensor)

    def maker(self, like: Any) -> Callable[[Array], Any]:
        return _maker(like.device)

    @contextmanager
    def inference(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        devices = range(torch.cuda.device_count() * torch.cuda.is_initialized())
        # In inference mode proper, operations would reach a dispatch mode whole and not in parts.
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices):
            yield

    def record(
        self, recorder: Recorder, weights: Mapping[str, Any], run: Pass
    ) -> dict[str, tuple[int | None, Any]]:
        watcher = _DispatchWatcher(recorder, weights, self._widens)
        base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode
        mode = type(
            "Recording", (base,), {"__torch_dispatch__": lambda _, *a, **k: watcher(*a, **k)}
        )
        with _unfused(), mode():
            outputs = run(weights, recorder.layer)
        return {
            name: (watcher.node_of(each) if arrays.is_torch(each) else None, each)
            for name, each in outputs.items()
        }


@cache
def _maker(device: Any) -> Callable[[Array], Any]:
    return partial(arrays.to_torch, device=device)


@contextmanager
def _unfused() -> Iterator[None]:
    """Turn off the kernels that would compute a whole attention or recurrent layer in one step."""
    backends = sys.modules["torch"].backends
    with ExitStack() as stack:
        stack.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        for library in (backends.mkldnn, backends.cudnn):
            stack.callback(setattr, library, "enabled", library.enabled)
            library.enabled = False
        yield


class _DispatchWatcher:
    """Reports each operation, and turns a change in place into a new node."""

    def __init__(self, recorder: Recorder, weights: Mapping[str, Any], widens: bool) -> None:
        weak = importlib.import_module("torch.utils.weak").WeakIdKeyDictionary
        self._recorder, self._widens = recorder, widens
        self._weights = {identity(each): recorder.weight(k, each) for k, each in weights.items()}
        #: For each tensor, its node and how many writes to its storage that takes in.
        self._nodes: dict[Any, tuple[int | None, int]] = weak()
        self._writes: dict[Any, list[tuple[int | None, _Geometry]]] = weak()
        #: For each storage, the tape's constants that are views of it.
        self._constants: dict[Any, list[weakref.ref[Any]]] = weak()

    def __call__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pytree, kwargs = sys.modules["torch.utils._pytree"], kwargs or {}
        leaves, layout = pytree.tree_flatten((args, kwargs))
        tensors = list(filter(arrays.is_torch, leaves))
        changed = _changed_by(function, args, kwargs)
        written = [any(each is x for x in changed) for each in tensors]
        inputs = list(map(self._input, tensors, written))
        for tensor in filter(_is_strided, changed):
            held = (each() for each in self._constants.pop(tensor.untyped_storage(), ()))
            for constant in (each for each in held if each is not None):
                constant.data = constant.clone()
        is_widened = self._widens and function != sys.modules["torch"].ops.aten.view.dtype
        call = partial(_in_float32, function) if is_widened else function
        result = call(*args, **kwargs)
        outputs = _tensors_in(result)
        blanks = [_TENSOR if arrays.is_torch(each) else each for each in leaves]
        run = partial(_run, function, is_widened, blanks, layout, written)
        name = function.overloadpacket.__name__.strip("_")
        nodes = self._recorder.operation(name, run, inputs, outputs, blanks)
        for node, tensor in zip(nodes, outputs, strict=True):
            if any(tensor is each for each in changed) and _is_strided(tensor):
                writes = self._writes.setdefault(tensor.untyped_storage(), [])
                writes.append((node, _geometry(tensor)))
            self._nodes[tensor] = node, len(self._writes_to(tensor))
        return result

    def _input(self, tensor: Any, is_written: bool) -> tuple[int | None, Any]:
        """Return a tensor's node and value. A constant is copied if it is written to later."""
        node = self.node_of(tensor)
        if is_written:
            tensor = tensor.clone()
        elif node is None and _is_strided(tensor):
            tensor = tensor.detach()
            self._constants.setdefault(tensor.untyped_storage(), []).append(weakref.ref(tensor))
        return node, tensor

    def _writes_to(self, tensor: Any) -> list[tuple[int | None, _Geometry]]:
        return self._writes.get(tensor.untyped_storage(), []) if _is_strided(tensor) else []

    def node_of(self, tensor: Any) -> int | None:
        """Return a tensor's node, as it is after any writes through other views of its storage."""
        if tensor not in self._nodes:
            known = self._weights.get(identity(tensor)) if _is_strided(tensor) else None
            self._nodes[tensor] = self._recorder.outside(tensor) if known is None else known, 0
        (node, seen), writes = self._nodes[tensor], self._writes_to(tensor)
        length = tensor.untyped_storage().nbytes() // tensor.element_size() if writes else 0
        if found := [
            each for each in writes[seen:] if _overlaps(length, _geometry(tensor), each[1])
        ]:
            inputs = [(node, tensor.clone())]
            inputs += [(at, tensor.as_strided(*where).clone()) for at, where in found]
            run = partial(_overlaid, length, [_geometry(tensor), *(where for _, where in found)])
            (node,) = self._recorder.operation("write", run, inputs, [tensor])
        self._nodes[tensor] = node, len(writes)
        return node


_TENSOR = object()


def _is_strided(tensor: Any) -> bool:
    return bool(tensor.layout == sys.modules["torch"].strided and not tensor.is_nested)


def _geometry(tensor: Any) -> _Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _tensors_in(tree: Any) -> list[Any]:
    return list(filter(arrays.is_torch, sys.modules["torch.utils._pytree"].tree_leaves(tree)))


def _changed_by(function: Any, args: Any, kwargs: Any) -> list[Any]:
    """Return the arguments that an operation writes to."""
    if not function._schema.is_mutable:
        return []
    declared = function._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return _tensors_in(
        [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    )


def _run(
    function: Any,
    is_widened: bool,
    blanks: list[Any],
    layout: Any,
    written: list[bool],
    tensors: Sequence[Any],
) -> list[Any]:
    """Run an operation again, and leave its inputs as they are."""
    aten = sys.modules["torch"].ops.aten
    fresh = (x.clone() if is_written else x for x, is_written in zip(tensors, written, strict=True))
    args, kwargs = layout.unflatten([next(fresh) if x is _TENSOR else x for x in blanks])
    # Other weights have other strides, which a view may not be able to take.
    if function in (aten.view.default, aten._unsafe_view.default):
        function = aten.reshape.default
    with sys.modules["torch"].no_grad():
        call = partial(_in_float32, function) if is_widened else function
        return _tensors_in(call(*args, **kwargs))


def _in_float32(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an operation with float32 for half precision, but in what it writes to."""
    torch, changed = sys.modules["torch"], _changed_by(function, args, kwargs)
    halves = torch.float16, torch.bfloat16

    def wide(leaf: Any) -> Any:
        if arrays.is_torch(leaf) and leaf.dtype in halves and not any(leaf is x for x in changed):
            return leaf.float()
        return torch.float32 if isinstance(leaf, torch.dtype) and leaf in halves else leaf

    args, kwargs = sys.modules["torch.utils._pytree"].tree_map(wide, (args, kwargs))
    return function(*args, **kwargs)


def _overlaps(length: int, first: _Geometry, second: _Geometry) -> bool:
    """Tell whether two views of a storage of `length` elements have any in common."""
    marks = sys.modules["torch"].zeros(length, dtype=sys.modules["torch"].bool, device="cpu")
    marks.as_strided(*first).fill_(True)
    return bool(marks.as_strided(*second).any())


def _overlaid(length: int, places: Sequence[_Geometry], tensors: Sequence[Any]) -> list[Any]:
    """Return the first tensor after the others were written to their places in its storage."""
    storage = tensors[0].new_zeros(length)
    places_in = sys.modules["torch"].arange(length, device=storage.device)
    for place, tensor in zip(places, tensors, strict=True):
        storage[places_in.as_strided(*place)] = tensor
    return [storage.as_strided(*places[0])]


class TorchRunner(Runner):
    backend = TorchBackend()

    def weights(self, keys: Mapping[Hashable, list[str]]) -> dict[str, Any]:
        tensors = (*self.model.parameters(), *self.model.buffers())
        return {keys[identity(each)][0]: each for each in tensors if identity(each) in keys}

    def inference(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        for module in self.model.modules():
            stack.callback(setattr, module, "training", module.training)
        for buffer in (each for each in self.model.buffers() if not is_lazy(each)):
            stack.callback(_put_back, buffer, buffer.clone())
        self.model.eval()
        return stack

    def owner(self, key: str) -> str:
        return (
            key.partition(".parametrizations.")[0]
            if ".parametrizations." in key
            else key.rpartition(".")[0]
        )

    def call(
        self, args: Any, kwargs: Any, weights: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        with scoped_calls(self.model.named_modules(), scope):
            return self.forward(self.model, *args, **kwargs)


def _put_back(buffer: Any, before: Any) -> None:
    if _is_strided(buffer) and buffer.shape == before.shape and not buffer.equal(before):
        overwrite(buffer, before)
