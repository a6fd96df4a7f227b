"""The command line. It only parses and prints."""

__all__: list[str] = []
