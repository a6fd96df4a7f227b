"""An adapter for each framework. A framework is found in `sys.modules`, and imported only on request."""

__all__: list[str] = []
