"""Devices: their names, their memory, and the backends that hold values on them."""

from tensorkeep.runtime.devices.spec import Device

__all__ = ["Device"]
