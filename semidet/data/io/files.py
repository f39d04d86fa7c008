"""File discovery, and classification of files by name."""

import filecmp
import os
import re
from collections.abc import Sequence

from semidet.data.cache import get_cache_directory
from semidet.data.io.limits import MAX_DIRECTORY_DEPTH, MAX_FILES
from semidet.errors import UserError

PathLike = str | os.PathLike[str]
ImageDirectories = PathLike | Sequence[PathLike] | None

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".gif", ".jp2", ".avif"),
)
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv"),
    *(".mts", ".m2ts", ".ts", ".3gp", ".3g2", ".asf", ".f4v", ".m2v", ".mxf", ".ogv", ".vob", ".dav"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"),
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    ".heic",
    ".heif",
    ".jxl",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".dcm",
    ".exr",
)
# A directory that has all files of one of these sets was written by `train` or `check`.
_OUTPUT_SIGNATURES = (
    ("config.yaml", "checkpoint.pt"),
    ("config.yaml", "metrics.jsonl"),
    ("config.yaml", "model.safetensors"),
    ("evidence/data.json",),
    ("samples.png", "left-out.txt"),
)


def is_image_path(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_video_path(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def is_unsupported_image(path: str) -> bool:
    return path.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES)


def is_inside(path: str, directory: str) -> bool:
    """Return whether the normalized absolute `path` is `directory` or lies under it."""
    return (path + os.sep).startswith(directory.rstrip(os.sep) + os.sep)


def have_same_content(first_path: str, second_path: str) -> bool:
    try:
        return first_path == second_path or filecmp.cmp(first_path, second_path, shallow=False)
    except OSError:
        return False


def is_output_directory(path: str) -> bool:
    """Return whether `path` is the cache or an output of `train` or `check`, which listings skip."""
    return path == str(get_cache_directory()) or any(
        all(os.path.isfile(os.path.join(path, name)) for name in names) for names in _OUTPUT_SIGNATURES
    )


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden or is operating system metadata, which may have an image suffix."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def get_absolute_path(path: PathLike) -> str:
    """Expand `~` but do not resolve symlinks: a link's related files are beside it, not its target."""
    return os.path.abspath(os.path.expanduser(path))


def get_stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def normalize_path(text: str) -> str:
    """Strip whitespace and quotes (added by Windows Explorer), and convert backslashes to slashes."""
    return text.strip().strip('"').replace("\\", "/")


def get_natural_sort_key(path: str) -> str:
    """Return a key that sorts digit runs numerically: frame 2 before frame 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path) + path


def list_files(directory: str, skip_unreadable: bool = False) -> list[str]:
    """List the files under `directory` in natural order, except system files and semidet's outputs.

    Symlinks are followed, and each real directory is visited once.

    Raises:
        UserError: If a limit is exceeded, or a directory is unreadable and `skip_unreadable` is False.
    """
    paths: list[str] = []
    visited = set()
    pending = [(directory, 0)]
    while pending:
        current_directory, depth = pending.pop()
        if depth > MAX_DIRECTORY_DEPTH:
            raise UserError(
                f"{directory} is nested over {MAX_DIRECTORY_DEPTH} directories deep. Pass a subdirectory."
            )
        if (real_path := os.path.realpath(current_directory)) in visited or (
            depth and is_output_directory(current_directory)
        ):
            continue
        visited.add(real_path)
        try:
            with os.scandir(current_directory) as iterator:
                entries = sorted(iterator, key=lambda entry: get_natural_sort_key(entry.name))
        except OSError as error:
            if skip_unreadable:
                continue
            raise UserError(
                f"{current_directory} can't be listed ({error.strerror}). Check its permissions."
            ) from error
        entries = [entry for entry in entries if not is_system_file(entry.name)]
        # A broken link is kept, to be reported as unreadable; a pipe or a device would block its reader.
        paths += [
            entry.path
            for entry in entries
            if entry.is_file() or (entry.is_symlink() and not os.path.exists(entry.path))
        ]
        pending += [(entry.path, depth + 1) for entry in reversed(entries) if entry.is_dir()]
        if len(paths) > MAX_FILES:
            raise UserError(f"{directory} contains over {MAX_FILES:,} files. Pass a subdirectory.")
    return paths
