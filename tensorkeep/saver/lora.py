"""Open a peft adapter for the rule that merges it."""

from __future__ import annotations

import json
import os

from tensorkeep.errors import RuleError
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.storage import StorageOptions
from tensorkeep.graph_mapping.rules.lora import LoraAdapter
from tensorkeep.graph_mapping.values import Stored

_CONFIG = "adapter_config.json"


def open_adapter(path: str, options: StorageOptions) -> LoraAdapter:
    """Read an adapter's configuration and index. `path` is its folder or its file of weights."""
    reader = open_reader(path, options)
    assert reader.location is not None
    storage = reader.location.storage
    file = storage.join(os.path.dirname(reader.path), _CONFIG)
    try:
        config = dict(json.loads(storage.read(file, MAX_HEADER_BYTES)))
    except (FileNotFoundError, ValueError, TypeError, RecursionError) as error:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"is invalid ({error})"
        raise RuleError(
            f"this file {problem}, and only it says how the adapter is scaled. Nothing was "
            "written. Pass the folder that peft's save_pretrained wrote."
        ).at(file) from error
    tensors = reader.tensors.items()
    return LoraAdapter(
        config, {k: Stored(info, k, "adapter", reader=reader) for k, info in tensors}
    )
