"""Tiny real detectors and random data."""

import torch
from torchvision.ops import FrozenBatchNorm2d

from semidet.modeling import DetectorSpec, build_detector
from semidet.structures.targets import Targets

CLASSES = 3
SPEC = DetectorSpec(
    num_classes=CLASSES,
    backbone="tiny",
    stages=(2, 3),
    fpn_channels=8,
    head_width=16,
    anchor_sizes=((16,), (32,), (48,)),
    min_size=64,
    max_size=96,
    rois=32,
    train_proposals=40,
    train_candidates=40,
    test_proposals=30,
    test_candidates=30,
)
# Settings of `train` for a model that needs no download.
TINY = {"model": "compact", "backbone": "tiny", "weights": "random", "image_size": 64, "device": "cpu"}


def build_tiny_detector(**overrides):
    return randomize_norms(build_detector(SPEC.model_copy(update=overrides)))


@torch.no_grad()
def randomize_norms(module):
    """Randomize the BatchNorm layers. As the identity, they would hide an incorrect conv-BN fusion."""
    for norm in module.modules():
        if isinstance(norm, FrozenBatchNorm2d | torch.nn.BatchNorm2d):
            for tensor in (norm.weight, norm.running_var):
                tensor.uniform_(0.6, 1.2)
            for tensor in (norm.bias, norm.running_mean):
                tensor.normal_(0, 0.1)
    return module


def disable_sampling(detector):
    """Sample every anchor and RoI, which makes the losses deterministic."""
    for stage in (detector.rpn, detector.roi_heads):
        stage.fg_bg_sampler.batch_size_per_image = 100_000
    return detector


def make_random_boxes(count, width=96, height=64):
    size = torch.tensor([width, height])
    corners = torch.rand(count, 2) * 0.6 * size
    return torch.cat([corners, corners + (0.1 + 0.3 * torch.rand(count, 2)) * size], 1)


def make_random_batch(counts=(2, 1), sizes=((96, 64),)):
    images, targets = [], []
    for index, count in enumerate(counts):
        width, height = sizes[index % len(sizes)]
        images.append(torch.rand(3, height, width))
        labels = torch.randint(1, CLASSES + 1, (count,))
        targets.append({"boxes": make_random_boxes(count, width, height), "labels": labels})
    return images, targets


def make_image_targets(boxes, cls_weight=1.0, reg_weight=1.0, has_background=True):
    """Return one image's `Targets` of class 1. Each weight is a scalar, or a list with one value per box."""
    ones = torch.ones(1, len(boxes))
    return Targets(
        torch.tensor([boxes], dtype=torch.float32),
        ones.long(),
        ones * torch.tensor(cls_weight),
        ones * torch.tensor(reg_weight),
        torch.tensor([has_background]),
    )


def compute_named_gradients(loss, module):
    parameters = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    values = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, values, strict=True))
