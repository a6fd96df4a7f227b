"""Rules that rename and transform tensors, their file, and the expressions that they use."""

from tensorkeep.graph_mapping.rules.operations import *  # noqa: F403
