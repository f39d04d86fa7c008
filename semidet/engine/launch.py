"""Run a function in this process, in spawned processes, or in those that torchrun or SLURM started."""

import logging
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment

from semidet.engine.distributed import DistributedContext
from semidet.errors import UserError
from semidet.utils.cluster import find_cluster, has_uneven_slurm_tasks
from semidet.utils.device import DeviceConfig
from semidet.utils.file_io import atomic_write
from semidet.utils.logger import STDERR_HANDLER
from semidet.utils.signals import DeferredSignals

log = logging.getLogger("semidet")
# Set on import, since a spawned process logs Fabric's banner before it calls any function of this package.
logging.getLogger("lightning_fabric").setLevel(logging.WARNING)
logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)


def resolve_world_size(devices: int | None, device_config: DeviceConfig) -> int:
    """Return the number of processes over all nodes. An external launcher's count takes precedence.

    Raises:
        UserError: If `devices` contradicts the launcher, or this machine cannot start that many processes.
    """
    cluster = find_cluster()
    world_size = cluster.world_size if cluster else devices or 1
    node_count = cluster.num_nodes if cluster else 1
    devices_per_node, remainder = divmod(world_size, node_count)
    is_uneven = remainder or (cluster and has_uneven_slurm_tasks())
    if is_uneven or devices not in (None, world_size, devices_per_node):
        raise UserError(
            f"The launcher started {world_size} processes on {node_count} node(s), and devices={devices}. "
            "Start one process for each device, as many on every node, and omit `devices`."
        )
    device_type = device_config.device.type
    max_devices = {"cuda": torch.cuda.device_count(), "cpu": max(4, os.cpu_count() or 1)}.get(device_type, 1)
    if devices_per_node > max_devices:
        raise UserError(
            f"devices={devices_per_node} is too many for device={device_type} on this machine. "
            f"Use at most {max_devices}."
        )
    if world_size > 1 and not cluster and (hasattr(sys, "ps1") or sys.flags.interactive):
        raise UserError(
            f"devices={world_size} cannot spawn processes from a notebook or an interactive interpreter. "
            "Use the command line or a script."
        )
    return world_size


def launch[Result](
    main_function: Callable[[DistributedContext], Result], device_config: DeviceConfig, world_size: int
) -> Result:
    """Call `main_function` on every rank.

    Args:
        main_function: Must be picklable if processes are spawned.
        world_size: The number of processes to use if no external launcher started this one.

    Returns:
        The main rank's result if processes were spawned, and otherwise this process's result.
    """
    # Fabric's mixed precision would also round the target boxes, so the trainer applies autocast itself.
    build_fabric = partial(Fabric, accelerator=device_config.device.type, precision="32-true")
    if cluster := find_cluster():
        devices_per_node = cluster.world_size // cluster.num_nodes
        if "SLURM_NTASKS" in os.environ:
            # Fabric requires this variable, which `srun -n` leaves unset or at the allocation's value.
            os.environ["SLURM_NTASKS_PER_NODE"] = str(devices_per_node)
        fabric = build_fabric(strategy="ddp", devices=devices_per_node, num_nodes=cluster.num_nodes)
        fabric.launch()
        return main_function(DistributedContext(fabric))
    if world_size == 1:
        return main_function(DistributedContext(build_fabric(devices=1, plugins=LightningEnvironment())))
    fabric = build_fabric(strategy="ddp_spawn", devices=world_size, plugins=LightningEnvironment())
    return _spawn_ranks(fabric, main_function)


def _spawn_ranks[Result](fabric: Fabric, main_function: Callable[[DistributedContext], Result]) -> Result:
    unrelated_children = set(multiprocessing.active_children())
    had_master_port = "MASTER_PORT" in os.environ
    log_level = log.getEffectiveLevel()
    formatter = STDERR_HANDLER.formatter

    # Results are returned in files: Fabric's queue blocks on large ones, and converts errors to tracebacks.
    with TemporaryDirectory() as temporary, DeferredSignals(partial(_forward_signal, unrelated_children)):
        directory = Path(temporary)
        try:
            fabric.launch(_run_child, main_function, directory, log_level, formatter)  # type: ignore[arg-type]
        finally:
            if not had_master_port:
                os.environ.pop("MASTER_PORT", None)
            results = [pickle.loads(path.read_bytes()) for path in sorted(directory.glob("*.result"))]
            if user_errors := [result for result in results if isinstance(result, UserError)]:
                raise user_errors[0] from None
        if isinstance(results[0], BaseException):
            raise results[0]
        return results[0]


def _forward_signal(unrelated_children: set[BaseProcess], signal_number: int) -> None:
    # On Windows the console sends Ctrl-C to every process, and `os.kill` would terminate them unsaved.
    if sys.platform != "win32":
        for child in set(multiprocessing.active_children()) - unrelated_children:
            if child.pid:
                os.kill(child.pid, signal_number)


def _run_child(
    fabric: Fabric,
    main_function: Callable[[DistributedContext], object],
    result_directory: Path,
    log_level: int,
    log_formatter: logging.Formatter | None,
) -> None:
    distributed = DistributedContext(fabric)
    log.setLevel(log_level if distributed.is_main_process else max(log_level, logging.WARNING))
    STDERR_HANDLER.setFormatter(log_formatter)
    try:
        result = main_function(distributed)
    except (UserError, KeyboardInterrupt, SystemExit) as error:
        result = error
    with atomic_write(result_directory / f"{distributed.rank}.result") as file:
        pickle.dump(result, file)
    if isinstance(result, UserError):
        sys.exit(2)  # A nonzero status terminates the other ranks, which may be waiting in a collective.
    torch.distributed.destroy_process_group()
