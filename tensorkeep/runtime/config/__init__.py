"""The settings of sessions, clusters and the process."""

__all__: list[str] = []
