"""Devices: their names, their memory, and the backends that hold values on them."""

# Pickles of the first release look for it here.
from tensorkeep.runtime.devices.spec import Device  # noqa: F401

__all__: list[str] = []
