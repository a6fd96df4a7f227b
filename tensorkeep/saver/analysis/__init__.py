"""Inspect, verify, compare and average checkpoints."""

__all__: list[str] = []
