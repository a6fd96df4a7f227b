"""The commands that list and prune a run's checkpoints."""

from collections.abc import Callable

COMMANDS: dict[str, Callable[..., None]] = {}
