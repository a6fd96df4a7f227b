"""Open torch modules. Plain ones are overwritten in place, and others load their own state."""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.origin import Origin
from tensorkeep.runtime.frameworks import arrays, cuda, dtensor, torch, torch_keys
from tensorkeep.runtime.frameworks.adapter import Branch
from tensorkeep.runtime.frameworks.restoring import Matching, Restoring
from tensorkeep.runtime.frameworks.stored import ABSENT
from tensorkeep.saveable import Saveable
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted
from tensorkeep.tree import Path, Ref, key_of

#: The load code of these does no more than a copy into the module's tensors would.
_PLAIN_METHODS, _PLAIN_HOOKS = "torch.nn.modules.", "torch.distributed."
_ADAPTER_CONFIG = "adapter_config.json"


class ModuleBranch(Branch):
    """A module's state_dict. Scopes are the prefixes of its names, such as "" and "blocks.0.".

    The children go by their keys, which are the names unless `torch_keys` says otherwise.
    """

    def __init__(self, module: Any, state: Mapping[str, Any]) -> None:
        super().__init__(is_model=True)
        self._module, self._state = module, state
        self._plain = torch_keys.unwrapping(module, state)
        self._keys = {name: self._plain(name) for name in state}
        self._metadata = getattr(self._state, "_metadata", {})
        own = set(map(id, itertools.chain(module.parameters(), module.buffers())))
        #: The parameters and buffers. What else the module saves, only it can load.
        self._tensors = {name: each for name, each in self._state.items() if id(each) in own}
        #: The version of each layer's stored state, by scope, where that is known.
        self._stored_versions: dict[str, int] = {}
        #: What the module's own code has to make fit: each tensor's stored shape, or None.
        self._unfitting: dict[str, tuple[int, ...] | None] = {}
        self._before: dict[str, Any] = {}

    def parameters(self) -> Iterable[Any]:
        return list(self._module.parameters())

    def origin(self, prefix: str, key_of: Callable[[Hashable], str]) -> Origin:
        """Record the version of the model, and of those of its layers that are not at 1."""
        found = ((name, facts.get("version")) for name, facts in self._metadata.items())
        plain = {self._plain(_scope(name)): n for name, n in found if type(n) is int}
        return Origin(versions={prefix + at: n for at, n in plain.items() if n != 1 or not at})

    @cached_property
    def _converting_scopes(self) -> tuple[str, ...]:
        """The scopes whose own code sees a state before it is loaded, and may convert it."""
        return tuple(
            _scope(name)
            for name, layer in self._module.named_modules(remove_duplicate=False)
            if _converts(layer)
            or (not name and _is_custom([layer.load_state_dict], _PLAIN_METHODS))
        )

    @staticmethod
    def of(module: Any, path: Path, restoring: Restoring | None) -> ModuleBranch:
        branch = ModuleBranch(module, _call(module.state_dict, keep_vars=True))
        branch._open(path, restoring)
        return branch

    def _open(self, path: Path, restoring: Restoring | None) -> None:
        self.is_custom = restoring is not None and self._has_load_code()
        if restoring:
            self._take_stored_keys(path, restoring)
        self._names = {key: name for name, key in self._keys.items()}
        self.children = {key: self._state[name] for name, key in self._keys.items()}
        for name in self._tensors.keys() & self._keys:
            with suppress(ValueError):  # It is refused under its own key.
                self.children[self._keys[name]] = _saveable(self._tensors[name], self.is_custom)
        if restoring and self.is_custom:
            self.load, self.back_up = self._load, self._back_up
            if restoring.attempt.other_shapes:
                self._take_stored_form(path, restoring)

    def _take_stored_keys(self, path: Path, restoring: Restoring) -> None:
        prefix, plain = key_of((*path, "")), self._keys
        stored = {k[len(prefix) :].partition("/")[0] for k in restoring.stored.keys_under(path)}
        self._keys = torch_keys.as_stored(plain, stored)
        if stored.issuperset(self._keys.values()):
            return
        adapter = torch_keys.PeftAdapter.of(self._module)
        if adapter and (keys := adapter.keys(self._state, plain, stored)):
            self._keys = keys
            left = (prefix + key for name, key in plain.items() if name not in keys)
            restoring.optional |= dict.fromkeys(left, "it is no part of the adapter")
            config = restoring.stored.file_beside(_ADAPTER_CONFIG)
            for difference in adapter.differences(config) if config else ():
                why = f"its {_ADAPTER_CONFIG} {difference}. Make the model with that config"
                restoring.mismatch("dtype", key_of(path), why)

    def _name_of(self, key: str) -> str:
        """Return the module's name for a key, which it need not have."""
        if key in self._names:
            return self._names[key]
        outer = _scopes(next(iter(self._state), ""))
        return max((scope for scope in outer if not self._plain(scope)), key=len) + key

    def _take_stored_form(self, path: Path, restoring: Restoring) -> None:
        """Hand the module's own code its extra state, and with `other_keys` its keys, as stored."""
        children, scopes = self.children, self._converting_scopes
        stored = restoring.stored.names_in(path)
        restoring.torch_paths.update((*path, name) for name in stored if name != "_extra_state")
        for key in (key for key, name in self._names.items() if name not in self._tensors):
            if (state := restoring.stored.subtree((*path, key))) is not ABSENT:
                children[key] = restoring.shaped(children[key], state, (*path, key))
        if restoring.attempt.other_keys and stored:
            for new in [key for key in stored if key not in children]:
                if self._name_of(new).startswith(scopes):
                    children[new] = restoring.stand_in(Ref(new), (*path, new))
                    restoring.converted.append(key_of((*path, new)))
            for name in (self._tensors.keys() & self._keys) - set(map(self._name_of, stored)):
                if name.startswith(scopes) and self._tensors[name].is_floating_point():
                    key = key_of((*path, self._keys[name]))
                    restoring.optional[key] = "its module's own code sets it"
                    restoring.taken.append(key)
                    restoring.converted.append(key)
                    self._unfitting[name] = None

    def resized(self, rest: Path, saveable: Saveable, stored: TensorInfo) -> Saveable | None:
        if len(rest) != 1 or (name := self._name_of(str(rest[0]))) not in self._tensors:
            return super().resized(rest, saveable, stored)
        if not name.startswith(self._converting_scopes):
            return saveable
        self._unfitting[name] = stored.shape
        return replace(saveable, info=stored, pieces={}, memory=None)

    def review(self, path: Path, matching: Matching) -> None:
        """Note which versions of its layers wrote the tensors that the module will be given."""
        if not ((versions := matching.stored.origin.versions) and self._converting_scopes):
            return
        for key in self._names.keys() | set(matching.stored.names_in(path)):
            name = self._name_of(key)
            for stored in matching.sources.get(key_of((*path, key)), ())[:1]:
                for scope in _scopes(name) if any(s in versions for s in _scopes(stored)) else ():
                    if stored.endswith(rest := name.removeprefix(scope)):
                        self._stored_versions[scope] = versions.get(stored.removesuffix(rest), 1)

    def _has_load_code(self) -> bool:
        return (
            len(self._tensors) < len(self._state)
            or any(map(_reacts, self._module.modules()))
            or bool(self._converting_scopes)
        )

    def _load(self, children: Mapping[str, Any]) -> None:
        """Load what is not still a `Saveable`, and check that the module made the rest fit."""
        state = {self._name_of(k): x for k, x in children.items() if not isinstance(x, Saveable)}
        # Code that passes over what does not fit raises nothing, but leaves these marks.
        marked = [name for name in self._unfitting if _mark(self._tensors[name])]
        is_converted = None in self._unfitting.values() or not state.keys() <= self._state.keys()
        result = self._hand_over(state, self._stored_versions, strict=is_converted)
        now = self._module.state_dict()
        for name, shape in self._unfitting.items():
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
        if lost := unknown - self._tensors.keys():
            raise ValueError(f"it saves {quoted(sorted(lost))}, but does not load that")
        self._overwrite({name: state[name] for name in unknown})
        self.passed_over = [self._keys[name] for name in unset if name not in unknown]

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
            tensor = self._tensors.get(name)
            if tensor is not None and tensor.shape == value.shape:
                torch.overwrite(tensor, value)

    def _back_up(self) -> Callable[[], None]:
        self._before = before = {
            name: _copy(each, name in self._tensors)
            for name, each in self._state.items()
            if not torch.is_lazy(each)
        }

        def take_back() -> None:
            try:
                self._hand_over(before, {}, strict=False)
            finally:
                self._overwrite(before)

        return take_back


def plain_state(module: Any) -> dict[str, Any] | None:
    """Return a module's tensors by key, if to overwrite them is all that its loading would do."""
    if _is_custom([module.load_state_dict], _PLAIN_METHODS):
        return None
    own = set[int]()
    for layer in module.modules():
        # A hook of `state_dict` may move tensors, as FSDP's do.
        is_hooked = layer._state_dict_pre_hooks or layer._state_dict_hooks
        if is_hooked or _converts(layer) or _reacts(layer):
            return None
        own.update(map(id, layer._parameters.values()), map(id, layer._buffers.values()))
    state = _call(module.state_dict, keep_vars=True)
    if not own.issuperset(map(id, state.values())):
        return None
    return dict(zip(map(torch_keys.unwrapping(module, state), state), state.values(), strict=True))


def _converts(layer: Any) -> bool:
    """Tell whether a layer's own code sees its state before that is loaded."""
    hooks, owner = (
        layer._load_state_dict_pre_hooks,
        getattr(layer._load_from_state_dict, "__module__", ""),
    )
    return not str(owner).startswith(_PLAIN_METHODS) or (
        bool(hooks) and _is_custom(hooks.values(), _PLAIN_HOOKS)
    )


def _reacts(layer: Any) -> bool:
    """Tell whether a layer's own code runs once its state is loaded."""
    hooks = layer._load_state_dict_post_hooks
    return bool(hooks) and _is_custom(hooks.values(), _PLAIN_HOOKS)


def _scope(name: str) -> str:
    return f"{name}." if name else ""


def _scopes(key: str) -> list[str]:
    return ["", *(key[: at + 1] for at, char in enumerate(key) if char in "./")]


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


def _saveable(tensor: Any, is_handed: bool) -> Saveable:
    """Describe a parameter or a buffer, which `is_handed` to load code or else is overwritten."""
    if is_handed and torch.is_lazy(tensor):
        info = TensorInfo(str(tensor.dtype).removeprefix("torch."), (0,))
        own = Saveable(info=info, is_placeholder=True, identity=id(tensor), framework="torch")
    else:
        own = torch.saveable_of(tensor)
    if not is_handed or own.cannot_assign:
        return replace(
            own, make=None, cannot_make=own.cannot_assign if is_handed else "it is a parameter"
        )
    # A value that is handed to the module stays on the host, lest a device hold it twice.
    return own if own.is_sharded else replace(own, make=arrays.to_torch)


def _mark(tensor: Any) -> bool:
    """Fill a tensor with NaN, if it can hold that."""
    if torch.is_lazy(tensor) or not tensor.is_floating_point() or not tensor.numel():
        return False
    torch.overwrite(tensor, tensor.new_full((), math.nan))
    return True


def _copy(value: Any, to_host: bool) -> Any:
    if not arrays.is_torch(value):
        return copy.deepcopy(value)
    if to_host and not value.is_cpu and not dtensor.is_dtensor(value):
        return cuda.moved(value.detach(), "cpu")
    return value.detach().clone()
