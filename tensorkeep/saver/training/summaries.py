"""The settings that say when a `CheckpointManager` writes summaries, and how TensorBoard runs."""

from __future__ import annotations

import os
from dataclasses import dataclass

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.saver.training.schedules import EverySeconds, EverySteps, Never, Schedule
from tensorkeep.saver.training.tensorboard import TensorBoard


class SummaryConfig(Schedule):
    """The base of the summary schedules. Each has an `is_due`, which says when to write."""

    #: Whether each floating-point tensor of the state gets a histogram.
    histograms: bool = False


@dataclass(frozen=True)
class NoSummaries(SummaryConfig, Never):
    """Write no event file."""


@dataclass(frozen=True, kw_only=True)
class StepBasedSummaries(SummaryConfig, EverySteps):
    """Write the metrics every `steps` steps. `histograms` adds histograms of the weights."""

    histograms: bool = False


@dataclass(frozen=True, kw_only=True)
class TimeBasedSummaries(SummaryConfig, EverySeconds):
    """Write the metrics at once and then every `seconds`, and optionally `histograms`."""

    histograms: bool = False


@dataclass(frozen=True)
class TensorBoardConfig:
    """How to run TensorBoard. Port 0 takes any free port. `reload_interval` is in seconds."""

    log_dir: str | os.PathLike[str]
    host: str = "localhost"
    port: int = 6006
    reload_interval: float = 5

    def __post_init__(self) -> None:
        validate.instance("log_dir", self.log_dir, str | bytes | os.PathLike, "a path")
        if not isinstance(self.host, str) or not self.host:
            raise InvalidArgumentError(f"host is {self.host!r:.60}. Give a name or an address.")
        if validate.count("port", self.port) > 65535:
            raise InvalidArgumentError(f"port is {self.port}, which is above 65535.")
        validate.seconds("reload_interval", self.reload_interval)

    def start(self) -> TensorBoard:
        """Start TensorBoard and wait until it serves, at `.url`. `.stop()` or `with` ends it."""
        return TensorBoard.start(self.log_dir, self.host, self.port, self.reload_interval)
