"""The commands that configure sessions and start tasks."""

from collections.abc import Callable

COMMANDS: dict[str, Callable[..., None]] = {}
