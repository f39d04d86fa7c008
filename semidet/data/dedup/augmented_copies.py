"""Detection of an export's augmented copies, which may be too cropped or rotated for `find_duplicates`.

File names only select the pairs to compare. Merged datasets reuse names, so image registration decides.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.file_names import MAX_AUGMENTED_COPIES, parse_source_name
from semidet.data.dedup.fingerprints import FingerprintedImages
from semidet.data.dedup.registration import RegistrationImage, is_warped_copy
from semidet.utils.prefetch import prefetch_map
from semidet.utils.progress import log_progress

_CACHED_IMAGE_COUNT = 128


def find_augmented_copies(images: FingerprintedImages, references: FingerprintedImages) -> NDArray[np.int64]:
    """Return for each image the index of a reference with the same source image, or -1."""
    return _match_candidates(images, references, list(_list_candidates(images, references)))


def link_augmented(images: FingerprintedImages) -> NDArray[np.int64]:
    """Return (k, 2) index pairs that connect the augmented copies within `images`."""
    candidates = [
        (index, earlier_indices)
        for index, reference_indices in _list_candidates(images, images)
        if (
            earlier_indices := [
                reference_index for reference_index in reference_indices if reference_index < index
            ]
        )
    ]
    matches = _match_candidates(images, images, candidates)
    return np.column_stack([np.arange(len(images)), matches])[matches >= 0]


def _list_candidates(
    images: FingerprintedImages, references: FingerprintedImages
) -> Iterator[tuple[int, list[int]]]:
    """Yield each image's index with the indices of the references that have the same source name."""
    references_by_name = defaultdict(list)
    for index in range(len(references)):
        name, is_derived = parse_source_name(references.records.get_path(index))
        references_by_name[name].append((index, is_derived))
    source_names = (parse_source_name(images.records.get_path(index)) for index in range(len(images)))
    # Sorting by name keeps the references of one source image in the LRU cache.
    for (name, is_derived), index in sorted(
        (source_name, index) for index, source_name in enumerate(source_names)
    ):
        same_name_references = references_by_name.get(name, [])
        if len(same_name_references) <= MAX_AUGMENTED_COPIES and (
            reference_indices := [
                reference_index
                for reference_index, is_reference_derived in same_name_references
                if is_derived or is_reference_derived
            ]
        ):
            yield index, reference_indices


def _match_candidates(
    images: FingerprintedImages, references: FingerprintedImages, candidates: Sequence[tuple[int, list[int]]]
) -> NDArray[np.int64]:
    @lru_cache(_CACHED_IMAGE_COUNT)
    def load_features(source: FingerprintedImages, index: int) -> RegistrationImage:
        return RegistrationImage(source.records.get_source(index))

    def find_match(candidate: tuple[int, list[int]]) -> tuple[int, int]:
        index, reference_indices = candidate
        is_copy = partial(is_warped_copy, load_features(images, index))
        return index, next(
            (
                reference_index
                for reference_index in reference_indices
                if is_copy(load_features(references, reference_index))
            ),
            -1,
        )

    matches = np.full(len(images), -1)
    for index, match in log_progress(
        prefetch_map(find_match, candidates), "Comparing augmented images", len(candidates)
    ):
        matches[index] = match
    return matches
