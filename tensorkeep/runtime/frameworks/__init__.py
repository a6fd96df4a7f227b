"""An adapter for each framework. An adapter looks in `sys.modules`, and imports nothing."""

__all__: list[str] = []
