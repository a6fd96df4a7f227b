"""The settings of a session, with fields named and nested as in TensorFlow's ConfigProto."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.config import config_proto
from tensorkeep.runtime.config.cluster_config import ClusterConfig
from tensorkeep.runtime.config.settings import LogicalDeviceConfiguration
from tensorkeep.text import quoted

_T = TypeVar("_T")

#: There are never any of the last three, so every ceiling on them holds.
_DEVICE_TYPES = ("CPU", "GPU", "TPU", "XLA_CPU", "XLA_GPU")


def _settle(record: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(record, name, value)


def _names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind) if not each.name.startswith("_")]


def _record(kind: type[_T], name: str, value: object) -> _T:
    """Return a `kind`, from one or from a dict of its fields."""
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping | None):
        raise InvalidTypeError(f"{name} must be a dict, not {value!r:.60}.")
    if unknown := [key for key in value or () if key not in _names(kind)]:
        hint = " Virtual devices and unified memory go in experimental." * (kind is GPUOptions)
        raise InvalidArgumentError(
            f"{name} has no field {quoted(unknown)}, only {', '.join(_names(kind))}.{hint}"
        )
    return kind(**(value or {}))


@dataclass(frozen=True, slots=True, kw_only=True)
class VirtualDevices:
    """The devices that one GPU is cut into. With no limits it stays whole."""

    memory_limit_mb: Sequence[float] = ()
    priority: Sequence[int] = ()
    device_ordinal: Sequence[int] = ()

    def __post_init__(self) -> None:
        limits = validate.listed("memory_limit_mb", self.memory_limit_mb)
        # Rounded as ConfigProto rounds them, so that a configuration equals its own bytes.
        rounded = (np.float32(validate.number("memory_limit_mb", n, zero=False)) for n in limits)
        _settle(self, memory_limit_mb=tuple(map(float, rounded)))
        for name, least in (("priority", -validate.INT32 - 1), ("device_ordinal", 0)):
            values = validate.listed(name, getattr(self, name))
            if values and len(values) != len(limits):
                raise InvalidArgumentError(f"Give a {name} for each memory limit, or for none.")
            _settle(self, **{name: tuple(validate.integer(name, each, least) for each in values)})

    def shares(self) -> list[LogicalDeviceConfiguration]:
        none = [0] * len(self.memory_limit_mb)
        columns = self.memory_limit_mb, self.priority or none, self.device_ordinal or none
        return list(map(LogicalDeviceConfiguration, *columns))


@dataclass(frozen=True, slots=True, kw_only=True)
class GPUExperimental:
    virtual_devices: Sequence[VirtualDevices] = ()
    use_unified_memory: bool = False

    def __post_init__(self) -> None:
        given = validate.listed("virtual_devices", self.virtual_devices)
        _settle(
            self,
            virtual_devices=tuple(_record(VirtualDevices, "virtual_devices", v) for v in given),
            use_unified_memory=validate.flag("use_unified_memory", self.use_unified_memory),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class GPUOptions:
    per_process_gpu_memory_fraction: float = 0.0
    allow_growth: bool = False
    visible_device_list: str = ""
    experimental: GPUExperimental = field(default_factory=GPUExperimental)

    def __post_init__(self) -> None:
        fraction = "per_process_gpu_memory_fraction"
        _settle(
            self,
            **{fraction: validate.number(fraction, getattr(self, fraction), zero=True)},
            allow_growth=validate.flag("allow_growth", self.allow_growth),
            experimental=_record(GPUExperimental, "gpu_options.experimental", self.experimental),
        )
        text = self.visible_device_list
        if not isinstance(text, str):
            raise InvalidTypeError(f"visible_device_list is text such as '2,0', not {text!r:.60}.")
        well_formed = re.fullmatch(r"( *\d{1,9} *(, *\d{1,9} *)*)?", text, re.ASCII)
        if not well_formed or len(set(self.visible)) < len(self.visible):
            raise InvalidArgumentError(
                f"visible_device_list is {text!r:.60}. Give each GPU's number once, as in '2,0'."
            )

    @property
    def visible(self) -> list[int]:
        return [int(each) for each in self.visible_device_list.split(",") if each]

    @property
    def unified(self) -> bool:
        return self.experimental.use_unified_memory or self.per_process_gpu_memory_fraction > 1


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionConfig:
    """The settings of a session, which read and write TensorFlow's ConfigProto.

    `device_count` gives the number of CPU devices, and a ceiling for GPUs. A thread count of 0
    leaves the choice to `tk.config`, and a timeout of 0 is none. `gpu_options` may be given as a
    dict, and `cluster_def` as anything that makes a `ClusterConfig`.

    Any other fields of a ConfigProto that was read have no effect, and are written out again.
    """

    device_count: Mapping[str, int] = field(default_factory=dict)
    intra_op_parallelism_threads: int = 0
    inter_op_parallelism_threads: int = 0
    allow_soft_placement: bool = False
    log_device_placement: bool = False
    operation_timeout_in_ms: int = 0
    gpu_options: GPUOptions = field(default_factory=GPUOptions)
    cluster_def: ClusterConfig | None = None
    #: The message that this was read from, over which the fields above are written.
    _source: bytes = field(default=b"", repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.device_count, Mapping):
            raise InvalidTypeError("device_count must be a dict such as {'CPU': 2}.")
        counts = {}
        for kind, count in self.device_count.items():
            if kind not in _DEVICE_TYPES:
                raise InvalidArgumentError(f"device_count has {kind!r}. Use 'CPU' or 'GPU'.")
            name = f"device_count[{kind!r}]"
            counts[kind] = validate.integer(name, count, int(kind == "CPU"), validate.MAX_COUNT)
        for name, least, most in (
            ("intra_op_parallelism_threads", 0, validate.MAX_COUNT),
            ("inter_op_parallelism_threads", -validate.INT32 - 1, validate.MAX_COUNT),
            ("operation_timeout_in_ms", 0, 2**63 - 1),
        ):
            _settle(self, **{name: validate.integer(name, getattr(self, name), least, most)})
        for name in ("allow_soft_placement", "log_device_placement"):
            _settle(self, **{name: validate.flag(name, getattr(self, name))})
        cluster = None if self.cluster_def is None else ClusterConfig(self.cluster_def)
        _settle(
            self,
            device_count=dict(sorted(counts.items())),  # A protobuf map has no order.
            gpu_options=_record(GPUOptions, "gpu_options", self.gpu_options),
            cluster_def=cluster if cluster is not None and cluster.jobs else None,
        )

    @staticmethod
    def from_bytes(data: bytes) -> SessionConfig:
        """Parse a binary ConfigProto."""
        try:
            message = config_proto.parse("ConfigProto", data)
        except (TypeError, ValueError) as error:
            raise (InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError)(
                f"This is no configuration: {error}. Give a SessionConfig or a ConfigProto's bytes."
            ) from error
        return from_message(message)

    @staticmethod
    def from_text(text: str) -> SessionConfig:
        """Parse a ConfigProto in protobuf's text format."""
        if not isinstance(text, str):
            raise InvalidTypeError(f"from_text takes text, not {type(text).__name__}.")
        try:
            message = config_proto.parse_text(text)
        except ValueError as error:
            raise InvalidArgumentError(
                f"This is not a ConfigProto in text: {str(error).rstrip('.')}. "
                "Write a field as in allow_soft_placement: true"
            ) from error
        return from_message(message)

    @staticmethod
    def from_file(path: str | bytes | os.PathLike[Any]) -> SessionConfig:
        """Read TOML, JSON, or a ConfigProto in text or binary."""
        from tensorkeep.runtime.config.config_files import read_file

        return read_file(path)

    def to_bytes(self) -> bytes:
        """Return a binary ConfigProto, as TensorFlow's sessions take it in any language."""
        data: bytes = to_message(self).SerializeToString(deterministic=True)
        return data

    def to_text(self) -> str:
        return config_proto.format_text(to_message(self))


def as_config(config: Any) -> SessionConfig:
    if config is None:
        return SessionConfig()
    return config if isinstance(config, SessionConfig) else SessionConfig.from_bytes(config)


def settings_of(record: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Give every setting under its dotted name."""
    for name in _names(record):
        value = getattr(record, name)
        if isinstance(value, GPUOptions | GPUExperimental):
            yield from settings_of(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _values(message: Any, kind: Any) -> dict[str, Any]:
    nested = {"gpu_options": GPUOptions, "experimental": GPUExperimental}
    values: dict[str, Any] = {}
    for name in _names(kind):
        value = getattr(message, name)
        if name in nested:
            value = _values(value, nested[name])
        elif name == "virtual_devices":
            value = [_values(each, VirtualDevices) for each in value]
        elif kind is VirtualDevices:
            value = list(value)
        values[name] = value
    return values


def from_message(message: Any) -> SessionConfig:
    source = message.SerializeToString(deterministic=True)
    return SessionConfig(**_values(message, SessionConfig), _source=source)


def to_message(config: SessionConfig) -> Any:
    message = config_proto.parse("ConfigProto", config._source)
    _write(message, config, from_message(message))
    return message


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
