"""Work with other processes: calls to Dask workers, tasks and process groups."""

# Pickles of the first release look for these here.
from tensorkeep.runtime.config.cluster_config import ClusterConfig, JobConfig  # noqa: F401

__all__: list[str] = []
