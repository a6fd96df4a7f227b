"""The one way to write a checkpoint and the one way to restore from it."""

__all__: list[str] = []
