"""Let Lightning's `Trainer` keep its checkpoints in the native format."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import FailedPreconditionError
from tensorkeep.formats.discovery.resolve import exactly_at
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping.rules.operations import Drop
from tensorkeep.runtime.frameworks.records import GlobalRandomState
from tensorkeep.runtime.frameworks.stored import is_placeholder
from tensorkeep.saver.analysis.inspect import inspect
from tensorkeep.saver.restore import restore
from tensorkeep.saver.save import save

#: The entry of a checkpoint that has what Lightning leaves out.
_OWN = "tensorkeep"
_SETTINGS = re.compile("(datamodule_)?(hyper_parameters|hparams_type)")


class LightningCheckpointIO:
    """A Lightning `CheckpointIO`: `Trainer(plugins=[tensorkeep.LightningCheckpointIO()])`.

    Each checkpoint is a native one, at the path that Lightning chooses. With `random_state` it also
    has the global random generators, and loading it sets them, so that dropout and shuffling go on
    as they would have.
    """

    def __init__(
        self,
        *,
        random_state: bool = True,
        compression: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._random_state, self._compression = random_state, compression
        self._options = storage_options
        packages = [
            sys.modules.get(f"{x}.plugins") for x in ("lightning.fabric", "lightning_fabric")
        ]
        if not any(packages):
            raise FailedPreconditionError(
                "This needs Lightning. Import lightning or pytorch_lightning first."
            )
        for package in filter(None, packages):
            package.CheckpointIO.register(LightningCheckpointIO)

    def save_checkpoint(
        self, checkpoint: Mapping[str, Any], path: PathLike, storage_options: StorageOptions = None
    ) -> None:
        own = {"versions": getattr(checkpoint.get("state_dict"), "_metadata", None)}
        if self._random_state:
            own |= {"seed": sys.modules["torch"].initial_seed(), "rng": GlobalRandomState()}
        save(
            path,
            {**checkpoint, _OWN: own},
            format="native",
            overwrite=True,
            compression=self._compression,
            storage_options=storage_options or self._options,
        )

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return a checkpoint, ours or Lightning's own, with its tensors on the CPU.

        No code from it runs, whatever `weights_only` says.
        """
        # A file of Lightning's own may have pickled objects among these, which no Trainer reads.
        values = inspect(path, storage_options=self._options).values
        unread = [k for k, x in values.items() if is_placeholder(x) and _SETTINGS.match(k)]
        rules = [Drop(f"re:^{re.escape(key)}$") for key in unread]
        restore(path, taker := _Taker(), rules=rules, storage_options=self._options)
        checkpoint, torch = taker.state, sys.modules["torch"]
        own = checkpoint.pop(_OWN, {})
        if own.get("versions"):
            checkpoint["state_dict"] = OrderedDict(checkpoint["state_dict"])
            vars(checkpoint["state_dict"])["_metadata"] = own["versions"]
        # Only rank 0 saves. Another rank that was seeded apart must not take over its numbers.
        is_other = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_other = is_other and torch.distributed.get_rank() > 0
        if (
            self._random_state
            and "rng" in own
            and not (is_other and own["seed"] != torch.initial_seed())
        ):
            restore(path, {_OWN: {"rng": GlobalRandomState()}}, storage_options=self._options)
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        storage, text = storage_for(path, self._options)
        if storage.is_link(text) or storage.kind(text) == "file":
            storage.remove(text)
        for found in exactly_at(storage, text):
            found.format.discard(storage, found.path)
            storage.remove_if_empty(found.path)

    def teardown(self) -> None:
        """Do nothing: each save is complete when it returns."""


class _Taker:
    """Takes whatever a checkpoint holds, each tensor as the framework's that saved it."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state
