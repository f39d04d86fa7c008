"""Resolves image and video sources: any mix of directories, globs, list files and Datasets."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from semidet.data.io import files
from semidet.data.io.datasets import build_dataset_records, is_image_item
from semidet.data.io.documents import read_lines
from semidet.data.io.multi_page import count_extra_pages
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.utils.text import escape_controls, format_count, format_list, quote_text

logger = logging.getLogger("semidet")

Sources = dict[str, list[str] | Records]  # the files or Dataset items of each source, by source name


def find_sources(unlabeled: Any, argument: str = "`unlabeled`") -> Sources:
    """List the files of each source without decoding them, so that a wrong path fails immediately.

    Args:
        unlabeled: A path, a glob, an image or a Dataset, or any nesting of those.
        argument: How error messages refer to `unlabeled`.
    """
    sources: Sources = {}
    in_memory_images = []
    for source in flatten_sources(unlabeled):
        if isinstance(source, str | os.PathLike):
            sources[os.fspath(source)] = list_source_files(os.fspath(source), argument)
        elif is_image_item(source):
            in_memory_images.append(source)
        else:
            name = f"unlabeled-{len(sources) + 1}"
            sources[name] = build_dataset_records(source, name)
    return sources | (
        {"unlabeled": build_dataset_records(in_memory_images, "unlabeled")} if in_memory_images else {}
    )


def flatten_sources(source: Any) -> Iterator[Any]:
    """Yield the leaves of nested lists, tuples, sets, iterators and arrays of paths, except None."""
    if isinstance(source, np.ndarray) and source.dtype.kind in "UO":
        source = source.tolist()
    if isinstance(source, set | frozenset):
        source = sorted(source, key=str)
    if isinstance(source, list | tuple | Iterator) and not is_image_item(source):
        for item in source:
            yield from flatten_sources(item)
    elif source is not None:
        yield source


def find_files(source: str, argument: str) -> list[str]:
    """Return the images and videos of `source`, and log what is skipped."""
    paths = list_source_files(source, argument)
    if other_paths := [path for path in paths if not is_media_file(path)]:
        names = escape_controls(format_list(other_paths))
        logger.info(
            "Skipped %s without an image or video suffix: %s.", format_count(len(other_paths), "file"), names
        )
    if multi_page_paths := count_extra_pages(paths):
        logger.warning("Only the first page is read of: %s.", escape_controls(format_list(multi_page_paths)))
    return list(filter(is_media_file, paths))


def list_source_files(source: str, argument: str) -> list[str]:
    """Return every file of a directory, glob or list, including those that are not images or videos."""
    path = files.get_absolute_path(source)
    if source.strip() and os.path.exists(path):
        locations = (
            _read_path_list(path) if path.lower().endswith(".txt") and os.path.isfile(path) else [path]
        )
    elif not source.strip() or not (locations := _expand_glob(path)):
        problem = "matches no file" if glob.has_magic(source) else "does not exist"
        raise UserError(f"{argument} is {quote_text(source)}, which {problem}. Check the path.")
    file_paths = list(_expand_directories(locations))
    if not any(map(is_media_file, file_paths)):
        raise UserError(
            f"{argument} is {quote_text(source)}, which contains no images or videos. "
            "Pass a directory of images, a glob, a video, or a .txt file that lists them."
        )
    return file_paths


def _expand_glob(pattern: str) -> list[str]:
    # An existing directory is taken literally, even if its name contains glob characters.
    root = pattern
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    names = glob.glob(os.path.relpath(pattern, root), root_dir=root, recursive=True)

    @cache
    def is_ignored(name: str) -> bool:
        if not name:
            return False
        parent, base_name = os.path.split(name)
        return (
            files.is_system_file(base_name)
            or is_ignored(parent)
            or files.is_output_directory(os.path.join(root, name))
        )

    included_names = (name for name in names if not is_ignored(name))
    return [
        os.path.join(root, name).rstrip(os.sep)
        for name in sorted(included_names, key=files.get_natural_sort_key)
    ]


def _read_path_list(list_path: str) -> list[str]:
    """Read a list file. Its paths are relative to it or, as `find` writes them, to the working directory."""
    listed_paths = []
    missing_lines = []
    for line_number, line in read_lines(list_path):
        name = os.path.expanduser(files.normalize_path(line))
        candidates = (os.path.join(os.path.dirname(list_path), name), name)
        paths = [files.get_absolute_path(candidate) for candidate in candidates if os.path.exists(candidate)]
        if len(paths) > 1 and not os.path.samefile(*paths) and not files.have_same_content(*paths):
            raise UserError(
                f"{list_path}, line {line_number} could be {paths[0]} or {paths[1]}. Write an absolute path."
            )
        if paths:
            listed_paths.append(paths[0])
        else:
            missing_lines.append(f"{line[:200]} (line {line_number})")
    if missing_lines:
        raise UserError(
            f"{list_path} lists {format_count(len(missing_lines), 'path')} that can't be found: "
            f"{format_list(missing_lines)}. "
            "Write one path per line, relative to the list."
        )
    return listed_paths


def _expand_directories(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        yield from files.list_files(path) if os.path.isdir(path) else [path]


def is_media_file(path: str) -> bool:
    return files.is_image_path(path) or files.is_video_path(path) or files.is_unsupported_image(path)
