"""Locates the image file of an annotation entry, even after the export has been moved."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from urllib.parse import unquote

from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.annotations.split_names import get_split_from_directory, get_split_from_file_name
from semidet.data.io.files import (
    get_stem,
    have_same_content,
    is_image_path,
    is_inside,
    is_system_file,
    list_files,
)

_IMAGE_DIRECTORY_NAMES = (
    "images",
    "jpegimages",
    "image",
    "imgs",
    "img",
    "frames",
    "pictures",
    "photos",
    "data",
)
LABEL_DIRECTORY_NAMES = ("labels", "annotations")

StemIndex = dict[str, list[str]]  # paths by stem


class ImageFinder:
    """Resolves an entry's file name against each likely root directory, then falls back to a search.

    Outside the source's directory, only directories named for images or for a split are searched, because
    a file of the same name elsewhere is probably a different image.

    Args:
        builder: The parsed annotations.
        image_root: The user's `images` directory, or None to search near the labels.
        recursive: Whether the recursive search is allowed.
    """

    def __init__(self, builder: AnnotationBuilder, image_root: str | None, recursive: bool = True) -> None:
        self._builder = builder
        self._image_root = image_root
        self._recursive = recursive
        self._directory_indexes: dict[str, StemIndex] = {}
        self._roots: dict[str, list[str]] = {}

    def find_inside(self, entry: ImageEntry) -> list[str]:
        """Return the best candidates that `entry` states exactly or that lie under the named directory."""
        roots = self._get_roots(os.path.dirname(entry.annotation_path))
        inside_roots = [
            root for root in roots if self._image_root or is_inside(root, self._builder.directory)
        ]
        return (
            self._find_stated_path(entry, inside_roots)
            or self._find_in_roots(entry, inside_roots)
            or self._search_index(entry, roots, inside=True)
        )

    def find_outside(self, entry: ImageEntry) -> list[str]:
        """Return the best candidates in the directories around the source."""
        roots = self._get_roots(os.path.dirname(entry.annotation_path))
        return self._find_in_roots(entry, roots) or self._search_index(entry, roots, inside=False)

    def _find_stated_path(self, entry: ImageEntry, inside_roots: list[str]) -> list[str]:
        name = entry.file_names[0]
        if self._image_root or not os.path.dirname(name):
            return []
        paths = self._select_best(
            self._list_matches(name, [os.path.dirname(entry.annotation_path)]), name, entry
        )
        source = self._builder.source
        if not paths or not os.path.isabs(name) or is_inside(paths[0], source):
            return paths
        # A copied export still holds absolute paths into the original.
        if os.path.isdir(source) and is_inside(entry.annotation_path, source):
            components = name.split("/")
            for start in range(1, len(components)):
                if matches := self._list_matches("/".join(components[start:]), inside_roots):
                    return self._select_best(matches, name, entry)
        return paths

    def _find_in_roots(self, entry: ImageEntry, roots: list[str]) -> list[str]:
        for name in _get_name_variants(entry):
            if matches := self._list_matches(name, self._filter_roots(name, roots)):
                return self._select_best(matches, name, entry)
        return []

    def _search_index(self, entry: ImageEntry, roots: list[str], inside: bool) -> list[str]:
        if not self._recursive:
            return []
        for name in _get_name_variants(entry):
            # If the stated directory exists and contains images, the prefix is valid and the file is missing.
            directory = os.path.dirname(name)
            stated_directories = (
                os.path.normpath(os.path.join(root, directory)) for root in self._filter_roots(name, roots)
            )
            if directory and any(map(self._get_directory_index, stated_directories)):
                continue
            # Splits often reuse file names, so a match in another split's directory is rejected.
            entry_split = self._builder.get_split(entry.annotation_path)
            candidates = _look_up_name(name, self._inside_index if inside else self._outside_index)
            if matches := [
                path
                for path in candidates
                if not entry_split or self._builder.get_split(path) in (entry_split, None)
            ]:
                return self._select_best(matches, name, entry)
        return []

    def _list_matches(self, name: str, roots: list[str]) -> list[str]:
        directories = dict.fromkeys(
            os.path.normpath(os.path.join(root, os.path.dirname(name))) for root in roots
        )
        return [
            path
            for directory in directories
            for path in _look_up_name(name, self._get_directory_index(directory))
        ]

    def _filter_roots(self, name: str, roots: list[str]) -> list[str]:
        """Return `roots`, or none for an absolute `name` that the user's image root overrides."""
        return [] if self._image_root and os.path.isabs(name) else roots

    def _get_roots(self, directory: str) -> list[str]:
        if directory not in self._roots:
            if self._image_root:
                relative_directory = (
                    directory[len(self._builder.directory) :]
                    if directory.startswith(self._builder.directory)
                    else ""
                )
                roots = [self._image_root + relative_directory, self._image_root]
            else:
                parent = os.path.dirname(directory)
                roots = [
                    directory,
                    *_list_parallel_directories(directory),
                    *_list_image_directories(directory),
                    *_list_image_directories(parent),
                    parent,
                ]
                roots += _list_image_directories(os.path.dirname(parent))[:1]
            self._roots[directory] = list(dict.fromkeys(roots))
        return self._roots[directory]

    def _get_directory_index(self, directory: str) -> StemIndex:
        if directory not in self._directory_indexes:
            self._directory_indexes[directory] = _build_stem_index(list_images(directory))
        return self._directory_indexes[directory]

    @cached_property
    def _inside_index(self) -> StemIndex:
        return _build_stem_index(
            list_files(self._image_root or self._builder.directory, skip_unreadable=True)
        )

    @cached_property
    def _outside_index(self) -> StemIndex:
        directory = self._builder.directory
        parent = os.path.dirname(directory)
        split_directories = [
            os.path.join(parent, name) for name in _list_names(parent) if get_split_from_directory(name)
        ]
        # If the source is itself a split directory, its siblings contain the other splits.
        split_directories = [] if get_split_from_directory(os.path.basename(directory)) else split_directories
        roots = [*_list_parallel_directories(directory), *_list_image_directories(parent), *split_directories]
        return _build_stem_index(
            dict.fromkeys(path for root in roots for path in list_files(root, skip_unreadable=True))
        )

    def _select_best(self, matches: list[str], name: str, entry: ImageEntry) -> list[str]:
        """Return the matches whose paths agree most with `name`. More than one result is an ambiguity."""
        if len(matches) < 2:
            return matches
        split = entry.split or get_split_from_file_name(os.path.basename(entry.annotation_path))
        annotation_directory_names = set(entry.annotation_path.split(os.sep)[:-1])

        def rank_match(path: str) -> tuple[int, bool, int, bool]:
            directory_names = path.split(os.sep)[:-1]
            component_pairs = zip(reversed(directory_names), name.split("/")[-2::-1], strict=False)
            common_suffix_length = len(list(takewhile(lambda pair: pair[0] == pair[1], component_pairs)))
            is_same_split = (
                split is not None and get_split_from_directory("/".join(directory_names[-2:])) == split
            )
            is_same_case = get_stem(path) == get_stem(name)
            return (
                common_suffix_length,
                is_same_split,
                len(annotation_directory_names.intersection(directory_names)),
                is_same_case,
            )

        best_rank = max(map(rank_match, matches))
        best_matches = [path for path in matches if rank_match(path) == best_rank]
        return (
            best_matches[:1]
            if all(have_same_content(best_matches[0], path) for path in best_matches)
            else best_matches
        )


def list_images(directory: str) -> list[str]:
    return [os.path.join(directory, name) for name in _list_names(directory) if is_image_path(name)]


def _get_name_variants(entry: ImageEntry) -> list[str]:
    # Label Studio writes names as URLs.
    return list(dict.fromkeys((*entry.file_names, *map(unquote, entry.file_names))))


def _normalize_name(name: str) -> str:
    """Normalize case, which Windows ignores, and accents, which macOS decomposes."""
    return unicodedata.normalize("NFC", name).lower()


def _build_stem_index(paths: Iterable[str]) -> StemIndex:
    index = defaultdict(list)
    for path in filter(is_image_path, paths):
        index[_normalize_name(get_stem(path))].append(path)
    return index


def _look_up_name(name: str, index: StemIndex) -> list[str]:
    if not is_image_path(name):
        return index.get(_normalize_name(get_stem(name))) or index.get(
            _normalize_name(os.path.basename(name)), []
        )
    suffix = os.path.splitext(name)[1].lower()
    return [path for path in index.get(_normalize_name(get_stem(name)), []) if path.lower().endswith(suffix)]


def _list_names(directory: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(directory) if not is_system_file(name))
    except OSError, ValueError:
        return []


def _list_image_directories(directory: str) -> list[str]:
    names = [name for name in _list_names(directory) if name.lower() in _IMAGE_DIRECTORY_NAMES]
    return [
        os.path.join(directory, name)
        for name in sorted(names, key=lambda name: _IMAGE_DIRECTORY_NAMES.index(name.lower()))
    ]


def _list_parallel_directories(directory: str) -> list[str]:
    """Return the image directories parallel to a label directory: `a/images/train` for `a/labels/train`."""
    components = directory.split(os.sep)
    for position in reversed(range(1, len(components))):
        if components[position].lower() in LABEL_DIRECTORY_NAMES:
            siblings = _list_image_directories(os.sep.join(components[:position]) or os.sep)
            return [os.path.join(sibling, *components[position + 1 :]) for sibling in siblings]
    return []
