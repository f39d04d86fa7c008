"""Validates torchvision-style ground truth and converts it to `Targets`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from semidet.errors import UserError
from semidet.ops.image_batch import check_images
from semidet.structures.targets import Targets
from semidet.utils.box_ops import clip_boxes, get_shorter_side
from semidet.utils.tensors import pad_rows, to_device


def build_labeled_targets(
    images: Sequence[Tensor],
    targets: Sequence[Mapping[str, Any]],
    num_classes: int | None,
    device: torch.device,
) -> Targets:
    """Return padded targets with weights of 1. `iscrowd` and `difficult` boxes become ignore regions.

    Args:
        images: B tensors of shape (3, H, W).
        targets: B dicts with `boxes` (N, 4) in xyxy pixels and `labels` (N,) in 1..K.
        num_classes: K, or None if the detector does not state it.
        device: The device of the result.

    Raises:
        UserError: If an image or a target is malformed.
    """
    if len(images) != len(targets) or len(images) == 0:
        raise UserError(
            f"Got {len(images)} images and {len(targets)} targets. Pass one target for each image."
        )
    check_images(images)
    parsed_targets = [_parse_target(index, target) for index, target in enumerate(targets)]
    boxes, labels, not_ignored, valid_mask = map(pad_rows, zip(*parsed_targets, strict=True))
    _validate_boxes_and_labels(boxes, labels, valid_mask, num_classes)
    image_sizes = to_device(torch.tensor([image.shape[:-3:-1] for image in images]), boxes.device)
    # A box that lies entirely outside its image becomes padding.
    labels = labels * (get_shorter_side(clip_boxes(boxes, image_sizes[:, None])) > 0)
    weights = to_device(not_ignored.float(), device)
    return Targets(
        boxes=to_device(boxes, device),
        labels=to_device(labels, device),
        cls_weight=weights,
        reg_weight=weights,
        has_background=torch.ones(len(images), dtype=torch.bool, device=device),
    )


def get_unpasted_mask(targets: Sequence[Mapping[str, Any]], labeled_targets: Targets) -> Tensor:
    """Select the accepted boxes that copy-paste augmentation did not add.

    Args:
        targets: B per-image dicts, each with an optional (N,) boolean `pasted`.
        labeled_targets: The same boxes in the same order, padded to (B, M).

    Returns:
        The (B, M) boolean mask.
    """
    mask = labeled_targets.accepted_mask
    flags = [target["pasted"] for target in targets if "pasted" in target]
    if flags:
        no_flags = flags[0][:0]
        pasted_mask = pad_rows([target.get("pasted", no_flags) for target in targets])
        mask[:, : pasted_mask.shape[1]] &= ~to_device(pasted_mask, mask.device)
    return mask


def _parse_target(index: int, target: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the (N, 4) boxes, (N,) labels, (N,) not-ignored mask and (N,) all-True validity mask."""
    if not (
        isinstance(target, Mapping)
        and all(isinstance(target.get(key), Tensor) for key in ("boxes", "labels"))
    ):
        raise UserError(f'Target {index} must be a dict with the tensors "boxes" (N, 4) and "labels" (N,).')
    boxes = target["boxes"].as_subclass(Tensor)
    labels = target["labels"]
    if labels.ndim != 1 or (boxes.shape != (len(labels), 4) and boxes.numel() + len(labels) > 0):
        raise UserError(
            f"Target {index} has boxes of shape {tuple(boxes.shape)} and labels of shape "
            f"{tuple(labels.shape)}. They must be (N, 4) and (N,)."
        )
    not_ignored = valid_mask = torch.ones_like(labels, dtype=torch.bool)
    for key in ("iscrowd", "difficult"):
        if key in target:
            flags = torch.as_tensor(target[key])
            if flags.shape == labels.shape:
                not_ignored = not_ignored & (to_device(flags, labels.device) == 0)
            # torchvision's transforms drop boxes without their flags, which is harmless if no flag is set.
            elif flags.any():
                raise UserError(
                    f'Target {index} has {len(labels)} boxes but {flags.numel()} "{key}" flags. '
                    "Pass one flag for each box."
                )
    return boxes.detach().float().reshape(-1, 4), labels.long(), not_ignored, valid_mask


def _validate_boxes_and_labels(
    boxes: Tensor, labels: Tensor, valid_mask: Tensor, num_classes: int | None
) -> None:
    max_label = num_classes or torch.iinfo(torch.int32).max
    is_degenerate = ~(boxes.isfinite().all(2) & (get_shorter_side(boxes) > 0))
    error_mask = valid_mask & (is_degenerate | (labels < 1) | (labels > max_label))
    if not error_mask.any():
        return
    image_index, box_index = error_mask.nonzero()[0].tolist()
    if is_degenerate[image_index, box_index]:
        raise UserError(
            f"Target {image_index} has the box {boxes[image_index, box_index].tolist()}. "
            "Boxes must be finite (x1, y1, x2, y2) in pixels, with x1 < x2 and y1 < y2."
        )
    raise UserError(
        f"Target {image_index} has the label {int(labels[image_index, box_index])}. "
        f"Labels range from 1 to {num_classes or 'K'}: 0 is background, which num_classes includes."
    )
