"""The settings of a session, with fields named as in TensorFlow's ConfigProto."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.devices import Device

_MAX_DEVICES = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionConfig:
    """`device_count` gives the number of CPU devices (1 by default), and a ceiling for GPUs.

    This release has no GPU devices, so every such ceiling holds.
    """

    device_count: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.device_count, Mapping):
            raise InvalidTypeError("device_count must be a dict such as {'CPU': 2}.")
        object.__setattr__(self, "device_count", dict(self.device_count))
        for kind, count in self.device_count.items():
            if kind not in ("CPU", "GPU"):
                raise InvalidArgumentError(f"device_count has {kind!r}. Use 'CPU' or 'GPU'.")
            if isinstance(count, bool) or not hasattr(count, "__index__"):
                raise InvalidTypeError(f"device_count[{kind!r}] must be an integer, not {count!r}.")
            least = 1 if kind == "CPU" else 0
            if not least <= count <= _MAX_DEVICES:
                raise InvalidArgumentError(
                    f"device_count[{kind!r}] is {count}, and must be {least} to {_MAX_DEVICES}."
                )


def devices_of(config: SessionConfig) -> list[Device]:
    return [Device("CPU", index) for index in range(config.device_count.get("CPU", 1))]
