"""Let Keras's `fit` save a run after each epoch, and resume it."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tensorkeep.errors import FailedPreconditionError, InvalidTypeError
from tensorkeep.formats.storage import PathLike
from tensorkeep.runtime.frameworks.records import GlobalRandomState
from tensorkeep.saver.training.manager import CheckpointManager
from tensorkeep.saver.training.policies import CheckpointConfig, StepBasedCheckpoints
from tensorkeep.saver.training.summarizer import scalars_of

#: By directory. Keras does not tell a callback that `fit` has raised, so its manager stays open.
_OPEN: weakref.WeakValueDictionary[str, CheckpointManager] = weakref.WeakValueDictionary()


def keras_callback(
    directory: PathLike, policy: CheckpointConfig | None = None, **options: Any
) -> Any:
    """Return a Keras 3 callback with which `fit` saves a run, and goes on from its last epoch.

    A step of the run is the number of epochs done, and by default each is saved. It has the model,
    its optimizer and the random generators, and the epoch's logs are its metrics. `options` are
    those of `CheckpointManager`.
    """
    if (callbacks := sys.modules.get("keras.callbacks")) is None:
        raise FailedPreconditionError("This needs Keras 3. Install it, and import it first.")
    made = type("Checkpoints", (_Checkpoints, callbacks.Callback), {})
    return made(directory, policy or StepBasedCheckpoints(1), options)


class _Checkpoints:
    model: Any
    params: Mapping[str, Any]

    def __init__(
        self, directory: PathLike, policy: CheckpointConfig, options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self._arguments, self._options = (directory, policy), options
        self._resumed: int | None = None

    def _state(self) -> dict[str, object]:
        return {"model": self.model, "rng": GlobalRandomState()}

    def _skip_to(self, epoch: int | None) -> None:
        # `fit` has no public way to be told this. Keras's own BackupAndRestore does the same.
        self.model._initial_epoch = epoch  # noqa: SLF001

    def on_train_begin(self, logs: object = None) -> None:
        if (stale := _OPEN.pop(name := str(self._arguments[0]), None)) is not None:
            stale.close()
        self._manager = _OPEN[name] = CheckpointManager(*self._arguments, **self._options)
        self._resumed = self._manager.latest_step()
        if self._resumed is not None:
            self._manager.restore(self._state())  # It warns of any damaged step.
            _advance_shuffling(self._resumed)
        self._skip_to(self._resumed)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        resumed, self._resumed = self._resumed, None
        self._skip_to(None)
        if resumed not in (None, epoch):
            raise FailedPreconditionError(
                f"the run has {resumed} epochs done, but fit begins at epoch {epoch}. Pass "
                f"initial_epoch={resumed}."
            ).at(self._manager.directory)

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        metrics: dict[str, float] = {}
        for name, value in (logs or {}).items():
            with suppress(InvalidTypeError):  # A metric may have a value for each class.
                metrics |= scalars_of({name: value})
        is_last = epoch + 1 == self.params.get("epochs") or bool(self.model.stop_training)
        self._manager.save(epoch + 1, self._state(), metrics, force=is_last)

    def on_train_end(self, logs: object = None) -> None:
        self._skip_to(None)
        self._manager.close()


def _advance_shuffling(epochs: int) -> None:
    """Count the epochs that are done in the seed with which the calling `fit` shuffles its data.

    Keras counts from 0 in each `fit`, and does not show callbacks its data. If this finds nothing,
    the batches only come in another order.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_locals:
            adapter = vars(frame.f_locals["epoch_iterator"].data_adapter)
            adapter["_epoch"] = adapter.get("_epoch", 0) + epochs
            return
