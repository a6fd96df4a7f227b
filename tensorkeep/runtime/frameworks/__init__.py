"""One small adapter for each framework. Each is found in `sys.modules`, and never imported."""
