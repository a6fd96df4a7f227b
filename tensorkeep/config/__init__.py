"""Configure the threads and devices of the whole process, with the names of tf.config.

They can be changed until the runtime starts: at the first Session, Variable or call of
`list_logical_devices`. Saving, loading and converting obey them, and start nothing.
"""

from __future__ import annotations

from tensorkeep import validate
from tensorkeep.config import threading
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.config import settings
from tensorkeep.runtime.config.settings import (
    LogicalDevice,
    LogicalDeviceConfiguration,
    PhysicalDevice,
)
from tensorkeep.runtime.devices import backends
from tensorkeep.runtime.layout import DeviceLayout
from tensorkeep.text import quoted

__all__ = [
    "LogicalDevice",
    "LogicalDeviceConfiguration",
    "PhysicalDevice",
    "VirtualDeviceConfiguration",
    "get_logical_device_configuration",
    "get_memory_growth",
    "get_visible_devices",
    "list_logical_devices",
    "list_physical_devices",
    "set_logical_device_configuration",
    "set_memory_growth",
    "set_visible_devices",
    "threading",
]

VirtualDeviceConfiguration = LogicalDeviceConfiguration


def list_physical_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """Return the CPU, and the GPUs that torch or else JAX can use. The type is "CPU" or "GPU"."""
    gpus = 0 if device_type == "CPU" else len(backends.gpu_backend().gpus())
    found = [settings.CPU, *(settings.physical("GPU", number) for number in range(gpus))]
    return [each for each in found if device_type in (None, each.device_type)]


def list_logical_devices(device_type: str | None = None) -> list[LogicalDevice]:
    """Start the runtime, and return the devices on which variables can be placed."""
    found = (
        site.device for site in DeviceLayout.of_process("list_logical_devices was called").sites()
    )
    return [
        LogicalDevice(f"/device:{each.device_type}:{each.index}", each.device_type)
        for each in found
        if device_type in (None, each.device_type)
    ]


def get_visible_devices(device_type: str | None = None) -> list[PhysicalDevice]:
    """Return the physical devices that sessions use."""
    return [d for d in list_physical_devices(device_type) if d not in settings.PROCESS.hidden]


def set_visible_devices(
    devices: PhysicalDevice | list[PhysicalDevice], device_type: str | None = None
) -> None:
    """Hide every other device of `device_type`, or of any type if that is None."""
    if device_type not in (None, "CPU", "GPU", "TPU"):
        raise InvalidArgumentError(f"device_type is {device_type!r:.60}. Use 'CPU' or 'GPU'.")
    wanted = [_known(d, device_type) for d in (devices if isinstance(devices, list) else [devices])]
    concerned = set(list_physical_devices(device_type))
    hidden = (settings.PROCESS.hidden | concerned) - set(wanted)
    with settings.changing("The visible devices", settings.PROCESS.hidden, hidden):
        settings.PROCESS.hidden = hidden


def get_memory_growth(device: PhysicalDevice) -> bool | None:
    """Return whether a GPU's memory is taken as it is needed, or None if that was never set."""
    return settings.PROCESS.growth.get(_known(device, "GPU"))


def set_memory_growth(device: PhysicalDevice, enable: bool) -> None:
    """Take a GPU's memory as it is needed or, with False, at once."""
    enable = validate.flag("enable", enable)
    with settings.changing("Memory growth", get_memory_growth(device), enable):
        if device in settings.PROCESS.logical:
            raise _growth_conflict(device)
        settings.PROCESS.growth[device] = enable


def get_logical_device_configuration(
    device: PhysicalDevice,
) -> list[LogicalDeviceConfiguration] | None:
    """Return how a physical device is divided, which is None until it is set."""
    return list(settings.PROCESS.logical.get(_known(device), ())) or None


def set_logical_device_configuration(
    device: PhysicalDevice, logical_devices: list[LogicalDeviceConfiguration]
) -> None:
    """Divide a physical device into logical ones.

    Unlike in TensorFlow, those of a CPU may have memory limits.
    """
    present = get_logical_device_configuration(device)
    parts = validate.listed("logical_devices", logical_devices)
    if not all(isinstance(each, LogicalDeviceConfiguration) for each in parts):
        raise InvalidTypeError("logical_devices must be a list of LogicalDeviceConfiguration.")
    validate.integer("The number of logical devices", len(parts), 1, validate.MAX_COUNT)
    on_gpu = device.device_type == "GPU"
    if on_gpu and any(each.memory_limit is None for each in parts):
        raise InvalidArgumentError(f"Each logical device of {device.name} needs a memory_limit.")
    for name in ("experimental_priority", "experimental_device_ordinal"):
        given = sum(getattr(each, name) is not None for each in parts)
        if given and (not on_gpu or given < len(parts)):
            raise InvalidArgumentError(f"{name} goes on all of a GPU's devices, or else on none.")
    with settings.changing("The logical devices", present, parts):
        if settings.PROCESS.growth.get(device):
            raise _growth_conflict(device)
        settings.PROCESS.logical[device] = parts


def _known(device: object, device_type: str | None = None) -> PhysicalDevice:
    """Return `device` if this machine has it, or raise. The CPU needs no search for GPUs."""
    is_device = isinstance(device, PhysicalDevice)
    if is_device and device == settings.CPU and device_type in (None, "CPU"):
        return settings.CPU
    known = list_physical_devices(device_type)
    if not isinstance(device, PhysicalDevice) or device not in known:
        raise InvalidArgumentError(
            f"{device!r:.100} is not a {device_type or 'physical device'} of this machine, which "
            f"has {quoted(each.name for each in known) or 'none'}. Take one from "
            "list_physical_devices."
        )
    return device


def _growth_conflict(device: PhysicalDevice) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{device.name} cannot have both memory growth and logical devices. Choose one."
    )
