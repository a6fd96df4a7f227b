"""Find the checkpoint that a path means: a file, a folder, a state file or a training run."""

__all__: list[str] = []
