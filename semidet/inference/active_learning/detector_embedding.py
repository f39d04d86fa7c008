"""Describe images by one pass of a detector: its detections, its uncertainty and its backbone's features."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import adaptive_max_pool2d
from torchvision.ops import box_iou, nms, roi_align

from semidet.data.io.image_stream import LoadedImage
from semidet.deploy.tile_grid import TileGrid
from semidet.inference.active_learning.foreground import (
    compute_foreground_weight,
    iterate_foreground_distances,
)
from semidet.inference.predictor import Predictor, filter_detections
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.inference.tiling import ArrayDict, merge_outputs
from semidet.structures.detections import Detections, Thresholds
from semidet.structures.records import Record
from semidet.utils.progress import log_progress

MAX_OBJECTS_PER_IMAGE = 20
EMBEDDING_DIM = 96  # of the object features, and of the scene features
PATCH_GRID_SIZE = 8
# Fractions of the largest distance in any image, because each detector's features have another contrast.
MAX_BACKGROUND_DISTANCE = 0.18
MIN_FOREGROUND_DISTANCE = 0.32
NMS_IOU_THRESHOLD = 0.5
MIN_OBJECT_UNCERTAINTY = 0.1  # at a score of 1, so that confident objects still describe their image
DETECTION_KEYS = ("boxes", "scores", "labels")


class ImageEmbedding(NamedTuple):
    """What selection knows about one image."""

    uncertainty: NDArray[np.float32]  # (K,) per class
    object_features: NDArray[np.float32]  # (EMBEDDING_DIM,)
    scene_features: NDArray[np.float32]  # (EMBEDDING_DIM,)
    labeler_uncertainty: NDArray[np.float32] | None = None  # (K,) if the offline labeler reached the image
    foreground_weight: float = 1.0


def compute_embeddings(
    predictor: Predictor,
    records: Sequence[Record],
    thresholds: Thresholds,
    load_stored_boxes: Callable[[str], ImagePseudoBoxes | None],
) -> tuple[list[ImageEmbedding], list[Detections]]:
    """Return each record's embedding, and its detections as `predict` would write them.

    Args:
        predictor: The detector.
        records: The images.
        thresholds: Filter the returned detections. They do not affect the embeddings.
        load_stored_boxes: Maps an image's path to the offline labeler's boxes, or None if it has no entry.
    """
    backbone_calls: list[tuple[torch.Size, Any]] = []
    score_options = (len(predictor.classes), predictor.thresholds.shared)

    def forward(batch: list[Tensor]) -> Iterator[dict[str, Tensor]]:
        outputs = list(predictor.detect_batch_with_adaptive_cap(batch))
        input_shape, features = backbone_calls[0]  # any later call repeats a crowded image
        backbone_calls.clear()
        feature_maps = [features] if isinstance(features, Tensor) else list(features.values())
        scale_y, scale_x = np.divide(feature_maps[0].shape[2:], input_shape[2:]).tolist()
        feature_scale = torch.tensor([scale_x, scale_y] * 2)
        # Max pooling, unlike averaging, preserves the response to a small object.
        patches = adaptive_max_pool2d(feature_maps[0], PATCH_GRID_SIZE).flatten(2).mT.float().cpu()
        scenes = feature_maps[-1].float().mean((2, 3)).cpu()
        for index, output in enumerate(outputs):
            detections = {name: output[name].cpu() for name in DETECTION_KEYS}
            with torch.autocast("cpu", enabled=False):
                objects = embed_objects(detections, feature_maps[0][index], feature_scale, *score_options)
            yield detections | objects | {"scene": scenes[index], "patches": patches[index]}

    def summarize(image: LoadedImage, output: ArrayDict) -> tuple[NDArray, ImageEmbedding, Detections]:
        embedding = ImageEmbedding(
            output["uncertainty"], _project(output["objects"]), _project(output["scene"])
        )
        if (stored := load_stored_boxes(image.source)) is not None:
            tensors = {name: torch.from_numpy(output[name]) for name in DETECTION_KEYS}
            boxes, class_scores, _ = _group_detections(tensors, *score_options)
            uncertainty = compute_labeler_uncertainty(stored, boxes, class_scores)
            embedding = embedding._replace(labeler_uncertainty=uncertainty.numpy())
        detections = filter_detections(predictor.build_detections(image, output), thresholds)
        return output["patches"], embedding, detections

    order = np.random.default_rng(0).permutation(len(records)).tolist()
    images = log_progress(predictor.load_images(records[index] for index in order), "Predicting", len(order))
    with predictor.detector.get_submodule("backbone").register_forward_hook(
        lambda _module, inputs, features: backbone_calls.append((inputs[0].shape, features))
    ):
        outputs = predictor.run(images, forward, partial(_merge_tiles, *score_options))
        summaries = (summarize(image, output) for image, output in outputs)
        results = {
            index: (embedding, detections, float(distances.max()))
            for index, ((_, embedding, detections), distances) in zip(
                order, iterate_foreground_distances(summaries, itemgetter(0)), strict=True
            )
        }
    max_distance = max(distance for _, _, distance in results.values())
    limits = (MAX_BACKGROUND_DISTANCE * max_distance, MIN_FOREGROUND_DISTANCE * max_distance)
    embeddings, predictions = [], []
    for _, (embedding, detections, distance) in sorted(results.items()):
        embeddings.append(embedding._replace(foreground_weight=compute_foreground_weight(distance, *limits)))
        predictions.append(detections)
    return embeddings, predictions


def embed_objects(
    detections: dict[str, Tensor],
    feature_map: Tensor,
    feature_scale: Tensor,
    num_classes: int,
    score_threshold: float,
) -> dict[str, Tensor]:
    """Return one image's (K,) "uncertainty", and as "objects" the uncertainty-weighted mean RoI feature.

    Args:
        detections: torchvision's output on the CPU, in input pixels.
        feature_map: (C, h, w) the backbone's finest level.
        feature_scale: (4,) factors from input pixels to that level.
        num_classes: K.
        score_threshold: The model's default threshold.
    """
    boxes, class_scores, top_scores = _group_detections(detections, num_classes, score_threshold)
    class_uncertainty = _compute_object_uncertainty(class_scores, top_scores)
    uncertainty = class_uncertainty.sum(1)
    # The feature map is far larger than the image, so it stays on its device.
    rois = (boxes * feature_scale).to(feature_map.device)
    roi_features = roi_align(feature_map[None].float(), [rois], 2, aligned=True).flatten(1).cpu()
    return {
        "uncertainty": class_uncertainty.sum(0),
        "objects": uncertainty @ roi_features / uncertainty.sum().clamp(min=1e-6),
    }


def compute_labeler_uncertainty(stored: ImagePseudoBoxes, boxes: Tensor, class_scores: Tensor) -> Tensor:
    """Return (K,) the offline labeler's uncertainty about one image, plus its disagreement with the model.

    Args:
        stored: The labeler's boxes.
        boxes: (N, 4) the model's objects, in the same pixels.
        class_scores: (N, K) their scores.
    """
    stored = stored.select(stored.objectness.argsort(descending=True)[:MAX_OBJECTS_PER_IMAGE])
    stored_scores = stored.objectness[:, None] * stored.probabilities
    is_match = box_iou(stored.boxes, boxes) >= NMS_IOU_THRESHOLD
    matched_scores = (is_match.float() @ class_scores).clamp(max=1)
    # An object that only one of the two detects disagrees by its whole score.
    disagreement = (stored_scores - matched_scores).abs().sum(0) + class_scores[~is_match.any(0)].sum(0)
    return _compute_object_uncertainty(stored_scores, stored_scores.amax(1)).sum(0) + disagreement


def _group_detections(
    detections: dict[str, Tensor], num_classes: int, score_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (N, 4) boxes, (N, K) class scores and (N,) top scores of the distinct objects."""
    boxes = detections["boxes"]
    # Families score on different scales. This exponent maps the model's threshold to 0.5.
    scores = detections["scores"] ** float(np.log(0.5) / np.log(np.clip(score_threshold, 0.1, 0.7)))
    keep_indices = nms(boxes, scores, NMS_IOU_THRESHOLD)[:MAX_OBJECTS_PER_IMAGE]
    votes = (box_iou(boxes[keep_indices], boxes) >= NMS_IOU_THRESHOLD) * scores
    class_scores = votes.new_zeros(len(keep_indices), num_classes)
    class_scores.scatter_reduce_(1, (detections["labels"] - 1).expand_as(votes), votes, "amax")
    return boxes[keep_indices], class_scores, scores[keep_indices]


def _compute_object_uncertainty(class_scores: Tensor, top_scores: Tensor) -> Tensor:
    """Return (N, K) values that are high if an object probably exists, but no class has a high score."""
    objectness = class_scores.sum(1).clamp(min=1e-6)
    uncertainty = objectness.clamp(max=1) * (1 + MIN_OBJECT_UNCERTAINTY - top_scores)
    return (uncertainty / objectness)[:, None] * class_scores


def _merge_tiles(
    num_classes: int, score_threshold: float, grid: TileGrid, windows: Tensor, outputs: Sequence[ArrayDict]
) -> ArrayDict:
    """Merge the detections of one image's tiles, so that each object counts once, and pool their features."""
    detections = [{name: output[name] for name in DETECTION_KEYS} for output in outputs]
    uncertainty, objects, scenes, patches = (
        np.stack([output[name] for output in outputs])
        for name in ("uncertainty", "objects", "scene", "patches")
    )
    merged = merge_outputs(grid, windows, detections)
    tensors = {name: torch.from_numpy(values) for name, values in merged.items()}
    _, class_scores, top_scores = _group_detections(tensors, num_classes, score_threshold)
    return merged | {
        "uncertainty": _compute_object_uncertainty(class_scores, top_scores).sum(0).numpy(),
        "objects": np.average(objects, 0, uncertainty.sum(1) + 1e-6),
        "scene": scenes.mean(0),
        "patches": patches.max(0),
    }


def _project(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Apply a fixed Gaussian random projection, which preserves distances and bounds memory per image."""
    return features @ _get_projection_matrix(len(features))


@cache
def _get_projection_matrix(input_dim: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((input_dim, EMBEDDING_DIM), np.float32)
