"""Devices, and the strings that select them: /job:J/replica:R/task:T/device:TYPE:I."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError

_SHORT_TYPES = ("cpu", "gpu", "tpu", "epu", "custom")
JOB_NAME = r"[\w.-]+"
_PARTS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"job:(?P<job>{JOB_NAME})",
        r"replica:(?P<replica>\d{1,9})",
        r"task:(?P<task>\d{1,9})",
        r"device:(?P<device_type>[A-Za-z]\w*):(?:(?P<index>\d{1,9})|\*)",
        rf"(?P<device_type>(?i:{'|'.join(_SHORT_TYPES)}))(?::(?:(?P<index>\d{{1,9}})|\*))?",
    )
]


@dataclass(frozen=True, slots=True)
class Device:
    """A CPU or GPU of one task, on which variables can be placed."""

    device_type: str
    index: int
    job: str = "localhost"
    replica: int = 0
    task: int = 0
    #: What its variables may take together, or None if nothing but the machine limits that.
    memory_limit_bytes: int | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        where = f"/job:{self.job}/replica:{self.replica}/task:{self.task}"
        return f"{where}/device:{self.device_type}:{self.index}"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceSpec:
    """A request for a device. A field that is None may be anything."""

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    index: int | None = None

    @staticmethod
    def parse(text: str | Device | None) -> DeviceSpec:
        """Parse a device string. Every part is optional, and they may come in any order.

        Unlike TensorFlow, this refuses a negative index, an empty job and a part given twice.
        """
        text = text.name if isinstance(text, Device) else "" if text is None else text
        if not isinstance(text, str):
            raise InvalidTypeError(f"A device is text such as '/cpu:0', not {text!r}.")
        given: dict[str, Any] = {}
        for part in filter(None, text.split("/")):
            match = next(filter(None, (pattern.fullmatch(part) for pattern in _PARTS)), None)
            found = {k: v for k, v in match.groupdict().items() if v is not None} if match else {}
            if not found or found.keys() & given.keys():
                raise InvalidArgumentError(
                    f"{text!r} is not a device: {part!r} is {'repeated' if found else 'malformed'}"
                    ". Write it as '/cpu:0' or '/job:localhost/replica:0/task:0/device:CPU:0'."
                )
            for name, value in found.items():
                if name == "device_type":
                    given[name] = value.upper() if value.lower() in _SHORT_TYPES else value
                else:
                    given[name] = value if name == "job" else int(value)
        return DeviceSpec(**given)

    def _given(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def merged(self, other: DeviceSpec) -> DeviceSpec:
        """Return this with each field that `other` sets replaced."""
        return replace(self, **other._given())

    def matching(self, devices: Iterable[Device]) -> list[Device]:
        """Return the devices that agree with every field that is set."""
        given = self._given().items()
        return [each for each in devices if all(getattr(each, k) == v for k, v in given)]

    def candidates(self, devices: Iterable[Device], *, soft: bool) -> list[Device]:
        """Return the devices on which a variable may be placed. With no type named, those are CPUs.

        If none matches, `soft` drops the index and then the type, but never the job or the task.
        """
        devices = list(devices)
        wanted = replace(self, device_type=self.device_type or "CPU")
        found = wanted.matching(devices)
        if soft and not found:
            found = replace(wanted, index=None).matching(devices)
            found = found or replace(wanted, device_type="CPU", index=None).matching(devices)
        return found

    def __str__(self) -> str:
        given = self._given()
        text = "".join(f"/{k}:{given[k]}" for k in ("job", "replica", "task") if k in given)
        if self.device_type is None:
            return text
        return f"{text}/device:{self.device_type}:{given.get('index', '*')}"
