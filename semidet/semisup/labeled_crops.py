"""A class-balanced sample of the labeled boxes, with their images or as crops."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.data import Records, load_image
from semidet.data.io.images import ResizeRule
from semidet.modeling.crop_encoder import LabeledCrops, extract_crops
from semidet.utils.prefetch import prefetch_map
from semidet.utils.resize import compute_resized_size, resize_boxes

MIN_BOXES_PER_CLASS = 5
# This rule applies before the model's input size is resolved.
DEFAULT_RESIZE_RULE = partial(compute_resized_size, min_size=512, max_size=512)

# An (H, W, 3) image, (N, 4) boxes in its pixels, and (N,) labels.
Example = tuple[NDArray[np.uint8], NDArray[np.float64], NDArray[np.int64]]


def sample_box_indices(labeled: Records, box_count: int) -> NDArray[np.int64]:
    """Return a deterministic, class-balanced sample of about `box_count` indices of non-ignored boxes."""
    shuffled_indices = np.random.default_rng(0).permutation(np.flatnonzero(labeled.not_ignored))
    boxes_per_class = max(MIN_BOXES_PER_CLASS, box_count // len(labeled.classes))
    labels = labeled.labels[shuffled_indices]
    return np.concatenate(
        [shuffled_indices[labels == label][:boxes_per_class] for label in np.unique(labels)]
    )


def load_examples(
    labeled: Records, box_indices: NDArray[np.int64], resize_rule: ResizeRule = DEFAULT_RESIZE_RULE
) -> Iterator[Example]:
    """Yield each resized image that contains any of `box_indices`, with those boxes, in image order."""
    image_indices = labeled.image_indices[box_indices]

    def load_example(image_index: int) -> Example:
        image, original_size = load_image(labeled[image_index], resize_rule)
        indices = box_indices[image_indices == image_index]
        boxes = resize_boxes(labeled.boxes[indices], original_size, image.shape[1::-1])
        return image, boxes, labeled.labels[indices]

    return prefetch_map(load_example, np.unique(image_indices).tolist())


def sample_labeled_boxes(
    labeled: Records, box_count: int, resize_rule: ResizeRule = DEFAULT_RESIZE_RULE
) -> Iterator[Example]:
    """Yield the boxes that `sample_box_indices` selects, grouped by image."""
    return load_examples(labeled, sample_box_indices(labeled, box_count), resize_rule)


def sample_labeled_crops(
    labeled: Records, box_count: int, resize_rule: ResizeRule = DEFAULT_RESIZE_RULE
) -> LabeledCrops:
    """Return the crops of the boxes that `sample_box_indices` selects, with their labels."""
    crops, labels, image_indices = [], [], []
    box_indices = sample_box_indices(labeled, box_count)
    # Overlapping tiles repeat an object, so leave-one-image-out estimates must leave out the source image.
    source_indices = labeled.source_indices[np.unique(labeled.image_indices[box_indices])]
    for image_index, (image, boxes, box_labels) in zip(
        np.unique(source_indices, return_inverse=True)[1].tolist(),
        load_examples(labeled, box_indices, resize_rule),
        strict=True,
    ):
        crops.append(extract_crops(torch.from_numpy(image).permute(2, 0, 1), torch.from_numpy(boxes).float()))
        labels.append(torch.from_numpy(box_labels))
        image_indices.append(torch.full((len(box_labels),), image_index))
    return LabeledCrops(torch.cat(crops), torch.cat(labels), torch.cat(image_indices))
