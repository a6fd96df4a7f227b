"""Devices, and the strings that select them: /job:J/replica:R/task:T/device:TYPE:I."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError

_PARTS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"job:(?P<job>[\w.-]+)",
        r"replica:(?P<replica>\d{1,9})",
        r"task:(?P<task>\d{1,9})",
        r"device:(?P<device_type>[A-Za-z]\w*):(?:(?P<index>\d{1,9})|\*)",
        r"(?P<device_type>(?i:cpu|gpu|tpu))(?::(?:(?P<index>\d{1,9})|\*))?",
    )
]


@dataclass(frozen=True, slots=True)
class Device:
    """A place that holds variables."""

    device_type: str
    index: int
    job: str = "localhost"
    replica: int = 0
    task: int = 0

    @property
    def name(self) -> str:
        where = f"/job:{self.job}/replica:{self.replica}/task:{self.task}"
        return f"{where}/device:{self.device_type}:{self.index}"

    def __str__(self) -> str:
        return self.name


def parse_device(text: str) -> dict[str, str | int]:
    """Return the fields of a `Device` that `text` sets. Every part is optional, in any order.

    Unlike TensorFlow, this refuses a negative index, an empty job and a part given twice.
    """
    if not isinstance(text, str):
        raise InvalidTypeError(f"A device is text such as '/cpu:0', not {text!r}.")
    fields: dict[str, str | int] = {}
    for part in filter(None, text.split("/")):
        match = next(filter(None, (pattern.fullmatch(part) for pattern in _PARTS)), None)
        found = {k: v for k, v in match.groupdict().items() if v is not None} if match else {}
        if not found or found.keys() & fields.keys():
            raise InvalidArgumentError(
                f"{text!r} is not a device: {part!r} is {'repeated' if found else 'malformed'}. "
                "Write it as '/cpu:0' or '/job:localhost/replica:0/task:0/device:CPU:0'."
            )
        for name, value in found.items():
            if name == "device_type":
                fields[name] = value.upper() if value.lower() in ("cpu", "gpu", "tpu") else value
            else:
                fields[name] = value if name == "job" else int(value)
    return fields


def place(request: str | Device | None, devices: Sequence[Device], name: str) -> Device:
    """Return the first of `devices` that fits the request for the variable `name`."""
    text = request.name if isinstance(request, Device) else "" if request is None else request
    fields = parse_device(text)
    for device in devices:
        if all(getattr(device, field) == value for field, value in fields.items()):
            return device
    raise InvalidArgumentError(
        f"Variable {name!r} asks for the device {text!r}, but there is only "
        f"{', '.join(map(str, devices))}. Choose one of those or, for more CPU devices, make the "
        "variable in a Session with SessionConfig(device_count={'CPU': N})."
    )
