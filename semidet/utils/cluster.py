"""Detection of a torchrun or SLURM launch from environment variables, without importing torch."""

from os import environ
from typing import NamedTuple


class Cluster(NamedTuple):
    rank: int
    world_size: int
    num_nodes: int


def find_cluster() -> Cluster | None:
    """Return this process's position in a multi-process launch, or None for a single process."""
    if "TORCHELASTIC_RUN_ID" in environ:
        variable_names = ("RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE")
    elif _is_slurm_task():
        variable_names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_NNODES")
    else:
        return None
    cluster = Cluster(*(int(environ.get(name, 1)) for name in variable_names))
    return cluster if cluster.world_size > 1 else None


def is_main_process() -> bool:
    """Return whether this is rank 0, the process that writes files and logs."""
    cluster = find_cluster()
    return cluster is None or cluster.rank == 0


def has_uneven_slurm_tasks() -> bool:
    """Whether srun gave the nodes different task counts, as in "3,1". Equal counts read "2(x2)"."""
    return "TORCHELASTIC_RUN_ID" not in environ and "," in environ.get("SLURM_STEP_TASKS_PER_NODE", "")


def _is_slurm_task() -> bool:
    # A batch script and an interactive shell have these variables too, but are single processes.
    is_script = environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ
    is_shell = environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return "SLURM_PROCID" in environ and not is_script and not is_shell
