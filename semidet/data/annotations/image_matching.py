"""Matches a source's annotation entries to image files, and finds the images that have no entry."""

import os
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.annotations.image_finder import LABEL_DIRECTORY_NAMES, ImageFinder, list_images
from semidet.data.annotations.split_names import Split, get_split_from_directory
from semidet.data.io.files import get_stem, have_same_content, is_image_path, is_inside
from semidet.errors import UserError
from semidet.utils.text import format_count, format_list, format_value

# A split may have this many label files without an image. More indicate a wrong image directory.
MAX_ORPHAN_COUNT = 3
MAX_ORPHAN_FRACTION = 0.1


def match_images(
    builder: AnnotationBuilder,
    splits: NDArray[np.str_],
    required: NDArray[np.bool_],
    roots: Sequence[str | None],
    training_paths: Collection[str],
) -> dict[int, str]:
    """Return the image path of each entry that has one, by entry index.

    Args:
        builder: The source's entries.
        splits: (n,) the split of each entry.
        required: (n,) the entries that will be used. The others may be missing or ambiguous.
        roots: The `images` directory, None for a search near the labels, or both.
        training_paths: The images that another source labels.

    Raises:
        UserError: If required images are missing, have two candidates, or are labeled twice.
    """
    root = next(filter(None, roots), None)
    candidates_by_root = {root: _find_candidates(builder, builder.entries, root)}
    if root and None in roots:
        required_indices = np.flatnonzero(required).tolist()
        under_root = candidates_by_root[root]
        # A recursive search near the labels is slow and also finds visualizations, so it is conditional.
        root_paths = {path for index in required_indices for path in under_root[index]}
        is_root_suspect = len(root_paths) < len(required_indices) or not root_paths.isdisjoint(training_paths)
        nearby = _find_candidates(
            builder, builder.entries, None, recursive=is_root_suspect or os.path.isdir(builder.source)
        )
        if _is_nearby_preferred(builder, required_indices, under_root, nearby):
            candidates_by_root.clear()
        else:
            for index in required_indices:
                _reject_conflict(builder.entries[index], under_root[index], nearby[index])
        candidates_by_root[None] = nearby

    missing_by_root = {
        root: required & np.array([not paths for paths in candidates], bool)
        for root, candidates in candidates_by_root.items()
    }
    root = min(missing_by_root, key=lambda root: missing_by_root[root].sum())
    if not _are_tolerated_orphans(builder, splits, missing_by_root[root]):
        names = [_get_image_name(builder.entries[index]) for index in np.flatnonzero(missing_by_root[root])]
        searched = f"under {root}" if root else "near the labels"
        raise UserError(
            f"{builder.source}: {len(names):,} of {format_count(required.sum(), 'labeled image')} "
            f"can't be found {searched}: {format_list(names)}. "
            "Set `images` to the directory that contains them, or remove their labels."
        )

    image_paths = {}
    first_indices: dict[tuple[str, str, bool], int] = {}
    for index, paths in enumerate(candidates_by_root[root]):
        entry = builder.entries[index]
        if len(paths) == 1:
            image_paths[index] = paths[0]
            first_index = first_indices.setdefault((splits[index], paths[0], bool(entry.model_id)), index)
            if first_index != index and required[index]:
                raise UserError(
                    f"{paths[0]} is labeled twice, in {_describe_entry(builder.entries[first_index])} and "
                    f"{_describe_entry(entry)}. Name one label file, or remove one entry."
                )
        elif paths and required[index]:
            raise UserError(
                f"{entry.annotation_path} labels {_get_image_name(entry)}, which could be any of "
                f"{format_list(paths)}. "
                "Set `images` to the correct directory, or write the image's relative path in the labels."
            )
    return image_paths


def find_unlisted_images(
    builder: AnnotationBuilder, labeled_paths: Collection[str], default_split: Split
) -> dict[str, Split | None]:
    """Return the source's images that have no entry, each with its split if that is known.

    Args:
        builder: The source's entries.
        labeled_paths: The images of those entries.
        default_split: The role of a source that has only one split, whatever that split is called.
    """
    # One label file says nothing about the other images in its directory.
    has_siblings = builder.has_file_per_image and all(
        entry.annotation_path != builder.source for entry in builder.entries
    )
    directories = dict.fromkeys(map(os.path.dirname, labeled_paths)) if has_siblings else {}
    unlisted = {
        path: _get_split(builder, path) for directory in directories for path in list_images(directory)
    }
    for path in filter(is_image_path, builder.files):
        if _get_split(builder, path) == "test":
            unlisted[path] = "test"
    unlisted |= builder.unlisted_images
    for path in labeled_paths:
        unlisted.pop(path, None)
    entry_splits = {entry.split or "train" for entry in builder.entries}
    if len(entry_splits) > 1:
        return unlisted

    labeled_splits = {*entry_splits, *(_get_split(builder, path) for path in labeled_paths)}
    # Other label sets may share an image directory, unless it is the source's own or parallel to `labels/`.
    is_label_directory = os.path.basename(builder.directory).lower() in LABEL_DIRECTORY_NAMES
    export_root = os.path.dirname(builder.directory) if is_label_directory else builder.directory
    for path, split in unlisted.items():
        if split in labeled_splits if split else is_inside(path, export_root):
            unlisted[path] = default_split
        elif split != "test":
            unlisted[path] = None
    return unlisted


def find_unannotated_images(
    builder: AnnotationBuilder, labeled_paths: Collection[str], roots: Sequence[str | None]
) -> dict[str, Split | None]:
    """Return the images of `builder.unannotated_entries` that are usable as unlabeled or test images."""
    has_several_splits = (
        len({entry.split or "train" for entry in builder.entries + builder.unannotated_entries}) > 1
    )
    # The validation split's images must not be trained on, even without labels.
    entries = [
        entry for entry in builder.unannotated_entries if entry.split != "val" or not has_several_splits
    ]
    results = [
        {
            paths[0]: entry.split if has_several_splits else None
            for entry, paths in zip(entries, _find_candidates(builder, entries, root), strict=True)
            if len(paths) == 1 and paths[0] not in labeled_paths
        }
        for root in roots
    ]
    return max(results, key=len)


def _get_split(builder: AnnotationBuilder, image_path: str) -> Split | None:
    if split := builder.splits_by_stem.get(get_stem(image_path)):
        return split
    if is_inside(image_path, builder.directory):
        return builder.get_split(image_path)
    return get_split_from_directory(os.path.relpath(os.path.dirname(image_path), builder.directory))


def _find_candidates(
    builder: AnnotationBuilder, entries: list[ImageEntry], root: str | None, recursive: bool = True
) -> list[list[str]]:
    finder = ImageFinder(builder, root, recursive)
    candidates = [finder.find_inside(entry) for entry in entries]
    # If the source holds most of its images, a file of the same name outside it replaces no missing one.
    if root or 2 * sum(map(bool, candidates)) > len(candidates):
        return candidates
    return [paths or finder.find_outside(entry) for paths, entry in zip(candidates, entries, strict=True)]


def _is_nearby_preferred(
    builder: AnnotationBuilder, indices: list[int], under_root: list[list[str]], nearby: list[list[str]]
) -> bool:
    """Return whether the images near the labels clearly fit better than those under `images`."""

    def count_exact_matches(candidates: list[list[str]]) -> int:
        suffixes = {
            index: os.sep + os.path.normpath(builder.entries[index].file_names[0]) for index in indices
        }
        return sum(any(path.endswith(suffixes[index]) for path in candidates[index]) for index in indices)

    inside_count = sum(any(is_inside(path, builder.source) for path in nearby[index]) for index in indices)
    if 2 * inside_count > len(indices):
        return True
    return all(nearby[index] for index in indices) and (
        not all(under_root[index] for index in indices)
        or count_exact_matches(nearby) > count_exact_matches(under_root)
    )


def _reject_conflict(entry: ImageEntry, root_paths: list[str], nearby_paths: list[str]) -> None:
    """Raise if `images` and the search near the labels give different images for `entry`."""
    if not root_paths or not nearby_paths:
        return
    if not any(have_same_content(first, second) for first in root_paths for second in nearby_paths):
        raise UserError(
            f"{entry.annotation_path} labels {_get_image_name(entry)}, which could be {root_paths[0]} "
            f"(under `images`) or {nearby_paths[0]} (near the labels). To use the second, omit `images` or "
            "pass a directory that contains these labels and their images. "
            "To use the first, move the second elsewhere."
        )


def _are_tolerated_orphans(
    builder: AnnotationBuilder, splits: NDArray[np.str_], missing: NDArray[np.bool_]
) -> bool:
    """Return whether the `missing` entries are only a few per-image label files of each split."""
    entry_counts = Counter(entry.annotation_path for entry in builder.entries)
    if any(entry_counts[builder.entries[index].annotation_path] > 1 for index in np.flatnonzero(missing)):
        return False
    for split, missing_count in Counter(splits[missing].tolist()).items():
        split_size = int((splits == split).sum())
        max_count = max(MAX_ORPHAN_COUNT, MAX_ORPHAN_FRACTION * split_size)
        if missing_count > max_count or 2 * missing_count >= split_size:
            return False
    return True


def _get_image_name(entry: ImageEntry) -> str:
    name = entry.file_names[0]
    return name if is_image_path(name) else f"{os.path.splitext(name)[0]}.*"


def _describe_entry(entry: ImageEntry) -> str:
    return (
        entry.annotation_path
        if entry.id is None
        else f"{entry.annotation_path} (id {format_value(entry.id)}, {entry.file_names[0]})"
    )
