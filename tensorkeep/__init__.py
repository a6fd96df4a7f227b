"""Open, convert, store and restore checkpoints with no ML framework installed.

The public interface is `__all__` here, in `tensorkeep.formats` and in `tensorkeep.graph_mapping`.
Each name loads its module on first use, so that importing the package costs nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "AmbiguousError",
    "AverageReport",
    "BaseSaverBuilder",
    "BulkSaverBuilder",
    "Cast",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointError",
    "CheckpointExistsError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CheckpointState",
    "CheckpointWarning",
    "ClusterConfig",
    "Concatenate",
    "ConvertReport",
    "CorruptCheckpointError",
    "DeadlineExceededError",
    "Device",
    "DiffReport",
    "Drop",
    "FailedPreconditionError",
    "Fill",
    "InspectReport",
    "InterruptedRestoreError",
    "InvalidArgumentError",
    "InvalidTypeError",
    "JobConfig",
    "KeyMapping",
    "LocalCluster",
    "MapReport",
    "Match",
    "MergeWeights",
    "Mismatch",
    "MismatchError",
    "MissingKeyError",
    "MissingVariablesError",
    "Module",
    "MultiDeviceSaver",
    "NoCheckpoints",
    "NoObjectGraphError",
    "NoSummaries",
    "ObjectGraph",
    "OpenCheckpoint",
    "PartitionedVariable",
    "Question",
    "Region",
    "Rename",
    "Reorder",
    "Reroot",
    "Reshape",
    "ResourceExhaustedError",
    "RestoreAssertionError",
    "RestoreReport",
    "RestoreStatus",
    "Rule",
    "RuleError",
    "Saver",
    "Select",
    "Session",
    "SessionConfig",
    "Split",
    "Stack",
    "StepBasedCheckpoints",
    "StepBasedSummaries",
    "StorageError",
    "StripOptimizer",
    "SummaryConfig",
    "TensorBoardConfig",
    "TensorInfo",
    "TimeBasedCheckpoints",
    "TimeBasedSummaries",
    "Transpose",
    "Unstack",
    "UnsupportedFormatError",
    "UseEma",
    "Variable",
    "VerifyReport",
    "average",
    "config",
    "convert",
    "device",
    "diff",
    "get_checkpoint_state",
    "infer_mapping",
    "inspect",
    "latest_checkpoint",
    "load",
    "load_rules",
    "object_graph_key_mapping",
    "open",
    "replica_device_setter",
    "restore",
    "save",
    "save_async",
    "saver_from_object_based_checkpoint",
    "verify",
]

#: The module of each name that is not in `errors`.
_HOMES = {
    "formats.state": "CheckpointState",
    "graph_mapping": "KeyMapping ObjectGraph",
    "graph_mapping.questions": "Question",
    "graph_mapping.rules": (
        "Cast Concatenate Drop Fill MergeWeights Rename Reorder Reroot Reshape "
        "Rule Select Split Stack StripOptimizer Transpose Unstack UseEma"
    ),
    "regions": "Region",
    "runtime": "Device PartitionedVariable Session SessionConfig Variable",
    "saver.classic.bridge": "saver_from_object_based_checkpoint",
    "saver.conversion": "ConvertReport convert",
    "saver.rule_sources": "load_rules",
    "saver.classic.history": "get_checkpoint_state latest_checkpoint",
    "saver.classic.name_based": "MultiDeviceSaver Saver",
    "saver.classic.object_based": "Checkpoint",
    "saver.classic.status": "RestoreStatus",
    "saver.classic.objects": "Module",
    "saver.opened": "OpenCheckpoint object_graph_key_mapping open",
    "saver.strategies": "BaseSaverBuilder BulkSaverBuilder",
    "saver.trees": "load save",
    "saver.analysis.verification": "VerifyReport verify",
    "saver.live.restoring": "RestoreReport restore",
    "saver.training.background": "save_async",
    "saver.training.manager": "CheckpointManager",
    "saver.training.policies": (
        "CheckpointConfig NoCheckpoints StepBasedCheckpoints TimeBasedCheckpoints"
    ),
    "saver.training.summaries": (
        "NoSummaries StepBasedSummaries SummaryConfig TensorBoardConfig TimeBasedSummaries"
    ),
    "saver.analysis.inspection": "InspectReport inspect",
    "saver.analysis.comparison": "DiffReport diff",
    "saver.analysis.averaging": "AverageReport average",
    "saver.mapping": "MapReport Match infer_mapping",
    "runtime.placement": "device replica_device_setter",
    "runtime.cluster": "ClusterConfig JobConfig",
    "runtime.tasks": "LocalCluster",
    "tensors": "TensorInfo",
}

if TYPE_CHECKING:
    from tensorkeep import config
    from tensorkeep.errors import (
        AmbiguousError,
        CheckpointError,
        CheckpointExistsError,
        CheckpointNotFoundError,
        CheckpointWarning,
        CorruptCheckpointError,
        DeadlineExceededError,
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
    from tensorkeep.graph_mapping.questions import Question
    from tensorkeep.graph_mapping.rules import (
        Cast,
        Concatenate,
        Drop,
        Fill,
        MergeWeights,
        Rename,
        Reorder,
        Reroot,
        Reshape,
        Rule,
        Select,
        Split,
        Stack,
        StripOptimizer,
        Transpose,
        Unstack,
        UseEma,
    )
    from tensorkeep.regions import Region
    from tensorkeep.runtime import Device, PartitionedVariable, Session, SessionConfig, Variable
    from tensorkeep.runtime.cluster import ClusterConfig, JobConfig
    from tensorkeep.runtime.placement import device, replica_device_setter
    from tensorkeep.runtime.tasks import LocalCluster
    from tensorkeep.saver.analysis.averaging import AverageReport, average
    from tensorkeep.saver.analysis.comparison import DiffReport, diff
    from tensorkeep.saver.analysis.inspection import InspectReport, inspect
    from tensorkeep.saver.analysis.verification import VerifyReport, verify
    from tensorkeep.saver.classic.bridge import saver_from_object_based_checkpoint
    from tensorkeep.saver.classic.history import get_checkpoint_state, latest_checkpoint
    from tensorkeep.saver.classic.name_based import MultiDeviceSaver, Saver
    from tensorkeep.saver.classic.object_based import Checkpoint
    from tensorkeep.saver.classic.objects import Module
    from tensorkeep.saver.classic.status import RestoreStatus
    from tensorkeep.saver.conversion import ConvertReport, convert
    from tensorkeep.saver.live.restoring import RestoreReport, restore
    from tensorkeep.saver.mapping import MapReport, Match, infer_mapping
    from tensorkeep.saver.opened import OpenCheckpoint, object_graph_key_mapping, open
    from tensorkeep.saver.rule_sources import load_rules
    from tensorkeep.saver.strategies import BaseSaverBuilder, BulkSaverBuilder
    from tensorkeep.saver.training.background import save_async
    from tensorkeep.saver.training.manager import CheckpointManager
    from tensorkeep.saver.training.policies import (
        CheckpointConfig,
        NoCheckpoints,
        StepBasedCheckpoints,
        TimeBasedCheckpoints,
    )
    from tensorkeep.saver.training.summaries import (
        NoSummaries,
        StepBasedSummaries,
        SummaryConfig,
        TensorBoardConfig,
        TimeBasedSummaries,
    )
    from tensorkeep.saver.trees import load, save
    from tensorkeep.tensors import TensorInfo
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tensorkeep' has no attribute {name!r}")
        if name == "config":
            return _import_module("tensorkeep.config")
        home = next((module for module, names in _HOMES.items() if name in names.split()), "errors")
        globals()[name] = getattr(_import_module(f"tensorkeep.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
