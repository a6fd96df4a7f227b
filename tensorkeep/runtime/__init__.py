"""Devices, sessions and variables. There is no graph of operations, and no file format here."""

from tensorkeep.runtime.config.session_config import SessionConfig
from tensorkeep.runtime.devices.spec import Device
from tensorkeep.runtime.partitioned import PartitionedVariable
from tensorkeep.runtime.session import Session
from tensorkeep.runtime.variable import Variable

__all__ = ["Device", "PartitionedVariable", "Session", "SessionConfig", "Variable"]
