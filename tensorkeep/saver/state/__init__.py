"""Models and arrays of any framework, saved and restored in place."""

__all__: list[str] = []
