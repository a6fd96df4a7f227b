"""Read a ConfigProto from a file of TOML, JSON, protobuf text or protobuf bytes.

TOML and JSON have ConfigProto's field names and nesting. Protobuf's own JSON is therefore read too.
"""

from __future__ import annotations

import codecs
import json
import os
import re
import tomllib
from collections.abc import Callable
from typing import Any, TypeVar

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError, StorageError
from tensorkeep.runtime.config import config_proto
from tensorkeep.runtime.config.cluster_config import ClusterConfig
from tensorkeep.text import decode_edited, nearest_hint

_T = TypeVar("_T")

_MAX_BYTES = 16 << 20
_TEXT_ENDINGS = (".pbtxt", ".prototxt", ".textproto", ".txtpb")


def form_of(path: str) -> str | None:
    """Return "text", "toml" or "json" by the file's ending, or None for any other."""
    ending = os.path.splitext(path)[1].lower()
    return "text" if ending in _TEXT_ENDINGS else {".toml": "toml", ".json": "json"}.get(ending)


def read_file(path: Any, convert: Callable[[Any], _T]) -> _T:
    """Return `convert` of the file's ConfigProto. Every error, `convert`'s too, names the file."""
    validate.instance("A path", path, str | bytes | os.PathLike, "text, bytes or path-like")
    path = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is too large to be a session's configuration")
        return convert(_parse(data, form_of(path)))
    except OSError as error:
        message = f"{path}: could not read: {error.strerror}. Check the path."
        raise StorageError(message, path=path, errno=error.errno) from error
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{error}").at(path) from error


def _parse(data: bytes, form: str | None) -> Any:
    # Text can pass for a message of unknown fields, so only control bytes make a file binary,
    # or the tag of a thread count or a timeout, which are "(" and "X".
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if form is None and not wide and re.search(rb"[\x00-\x08\x0e-\x1f]|\A[(X]", data):
        return config_proto.parse_bytes(data)
    try:
        text = re.sub(r"\r\n?", "\n", decode_edited(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save it so.") from error
    if form is None:
        is_toml = re.search(r"^\s*[\w.\"]+\s*=|^\s*\[\[?[a-z]", text, re.MULTILINE)
        form = "json" if text.lstrip().startswith("{") else "toml" if is_toml else "text"
    if form == "text":
        return config_proto.parse_text(text)
    try:
        found = (
            tomllib.loads(text) if form == "toml" else json.loads(text, object_pairs_hook=_unique)
        )
    except ValueError as error:
        raise ValueError(
            f"this is not valid {form.upper()}: {error}. Use plain spaces and straight quotes."
        ) from error
    if not isinstance(found, dict):
        raise InvalidArgumentError('The settings must be an object: {"device_count": {"CPU": 2}}')
    message = config_proto.new("ConfigProto")
    update(message, found)
    return message


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for name, _ in pairs:
        if name in seen:
            raise ValueError(f"{name!r} is given twice")
        seen.add(name)
    return dict(pairs)


def update(message: Any, settings: dict[str, Any], prefix: str = "") -> None:
    """Set a message's fields from a nested dict. `prefix` is its dotted name, for errors."""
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
            update(present, value, f"{path}.")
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
