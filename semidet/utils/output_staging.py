"""The one path by which a command's output reaches the disk: validate, lock, stage, commit.

A run locks its directory and writes each file atomically. The other commands write into a hidden staging
directory and rename the result into place, so a killed command leaves nothing that a reader would accept.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from semidet.errors import UserError
from semidet.utils.file_io import PARTIAL_SUFFIX, expand_user_path, replace_file
from semidet.utils.signals import DeferredSignals

LOCK_FILE = ".lock"


@dataclass(frozen=True)
class StagedOutput:
    """An output that is written to `staging_path`, and appears at `path` only after `commit`."""

    path: Path
    staging_path: Path

    def commit(self) -> None:
        with DeferredSignals():
            if self.staging_path.is_dir():
                _move_entries(self.staging_path, self.path)
            elif self.staging_path.exists():
                if os.path.lexists(self.path):  # only another program can bypass the lock
                    raise UserError(f"{self.path} was created meanwhile, and is kept. Name another path.")
                replace_file(self.staging_path, self.path)


@contextmanager
def stage_output(
    output_path: str | os.PathLike[str],
    option_name: str,
    *,
    is_file: bool = False,
    replaceable_names: Collection[str] = (),
    timeout: float = 0,
) -> Iterator[StagedOutput]:
    """Lock a new file, or a new or empty directory. Whatever is not committed is deleted on exit.

    Args:
        output_path: The final path.
        option_name: What error messages call it.
        is_file: Whether the output is one file. The caller creates `staging_path` in either case.
        replaceable_names: A directory that contains exactly these entries is accepted too.
        timeout: Seconds to wait for another command's lock.

    Raises:
        UserError: If `output_path` is occupied, locked or not writable.
    """
    path = Path(os.path.normpath(expand_user_path(output_path).absolute()))
    # A directory is staged inside itself: it may be a mount point, or a shell's working directory.
    # A file's lock is named by a digest, since its own name may already have the maximum length.
    prefix = f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}" if is_file else ""
    directory = path.parent if is_file else path
    staging_directory = directory / (prefix + PARTIAL_SUFFIX)
    validate = partial(_validate_unused, path, option_name, is_file, replaceable_names)
    with lock_output(path, option_name, validate, directory / (prefix + LOCK_FILE), timeout):
        staging_directory.mkdir()
        try:
            yield StagedOutput(path, staging_directory / "output")
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def lock_output(
    path: Path, option_name: str, validate: Callable[[], None], lock_path: Path, timeout: float = 0
) -> Iterator[None]:
    """Hold `lock_path`, and on exit remove the directories created for it if they are still empty.

    `validate` raises if the content of `path` is unacceptable. It runs before anything is created, and
    again under the lock.
    """
    if not os.path.lexists(lock_path):  # otherwise the lock gives the more useful error
        validate()
    existing = next(parent for parent in lock_path.parents if os.path.lexists(parent))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(
            f"{option_name} {path} can't be made: {existing} is not a writable directory. Name another."
        )
    new_directories = lock_path.parents[: lock_path.parents.index(existing)]
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)
    try:
        lock.acquire(timeout=timeout)
    except Timeout:
        # The system releases a killed process's flock. On a file system without flock the file is the lock,
        # and whether its owner is alive can't be determined from another node.
        raise UserError(
            f"{option_name} {path} is in use by another run or command. Wait for it to end, or name another "
            f"path. If it was killed on another machine, delete the lock file {lock_path}."
        ) from None
    try:
        validate()
        # The staging directory of a command that was killed.
        shutil.rmtree(
            lock_path.with_name(lock_path.name.removesuffix(LOCK_FILE) + PARTIAL_SUFFIX), ignore_errors=True
        )
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()


def _validate_unused(path: Path, option_name: str, is_file: bool, replaceable_names: Collection[str]) -> None:
    if not os.path.lexists(path):
        return
    if not is_file and path.is_dir():
        names = {entry.name for entry in path.iterdir()} - {LOCK_FILE, PARTIAL_SUFFIX}
        if not names or names == set(replaceable_names):
            return
    expected = "a new file" if is_file else "a new or empty directory"
    raise UserError(f"{option_name} {path} is in use, and nothing is ever overwritten. Name {expected}.")


def _move_entries(source: Path, destination: Path) -> None:
    """Files move before directories, so that labels never appear without their model-labelled marks."""
    for entry in sorted(source.iterdir(), key=lambda entry: (entry.is_dir(), entry.name)):
        target = destination / entry.name
        if target.is_dir():  # another output of this command, such as `draw` inside `out`
            _move_entries(entry, target)
        else:
            replace_file(entry, target)
