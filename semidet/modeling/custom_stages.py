"""Calls to a user-customized RPN or RoI heads module through torchvision's interface.

That interface takes unweighted boxes, so it cannot express ignore regions.
"""

import torch
from torch import Tensor, nn

from semidet.modeling.rpn import Proposals
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.image_batch import ImageBatch
from semidet.structures.targets import Candidates, Targets, one_hot
from semidet.utils.tensors import pad_rows


def run_rpn(
    rpn: nn.Module,
    batch: ImageBatch,
    pyramid: FeaturePyramid,
    targets: Targets | None,
    image_slices: list[slice],
) -> tuple[Proposals, list[dict[str, Tensor]]]:
    """Call `rpn` once for each sub-batch in `image_slices`.

    Returns:
        The padded proposals of all images, and each sub-batch's losses, which are empty without `targets`.
    """
    boxes, losses = [], []
    for image_slice in image_slices:
        torchvision_targets = None if targets is None else to_torchvision_targets(targets[image_slice])
        proposals, terms = rpn(
            batch.to_image_list(image_slice), pyramid.get_float_maps(image_slice), torchvision_targets
        )
        boxes += proposals
        losses.append(terms if targets is None else apply_target_weights(terms, targets[image_slice]))
    valid_mask = [torch.ones_like(proposals[:, 0], dtype=torch.bool) for proposals in boxes]
    return (pad_rows(boxes).float(), pad_rows(valid_mask)), losses


def compute_roi_losses(
    roi_heads: nn.Module,
    batch: ImageBatch,
    pyramid: FeaturePyramid,
    proposals: Proposals,
    targets: Targets,
    image_slice: slice,
) -> dict[str, Tensor]:
    """Return the scalar losses of `roi_heads` on the sub-batch `image_slice`."""
    _, terms = roi_heads(
        pyramid.get_float_maps(image_slice),
        _unpad_proposals(proposals)[image_slice],
        batch.image_shapes[image_slice],
        to_torchvision_targets(targets[image_slice]),
    )
    return apply_target_weights(terms, targets[image_slice])


def detect(
    roi_heads: nn.Module, batch: ImageBatch, pyramid: FeaturePyramid, proposals: Proposals
) -> list[dict[str, Tensor]]:
    """Return each image's (N, 4) `boxes` in resized pixels, (N,) `labels` and (N,) `scores`."""
    return roi_heads(pyramid.get_float_maps(), _unpad_proposals(proposals), batch.image_shapes)[0]


def detections_to_candidates(detections: list[dict[str, Tensor]], num_classes: int) -> Candidates:
    """Convert final detections, the only output of custom RoI heads, to `Candidates`."""
    boxes, labels, scores = (
        pad_rows([result[key] for result in detections]) for key in ("boxes", "labels", "scores")
    )
    return Candidates(boxes.float(), labels, scores.float(), scores.float(), one_hot(labels, num_classes))


def _unpad_proposals(proposals: Proposals) -> list[Tensor]:
    return [boxes[valid_mask] for boxes, valid_mask in zip(*proposals, strict=True)]


def to_torchvision_targets(targets: Targets) -> list[dict[str, Tensor]]:
    """Return each image's accepted (N, 4) `boxes` and (N,) `labels`, without padding or ignore regions."""
    rows = zip(targets.boxes, targets.labels, targets.accepted_mask, strict=True)
    return [
        {"boxes": boxes[is_accepted], "labels": labels[is_accepted]} for boxes, labels, is_accepted in rows
    ]


def apply_target_weights(terms: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
    """Scale each reduced loss by the mean target weight, since per-region losses are not available."""
    mean_reg_weight = (targets.reg_weight * targets.accepted_mask).sum() / targets.accepted_mask.sum().clamp(
        min=1
    )
    background_fraction = targets.has_background.float().mean()
    return {
        name: term * (mean_reg_weight if "box" in name else background_fraction)
        for name, term in terms.items()
    }
