"""Approximate nearest-neighbor search over thumbnails, invariant to flips and 90-degree rotations."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

_DESCRIPTOR_SIDE = 16
_BATCH_SIZE = 1024
_NEIGHBOR_COUNT = 8  # per query
_MAX_BRUTE_FORCE_PAIRS = 10_000_000  # comparing this many pairs takes under a second
_MIN_LEAF_SIZE = 256
_MAX_LEAF_SIZE = 4096
# A query this close to a splitting plane descends into both children. Bounding the fraction of such queries
# keeps the cost near n ** 1.2, even when all images are similar.
_SPILL_MARGIN = 0.03
_MAX_SPILL_FRACTION = 0.15
_DCT_BASIS = np.cos(
    np.pi * np.arange(8)[:, None] * (np.arange(_DESCRIPTOR_SIDE) + 0.5) / _DESCRIPTOR_SIDE
).astype(np.float32)
_DCT_BASIS /= np.linalg.norm(_DCT_BASIS, axis=1, keepdims=True)


class Thumbnails(Protocol):
    """A sequence whose indexing returns (k, 32, 32) grayscale thumbnails."""

    def __len__(self) -> int: ...
    def __getitem__(self, indices: Any, /) -> NDArray[np.uint8]: ...


class NeighborPairs(NamedTuple):
    """Pairs sorted by query, then by distance. Unrelated images have a distance of about 1.4."""

    queries: NDArray[np.int64]
    references: NDArray[np.int64]
    orientations: NDArray[np.int8]  # the dihedral transform to apply to the reference
    distances: NDArray[np.float32]

    def select(self, mask: NDArray[Any] | slice) -> NeighborPairs:
        return NeighborPairs(*(column[mask] for column in self))  # type: ignore[arg-type]


def apply_dihedral_transform(images: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Reorient (..., H, W) `images`. Bits 0, 1 and 2 of `orientation` are hflip, vflip and transpose."""
    flipped = images[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return flipped.swapaxes(-1, -2) if orientation & 4 else flipped


def find_nearest_neighbors(queries: Thumbnails, references: Thumbnails, max_distance: float) -> NeighborPairs:
    """Return each query's `_NEIGHBOR_COUNT` nearest references that are closer than `max_distance`."""
    distances = np.full((len(queries), _NEIGHBOR_COUNT), max_distance**2, np.float32)
    neighbor_codes = np.zeros((len(queries), _NEIGHBOR_COUNT), np.int64)  # 8 * reference + orientation
    for query_indices, leaf in _iterate_leaves(queries, references):
        descriptors = _compute_descriptors(references[leaf])
        oriented = np.concatenate(
            [
                apply_dihedral_transform(descriptors, orientation).reshape(len(leaf), -1)
                for orientation in range(8)
            ]
        )
        norms = np.square(oriented).sum(1)
        for rows in np.array_split(query_indices, 1 + len(query_indices) * len(leaf) // 2**18):
            query_descriptors = _compute_descriptors(queries[rows]).reshape(len(rows), _DESCRIPTOR_SIDE**2)
            squared_distances = (norms - 2 * query_descriptors @ oriented.T).reshape(len(rows), 8, len(leaf))
            min_distances = squared_distances.min(1)
            best_columns = np.argpartition(min_distances, min(_NEIGHBOR_COUNT, len(leaf)) - 1, 1)[
                :, :_NEIGHBOR_COUNT
            ]
            orientations = np.take_along_axis(squared_distances, best_columns[:, None], 2).argmin(1)
            min_distances = np.take_along_axis(min_distances, best_columns, 1) + np.square(
                query_descriptors
            ).sum(1, keepdims=True)
            merged = np.hstack([distances[rows], min_distances])
            order = np.argsort(merged, 1, kind="stable")[:, :_NEIGHBOR_COUNT]
            distances[rows] = np.take_along_axis(merged, order, 1)
            neighbor_codes[rows] = np.take_along_axis(
                np.hstack([neighbor_codes[rows], 8 * leaf[best_columns] + orientations]), order, 1
            )
    is_near = distances < np.float32(max_distance**2)
    codes = neighbor_codes[is_near]
    return NeighborPairs(
        is_near.nonzero()[0], codes // 8, (codes % 8).astype(np.int8), distances[is_near].clip(0) ** 0.5
    )


def _compute_descriptors(thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return (k, 16, 16) descriptors of about unit norm, nearly invariant to brightness and contrast."""
    values = thumbnails.astype(np.float32)
    rows = values[:, 0::2] + values[:, 1::2]
    cells = (rows[..., 0::2] + rows[..., 1::2]) / 4
    mean = cells.mean((1, 2), keepdims=True)
    # The variance floor suppresses the noise of flat images, and a small multiple of the mean separates them.
    return ((cells - mean) / np.sqrt(cells.var((1, 2), keepdims=True) + 16) + mean / 1024) / _DESCRIPTOR_SIDE


def _compute_invariant_features(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Return (n, 63) low-frequency DCT magnitudes, which are invariant to the dihedral transforms."""
    features = np.empty((len(thumbnails), 63), np.float32)
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        magnitudes = np.abs(
            _DCT_BASIS @ _compute_descriptors(thumbnails[start : start + _BATCH_SIZE]) @ _DCT_BASIS.T
        )
        transposed = magnitudes.swapaxes(1, 2)
        ordered = np.where(
            np.tri(8, dtype=bool), np.maximum(magnitudes, transposed), np.minimum(magnitudes, transposed)
        )
        features[start : start + _BATCH_SIZE] = ordered.reshape(-1, 64)[:, 1:]
    return features


def _iterate_leaves(
    queries: Thumbnails, references: Thumbnails
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
    """Yield the (query indices, reference indices) of each leaf of a spill tree with PCA median splits."""
    if not len(queries) or not len(references):
        return
    leaf_size = np.clip(_MAX_BRUTE_FORCE_PAIRS // len(queries), _MIN_LEAF_SIZE, _MAX_LEAF_SIZE)
    if len(references) <= leaf_size:
        yield np.arange(len(queries)), np.arange(len(references))
        return
    reference_features = _compute_invariant_features(references)
    query_features = reference_features if queries is references else _compute_invariant_features(queries)
    stack = [(np.arange(len(queries)), np.arange(len(references)))]
    while stack:
        query_indices, reference_indices = stack.pop()
        if len(query_indices) and len(reference_indices) <= leaf_size:
            yield query_indices, reference_indices
        elif len(query_indices):
            direction = np.linalg.eigh(
                np.cov(reference_features[reference_indices[:: 1 + len(reference_indices) // 2048]].T)
            )[1][:, -1]
            direction = direction.astype(np.float32)
            projections = reference_features[reference_indices] @ direction
            order = np.argsort(projections, kind="stable")
            half = len(reference_indices) // 2
            offsets = (
                query_features[query_indices] @ direction - projections[order[half - 1 : half + 1]].mean()
            )
            margin = min(_SPILL_MARGIN, np.quantile(np.abs(offsets), _MAX_SPILL_FRACTION))
            stack.append((query_indices[offsets < margin], reference_indices[order[:half]]))
            stack.append((query_indices[offsets >= -margin], reference_indices[order[half:]]))
