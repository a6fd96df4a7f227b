"""Carry the plans and results of a save or a restore between processes."""

__all__: list[str] = []
