"""A training run: the manager, its policies, background saves and summaries."""

__all__: list[str] = []
