"""When a `CheckpointManager` writes summaries, and the TensorBoard that shows them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.saver.retention import check_count
from tensorkeep.saver.training.schedules import Mark, check_seconds, due_by_steps, due_by_time
from tensorkeep.saver.training.tensorboard import TensorBoard


class SummaryConfig(ABC):
    """The base of the schedules for summaries, which work as those for checkpoints do."""

    #: Whether each floating-point tensor of the state gets a histogram.
    histograms: bool = False

    @abstractmethod
    def is_due(self, step: int, now: float, last: Mark) -> bool:
        """As `CheckpointConfig.is_due`."""


@dataclass(frozen=True)
class NoSummaries(SummaryConfig):
    """Write no event file."""

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return False


@dataclass(frozen=True)
class StepBasedSummaries(SummaryConfig):
    """Write the metrics every `steps` steps, and with `histograms` the weights' too."""

    steps: int = 1000
    _: KW_ONLY
    histograms: bool = False

    def __post_init__(self) -> None:
        check_count(self.steps, "steps", 1)

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return due_by_steps(self.steps, step, last)


@dataclass(frozen=True)
class TimeBasedSummaries(SummaryConfig):
    """Write the metrics at once and then every `seconds`, and with `histograms` the weights'."""

    seconds: float = 600
    _: KW_ONLY
    histograms: bool = False

    def __post_init__(self) -> None:
        check_seconds(self.seconds, "seconds")

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return due_by_time(self.seconds, now, last)


@dataclass(frozen=True)
class TensorBoardConfig:
    """How to run the real TensorBoard. Port 0 takes any free one; the interval is in seconds."""

    log_dir: str | os.PathLike[str]
    host: str = "localhost"
    port: int = 6006
    reload_interval: float = 5

    def __post_init__(self) -> None:
        if not isinstance(self.log_dir, str | bytes | os.PathLike):
            raise InvalidTypeError(f"log_dir must be a path, not {self.log_dir!r:.60}.")
        if not isinstance(self.host, str) or not self.host:
            raise InvalidArgumentError(f"host is {self.host!r:.60}. Give a name or an address.")
        if check_count(self.port, "port") > 65535:
            raise InvalidArgumentError(f"port is {self.port}, which is above 65535.")
        check_seconds(self.reload_interval, "reload_interval")

    def start(self) -> TensorBoard:
        """Return once it is serving. The result has a `url`, and `stop()` or `with` ends it."""
        return TensorBoard(self.log_dir, self.host, self.port, self.reload_interval)
