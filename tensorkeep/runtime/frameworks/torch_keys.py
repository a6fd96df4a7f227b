"""Choose the key of each name in a module's state_dict, whatever wraps it now or wrapped it then.

DistributedDataParallel and torch.compile add a step to the names beneath them, and peft stores an
adapter under other names than its model has.
"""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from tensorkeep.runtime.frameworks.arrays import is_instance
from tensorkeep.runtime.frameworks.dtensor import is_dtensor
from tensorkeep.text import decode_edited

_WRAPPERS = {
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch.nn.parallel", "DataParallel"): "module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
}
_WRAPPER_STEP = re.compile(r"(?<![^.])(module|_orig_mod)\.")
#: The settings of a peft adapter that change what its weights mean, but not their shapes.
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora")


def bare(name: str) -> str:
    """Return a name without any step that a wrapper may have added."""
    return _WRAPPER_STEP.sub("", name)


def _inner(layer: Any) -> str | None:
    return next((step for kind, step in _WRAPPERS.items() if is_instance(layer, *kind)), None)


def unwrapping(module: Any, names: Collection[str]) -> Callable[[str], str]:
    """Return what takes the steps of the module's own wrappers out of a name or a scope."""
    text = ".".join(names)
    if not any(f"{step}." in text for step in _WRAPPERS.values()):
        return str
    layers = ((name, _inner(x)) for name, x in module.named_modules(remove_duplicate=False))
    scopes = {f"{name}.{step}.".removeprefix(".") for name, step in layers if step}

    def plain(name: str) -> str:
        return _WRAPPER_STEP.sub(lambda at: "" if name[: at.end()] in scopes else at[0], name)

    return plain if len(set(map(plain, names))) == len(names) else str


def as_stored(keys: Mapping[str, str], stored: Collection[str]) -> dict[str, str]:
    """Respell the keys that are stored only with the steps of other wrappers, if that is plain."""
    lacking = {name: key for name, key in keys.items() if key not in stored}
    left = set(stored) - set(keys.values()) if lacking else set()
    ours, theirs = _by_bare(lacking.values()), _by_bare(left)
    respelt = {ours[each]: theirs[each] for each in ours.keys() & theirs.keys()}
    return {name: respelt.get(key, key) for name, key in keys.items()}


def _by_bare(keys: Iterable[str]) -> dict[str, str]:
    found = {key: bare(key) for key in keys}
    counts = Counter(found.values())
    return {name: key for key, name in found.items() if counts[name] == 1}


class PeftAdapter:
    """The active adapter of a model that peft has adapted."""

    def __init__(self, model: Any, name: str) -> None:
        self._model, self._name = model, name

    @staticmethod
    def of(module: Any) -> PeftAdapter | None:
        while step := _inner(module):
            module = getattr(module, step)
        configs = getattr(module, "peft_config", None) if "peft" in sys.modules else None
        if not isinstance(configs, dict) or not configs:
            return None
        name = next(iter(configs)) if len(configs) == 1 else module.active_adapter
        return PeftAdapter(module, name) if isinstance(name, str) else None

    def keys(
        self, state: Mapping[str, Any], keys: Mapping[str, str], stored: Collection[str]
    ) -> dict[str, str] | None:
        """Return the keys of the names that the file has, if it is an adapter as peft saves one."""
        # peft would gather a sharded tensor, and only its name is wanted.
        blank = partial(sys.modules["torch"].empty, device="meta")
        state = {name: blank(x.shape) if is_dtensor(x) else x for name, x in state.items()}
        saved = sys.modules["peft"].get_peft_model_state_dict(
            self._model,
            {keys[name]: each for name, each in state.items()},
            self._name,
            save_embedding_layers=False,  # By default it would ask the Hub.
        )
        names = {id(each): name for name, each in state.items()}
        # peft's own wrapper adds this, and an adapter that transformers loaded has no wrapper.
        for prefix in ("", "base_model.model."):
            own = {names[id(x)]: prefix + key for key, x in saved.items() if id(x) in names}
            if any(key in stored for name, key in own.items() if key != prefix + keys[name]):
                return {n: prefix + key for n, key in keys.items() if prefix + key in stored} | own
        return None

    def differences(self, config: bytes) -> Iterator[str]:
        """Compare the model's settings with those in an adapter_config.json."""
        try:
            stored = dict(json.loads(decode_edited(config)))
        except (ValueError, TypeError, RecursionError) as error:
            yield f"is not a JSON object ({error})"
            return
        own = self._model.peft_config[self._name]
        for name in (each for each in _ADAPTER_SETTINGS if each in stored):
            if ((ours := getattr(own, name, None)) or None) != (stored[name] or None):
                yield f"has {name}={stored[name]!r:.60}, and the model has {ours!r:.60}"
