"""The process's settings for its devices, which `tk.config` edits until the runtime starts."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkeep import validate
from tensorkeep.errors import FailedPreconditionError


class PhysicalDevice(NamedTuple):
    """The machine's CPU, or one of its GPUs."""

    name: str
    device_type: str


class LogicalDevice(NamedTuple):
    """A device on which variables can be placed."""

    name: str
    device_type: str


def physical(device_type: str, index: int) -> PhysicalDevice:
    return PhysicalDevice(f"/physical_device:{device_type}:{index}", device_type)


CPU = physical("CPU", 0)


@dataclass(frozen=True, slots=True)
class LogicalDeviceConfiguration:
    """The settings of one logical device, a part of a physical one.

    `memory_limit` is in MB of 2**20 bytes. The other two are for GPUs: placement prefers the lowest
    priority that has room, and devices are numbered in the order of their ordinals.
    """

    memory_limit: float | None = None
    experimental_priority: int | None = None
    experimental_device_ordinal: int | None = None

    def __post_init__(self) -> None:
        if self.memory_limit is not None:
            validate.number("memory_limit", self.memory_limit, zero=False)
        if self.experimental_priority is not None:
            validate.integer("experimental_priority", self.experimental_priority)
        if self.experimental_device_ordinal is not None:
            validate.integer("experimental_device_ordinal", self.experimental_device_ordinal, 0)


@dataclass
class Settings:
    """What `tk.config` has set for this process, and whether the runtime has started."""

    hidden: set[PhysicalDevice] = field(default_factory=set)
    growth: dict[PhysicalDevice, bool] = field(default_factory=dict)
    logical: dict[PhysicalDevice, list[LogicalDeviceConfiguration]] = field(default_factory=dict)
    #: What started the runtime, once something has.
    started_by: str | None = None
    #: The `DeviceLayout` for variables that are made outside any session, once there is one.
    layout: Any = None


LOCK = threading.RLock()
PROCESS = Settings()


@contextmanager
def changing(setting: str, present: object, wanted: object) -> Iterator[None]:
    """Lock the settings for a change. Once the runtime has started, refuse a new value."""
    with LOCK:
        if PROCESS.started_by is not None and wanted != present:
            raise FailedPreconditionError(
                f"{setting} cannot be changed, because the runtime started when "
                f"{PROCESS.started_by}. Set it before that, or give a Session a SessionConfig."
            )
        yield
