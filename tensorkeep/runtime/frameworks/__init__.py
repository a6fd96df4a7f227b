"""An adapter for each framework. A framework is found in `sys.modules`, and never imported."""

__all__: list[str] = []
