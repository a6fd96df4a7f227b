"""Prove a migration by running both models: `compare`, `port`, `trace` and a restore's `check`."""

__all__: list[str] = []
