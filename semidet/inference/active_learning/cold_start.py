"""Rank images for labeling without a detector, by facility location on embeddings of their foreground."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.data import FingerprintedImages, load_image
from semidet.inference.active_learning.facility_location import (
    FacilityLocation,
    Pick,
    compute_squared_distances,
    sample_candidates,
)
from semidet.inference.active_learning.foreground import (
    compute_foreground_weight,
    iterate_foreground_distances,
    normalize_rows,
)
from semidet.modeling.patch_encoder import GRID_SIZE, INPUT_SIZE, PatchEncoder
from semidet.structures.records import Record
from semidet.utils.device import DeviceConfig
from semidet.utils.prefetch import prefetch_map
from semidet.utils.progress import log_progress

CPU_BATCH_SIZE = 4
GPU_BATCH_SIZE = 64
MAX_BACKGROUND_DISTANCE = 0.25
MIN_FOREGROUND_DISTANCE = 0.45
POOLING_EXPONENT = 6  # of the patch distances; a high one lets a small object dominate its image's embedding
THUMBNAIL_REFERENCE_COUNT = 256
THUMBNAILS_PER_BATCH = 4096
MIN_SAMPLING_WEIGHT = 1e-4

# Yields each record's (GRID_SIZE ** 2, D) patch features, in order.
PatchFunction = Callable[[Sequence[Record]], Iterator[NDArray[np.float32]]]


class ForegroundEmbedding(NamedTuple):
    """What selection knows about one image."""

    features: NDArray[np.float32]  # (D,) of unit length
    foreground_weight: float
    foreground_fraction: float  # of the patches
    interior_fraction: float  # of the pooling weights, without the patches at the image's border


def encode_patches(
    encoder: PatchEncoder, device_config: DeviceConfig, records: Sequence[Record]
) -> Iterator[NDArray[np.float32]]:
    """The `PatchFunction` of an `encoder` that is on `device_config.device`."""
    images = prefetch_map(lambda record: load_image(record, lambda *_: (INPUT_SIZE, INPUT_SIZE))[0], records)
    batch_size = CPU_BATCH_SIZE if device_config.device.type == "cpu" else GPU_BATCH_SIZE
    for batch in batched(log_progress(images, "Embedding", len(records)), batch_size, strict=False):
        with device_config.autocast():
            patches = encoder(torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2))
        yield from patches.numpy()


def rank_by_diversity(
    get_patches: PatchFunction,
    unlabeled: FingerprintedImages,
    labeled: list[Record],
    count: int,
) -> Iterator[Pick]:
    """Yield all of `unlabeled`, so that the first `count` are varied and seldom empty.

    Args:
        get_patches: The encoder. Of a large set, it receives only a sample.
        unlabeled: The images to select from.
        labeled: The images that have labels already.
        count: The number of images that will be selected.
    """
    rng = np.random.default_rng(0)
    for indices, _ in sample_candidates(_compute_sampling_weights(unlabeled, rng), count, rng):
        embeddings = _embed_foreground(get_patches, [*unlabeled.records.select(indices), *labeled], rng)
        for position, reason in _rank_embeddings(embeddings, len(indices), count):
            yield Pick(int(indices[position]), reason)


def _compute_sampling_weights(images: FingerprintedImages, rng: np.random.Generator) -> NDArray[np.float32]:
    """Weight each image by its thumbnail's squared difference from the nearest in a random subset.

    This is one round of k-means|| seeding. It keeps the few frames of a long video in which anything happens.
    """

    def load_thumbnails(indices: NDArray[np.int64]) -> NDArray[np.float32]:
        thumbnails = images.thumbnails[indices].reshape(len(indices), -1).astype(np.float32)
        return thumbnails / (1 + thumbnails.mean(1, keepdims=True))  # cancels the exposure

    reference_indices = rng.permutation(len(images))[:THUMBNAIL_REFERENCE_COUNT]
    references = load_thumbnails(reference_indices)
    weights = []
    image_indices = np.arange(len(images))
    for indices in np.array_split(image_indices, -(-len(images) // THUMBNAILS_PER_BATCH)):
        thumbnails = load_thumbnails(indices)
        distances = compute_squared_distances(thumbnails, references)
        distances[indices[:, None] == reference_indices] = np.inf
        # The maximum, unlike the sum, lets a small object outweigh the noise of all other cells.
        nearest_indices = distances.argmin(1)
        squared_differences = np.square(thumbnails - references[nearest_indices])
        weights.append(squared_differences.max(1))
    return np.concatenate(weights) + MIN_SAMPLING_WEIGHT


def _embed_foreground(
    get_patches: PatchFunction, records: list[Record], rng: np.random.Generator
) -> list[ForegroundEmbedding]:
    order = rng.permutation(len(records))
    embeddings = []
    for patches, distances in iterate_foreground_distances(
        get_patches([records[index] for index in order]), lambda patches: patches
    ):
        weights = distances.clip(1e-3) ** POOLING_EXPONENT
        weights /= weights.sum()
        max_distance = float(distances.max())
        min_foreground_distance = min(MIN_FOREGROUND_DISTANCE, max_distance)
        is_foreground = distances >= min_foreground_distance
        embeddings.append(
            ForegroundEmbedding(
                normalize_rows(weights @ normalize_rows(patches)),
                compute_foreground_weight(max_distance, MAX_BACKGROUND_DISTANCE, MIN_FOREGROUND_DISTANCE),
                float(is_foreground.mean()),
                float(weights.reshape(GRID_SIZE, GRID_SIZE)[1:-1, 1:-1].sum()),
            )
        )
    return [embeddings[position] for position in np.argsort(order)]


def _rank_embeddings(
    embeddings: list[ForegroundEmbedding], unlabeled_count: int, count: int
) -> Iterator[Pick]:
    """Rank the first `unlabeled_count` of `embeddings`. The others are of labeled images."""
    features, *columns = map(np.array, zip(*embeddings, strict=True))
    weights = columns[0].astype(np.float32)
    mean_feature = np.average(features, 0, weights)
    points = normalize_rows(features - mean_feature)
    foreground_weights, foreground_fractions, interior_fractions = (
        column[:unlabeled_count] for column in columns
    )
    problem = FacilityLocation(points[:unlabeled_count], points[unlabeled_count:], foreground_weights, count)
    # Dividing by the density gives a rare object as much value as one that fills a long video.
    client_values = 1 / np.square(problem.similarity).sum(0)
    return problem.rank(
        interior_fractions,  # an object at the border is probably truncated
        lambda: client_values,
        lambda index: f"foreground in {foreground_fractions[index]:.0%} of it",
    )
