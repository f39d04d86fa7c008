"""Starts `DataLoader` worker processes, and prepares samples for the transfer from them."""

import multiprocessing
import os
import shutil
import signal
import sys
from collections.abc import Generator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import cv2
import torch

MAX_WORKERS_PER_STREAM = 6
SHARED_MEMORY_DIRECTORY = "/dev/shm"
MIN_SHARED_MEMORY_BYTES = 2**31  # Docker's default of 64 MB cannot hold the prefetched batches.


def get_num_workers(device: torch.device) -> int:
    """Return the number of workers per stream: 0 on a CPU, where the model needs every core."""
    if device.type == "cpu":
        return 0
    return min(MAX_WORKERS_PER_STREAM, max(1, (os.process_cpu_count() or 1) // 2))


def can_start_workers() -> bool:
    """Return whether this process may have children, and has enough shared memory for their batches."""
    if multiprocessing.current_process().daemon:
        return False
    return (
        not os.path.isdir(SHARED_MEMORY_DIRECTORY)
        or shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free >= MIN_SHARED_MEMORY_BYTES
    )


@contextmanager
def hide_main_module() -> Generator[None]:
    """Keep processes spawned in this context from running the user's script, which may lack a main guard."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def initialize_worker(worker_id: int) -> None:
    cv2.setNumThreads(1)
    # A terminal or a job scheduler signals every process, but the main process must still finish its step
    # and save a checkpoint. A worker exits when the loader is closed or its parent is gone.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)


def collate_samples(batch: Any) -> Any:
    """Keep `batch` as a list, since its images differ in size, and convert all other tensors to arrays.

    Each tensor from a worker holds a file descriptor for as long as it lives, and the pseudo-label cache
    keeps the view matrices of many batches. Arrays are copied instead. `default_convert` is the inverse.
    """
    match batch:
        case torch.Tensor() if batch.dtype != torch.uint8:
            return batch.numpy()
        case dict():
            return {key: collate_samples(value) for key, value in batch.items()}
        case list():
            return [collate_samples(value) for value in batch]
        case tuple() if hasattr(batch, "_fields"):
            return type(batch)(*map(collate_samples, batch))
    return batch
