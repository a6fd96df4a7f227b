"""Fill a template's keys from a source, and report the keys that stay open."""

__all__: list[str] = []
