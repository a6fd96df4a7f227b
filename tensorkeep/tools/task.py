"""`tensorkeep task`: run one task of a cluster."""

import click

import tensorkeep as tk
from tensorkeep.text import printable


@click.command("task")
@click.argument("config", required=False)
@click.option("--job", help="Its job. By default, TF_CONFIG's.")
@click.option("--index", type=int, help="Its index in the job. By default, TF_CONFIG's.")
@click.option("--host", help="Where to listen. Needed for any address but loopback.")
@click.option(
    "--scheduler", metavar="ADDRESS", help="Join this Dask scheduler, not the first task's."
)
@click.option(
    "--memory-limit", type=float, metavar="MB", help="What a session's variables may take here."
)
def command(
    config: str | None,
    job: str | None,
    index: int | None,
    host: str | None,
    scheduler: str | None,
    memory_limit: float | None,
) -> None:
    """Run one task of a cluster, a Dask worker at its address, until it is interrupted.

    CONFIG is a file of a session's settings, with a cluster_def. Without it, TF_CONFIG is read.

    The task runs any code that it is sent. For TLS, use Dask's distributed.comm.tls settings.

    Example: tensorkeep task cluster.toml --job ps --index 0
    """
    from tensorkeep.runtime.cluster.tasks import serve_task

    if config is None:
        cluster: tk.ClusterConfig | None = tk.ClusterConfig.from_tf_config()
    else:
        cluster = tk.SessionConfig.from_file(config).cluster_def
    if cluster is None or not cluster.jobs:
        raise click.BadParameter("give a file that has a cluster_def, or set TF_CONFIG")
    own_job, own_index = cluster.task or (None, None)
    job, index = job or own_job, own_index if index is None else index
    if job is None or index is None:
        raise click.BadParameter("say which task this is, with --job and --index")
    serve_task(
        cluster,
        job,
        index,
        host=host,
        scheduler=scheduler,
        memory_limit=memory_limit,
        log=lambda text: print(printable(text), flush=True),
    )
