"""Class-agnostic proposals for a batch of images, from the burn-in detector and a COCO detector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import nms

from semidet.data import Records, load_image
from semidet.inference.predictor import Predictor
from semidet.teachers.offline.foundation_models import CachedCocoProposer
from semidet.utils.box_ops import compute_pairwise_iou, get_shorter_side
from semidet.utils.prefetch import prefetch_map
from semidet.utils.resize import compute_resized_size

MIN_OBJECTNESS = 0.1
COCO_NMS_IOU = 0.6
MATCH_IOU = 0.5
MIN_BOX_SIDE = 1.0  # in pixels
# Crops come from the original image, or from a copy whose longer side is this many pixels.
MAX_IMAGE_SIZE = 1333


@dataclass(frozen=True)
class Proposals:
    """N proposals in a batch of images, ordered by image. Boxes are xyxy in original pixels."""

    images: Sequence[Tensor]  # each (3, H, W) uint8
    scales: Sequence[float]  # from original pixels to those of `images`
    image_indices: Tensor  # (N,)
    boxes: Tensor  # (N, 4) the burn-in detector's box, or else the COCO detector's
    coco_boxes: Tensor  # (N, 4) the COCO detector's box, or else the burn-in detector's
    detector_objectness: Tensor  # (N,) 0 if only the COCO detector proposed the box
    coco_objectness: Tensor  # (N,) 0 if only the burn-in detector proposed the box
    detector_probabilities: Tensor  # (N, K) uniform if only the COCO detector proposed the box

    def split_by_image(self, rows: Tensor) -> list[Tensor]:
        """Split (N, ...) `rows` into one tensor for each image."""
        return list(rows.split(self.image_indices.bincount(minlength=len(self.images)).tolist()))

    def to_image_pixels(self, boxes: Tensor) -> list[Tensor]:
        """Split (N, 4) `boxes` by image, and scale them to the pixels of `images`."""
        return [rows * scale for rows, scale in zip(self.split_by_image(boxes), self.scales, strict=True)]

    def select(self, indices: Tensor) -> Proposals:
        """Return the proposals at `indices`, or those where a mask is true."""
        columns = {name: rows[indices] for name, rows in vars(self).items() if isinstance(rows, Tensor)}
        return replace(self, **columns)  # type: ignore[arg-type]

    def match_ground_truth(self, records: Records) -> tuple[Tensor, Tensor]:
        """Return each proposal's highest IoU with a box of its image, and that box's index, or -1."""
        rows = []
        first_index = 0
        for boxes, record in zip(self.split_by_image(self.boxes), records, strict=True):
            # The padding column gives an image without boxes a maximum, and shifts the indices by 1.
            iou, indices = pad(compute_pairwise_iou(boxes, torch.from_numpy(record.boxes)), (1, 0)).max(1)
            rows.append((iou, torch.where(iou > 0, first_index + indices - 1, -1)))
            first_index += len(record.boxes)
        iou, box_indices = map(torch.cat, zip(*rows, strict=True))
        return iou, box_indices


def propose_with_detector(predictor: Predictor, records: Records, max_per_image: int) -> Proposals:
    """Return the `max_per_image` boxes of each image that the burn-in detector gives most objectness."""
    images = [
        torch.from_numpy(pixels).permute(2, 0, 1)
        for pixels, _ in prefetch_map(lambda record: load_image(record, limit_image_size), records)
    ]
    rows = []
    for image_index, (_, predicted) in enumerate(
        predictor.predict_pseudo_boxes(records, MIN_OBJECTNESS, MIN_OBJECTNESS)
    ):
        order = predicted.objectness.argsort(descending=True)
        keep_indices = order[get_shorter_side(predicted.boxes[order]) >= MIN_BOX_SIDE][:max_per_image]
        columns = (predicted.boxes, predicted.objectness, predicted.probabilities)
        rows.append(
            (torch.full_like(keep_indices, image_index), *(column[keep_indices] for column in columns))
        )
    image_indices, boxes, objectness, probabilities = map(torch.cat, zip(*rows, strict=True))
    # Rounding makes the shorter side of a thin image a poor estimate of the scale.
    longer_sides = records.sizes.max(1).tolist()
    scales = [max(image.shape[1:]) / side for image, side in zip(images, longer_sides, strict=True)]
    return Proposals(images, scales, image_indices, boxes, boxes, objectness, 0 * objectness, probabilities)


def add_coco_proposals(proposals: Proposals, proposer: CachedCocoProposer, max_per_image: int) -> Proposals:
    """Merge the COCO detector's boxes into `proposals`. Two boxes that match each other best become one."""
    rows = []
    for image_index, queries in enumerate(proposer.propose_boxes(proposals.images)):
        boxes = queries[:, :4] / proposals.scales[image_index]
        objectness = queries[:, 4] * (get_shorter_side(boxes) >= MIN_BOX_SIDE)
        keep_indices = nms(boxes, objectness, COCO_NMS_IOU)
        keep_indices = keep_indices[objectness[keep_indices] >= MIN_OBJECTNESS][:max_per_image]
        rows.append(
            (torch.full_like(keep_indices, image_index), boxes[keep_indices], objectness[keep_indices])
        )
    image_indices, boxes, objectness = map(torch.cat, zip(*rows, strict=True))

    iou = compute_pairwise_iou(proposals.boxes, boxes) * (proposals.image_indices[:, None] == image_indices)
    padded = pad(iou, (0, 1, 0, 1))  # `amax` needs at least one row and column
    is_match = (iou >= MATCH_IOU) & (iou == padded.amax(1)[:-1, None]) & (iou == padded.amax(0)[:-1])
    detector_indices, coco_indices = is_match.nonzero(as_tuple=True)
    is_new = ~is_match.any(0)
    num_classes = proposals.detector_probabilities.shape[1]
    merged = replace(
        proposals,
        image_indices=torch.cat([proposals.image_indices, image_indices[is_new]]),
        boxes=torch.cat([proposals.boxes, boxes[is_new]]),
        coco_boxes=torch.cat(
            [proposals.boxes.index_put((detector_indices,), boxes[coco_indices]), boxes[is_new]]
        ),
        detector_objectness=torch.cat([proposals.detector_objectness, 0 * objectness[is_new]]),
        coco_objectness=torch.cat(
            [
                proposals.coco_objectness.index_put((detector_indices,), objectness[coco_indices]),
                objectness[is_new],
            ]
        ),
        detector_probabilities=torch.cat(
            [proposals.detector_probabilities, torch.full((int(is_new.sum()), num_classes), 1 / num_classes)]
        ),
    )
    return merged.select(merged.image_indices.argsort(stable=True))


def limit_image_size(width: int, height: int) -> tuple[int, int]:
    if max(width, height) <= MAX_IMAGE_SIZE:
        return width, height
    return compute_resized_size(width, height, MAX_IMAGE_SIZE, MAX_IMAGE_SIZE)
