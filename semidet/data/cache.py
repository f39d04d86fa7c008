"""The on-disk cache of derived data, and its invalidation."""

import hashlib
import io
import logging
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from semidet.data.io.limits import MAX_CACHE_BYTES
from semidet.utils.file_io import expand_user_path

logger = logging.getLogger("semidet")
_SELECT_QUERY = "SELECT value FROM memo WHERE key = ?"


def get_cache_directory() -> Path:
    directory = os.environ.get("SEMIDET_CACHE") or platformdirs.user_cache_dir("semidet")
    return expand_user_path(directory).absolute()


def get_file_signature(path: str) -> str:
    """Return a string that changes with the file, even if a copying tool preserves its modification time."""
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class DiskCache:
    """A persistent SQLite key-value store. After an I/O error it acts as an empty cache."""

    def __init__(self, name: str) -> None:
        self._path = get_cache_directory() / f"{name}.sqlite"
        self._database: sqlite3.Connection | None = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._path.exists() and self._path.stat().st_size > MAX_CACHE_BYTES:
                self._path.unlink()
            self._database = sqlite3.connect(self._path, timeout=30)
            self._database.execute("CREATE TABLE IF NOT EXISTS memo (key BLOB PRIMARY KEY, value BLOB)")
        except (OSError, sqlite3.Error) as error:
            self._disable(error)

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def get(self, key: bytes) -> bytes | None:
        try:
            row = self._database and self._database.execute(_SELECT_QUERY, (key,)).fetchone()
        except sqlite3.Error as error:
            self._disable(error)
            return None
        return row[0] if row else None

    def update(self, values: Mapping[bytes, bytes]) -> None:
        try:
            if self._database and values:
                with self._database:
                    self._database.executemany("REPLACE INTO memo VALUES (?, ?)", values.items())
        except sqlite3.Error as error:
            self._disable(error)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _disable(self, error: Exception) -> None:
        _log_once(f"Continuing without {self._path} ({error}). Set SEMIDET_CACHE to another directory.")
        self.close()
        if type(error) is sqlite3.DatabaseError:  # corrupt, as opposed to locked or full
            with suppress(OSError):
                self._path.unlink()


@cache
def _log_once(message: str) -> None:
    logger.info("%s", message)


def load_or_compute(inputs: Iterable[NDArray], compute: Callable[[], NDArray[np.int64]]) -> NDArray[np.int64]:
    """Return the integer array that `compute` returned for equal `inputs`, or call it on a cache miss."""
    key = hashlib.sha256(_compute_source_digest())
    for array in inputs:
        key.update(f"{array.shape}{array.dtype}".encode() + array.tobytes())
    with closing(DiskCache("searches")) as disk_cache:
        if cached := disk_cache.get(key.digest()):
            return np.load(io.BytesIO(zlib.decompress(cached)))
        buffer = io.BytesIO()
        np.save(buffer, result := compute())
        disk_cache.update({key.digest(): zlib.compress(buffer.getvalue(), 1)})
        return result


@cache
def _compute_source_digest() -> bytes:
    """Hash this package's source code, so that a code change invalidates the cached results."""
    source_paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).digest()
