"""torch modules. Plain ones are overwritten in place, and others load their state themselves."""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.runtime.frameworks import arrays, dtensor, torch
from tensorkeep.runtime.frameworks.cells import Branch, Cell
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted

#: The load code of these does no more than a copy into the module's tensors would.
_PLAIN_METHODS, _PLAIN_HOOKS = "torch.nn.modules.", "torch.distributed."


class ModuleState:
    """A module's state_dict. Scopes are the prefixes of its names, such as "" and "blocks.0."."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._state = _call(module.state_dict, keep_vars=True)
        self._metadata = getattr(self._state, "_metadata", {})
        own = set(map(id, itertools.chain(module.parameters(), module.buffers())))
        #: The parameters and buffers. What else the module saves, only it can load.
        self.tensors = {name: each for name, each in self._state.items() if id(each) in own}
        #: The version of each layer's stored state, by scope, where that is known.
        self.stored_versions: dict[str, int] = {}
        #: What the module's own code has to make fit: each tensor's stored shape, or None.
        self.unfitting: dict[str, tuple[int, ...] | None] = {}
        #: The tensors that the module's own code was given, and chose to leave as they were.
        self.passed_over: list[str] = []
        self._before: dict[str, Any] = {}

    def parameters(self) -> Iterable[Any]:
        return list(self._module.parameters())

    def versions(self) -> dict[str, int]:
        """Return the version of the model, and of those of its layers that are not at 1."""
        found = ((name, facts.get("version")) for name, facts in self._metadata.items())
        return {_scope(name): n for name, n in found if type(n) is int and (n != 1 or not name)}

    @cached_property
    def converting_scopes(self) -> tuple[str, ...]:
        """The scopes whose own code sees a state before it is loaded, and may convert it."""
        return tuple(
            _scope(name)
            for name, layer in self._module.named_modules(remove_duplicate=False)
            if _is_custom(layer._load_state_dict_pre_hooks.values(), _PLAIN_HOOKS)
            or _is_custom([layer._load_from_state_dict], _PLAIN_METHODS)
            or (not name and _is_custom([layer.load_state_dict], _PLAIN_METHODS))
        )

    def branch(self, *, restoring: bool = False) -> Branch:
        is_custom = restoring and self._is_custom()
        children = dict(self._state)
        for name, tensor in self.tensors.items():
            with suppress(ValueError):  # It is refused under its own key.
                children[name] = _cell(tensor, is_custom)
        if not is_custom:
            return Branch(children=children)
        return Branch(children=children, load=self._load, back_up=self._back_up, is_custom=True)

    def _is_custom(self) -> bool:
        after = (each._load_state_dict_post_hooks.values() for each in self._module.modules())
        return (
            len(self.tensors) < len(self._state)
            or any(_is_custom(hooks, _PLAIN_HOOKS) for hooks in after)
            or bool(self.converting_scopes)
        )

    def _load(self, children: Mapping[str, Any]) -> None:
        """Load what is not still a `Cell`, and check that the module made the rest fit."""
        state = {name: each for name, each in children.items() if not isinstance(each, Cell)}
        # Code that passes over what does not fit raises nothing, but leaves these marks.
        marked = [name for name in self.unfitting if _mark(self.tensors[name])]
        is_converted = None in self.unfitting.values() or not state.keys() <= self._state.keys()
        result = self._hand_over(state, self.stored_versions, strict=is_converted)
        now = self._module.state_dict()
        for name, shape in self.unfitting.items():
            is_resized = now[name].shape == shape and now[name].dtype == state[name].dtype
            if not is_resized and (name not in marked or now[name].isnan().any()):
                raise ValueError(f"it did not set all of {name!r}")
        unset = [
            name
            for name, before in self._before.items()
            if name in state
            and _is_same(now.get(name), before)
            and not _is_same(state[name], before)
        ]
        # A module may rename its tensors as it saves or loads, and then not know their names.
        unknown = set[str]()
        if not _is_custom([self._module.load_state_dict], _PLAIN_METHODS):
            unknown = {*result.missing_keys, *result.unexpected_keys}.intersection(unset)
        if lost := unknown - self.tensors.keys():
            raise ValueError(f"it saves {quoted(sorted(lost))}, but does not load that")
        self._overwrite({name: state[name] for name in unknown})
        self.passed_over = [name for name in unset if name not in unknown]

    def _hand_over(
        self, state: Mapping[str, Any], versions: Mapping[str, int], strict: bool
    ) -> Any:
        whole: Any = OrderedDict(state)
        whole._metadata = copy.deepcopy(self._metadata)
        for name, facts in whole._metadata.items():
            if _scope(name) in versions:
                facts["version"] = versions[_scope(name)]
        return _call(self._module.load_state_dict, whole, strict=strict)

    def _overwrite(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            tensor = self.tensors.get(name)
            if tensor is not None and tensor.shape == value.shape:
                torch.overwrite(tensor, value)

    def _back_up(self) -> Callable[[], None]:
        self._before = before = {
            name: _copy(each, name in self.tensors)
            for name, each in self._state.items()
            if not torch.is_lazy(each)
        }

        def take_back() -> None:
            try:
                self._hand_over(before, {}, strict=False)
            finally:
                self._overwrite(before)

        return take_back


def _scope(name: str) -> str:
    return f"{name}." if name else ""


def _call(method: Any, *arguments: Any, **option: Any) -> Any:
    """Call a method with its usual option, unless an override has left that out."""
    taken = inspect.signature(method).parameters.values()
    has_option = any(each.name in option or each.kind is each.VAR_KEYWORD for each in taken)
    return method(*arguments, **option) if has_option else method(*arguments)


def _is_same(first: Any, second: Any) -> bool:
    """Tell whether both are tensors, and have the same bits in this process."""
    with suppress(ValueError, RuntimeError, AttributeError):
        pair = (dtensor.local(x) if dtensor.is_dtensor(x) else x for x in (first, second))
        a, b = map(arrays.from_torch, pair)
        return a.shape == b.shape and np.array_equal(dtypes.stored_bytes(a), dtypes.stored_bytes(b))
    return False


def _is_custom(functions: Iterable[Any], plain: str) -> bool:
    return any(not str(getattr(each, "__module__", "")).startswith(plain) for each in functions)


def _cell(tensor: Any, is_handed: bool) -> Cell:
    """A value that is handed to the module stays on the host, lest a device hold it twice."""
    if is_handed and torch.is_lazy(tensor):
        info = TensorInfo(str(tensor.dtype).removeprefix("torch."), (0,))
        return Cell(
            info=info,
            read="",
            store="",
            make=arrays.to_torch,
            identity=id(tensor),
            framework="torch",
        )
    cell = torch.cell_of(tensor)
    assert cell is not None
    if not is_handed:
        return replace(cell, make="it is a parameter")
    if isinstance(cell.store, str):
        return replace(cell, make=cell.store)
    return cell if cell.shards else replace(cell, make=arrays.to_torch)


def _mark(tensor: Any) -> bool:
    """Fill a tensor with NaN, if it can hold that."""
    if torch.is_lazy(tensor) or not tensor.is_floating_point() or not tensor.numel():
        return False
    torch.overwrite(tensor, tensor.new_full((), math.nan))
    return True


def _copy(value: Any, to_host: bool) -> Any:
    if not arrays.is_torch(value):
        return copy.deepcopy(value)
    if to_host and not dtensor.is_dtensor(value):
        return value.detach().to("cpu", copy=True)
    return value.detach().clone()
