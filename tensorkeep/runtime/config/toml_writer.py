"""Write a session's settings as commented TOML, for `tensorkeep config`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tensorkeep.runtime.config import config_proto
from tensorkeep.runtime.config.cluster_config import ClusterConfig
from tensorkeep.runtime.config.session_config import SessionConfig, settings_of


def as_toml(config: SessionConfig) -> Iterator[str]:
    """Yield a line for each setting. Comments mark defaults, and fields that have no effect."""
    defaults = {name: value for name, value, _ in settings_of(SessionConfig())}
    for name, value, meaning in settings_of(config):
        if name == "device_count":
            yield from (f"{name}.{kind} = {count}" for kind, count in value.items())
            for kind, unset in (("CPU", "1"), ("GPU", "every visible GPU")):
                yield from [f"# {name}.{kind} is not set: {unset}"] * (kind not in value)
        else:
            comment = f"  # default: {meaning}" if meaning else "  # default"
            yield f"{name} = {_toml(value)}" + comment * (value == defaults[name])
    message = config_proto.parse_bytes(config.to_bytes())
    for name in _unused_fields(message, set(defaults), ""):
        yield f"# {name} has no effect here, and is kept only in the ConfigProto"
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if size > message.ByteSize():
        yield "# Fields that this release does not know are kept only in the ConfigProto"


def _unused_fields(message: Any, ours: set[str], prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        name = prefix + field.name
        if any(each.startswith(f"{name}.") for each in ours):
            yield from _unused_fields(value, ours, f"{name}.")
        elif name not in ours:
            yield name


def _toml(value: Any) -> str:
    if isinstance(value, ClusterConfig | None):
        value = {} if value is None else value.as_dict()
    elif hasattr(value, "memory_limit_mb"):
        value = {name: each for name, each in asdict(value).items() if each}
    if isinstance(value, dict):
        keys = (str(k) if re.fullmatch(r"\w+", str(k)) else _toml(k) for k in value)
        pairs = (f"{key} = {_toml(each)}" for key, each in zip(keys, value.values(), strict=True))
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value)
