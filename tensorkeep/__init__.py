"""Open, convert, store and restore checkpoints with no ML framework installed.

The public interface is `__all__` here, in `tensorkeep.formats` and in `tensorkeep.graph_mapping`.
Each name loads its module on first use, so that importing the package costs nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "AmbiguousError",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "CheckpointState",
    "CheckpointWarning",
    "ConvertReport",
    "CorruptCheckpointError",
    "Device",
    "FailedPreconditionError",
    "InterruptedRestoreError",
    "InvalidArgumentError",
    "InvalidTypeError",
    "KeyMapping",
    "Mismatch",
    "MismatchError",
    "MissingKeyError",
    "MissingVariablesError",
    "NoObjectGraphError",
    "ObjectGraph",
    "OpenCheckpoint",
    "Region",
    "ResourceExhaustedError",
    "Saver",
    "Session",
    "SessionConfig",
    "StorageError",
    "TensorInfo",
    "UnsupportedFormatError",
    "Variable",
    "VerifyReport",
    "convert",
    "get_checkpoint_state",
    "load",
    "object_graph_key_mapping",
    "open",
    "save",
    "verify",
]

#: The module of each name that is not in `errors`.
_HOMES = {
    "formats.bundle.state": "CheckpointState",
    "graph_mapping": "KeyMapping ObjectGraph",
    "regions": "Region",
    "runtime": "Device Session SessionConfig Variable",
    "saver.conversion": "ConvertReport convert",
    "saver.name_based": "Saver get_checkpoint_state",
    "saver.opened": "OpenCheckpoint object_graph_key_mapping open",
    "saver.trees": "load save",
    "saver.verification": "VerifyReport verify",
    "tensors": "TensorInfo",
}

if TYPE_CHECKING:
    from tensorkeep.errors import (
        AmbiguousError,
        CheckpointError,
        CheckpointExistsError,
        CheckpointNotFoundError,
        CheckpointWarning,
        CorruptCheckpointError,
        FailedPreconditionError,
        InterruptedRestoreError,
        InvalidArgumentError,
        InvalidTypeError,
        Mismatch,
        MismatchError,
        MissingKeyError,
        MissingVariablesError,
        NoObjectGraphError,
        ResourceExhaustedError,
        StorageError,
        UnsupportedFormatError,
    )
    from tensorkeep.formats.bundle.state import CheckpointState
    from tensorkeep.graph_mapping import KeyMapping, ObjectGraph
    from tensorkeep.regions import Region
    from tensorkeep.runtime import Device, Session, SessionConfig, Variable
    from tensorkeep.saver.conversion import ConvertReport, convert
    from tensorkeep.saver.name_based import Saver, get_checkpoint_state
    from tensorkeep.saver.opened import OpenCheckpoint, object_graph_key_mapping, open
    from tensorkeep.saver.trees import load, save
    from tensorkeep.saver.verification import VerifyReport, verify
    from tensorkeep.tensors import TensorInfo

else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")
        home = next((module for module, names in _HOMES.items() if name in names.split()), "errors")
        globals()[name] = getattr(_import_module(f"tensorkeep.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
