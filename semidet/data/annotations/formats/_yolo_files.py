"""Classifies the text files of a YOLO export, and resolves the paths that they state."""

import os
import re
from collections.abc import Sequence

from semidet.data.io.documents import read_lines
from semidet.data.io.files import (
    get_stem,
    have_same_content,
    is_image_path,
    is_inside,
    normalize_path,
)
from semidet.errors import UserError

ROW_PATTERN = re.compile(r"\S+(\s+[-+]?[\d.,]+(e[-+]?\d+)?){4}")


def is_text_file(path: str) -> bool:
    return path.lower().endswith(".txt")


def has_label_rows(path: str) -> bool:
    return is_text_file(path) and bool(ROW_PATTERN.match(read_first_line(path)))


def is_image_list(path: str) -> bool:
    return (
        is_text_file(path)
        and "ImageSets" not in path
        and is_image_path(normalize_path(read_first_line(path)))
    )


def read_first_line(path: str) -> str:
    """Return the first non-blank line, or "" for a file that cannot be decoded, such as a Latin-1 README."""
    try:
        return next((line for _, line in read_lines(path)), "")
    except UserError:
        return ""


def resolve_paths(
    names: Sequence[str], base_directories: list[str], source_directory: str
) -> list[str | None]:
    """Return the existing path that each name means, or None.

    A copied export still names the original's paths. So if all names lead out of `source_directory`, and each
    also has its own match inside it, those matches take precedence.
    """
    first_matches: list[str | None] = []
    inside_matches: list[str | None] = []
    for name in names:
        candidates = _list_candidate_paths(normalize_path(name), base_directories)
        first_matches.append(next(filter(os.path.exists, candidates), None))
        inside = (path for path in candidates if is_inside(path, source_directory) and os.path.exists(path))
        inside_matches.append(next(inside, None))
    pairs = {pair for pair in zip(first_matches, inside_matches, strict=True) if pair[0]}
    replacements = {inside for first, inside in pairs if inside and inside != first}
    return inside_matches if len(replacements) == len(pairs) else first_matches


def _list_candidate_paths(name: str, base_directories: list[str]) -> list[str]:
    """Return the possible meanings of `name`, which may have a foreign prefix or Roboflow's spurious `..`."""
    components = name.split("/")
    suffixes = ["/".join(components[start:]) for start in range(1, len(components)) if components[start]]
    candidates = [(base_directories[0], name.removeprefix("../"))] if name.startswith("../") else []
    candidates += [(base, name) for base in base_directories] + [
        (base, suffix) for suffix in suffixes for base in base_directories[:-1] or base_directories
    ]
    return [os.path.normpath(os.path.join(base, suffix)) for base, suffix in candidates]


def get_label_directory(directory: str) -> str:
    """Return `directory` with its last `images` component replaced by `labels`."""
    prefix, separator, suffix = (directory + os.sep).rpartition(f"{os.sep}images{os.sep}")
    return os.path.join(prefix, "labels", suffix).rstrip(os.sep) if separator else directory


def find_label_file(image: str) -> str | None:
    """Return the path of the label file of `image`, or None if it has none."""
    directory = os.path.dirname(image)
    name = get_stem(image) + ".txt"
    label_directories = (get_label_directory(directory), directory, os.path.join(directory, "labels"))
    paths = [
        path
        for label_directory in label_directories
        if os.path.isfile(path := os.path.join(label_directory, name))
    ]
    if conflicting_paths := [path for path in paths[1:] if not have_same_content(paths[0], path)]:
        raise UserError(
            f"{image} has two label files, {paths[0]} and {conflicting_paths[0]}. Remove one of them."
        )
    return paths[0] if paths else None
