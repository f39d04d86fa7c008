"""Grouping of labeled images that are too similar to be on different sides of a split."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from semidet.data.cache import load_or_compute
from semidet.data.dedup.augmented_copies import link_augmented
from semidet.data.dedup.box_layout import have_matching_boxes
from semidet.data.dedup.duplicates import verify_duplicate_pairs
from semidet.data.dedup.file_names import find_consecutive_pairs
from semidet.data.dedup.fingerprints import THUMBNAIL_SIZE, FingerprintedImages
from semidet.data.dedup.nearest_neighbors import (
    NeighborPairs,
    apply_dihedral_transform,
    find_nearest_neighbors,
)
from semidet.data.dedup.timestamps import VideoTimestamps

# Thumbnail correlations. The two lower thresholds allow for camera motion or a crop, and need more evidence:
# matching boxes or consecutive file names for the first, and both for the second.
_MIN_SCENE_CORRELATION = 0.9
_MIN_SHIFTED_CORRELATION = 0.8
_MIN_CONSECUTIVE_CORRELATION = 0.6
# The IoU at which an object counts as stationary.
_MIN_STATIONARY_IOU = 0.5
_MIN_CONSECUTIVE_IOU = 0.1
# A scene with a larger fraction of the images is a fixed camera, whose frames are grouped by their boxes.
_MAX_SCENE_FRACTION = 0.3
# A fully labeled video is cut into segments this many times as long as the gap that the leak audit clears on
# each side of a held-out segment.
_SEGMENT_LENGTH_FACTOR = 6
_MAX_NEIGHBOR_DISTANCE = 1.0
_MAX_SCENE_DISTANCE = 0.5

Links = NDArray[np.int64]  # (k, 2) image index pairs, or (k, 3) with the second image's orientation


def find_similarity_groups(
    images: FingerprintedImages, timestamps: Sequence[VideoTimestamps] = (), leak_seconds: float = 0
) -> NDArray[np.int64]:
    """Return (n,) group ids, shared by near-duplicates, augmented copies and consecutive frames.

    Args:
        images: The labeled images.
        timestamps: The times of `images` in each video.
        leak_seconds: The maximum time between two images that count as neighbors.
    """
    sequence_ids, scene_ids = load_or_compute(_get_cache_key(images), lambda: _group_by_content(images))
    sequence_links, scene_links = [_link_equal_ids(sequence_ids)], [_link_equal_ids(scene_ids)]
    for image_indices, times in timestamps:
        links = np.column_stack([image_indices[:-1], image_indices[1:]])
        is_gap = np.diff(times) > leak_seconds + 1e-6
        is_segment_boundary = np.diff(times // (_SEGMENT_LENGTH_FACTOR * max(leak_seconds, 1))) > 0
        sequence_links.append(links[~is_gap & ~is_segment_boundary])
        scene_links.append(links[~is_gap])
    sequence_ids, scene_ids = (
        _find_connected_components(len(images), sequence_links),
        _find_connected_components(len(images), scene_links),
    )
    is_fixed_camera = np.bincount(scene_ids)[scene_ids] > _MAX_SCENE_FRACTION * len(images)
    return np.unique(np.where(is_fixed_camera, sequence_ids, len(images) + scene_ids), return_inverse=True)[1]


def find_neighbor_links(images: FingerprintedImages) -> Links:
    """Return the (k, 2) pairs whose similarity puts them into one group in `find_similarity_groups`.

    Unlike groups, pairs are not transitive: a video that is split in time has such pairs only at the cut.
    """

    def compute_links() -> Links:
        sequence_links, scene_links = _link_similar(images, _find_similar(images))
        scene_ids = _find_connected_components(len(images), [sequence_links, scene_links])
        is_fixed_camera = np.bincount(scene_ids)[scene_ids] > _MAX_SCENE_FRACTION * len(images)
        return np.concatenate([sequence_links, scene_links[~is_fixed_camera[scene_links[:, 0]]]])

    return load_or_compute([*_get_cache_key(images), np.array(["links"])], compute_links)


def _get_cache_key(images: FingerprintedImages) -> list[NDArray]:
    records = images.records
    return [images.digests, records.packed_paths, records.box_counts, records.boxes, records.labels]


def _find_similar(images: FingerprintedImages) -> NeighborPairs:
    pairs = find_nearest_neighbors(images.thumbnails, images.thumbnails, _MAX_NEIGHBOR_DISTANCE)
    return pairs.select(pairs.queries != pairs.references)


def _group_by_content(images: FingerprintedImages) -> NDArray[np.int64]:
    """Return (2, n) ids: of the sequences that are never split, and of the scenes that contain them."""
    pairs = _find_similar(images)
    digest_ranks = np.unique(images.digests, axis=0, return_inverse=True)[1].ravel()
    # Each image is linked to one duplicate. Ordering by digest connects them all, in any file order.
    duplicates = verify_duplicate_pairs(
        pairs.select(digest_ranks[pairs.queries] > digest_ranks[pairs.references]), images, images
    )
    sequence_links, scene_links = _link_similar(images, pairs)
    links = [
        _link_equal_ids(digest_ranks),
        np.column_stack(duplicates[:2]),
        link_augmented(images),
        sequence_links,
    ]
    return np.stack(
        [
            _find_connected_components(len(images), links),
            _find_connected_components(len(images), [*links, scene_links]),
        ]
    )


def _link_similar(images: FingerprintedImages, pairs: NeighborPairs) -> tuple[Links, Links]:
    """Return the (k, 2) pairs whose objects are stationary, and the pairs that only share a scene."""
    sequence_links, scene_links = [], []
    similar_pairs = np.column_stack(pairs[:3])
    scene_pairs = similar_pairs[pairs.distances < _MAX_SCENE_DISTANCE]
    scene_links.append(
        scene_pairs[_compute_correlations(images, scene_pairs, max_shift=0) >= _MIN_SCENE_CORRELATION]
    )
    stationary_pairs = similar_pairs[have_matching_boxes(images.records, similar_pairs, _MIN_STATIONARY_IOU)]
    sequence_links.append(
        stationary_pairs[_compute_correlations(images, stationary_pairs) >= _MIN_SHIFTED_CORRELATION]
    )

    consecutive = {
        *find_consecutive_pairs(images.records),
        *find_consecutive_pairs(images.records, across_directories=True),
    }
    consecutive_pairs = np.array([(*pair, 0) for pair in sorted(consecutive)], int).reshape(-1, 3)
    consecutive_pairs = consecutive_pairs[have_matching_boxes(images.records, consecutive_pairs, min_iou=0)]
    # Histogram equalization keeps a bright moving object from dominating the correlation.
    correlations = np.maximum(
        _compute_correlations(images, consecutive_pairs),
        _compute_correlations(images, consecutive_pairs, equalize=True),
    )
    is_stationary = have_matching_boxes(images.records, consecutive_pairs, _MIN_CONSECUTIVE_IOU)
    sequence_links.append(consecutive_pairs[is_stationary & (correlations >= _MIN_CONSECUTIVE_CORRELATION)])
    scene_links.append(consecutive_pairs[correlations >= _MIN_SHIFTED_CORRELATION])
    return np.concatenate(sequence_links)[:, :2], np.concatenate(scene_links)[:, :2]


def _compute_correlations(
    images: FingerprintedImages, links: Links, max_shift: int = 4, equalize: bool = False
) -> NDArray[np.float64]:
    """Return each pair's maximum normalized cross-correlation within `max_shift` cells, or 0 if flat."""
    correlations = np.zeros(len(links))
    for link_index, (first, second, orientation) in enumerate(links):
        first_thumbnail = images.thumbnails[first]
        second_thumbnail = np.ascontiguousarray(
            apply_dihedral_transform(images.thumbnails[second], orientation)
        )
        if equalize:
            first_thumbnail, second_thumbnail = (
                np.asarray(cv2.equalizeHist(first_thumbnail), np.uint8),
                cv2.equalizeHist(second_thumbnail),
            )
        template = second_thumbnail[
            max_shift : THUMBNAIL_SIZE - max_shift, max_shift : THUMBNAIL_SIZE - max_shift
        ]
        if template.min() < template.max():
            correlations[link_index] = cv2.matchTemplate(
                first_thumbnail, template, cv2.TM_CCOEFF_NORMED
            ).max()
    return correlations


def _link_equal_ids(groups: NDArray[np.int64]) -> Links:
    """Return a link from each image to the first image with the same id in `groups`."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.column_stack([np.arange(len(groups)), first[inverse]])


def _find_connected_components(node_count: int, links: Sequence[Links]) -> NDArray[np.int64]:
    # SciPy is slow to import, and only splitting needs it.
    from scipy.sparse import coo_array, csgraph

    starts, ends = np.concatenate([link_array[:, :2] for link_array in links]).T
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
