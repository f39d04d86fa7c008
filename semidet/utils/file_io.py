"""Path expansion, and atomic writes that survive a kill, a power failure or a full disk."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
RENAME_RETRY_DELAYS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30)  # seconds


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. `Path.expanduser` would raise RuntimeError on a typo such as `~runs/a`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def replace_file(source: Path, destination: Path) -> None:
    """Rename atomically, with retries: Windows refuses while another program has either file open."""
    for delay in RENAME_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay)
    source.replace(destination)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete and synced to disk."""
    partial_path = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace_file(partial_path, path)
    finally:
        partial_path.unlink(missing_ok=True)
