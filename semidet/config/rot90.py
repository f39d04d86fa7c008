"""Decide on 90-degree rotations, which help where objects have no canonical orientation (as on a slide)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from semidet.config.build_crop_classifier import DownloadError, load_crop_encoder
from semidet.data import Records
from semidet.modeling.crop_encoder import LabeledCrops
from semidet.semisup.labeled_crops import sample_labeled_crops
from semidet.teachers.offline.proposals import limit_image_size
from semidet.utils.device import select_device
from semidet.utils.events import log_event

ROT90_PROBABILITY = 0.5
MAX_SAMPLED_BOXES = 100
MIN_IMAGES = 8
# Blood cells and debris reach 0.005 to 0.009, road signs 0.017, everyday objects 0.09 and chess pieces 0.35.
MAX_ORIENTATION_BIAS = 0.012
MAX_ACCURACY_DROP = 0.05
SCREENING_CROP_COUNT = 25
MAX_SCREENING_BIAS = 4 * MAX_ORIENTATION_BIAS  # allows for the variance of the smaller sample


def select_rot90_probability(labeled: Records, encoder_source: str) -> float:
    """Return the default of `turn`. It is 0 if the crop encoder is disabled or cannot be downloaded."""
    if encoder_source == "none":
        return 0.0
    try:
        encoder = load_crop_encoder(encoder_source, select_device("cpu"))
    except DownloadError:
        return 0.0
    # At the offline labeler's image size, that labeler finds these crops' features in the cache.
    crops = sample_labeled_crops(labeled, MAX_SAMPLED_BOXES, limit_image_size)
    if not is_rotation_invariant(encoder.load_network_features, crops):
        return 0.0
    log_event(
        "The objects appear to have no canonical orientation, so augmentation also rotates images by "
        "multiples of 90 degrees. turn=0 disables this."
    )
    return ROT90_PROBABILITY


def is_rotation_invariant(encoder: Callable[[Tensor], Sequence[Tensor]], crops: LabeledCrops) -> bool:
    """Return whether rotation neither shifts all embeddings in one direction nor confuses the classes.

    A common shift means that the objects are upright. Confusion is the drop in leave-one-image-out
    1-nearest-neighbor accuracy when the features are averaged over the four rotations.

    Args:
        encoder: Maps (N, C, H, W) crops to their (N, D) spatial and semantic features. It gets some crops
            twice, so it should cache its outputs.
    """
    # With very many classes, the first ones represent the rest.
    keep_indices = crops.labels.argsort(stable=True)[:MAX_SAMPLED_BOXES]
    images, labels, image_indices = (column[keep_indices] for column in crops)
    if len(image_indices.unique()) < MIN_IMAGES:
        return False
    # The encoder takes nearly all the time, and a few crops suffice to recognize upright objects.
    screening_indices = torch.linspace(0, len(images) - 1, min(len(images), SCREENING_CROP_COUNT)).long()
    _, screening_features = _encode_rotations(encoder, images[screening_indices])
    if _compute_orientation_bias(screening_features, image_indices[screening_indices]) > MAX_SCREENING_BIAS:
        return False
    spatial_features, semantic_features = _encode_rotations(encoder, images)
    orientation_bias = _compute_orientation_bias(semantic_features, image_indices)
    is_other_image = image_indices[:, None] != image_indices

    def compute_accuracy(features: Tensor) -> Tensor:
        similarity = normalize(features, dim=1) @ normalize(features, dim=1).T
        return (labels[similarity.masked_fill(~is_other_image, -1).argmax(1)] == labels).float().mean()

    centered = [features - features.mean((0, 1)) for features in (spatial_features, semantic_features)]
    combined = torch.cat([normalize(features, dim=2) for features in centered], 2)
    accuracy_drop = compute_accuracy(combined[0]) - compute_accuracy(combined.mean(0))
    return bool(orientation_bias < MAX_ORIENTATION_BIAS and accuracy_drop < MAX_ACCURACY_DROP)


def _encode_rotations(encoder: Callable[[Tensor], Sequence[Tensor]], images: Tensor) -> list[Tensor]:
    """Return the (4, N, D) spatial and semantic features of `images` at 0 to 3 quarter turns."""
    outputs = [encoder(images.rot90(quarter_turns, (2, 3))) for quarter_turns in range(4)]
    return list(map(torch.stack, zip(*outputs, strict=True)))


def _compute_orientation_bias(features: Tensor, image_indices: Tensor) -> Tensor:
    """Return the mean dot product of the shifts by rotation in (4, N, D) `features` of different images."""
    embeddings = normalize(features, dim=2)
    shifts = embeddings[0] - embeddings[1:].mean(0)
    return (shifts @ shifts.T)[image_indices[:, None] != image_indices].mean()
