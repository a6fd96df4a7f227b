"""TensorFlow's two savers, by name and by object, and the bridge between them."""

__all__: list[str] = []
