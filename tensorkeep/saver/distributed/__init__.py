"""Checkpoints that several processes write and read together."""

__all__: list[str] = []
