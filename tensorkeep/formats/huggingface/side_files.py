"""Gather the files that go with a Hugging Face model's weights, and keep its dtype true."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tensorkeep.formats import Storage
from tensorkeep.formats.reader import damage
from tensorkeep.formats.registry import Location
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.storage import paths
from tensorkeep.tensors import TensorInfo

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
#: What transformers, diffusers and peft call the weights.
WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
)
#: These are asked for by name, since a web server may not list its folders.
_USUAL = (
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "chat_template.jinja"),
)
_OTHERS = re.compile(
    r".*(vocab|token|merges|chat_template|processor_config|normalizer).*\.(json|txt|jinja)"
    r"|(.*piece|spm|tokenizer).*\.model(\.v\d+)?|.*\.(spm|tiktoken|codes)|tekken\.json"
)
DTYPE_ENTRIES = ("dtype", "torch_dtype")
_FLOATS = ("bfloat16", "float16", "float32", "float64")


def is_side_file(name: str) -> bool:
    return name in _USUAL or bool(_OTHERS.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    return is_side_file(name) and not re.search(r"(\A|adapter_|generation_|processor_)config", name)


def collect(at: Location | None) -> dict[str, bytes]:
    """Return the configuration and the tokenizer in or beside a checkpoint, by name."""
    if at is None:
        return {}
    inside = [at.path] * (at.storage.kind(at.path) == "directory")
    for folder in (*inside, os.path.dirname(paths.trimmed(at.path))):
        if _read(at.storage, folder, (CONFIG, ADAPTER_CONFIG)):
            listed = at.storage.names(folder or os.curdir)
            files = _read(at.storage, folder, {*_USUAL, *filter(is_side_file, listed)})
            if CONFIG in files:
                files.pop(ADAPTER_CONFIG, None)
                parse(files[CONFIG], at.storage.join(folder, CONFIG))
            if any(b'"auto_map"' in files.get(n, b"") for n in (CONFIG, "tokenizer_config.json")):
                files |= _read(at.storage, folder, (x for x in listed if x.endswith(".py")))
            return files
    return {}


def _read(storage: Storage, folder: str, names: Iterable[str]) -> dict[str, bytes]:
    paths = {name: storage.join(folder, name) for name in sorted(names)}
    found = (name for name, path in paths.items() if storage.kind(path) == "file")
    return {name: PinnedFile.open(storage, paths[name]).read_small("settings") for name in found}


def parse(data: bytes, path: str = CONFIG) -> dict[str, Any]:
    try:
        if isinstance(config := json.loads(data), dict):
            return config
        raise ValueError("it is no object")
    except (ValueError, RecursionError) as error:
        raise damage(path, f"this configuration is not valid JSON ({error})") from error


def weights_name(files: Mapping[str, bytes]) -> str:
    """Return the name under which the library of this configuration looks for the weights."""
    if ADAPTER_CONFIG in files:
        return WEIGHT_FILES[2]
    return WEIGHT_FILES["_diffusers_version" in parse(files.get(CONFIG, b"{}"))]


def with_true_dtype(config: dict[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Name the dtype of most weights, and do so for any sub-model whose own dtype is gone."""
    sizes = Counter[str]()
    for info in (each for each in tensors.values() if each.dtype in _FLOATS):
        sizes[info.dtype] += info.size

    def corrected(entries: dict[str, Any], depth: int) -> dict[str, Any]:
        found = dict(entries)
        for name, value in entries.items():
            if name in DTYPE_ENTRIES and value in _FLOATS and not (depth and value in sizes):
                found[name] = max(sizes, key=sizes.__getitem__, default=value)
            elif isinstance(value, dict) and depth < 4 and name != "quantization_config":
                found[name] = corrected(value, depth + 1)
        return found

    return corrected(config, 0)
