"""Rules that rename and transform tensors, their file, and the expressions that they use."""

# Pickles of the first release name this module as that of their rules.
from tensorkeep.graph_mapping.rules.operations import *  # noqa: F403

__all__: list[str] = []
