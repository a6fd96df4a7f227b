"""Open, convert, store and restore checkpoints with no ML framework installed.

The public interface is `__all__` here, in `tensorkeep.formats` and in `tensorkeep.graph_mapping`.
Each name loads its module on first use, so that importing the package costs nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "AmbiguousError",
    "BaseSaverBuilder",
    "BulkSaverBuilder",
    "Cast",
    "Checkpoint",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointNotFoundError",
    "CheckpointState",
    "CheckpointWarning",
    "Concatenate",
    "ConvertReport",
    "CorruptCheckpointError",
    "Device",
    "Drop",
    "FailedPreconditionError",
    "InterruptedRestoreError",
    "InvalidArgumentError",
    "InvalidTypeError",
    "KeyMapping",
    "Mismatch",
    "MismatchError",
    "MissingKeyError",
    "MissingVariablesError",
    "Module",
    "MultiDeviceSaver",
    "NoObjectGraphError",
    "ObjectGraph",
    "OpenCheckpoint",
    "PartitionedVariable",
    "Region",
    "Rename",
    "Reorder",
    "Reroot",
    "Reshape",
    "ResourceExhaustedError",
    "RestoreAssertionError",
    "RestoreStatus",
    "Rule",
    "RuleError",
    "Saver",
    "Select",
    "Session",
    "SessionConfig",
    "Split",
    "StorageError",
    "StripOptimizer",
    "TensorInfo",
    "Transpose",
    "UnsupportedFormatError",
    "UseEma",
    "Variable",
    "VerifyReport",
    "convert",
    "get_checkpoint_state",
    "latest_checkpoint",
    "load",
    "load_rules",
    "object_graph_key_mapping",
    "open",
    "save",
    "saver_from_object_based_checkpoint",
    "verify",
]

#: The module of each name that is not in `errors`.
_HOMES = {
    "formats.state": "CheckpointState",
    "graph_mapping": "KeyMapping ObjectGraph",
    "graph_mapping.rules": (
        "Cast Concatenate Drop Rename Reorder Reroot Reshape "
        "Rule Select Split StripOptimizer Transpose UseEma"
    ),
    "regions": "Region",
    "runtime": "Device PartitionedVariable Session SessionConfig Variable",
    "saver.bridge": "saver_from_object_based_checkpoint",
    "saver.conversion": "ConvertReport convert load_rules",
    "saver.history": "get_checkpoint_state latest_checkpoint",
    "saver.name_based": "MultiDeviceSaver Saver",
    "saver.object_based": "Checkpoint",
    "saver.status": "RestoreStatus",
    "saver.objects": "Module",
    "saver.opened": "OpenCheckpoint object_graph_key_mapping open",
    "saver.strategies": "BaseSaverBuilder BulkSaverBuilder",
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
        RestoreAssertionError,
        RuleError,
        StorageError,
        UnsupportedFormatError,
    )
    from tensorkeep.formats.state import CheckpointState
    from tensorkeep.graph_mapping import KeyMapping, ObjectGraph
    from tensorkeep.graph_mapping.rules import (
        Cast,
        Concatenate,
        Drop,
        Rename,
        Reorder,
        Reroot,
        Reshape,
        Rule,
        Select,
        Split,
        StripOptimizer,
        Transpose,
        UseEma,
    )
    from tensorkeep.regions import Region
    from tensorkeep.runtime import Device, PartitionedVariable, Session, SessionConfig, Variable
    from tensorkeep.saver.bridge import saver_from_object_based_checkpoint
    from tensorkeep.saver.conversion import ConvertReport, convert, load_rules
    from tensorkeep.saver.history import get_checkpoint_state, latest_checkpoint
    from tensorkeep.saver.name_based import MultiDeviceSaver, Saver
    from tensorkeep.saver.object_based import Checkpoint
    from tensorkeep.saver.objects import Module
    from tensorkeep.saver.opened import OpenCheckpoint, object_graph_key_mapping, open
    from tensorkeep.saver.status import RestoreStatus
    from tensorkeep.saver.strategies import BaseSaverBuilder, BulkSaverBuilder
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
