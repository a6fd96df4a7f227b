"""The settings of a session, with fields named and nested as in TensorFlow's ConfigProto.

Each setting is declared once, with `_setting`. Checking, reading and writing go by those fields.
"""

# ruff: noqa: RUF009  (`_setting` returns a dataclass field, not a shared default)

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.config import config_files, config_proto
from tensorkeep.runtime.config.cluster_config import ClusterConfig
from tensorkeep.runtime.config.settings import LogicalDeviceConfiguration
from tensorkeep.text import quoted

_T = TypeVar("_T")

#: There are never any devices of the last three types, so any limit on them is met.
_DEVICE_TYPES = ("CPU", "GPU", "TPU", "XLA_CPU", "XLA_GPU")


def _setting(default: Any, check: Callable[[str, Any], object], meaning: str = "") -> Any:
    """Declare a field whose value `check(name, value)` validates and normalises.

    A `default` that is a class is called for each record. `meaning` explains the default.
    """
    metadata = {"check": check, "meaning": meaning}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def _check_settings(record: Any) -> None:
    for each in _settings(record):
        value = each.metadata["check"](each.name, getattr(record, each.name))
        object.__setattr__(record, each.name, value)


def _settings(record: Any) -> list[Field[Any]]:
    return [each for each in fields(record) if each.metadata]


def _names(kind: Any) -> list[str]:
    return [each.name for each in _settings(kind)]


def _record(kind: type[_T], name: str, value: Any) -> _T:
    """Return a `kind`, from one or from a dict of its fields."""
    if isinstance(value, kind):
        return value
    validate.instance(name, value, Mapping | None, "a dict")
    if unknown := [key for key in value or () if key not in _names(kind)]:
        hint = " Virtual devices and unified memory go in experimental." * (kind is GPUOptions)
        raise InvalidArgumentError(
            f"{name} has no field {quoted(unknown)}, only {', '.join(_names(kind))}.{hint}"
        )
    return kind(**(value or {}))


def _tuple_of(check: Callable[[str, Any], _T]) -> Callable[[str, Any], tuple[_T, ...]]:
    return lambda name, values: tuple(check(name, each) for each in validate.listed(name, values))


def _megabytes(name: str, value: object) -> float:
    # Rounded as ConfigProto rounds it, so that a configuration equals its own bytes.
    return float(np.float32(validate.number(name, value, zero=False)))


def _device_counts(name: str, given: Any) -> dict[str, int]:
    validate.instance(name, given, Mapping, "a dict such as {'CPU': 2}")
    counts = {}
    for kind, count in given.items():
        if kind not in _DEVICE_TYPES:
            raise InvalidArgumentError(f"{name} has {kind!r}. Use 'CPU' or 'GPU'.")
        least = int(kind == "CPU")
        counts[kind] = validate.integer(f"{name}[{kind!r}]", count, least, validate.MAX_COUNT)
    return dict(sorted(counts.items()))  # A protobuf map has no order.


def _gpu_list(name: str, text: Any) -> Any:
    validate.instance(name, text, str, "text such as '2,0'")
    well_formed = re.fullmatch(r"( *\d{1,9} *(, *\d{1,9} *)*)?", text, re.ASCII)
    if not well_formed or len(set(_gpu_numbers(text))) < len(_gpu_numbers(text)):
        raise InvalidArgumentError(
            f"{name} is {text!r:.60}. Give each GPU's number once, as in '2,0'."
        )
    return text


def _gpu_numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",") if each]


def _cluster(name: str, value: object) -> ClusterConfig | None:
    cluster = None if value is None else ClusterConfig(value)
    return cluster if cluster is not None and cluster.jobs else None


_natural = partial(validate.integer, least=0)
_threads = partial(validate.integer, most=validate.MAX_COUNT)


@dataclass(frozen=True, slots=True, kw_only=True)
class VirtualDevices:
    """The devices that one GPU is cut into. With no limits it stays whole."""

    memory_limit_mb: Sequence[float] = _setting((), _tuple_of(_megabytes))
    priority: Sequence[int] = _setting((), _tuple_of(validate.integer))
    device_ordinal: Sequence[int] = _setting((), _tuple_of(_natural))

    def __post_init__(self) -> None:
        _check_settings(self)
        for name in ("priority", "device_ordinal"):
            if len(getattr(self, name)) not in (0, len(self.memory_limit_mb)):
                raise InvalidArgumentError(f"Give a {name} for each memory limit, or for none.")

    def shares(self) -> list[LogicalDeviceConfiguration]:
        """Return the same division in the form that `tk.config` uses."""
        none = [0] * len(self.memory_limit_mb)
        columns = self.memory_limit_mb, self.priority or none, self.device_ordinal or none
        return list(map(LogicalDeviceConfiguration, *columns))


@dataclass(frozen=True, slots=True, kw_only=True)
class GPUExperimental:
    """The settings under `gpu_options.experimental`."""

    virtual_devices: Sequence[VirtualDevices] = _setting(
        (), _tuple_of(partial(_record, VirtualDevices))
    )
    use_unified_memory: bool = _setting(False, validate.flag)

    def __post_init__(self) -> None:
        _check_settings(self)


@dataclass(frozen=True, slots=True, kw_only=True)
class GPUOptions:
    """Which GPUs a session uses, and how much of their memory."""

    per_process_gpu_memory_fraction: float = _setting(
        0.0, partial(validate.number, zero=True), "no limit"
    )
    allow_growth: bool = _setting(False, validate.flag)
    visible_device_list: str = _setting("", _gpu_list, "all")
    experimental: GPUExperimental = _setting(
        GPUExperimental, lambda name, value: _record(GPUExperimental, f"gpu_options.{name}", value)
    )

    def __post_init__(self) -> None:
        _check_settings(self)

    @property
    def visible(self) -> list[int]:
        """The numbers in `visible_device_list`."""
        return _gpu_numbers(self.visible_device_list)

    @property
    def unified(self) -> bool:
        """Whether unified memory is wanted. A memory fraction above 1 implies it."""
        return self.experimental.use_unified_memory or self.per_process_gpu_memory_fraction > 1


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionConfig:
    """The settings of a session, which read and write TensorFlow's ConfigProto.

    `device_count` gives the number of CPU devices, and a ceiling for GPUs. A thread count of 0
    leaves the choice to `tk.config`, and a timeout of 0 is none. `gpu_options` may be given as a
    dict, and `cluster_def` as anything that makes a `ClusterConfig`.

    Any other fields of a ConfigProto that was read have no effect, and are written out again.
    """

    device_count: Mapping[str, int] = _setting(dict, _device_counts)
    intra_op_parallelism_threads: int = _setting(
        0, partial(_threads, least=0), "the system chooses"
    )
    inter_op_parallelism_threads: int = _setting(0, _threads, "the system chooses")
    allow_soft_placement: bool = _setting(False, validate.flag)
    log_device_placement: bool = _setting(False, validate.flag)
    operation_timeout_in_ms: int = _setting(0, partial(_natural, most=2**63 - 1), "none")
    gpu_options: GPUOptions = _setting(GPUOptions, partial(_record, GPUOptions))
    cluster_def: ClusterConfig | None = _setting(None, _cluster)
    #: The message that this was read from, over which the fields above are written.
    _source: bytes = field(default=b"", repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_settings(self)

    @staticmethod
    def from_bytes(data: bytes) -> SessionConfig:
        """Parse a binary ConfigProto."""
        return _from_message(config_proto.parse_bytes(data))

    @staticmethod
    def from_text(text: str) -> SessionConfig:
        """Parse a ConfigProto in protobuf's text format."""
        if not isinstance(text, str):
            raise InvalidTypeError(f"from_text takes text, not {type(text).__name__}.")
        return _from_message(config_proto.parse_text(text))

    @staticmethod
    def from_file(path: str | bytes | os.PathLike[Any]) -> SessionConfig:
        """Read TOML, JSON, or a ConfigProto in text or binary."""
        return config_files.read_file(path, _from_message)

    def to_bytes(self) -> bytes:
        """Return a binary ConfigProto, as TensorFlow's sessions take it in any language."""
        message = config_proto.parse_bytes(self._source)
        _write(message, self, _from_message(message))
        data: bytes = message.SerializeToString(deterministic=True)
        return data

    def to_text(self) -> str:
        """Return a ConfigProto in protobuf's text format."""
        return config_proto.format_text(config_proto.parse_bytes(self.to_bytes()))


def as_config(config: Any) -> SessionConfig:
    """Convert a Session's `config` argument: None, a `SessionConfig`, a ConfigProto or bytes."""
    if config is None:
        return SessionConfig()
    return config if isinstance(config, SessionConfig) else SessionConfig.from_bytes(config)


def updated(config: SessionConfig, changes: dict[str, Any]) -> SessionConfig:
    """Return `config` with the settings of a nested dict in place of its own."""
    message = config_proto.parse_bytes(config.to_bytes())
    config_files.update(message, changes)
    return _from_message(message)


def settings_of(record: object, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield each setting's dotted name, its value, and the meaning of its default."""
    for each in _settings(record):
        value = getattr(record, each.name)
        if isinstance(value, GPUOptions | GPUExperimental):
            yield from settings_of(value, f"{prefix}{each.name}.")
        else:
            yield prefix + each.name, value, each.metadata["meaning"]


def _from_message(message: Any) -> SessionConfig:
    source = message.SerializeToString(deterministic=True)
    return SessionConfig(**_read(message, SessionConfig), _source=source)


def _read(message: Any, kind: Any) -> dict[str, Any]:
    """Return the arguments for the record `kind` that a message holds."""
    values: dict[str, Any] = {}
    for setting in _settings(kind):
        value = getattr(message, setting.name)
        if is_dataclass(setting.default_factory):
            value = _read(value, setting.default_factory)
        elif setting.name == "virtual_devices":
            value = [_read(each, VirtualDevices) for each in value]
        elif kind is VirtualDevices:
            value = list(value)
        values[setting.name] = value
    return values


def _write(message: Any, record: object, before: object) -> None:
    """Write only what differs from `before`, so that the fields which we do not know stay."""
    for name in _names(record):
        value, old = getattr(record, name), getattr(before, name)
        if value == old:
            continue
        if isinstance(value, GPUOptions | GPUExperimental):
            _write(getattr(message, name), value, old)
            continue
        message.ClearField(name)
        target = getattr(message, name)
        if isinstance(value, ClusterConfig):
            target.MergeFromString(value.to_bytes())
        elif isinstance(value, dict):
            target.update(value)
        elif isinstance(value, tuple):
            for each in value:
                if is_dataclass(each):
                    _write(target.add(), each, VirtualDevices())
                else:
                    target.append(each)
        elif value:
            setattr(message, name, value)
