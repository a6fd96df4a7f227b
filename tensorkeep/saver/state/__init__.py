"""Live trees of any framework: walk them, plan how a checkpoint fits, and assign it."""

__all__: list[str] = []
