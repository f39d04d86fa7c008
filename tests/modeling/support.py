"""A tiny detector of each family."""

import torch
from torch import nn

from semidet.modeling import build_adapter, build_detector
from semidet.semisup.labeled_targets import build_labeled_targets
from tests.support import CLASSES, SPEC, disable_sampling, randomize_norms

SIZES = [(96, 64), (70, 101), (40, 40)]
ONE_STAGE = {"fpn_channels": 32, "head_depth": 1, "score_floor": 0.001, "max_detections": 20}


def make_family_spec(family, **overrides):
    family_fields = {} if family == "faster_rcnn" else ONE_STAGE
    return SPEC.model_copy(
        update={"family": family, "fixed_size": (96, 64) if family == "ssd" else None}
        | family_fields
        | overrides
    )


def build_family_detector(family, **overrides):
    """Build a detector with deterministic losses, and scores too far apart for rounding to reorder them."""
    detector = randomize_norms(build_detector(make_family_spec(family, **overrides)))
    if family == "faster_rcnn":
        nn.init.normal_(disable_sampling(detector).rpn.head.cls_logits.weight, std=0.1)
    return detector


def compute_adapter_losses(detector, images, targets):
    padded_targets = build_labeled_targets(images, targets, CLASSES, torch.device("cpu"))
    return build_adapter(detector).compute_losses(images, padded_targets, [len(images)])[0]
