"""The models and images that every implementation is timed on."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from semidet.modeling import DetectorSpec, build_adapter, build_detector, weights
from semidet.modeling.build import freeze_stages

NUM_CLASSES = 21
OBJECTS_PER_IMAGE = 3


@dataclass(frozen=True)
class Workload:
    backbone: str  # a timm name
    width: int
    height: int
    labeled: int
    unlabeled: int
    rois: int = 512
    proposals: int = 1000


WORKLOADS = {
    "r18-256": Workload("resnet18.tv_in1k", 256, 256, 4, 4, rois=128, proposals=300),
    "r50-512": Workload("resnet50.a1_in1k", 512, 512, 1, 2),
    "r50-1333": Workload("resnet50.a1_in1k", 1333, 800, 1, 1),
    "r50-batch": Workload("resnet50.a1_in1k", 1024, 768, 8, 8),
    "r18-portrait": Workload("resnet18.tv_in1k", 210, 490, 2, 3, rois=256, proposals=500),
    "smoke": Workload("tiny", 96, 64, 2, 2, rois=16, proposals=40),
}


def make_images(workload: Workload, count: int) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Return uint8 images of rectangles on a smooth background, and their targets."""
    rng = np.random.default_rng(0)
    size = np.array([workload.width, workload.height])
    images, targets = [], []
    for _ in range(count):
        image = cv2.resize(rng.integers(0, 256, (12, 12, 3), np.uint8), size.tolist())
        corners = rng.uniform(0, 0.55, (OBJECTS_PER_IMAGE, 2)) * size
        boxes = np.hstack([corners, corners + rng.uniform(0.1, 0.45, corners.shape) * size]).astype(int)
        for x1, y1, x2, y2 in boxes:
            image[y1:y2, x1:x2] = rng.integers(0, 256, 3)
        images.append(torch.from_numpy(image).permute(2, 0, 1).contiguous())
        labels = torch.from_numpy(rng.integers(1, NUM_CLASSES + 1, OBJECTS_PER_IMAGE))
        targets.append({"boxes": torch.from_numpy(boxes).float(), "labels": labels})
    return images, targets


def make_detector(workload: Workload, images: list[Tensor], device: torch.device) -> tuple[nn.Module, float]:
    """Return a torchvision Faster R-CNN, and a threshold that gives pseudo-boxes in all `images`."""
    torch.manual_seed(0)
    family, _, tag = workload.backbone.partition(".")
    detector = build_detector(
        DetectorSpec(
            num_classes=NUM_CLASSES,
            backbone=family,
            min_size=min(workload.width, workload.height),
            max_size=max(workload.width, workload.height),
            rois=workload.rois,
            train_proposals=workload.proposals,
            train_candidates=2 * workload.proposals,
            test_proposals=workload.proposals,
            test_candidates=workload.proposals,
        )
    )
    freeze_stages(detector, 1)
    if tag:
        weights.load_pretrained(detector, weights.download_weights(workload.backbone), workload.backbone)
    return detector, _calibrate_classifier(detector.to(device).eval(), images)


@torch.no_grad()
def _calibrate_classifier(detector: nn.Module, images: list[Tensor]) -> float:
    """Rescale the untrained classifier so that 10% of boxes pass the score floor, and return a threshold."""
    classifier = detector.roi_heads.box_predictor.cls_score
    logits = []
    views = [view for image in images for view in (image, image.flip(2))]
    with classifier.register_forward_hook(lambda _, __, output: logits.append(output)):
        for view in views:
            build_adapter(detector).predict_candidates([view], score_threshold=0)
    mean, std = torch.cat(logits).mean(0), torch.cat(logits).std(0).mean()
    logits = [(view_logits - mean) / std for view_logits in logits]
    log_odds = torch.cat(logits)[:, 1:].amax(1) - torch.cat(logits)[:, 0]
    shift = torch.zeros_like(mean)
    shift[0] = log_odds.quantile(0.9) + 2.7
    classifier.weight.div_(std)
    classifier.bias.sub_(mean).div_(std).add_(shift)
    return 0.8 * min(float((view_logits + shift).softmax(1)[:, 1:].max()) for view_logits in logits)
