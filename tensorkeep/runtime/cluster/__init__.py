"""Work with other processes: calls to Dask workers, tasks and process groups."""

from tensorkeep.runtime.config.cluster_config import ClusterConfig, JobConfig

__all__ = ["ClusterConfig", "JobConfig"]
