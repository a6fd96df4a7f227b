"""Notice keys that from_pretrained would pass over, leaving random weights in their place.

Only the model's class knows its keys, so this goes by the names that transformers' models share.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

#: What torch's wrappers put anywhere in a key, and what they and a tree's containers put before it.
_INNER = re.compile(r"_orig_mod\.|_\w+_wrapped_module\.")
_OUTER = re.compile(r".*/|(module|base_model\.model|_orig_mod)\.")
#: What a whole model begins with, so that any scope around it is a wrapper's.
_START = re.compile(
    r"lm_head\.|model\.|transformer\.wte\.|(\w+\.)?embeddings\.(word_|patch_|cls_)"
    r"|encoder\.layer\."
)
#: The scopes that do hold a whole model, as a part of another.
_PARTS = re.compile(r"(\w+_)?(encoder|decoder)|\w+_(model|tower)")


def warning_for(keys: Sequence[str], config: Mapping[str, Any]) -> str | None:
    outcome = "from_pretrained will pass over them and leave random weights"
    if any(".lora_A." in key and ".lora_A.weight" not in key for key in keys):
        return f"its keys are a peft model's, so {outcome}. Call merge_and_unload before saving"
    if prefix := _prefix(keys, config):
        return (
            f"its keys begin with {prefix!r}. Unless the model's own do, {outcome}. Give the "
            f"model's folder as --like, or take the prefix off with --include '{prefix}*' "
            f"--rename '{prefix}*=*'"
        )
    for match in filter(None, map(_INNER.search, keys)):
        return (
            f"some keys have {match[0]!r} in them, so {outcome}. Take it out with "
            f"--rename 're:{re.escape(match[0])}='"
        )
    return None


def _prefix(keys: Sequence[str], config: Mapping[str, Any]) -> str:
    for match in filter(None, map(_OUTER.match, keys)):
        return match[0]
    scopes = Counter(key.partition(".")[0] for key in keys)
    scope = max(scopes, key=scopes.__getitem__, default="")
    inside = [key.partition(".")[2] for key in keys if key.startswith(f"{scope}.")]
    kind = str(config.get("model_type", "")).replace("-", "_")
    is_own = scope.removesuffix("_model") in kind or scope == "roberta"
    if is_own or not any("." in key for key in inside):
        return ""
    if len(scopes) > 1:
        # A model with a head has its body under `model`, beside that head.
        is_part = _PARTS.fullmatch(scope) or any(x.endswith(("head", "classifier")) for x in scopes)
        is_wrapped = not is_part and any(map(_START.match, inside))
    else:
        names = "".join(map(str, config.get("architectures") or ()))
        is_bare = names.endswith("Model") and "Head" not in names
        is_usual = scope in ("model", "transformer") or (scope == "backbone" and "mamba" in kind)
        is_wrapped = is_bare or any(map(_START.match, inside)) or bool(kind and not is_usual)
        is_wrapped |= scope != "transformer" and "wte.weight" in inside
    return f"{scope}." * is_wrapped
