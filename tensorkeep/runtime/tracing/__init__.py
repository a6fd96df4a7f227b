"""Record a forward pass, operation by operation, in a form that no framework owns."""

__all__: list[str] = []
