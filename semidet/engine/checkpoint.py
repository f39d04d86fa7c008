"""Read and write `checkpoint.pt`: versioned tensors and plain values. Loading one executes no code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from semidet.errors import UserError, is_out_of_memory
from semidet.utils.file_io import atomic_write

FORMAT_VERSION = 2


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    """Write `content` atomically, with the current format version."""
    write_tensors(path, {"version": FORMAT_VERSION, **content})


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write `content` atomically with `torch.save`."""
    # Serialize to a buffer, since torch reports a full disk as a RuntimeError that omits the cause.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the checkpoint at `path`, with its tensors on the CPU.

    Raises:
        UserError: If the file is corrupt or has a newer format version.
    """
    with path.open("rb") as file:
        try:
            # torch writes CRC checksums but does not verify them.
            if zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
            is_newer = content["version"] > FORMAT_VERSION
        except Exception as error:  # A corrupt file can raise almost any exception type.
            if is_out_of_memory(error):
                raise
            raise make_corrupt_checkpoint_error(path, error) from error
    if is_newer:
        raise UserError(
            f"{path} has format version {content['version']}, and this semidet reads up to {FORMAT_VERSION}. "
            "Upgrade semidet."
        )
    return content


def make_corrupt_checkpoint_error(path: Path, error: Exception) -> UserError:
    return UserError(
        f"{path} is corrupt, or was not saved by this semidet ({type(error).__name__}). "
        "Copy it again from the run that made it, or train in a new directory."
    )
