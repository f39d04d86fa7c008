"""Rank images for labeling by uncertainty-weighted facility location.

An image's value is the detector's uncertainty about its objects, weighted toward rare classes. Labeling an
image also resolves some of the uncertainty of similar ones. So images are selected greedily, by the value
that they cover and that no labeled or selected image covers yet. That prefers typical images to outliers.
The offline labeler's uncertainty, where it is known, redistributes value among the images that it labeled.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from semidet.inference.active_learning.detector_embedding import MIN_OBJECT_UNCERTAINTY, ImageEmbedding
from semidet.inference.active_learning.facility_location import FacilityLocation, Pick, sample_candidates
from semidet.utils.text import format_count, quote_text

MIN_IMAGE_UNCERTAINTY = 0.02  # any image may contain objects that the detector misses entirely
SCENE_WEIGHT = 0.5
LABELER_WEIGHT = 0.5  # the fraction of the uncertainty that the offline labeler redistributes


def rank_by_uncertainty(
    unlabeled: list[ImageEmbedding], labeled: list[ImageEmbedding], box_counts: dict[str, int], count: int
) -> Iterator[Pick]:
    """Yield all of `unlabeled`, the most valuable first.

    Args:
        unlabeled: The images to select from.
        labeled: The images that have labels already.
        box_counts: The labeled boxes of each class by name, in label order.
        count: The number of images that will be selected.
    """
    uncertainty = combine_uncertainties(unlabeled)
    foreground_weights = np.array([image.foreground_weight for image in unlabeled])
    # mAP weights all classes equally, whatever their frequency.
    class_values = uncertainty / (1 + foreground_weights @ uncertainty)
    # However many images have no likely detection, together they are worth at most one confident object.
    is_undetected = uncertainty.sum(1) < MIN_OBJECT_UNCERTAINTY
    undetected_total = max(float(uncertainty[is_undetected].sum()), MIN_OBJECT_UNCERTAINTY)
    candidate_weights = np.where(is_undetected, MIN_OBJECT_UNCERTAINTY / undetected_total, 1)
    expected_box_counts = np.array(list(box_counts.values()), float)  # includes the picks so far

    def rank_sample(indices: NDArray[np.int64], probabilities: NDArray) -> Iterator[Pick]:
        points = _compute_points([unlabeled[index] for index in indices] + labeled)
        problem = FacilityLocation(
            points[: len(indices)], points[len(indices) :], foreground_weights[indices], count
        )
        # Dividing by the inclusion probability lets a client represent the images that were not sampled.
        client_values = (class_values[indices] / probabilities[:, None])[problem.clients]
        for position, reason in problem.rank(
            candidate_weights[indices],
            lambda: client_values @ _compute_class_weights(expected_box_counts),
            lambda position: _describe_uncertainty(uncertainty[indices[position]], box_counts),
        ):
            index = int(indices[position])
            expected_box_counts[:] += uncertainty[index] / min(1, uncertainty[index].sum())
            yield Pick(index, reason)

    image_values = foreground_weights * (class_values @ _compute_class_weights(expected_box_counts))
    for sample in sample_candidates(image_values, count, np.random.default_rng(0)):
        yield from rank_sample(*sample)


def combine_uncertainties(images: list[ImageEmbedding]) -> NDArray[np.float32]:
    """Return (n, K) the model's uncertainty, mixed with the offline labeler's in the images that have it.

    The labeler's is rescaled to the model's total over those images, class by class. Together they keep
    their value, so the other images are neither favored nor penalized.
    """
    uncertainty = np.stack([image.uncertainty for image in images])
    min_uncertainty = MIN_IMAGE_UNCERTAINTY / uncertainty.shape[1]
    uncertainty += min_uncertainty
    rows = {
        index: image.labeler_uncertainty
        for index, image in enumerate(images)
        if image.labeler_uncertainty is not None
    }
    if stored_indices := list(rows):
        labeler_uncertainty = np.stack(list(rows.values())) + min_uncertainty
        labeler_uncertainty *= uncertainty[stored_indices].sum(0) / labeler_uncertainty.sum(0)
        uncertainty[stored_indices] += LABELER_WEIGHT * (labeler_uncertainty - uncertainty[stored_indices])
    return uncertainty


def _describe_uncertainty(uncertainty: NDArray[np.float32], box_counts: dict[str, int]) -> str:
    """Name the class that contributes most to one image's (K,) `uncertainty`."""
    if uncertainty.sum() < MIN_OBJECT_UNCERTAINTY:
        return "no likely detection, so any object in it is missed"
    name, box_count = list(box_counts.items())[uncertainty.argmax()]
    reason = f"uncertainty {uncertainty.sum():.2f}, most about {quote_text(name)}"
    # A detector from the user's own loop may come without its labels.
    return f"{reason} ({format_count(box_count, 'labeled box')})" if any(box_counts.values()) else reason


def _compute_class_weights(box_counts: NDArray) -> NDArray:
    """Weight classes by scarcity, because a label helps most in a class that has few."""
    return (1.0 + box_counts) ** -2


def _compute_points(embeddings: list[ImageEmbedding]) -> NDArray[np.float32]:
    """Return one vector per image. Nearby vectors have similar classes, objects and scenes."""
    # Without the labeler's uncertainty, which would separate the images that have it from the others.
    columns = list(zip(*embeddings, strict=True))
    uncertainty, object_features, scene_features = map(np.stack, columns[:3])
    class_features = np.sqrt(uncertainty / (uncertainty.sum(1, keepdims=True) + MIN_IMAGE_UNCERTAINTY))
    return np.hstack(
        [class_features, _standardize(object_features), SCENE_WEIGHT * _standardize(scene_features)]
    )


def _standardize(features: NDArray[np.float32]) -> NDArray[np.float32]:
    centered = features - features.mean(0)
    return centered / (np.sqrt(np.square(centered).sum(1).mean()) + 1e-12)
