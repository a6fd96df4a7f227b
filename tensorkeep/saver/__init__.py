"""Saving, loading, converting and restoring. The public names are those of `tensorkeep` itself."""

__all__: list[str] = []
