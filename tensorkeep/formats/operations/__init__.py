"""The operations of an exported graph, and what they show about its constants."""

__all__: list[str] = []
