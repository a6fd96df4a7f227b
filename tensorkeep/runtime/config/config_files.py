"""A session's settings in the files that people write: TOML, JSON, and ConfigProto's two forms.

TOML and JSON have ConfigProto's field names and nesting. Protobuf's own JSON is therefore read too.
"""

from __future__ import annotations

import codecs
import json
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError, StorageError
from tensorkeep.runtime.config.cluster_config import ClusterConfig
from tensorkeep.runtime.config.session_config import (
    SessionConfig,
    from_message,
    settings_of,
    to_message,
)
from tensorkeep.text import decode_edited, nearest_hint

_MAX_BYTES = 16 << 20
_TEXT_ENDINGS = (".pbtxt", ".prototxt", ".textproto", ".txtpb")


def form_of(path: str) -> str | None:
    ending = os.path.splitext(path)[1].lower()
    return "text" if ending in _TEXT_ENDINGS else {".toml": "toml", ".json": "json"}.get(ending)


def read_file(path: Any) -> SessionConfig:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"A path is text, bytes or path-like, not {path!r:.60}.")
    path = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is too large to be a session's configuration")
        return _parse(data, form_of(path))
    except OSError as error:
        message = f"{path}: could not read: {error.strerror}. Check the path."
        raise StorageError(message, path=path, errno=error.errno) from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path}: {error}", path=path) from error


def _parse(data: bytes, form: str | None) -> SessionConfig:
    # Text can pass for a message of unknown fields, so only control bytes make a file binary,
    # or the tag of a thread count or a timeout, which are "(" and "X".
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if form is None and not wide and re.search(rb"[\x00-\x08\x0e-\x1f]|\A[(X]", data):
        return SessionConfig.from_bytes(data)
    try:
        text = re.sub(r"\r\n?", "\n", decode_edited(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save it so.") from error
    if form is None:
        is_toml = re.search(r"^\s*[\w.\"]+\s*=|^\s*\[\[?[a-z]", text, re.MULTILINE)
        form = "json" if text.lstrip().startswith("{") else "toml" if is_toml else "text"
    if form == "text":
        return SessionConfig.from_text(text)
    try:
        found = tomllib.loads(text) if form == "toml" else json.loads(text, object_pairs_hook=_once)
    except ValueError as error:
        raise ValueError(
            f"this is not valid {form.upper()}: {error}. Use plain spaces and straight quotes."
        ) from error
    return updated(SessionConfig(), found)


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise ValueError(f"{name!r} is given twice")
        seen.add(name)
    return dict(pairs)


def updated(config: SessionConfig, settings: Any) -> SessionConfig:
    """Return `config` with the settings of a nested dict in place of its own."""
    if not isinstance(settings, dict):
        raise InvalidArgumentError('The settings must be an object: {"device_count": {"CPU": 2}}')
    message = to_message(config)
    _update(message, settings, "")
    return from_message(message)


def _update(message: Any, settings: dict[str, Any], prefix: str) -> None:
    from google.protobuf import json_format

    known = message.DESCRIPTOR.fields
    by_name = {name: each for each in known for name in (each.json_name, each.name)}
    for name, value in settings.items():
        if (field := by_name.get(name)) is None:
            hint = nearest_hint(name, [each.name for each in known])
            raise InvalidArgumentError(
                f"{prefix + name!r} is not a setting{hint}. `tensorkeep config` lists them."
            )
        present, path = getattr(message, field.name), prefix + field.name
        if path == "cluster_def" and isinstance(value, dict) and not _is_cluster_def(value):
            jobs = {**ClusterConfig(present).jobs, **value}
            present.ParseFromString(ClusterConfig(jobs).to_bytes())
        elif isinstance(value, dict) and hasattr(present, "ListFields"):
            _update(present, value, f"{path}.")
        else:
            counts = dict(present) if path == "device_count" and isinstance(value, dict) else None
            try:
                if isinstance(value, bool) and isinstance(present, float):
                    raise ValueError("it must be a number")
                if hasattr(present, "ListFields") and value is not None:
                    raise ValueError("it must be a table of settings")
                json_format.ParseDict({name: counts | value if counts else value}, message)
            except (json_format.ParseError, TypeError, ValueError) as error:
                kind = {str: "text in quotes", bool: "true or false", int: "an integer"}
                kind[float] = "a finite number"
                cause = f"it must be {kind[type(present)]}" if type(present) in kind else str(error)
                raise InvalidArgumentError(
                    f"{path} cannot be {value!r:.60}: {cause.splitlines()[0].rstrip('.')}."
                ) from error


def _is_cluster_def(value: dict[str, Any]) -> bool:
    """Tell ClusterDef's own form from a dict of jobs, one of which might be called "job"."""
    jobs = value.get("job")
    return len(value) == 1 and isinstance(jobs, list) and all(isinstance(j, dict) for j in jobs)


def as_toml(config: SessionConfig) -> Iterator[str]:
    """Give a line for every setting, saying which are defaults, and name the fields beyond them."""
    defaults = dict(settings_of(SessionConfig()))
    for name, value in settings_of(config):
        if name == "device_count":
            yield from (f"{name}.{kind} = {count}" for kind, count in value.items())
            for kind, meaning in (("CPU", "1"), ("GPU", "every visible GPU")):
                yield from [f"# {name}.{kind} is not set: {meaning}"] * (kind not in value)
        else:
            meaning = _MEANINGS.get(name.rpartition(".")[2], "")
            yield f"{name} = {_toml(value)}" + f"  # default{meaning}" * (value == defaults[name])
    message = to_message(config)
    for name in _others(message, set(defaults), ""):
        yield f"# {name} has no effect here, and is kept only in the ConfigProto"
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if size > message.ByteSize():
        yield "# Fields that this release does not know are kept only in the ConfigProto"


_MEANINGS = {
    "intra_op_parallelism_threads": ": the system chooses",
    "inter_op_parallelism_threads": ": the system chooses",
    "operation_timeout_in_ms": ": none",
    "per_process_gpu_memory_fraction": ": no limit",
    "visible_device_list": ": all",
}


def _others(message: Any, ours: set[str], prefix: str) -> Iterator[str]:
    for field, value in message.ListFields():
        name = prefix + field.name
        if any(each.startswith(f"{name}.") for each in ours):
            yield from _others(value, ours, f"{name}.")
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
