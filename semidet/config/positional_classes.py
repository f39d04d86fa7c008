"""Detect classes that differ only by their position in the image, and keep augmentation from moving them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.augment import AugmentSettings
from semidet.data import Records
from semidet.semisup.labeled_crops import load_examples, sample_box_indices
from semidet.utils.events import log_event
from semidet.utils.resize import resize_image
from semidet.utils.text import format_names

MAX_SAMPLED_BOXES = 3000
MAX_BOXES_PER_CLASS = 60
CROP_SIZE = 8
MIN_POSITION_ACCURACY = 0.85
MIN_GAIN_OVER_APPEARANCE = 0.2
MAX_FLIP_ACCURACY_LOSS = 0.1
SIGNIFICANCE_LEVEL = 0.001  # for all class pairs together
# These displace an object by at most 5% of the input size.
POSITION_PRESERVING_SETTINGS = {"scale": (0.9, 1.1), "shift": 0.0, "turn": 0.0}


def resolve_position_settings(config: AugmentSettings, labeled: Records) -> dict[str, Any]:
    """Return `keep_positions`, and if it is true, the geometric settings that it implies.

    Settings that the user gave are omitted.
    """
    if config.keep_positions is False:
        return {"keep_positions": False}
    pair_mask, is_flip_safe = find_positional_pairs(labeled)
    if not config.keep_positions and not pair_mask.any():
        return {"keep_positions": False}
    defaults: dict[str, Any] = POSITION_PRESERVING_SETTINGS | ({} if is_flip_safe else {"flip": False})
    settings = {key: value for key, value in defaults.items() if key not in config.model_fields_set}
    if config.keep_positions is None:
        names = [labeled.classes.names[index] for index in np.flatnonzero(pair_mask.any(1))]
        changes = "".join(f", {key}={value}" for key, value in settings.items())
        log_event(
            f"Position in the image predicts the classes {format_names(names)}, so augmentation preserves "
            f"object positions: keep_positions=true{changes}. keep_positions=false disables this."
        )
    return settings | {"keep_positions": True}


def find_positional_pairs(labeled: Records) -> tuple[NDArray[np.bool_], bool]:
    """Compare 1-nearest-neighbor classifiers on box centers and on appearance, for each pair of classes.

    Returns:
        A (C, C) mask of the pairs that position separates and appearance does not, and whether a horizontal
        flip preserves that separation.
    """
    class_count = len(labeled.classes)
    indices = np.sort(sample_box_indices(labeled, min(MAX_SAMPLED_BOXES, MAX_BOXES_PER_CLASS * class_count)))
    labels = labeled.labels[indices] - 1
    image_indices = labeled.image_indices[indices]
    centers = labeled.boxes[indices].reshape(-1, 2, 2).mean(1) / labeled.sizes[image_indices]
    accuracy = _compute_pairwise_accuracy(centers, centers, labels, image_indices, class_count)

    # Boxes of one image are not independent samples, so images are counted.
    image_counts = np.bincount(np.unique([labels, image_indices], axis=1)[0], minlength=class_count)
    pair_mask = (accuracy >= MIN_POSITION_ACCURACY) & _is_significant(accuracy, image_counts)
    if not pair_mask.any():
        return pair_mask, True

    is_candidate = pair_mask.any(1)[labels]
    features = _extract_appearance(labeled, indices[is_candidate])
    appearance_accuracy = _compute_pairwise_accuracy(
        features, features, labels[is_candidate], image_indices[is_candidate], class_count
    )
    pair_mask &= accuracy - appearance_accuracy >= MIN_GAIN_OVER_APPEARANCE
    flipped_centers = centers * (-1, 1) + (1, 0)
    flipped_accuracy = _compute_pairwise_accuracy(
        flipped_centers, centers, labels, image_indices, class_count
    )
    return pair_mask, bool(((accuracy - flipped_accuracy)[pair_mask] <= MAX_FLIP_ACCURACY_LOSS).all())


def _compute_pairwise_accuracy(
    queries: NDArray, references: NDArray, labels: NDArray, image_indices: NDArray, class_count: int
) -> NDArray[np.float64]:
    """Return the (C, C) balanced leave-one-image-out accuracy between each two classes. A tie counts half."""
    exact_distances = torch.cdist(torch.from_numpy(queries).double(), torch.from_numpy(references).double())
    distances = exact_distances.round(decimals=5).numpy()
    distances[image_indices[:, None] == image_indices] = np.inf
    nearest = np.stack(
        [distances[:, labels == label].min(1, initial=np.inf) for label in range(class_count)], axis=1
    )
    same_class = nearest[np.arange(len(labels)), labels, None]
    recall = np.zeros((class_count, class_count))
    np.add.at(recall, labels, (same_class < nearest) + 0.5 * (same_class == nearest))
    recall /= np.bincount(labels, minlength=class_count).clip(min=1)[:, None]
    return (recall + recall.T) / 2


def _is_significant(accuracy: NDArray[np.float64], image_counts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Test `accuracy` against chance with the Chernoff bound and a Bonferroni correction."""
    rate = accuracy.clip(0.5, 1 - 1e-9)
    divergence = rate * np.log(2 * rate) + (1 - rate) * np.log(2 * (1 - rate))
    sample_counts = 2 * np.minimum.outer(image_counts, image_counts)
    class_count = int(np.count_nonzero(image_counts))
    pair_count = max(1, class_count * (class_count - 1) // 2)
    return sample_counts * divergence >= np.log(pair_count / SIGNIFICANCE_LEVEL)


def _extract_appearance(labeled: Records, indices: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return a thumbnail and the log size of each box. `indices` must be sorted."""
    features = []
    for image, boxes, _ in load_examples(labeled, indices):
        last_pixel = np.subtract(image.shape[1::-1], 1)
        for box in boxes:
            left, top = np.minimum(box[:2].astype(int), last_pixel)
            right, bottom = np.maximum(box[2:].round().astype(int), (left + 1, top + 1))
            thumbnail = resize_image(image[top:bottom, left:right], (CROP_SIZE, CROP_SIZE))
            log_size = np.log([right - left, bottom - top])
            features.append(np.append(thumbnail / 255, log_size))
    return np.array(features)
