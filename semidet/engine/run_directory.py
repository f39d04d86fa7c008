"""The files of a run directory, its lock, and the `Run` object that callers receive."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from semidet.errors import DISK_FULL_ERRNOS, UserError
from semidet.utils.cluster import is_main_process
from semidet.utils.file_io import PARTIAL_SUFFIX, atomic_write, expand_user_path
from semidet.utils.output_staging import LOCK_FILE, lock_output

CHECKPOINT_FILE = "checkpoint.pt"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
PSEUDO_LABEL_DIRECTORY = "pool-labels"
# A command that is killed before its first checkpoint leaves only these files.
TEMPORARY_FILES = (LOCK_FILE, PARTIAL_SUFFIX, CHECKPOINT_FILE + PARTIAL_SUFFIX)


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, and refers to the run directory."""

    path: Path
    summary: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def lock_output_directory(out: str | os.PathLike[str], resume: bool = False) -> Iterator[Path]:
    """Create and lock the run directory `out`, and remove it on exit if nothing was written.

    Raises:
        UserError: If `out` is locked, or is not empty and cannot be resumed.
    """
    directory = expand_user_path(out).absolute()
    if not is_main_process() or (resume and is_finished(directory)):
        yield directory
        return
    with lock_output(
        directory, "`out`", partial(_validate_contents, directory, resume), directory / LOCK_FILE
    ):
        yield directory


@contextmanager
def translate_disk_full_error(directory: Path) -> Iterator[None]:
    """Convert a full disk or an exceeded quota inside the block into a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS:
            raise
        raise UserError(
            f"Writing in {directory} failed: {error.strerror}. The files saved earlier are intact. "
            "Free disk space, then run again with `resume=True`."
        ) from error


def is_finished(directory: Path) -> bool:
    return (directory / SUMMARY_FILE).is_file() and (directory / CONFIG_FILE).is_file()


def write_summary(directory: Path, summary: dict[str, Any]) -> Run:
    with atomic_write(directory / SUMMARY_FILE) as file:
        # A surrogate, from a file name that is not UTF-8, becomes its JSON escape sequence.
        file.write(
            json.dumps(summary, indent=2, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        )
    return Run(directory, summary)


def read_run(directory: Path) -> Run:
    try:
        return Run(directory, json.loads((directory / SUMMARY_FILE).read_bytes()))
    except ValueError as error:
        raise UserError(
            f"{directory / SUMMARY_FILE} is corrupt. Delete it, and run with `resume=True` to write it again."
        ) from error


def _validate_contents(directory: Path, resume: bool) -> None:
    if not directory.exists():
        return
    if not directory.is_dir():
        raise UserError(f"`out` {directory} is a file. Specify a new or empty directory.")
    if all(path.name in TEMPORARY_FILES for path in directory.iterdir()):
        return
    if not (directory / CHECKPOINT_FILE).is_file():
        detail = f", and no {CHECKPOINT_FILE} to resume from" if resume else ""
        raise UserError(f"`out` {directory} already holds files{detail}. Specify a new or empty directory.")
    if not resume:
        remedy = "Specify" if is_finished(directory) else "Pass `resume=True` to continue it, or specify"
        raise UserError(f"`out` {directory} already holds files of a run. {remedy} a new or empty directory.")
