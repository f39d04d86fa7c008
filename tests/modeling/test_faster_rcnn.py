"""The adapter against stock torchvision, on whole detectors."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import MultiScaleRoIAlign

from semidet.modeling import build_adapter, rpn
from tests.modeling.support import SIZES, build_family_detector, compute_adapter_losses
from tests.support import (
    CLASSES,
    build_tiny_detector,
    compute_named_gradients,
    disable_sampling,
    make_random_batch,
    randomize_norms,
)

SMALL = {
    "num_classes": CLASSES + 1,
    "min_size": 64,
    "max_size": 96,
    "rpn_post_nms_top_n_train": 8,
    "rpn_post_nms_top_n_test": 8,
}


def make_torchvision_builder(name):
    return lambda: randomize_norms(getattr(detection, name)(weights=None, weights_backbone=None, **SMALL))


def build_single_level_detector():
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, stride=8), nn.GroupNorm(2, 8))
    backbone.out_channels = 8
    anchors, pooler = AnchorGenerator(((16, 32),), ((0.5, 1.0),)), MultiScaleRoIAlign(["0"], 3, 2)
    return detection.FasterRCNN(backbone, rpn_anchor_generator=anchors, box_roi_pool=pooler, **SMALL)


def make_custom_module_builder(path):
    """Return a builder of a detector whose submodule at `path` is a subclass that doubles its output."""

    def double(value):
        return 2 * value if isinstance(value, torch.Tensor) else type(value)(map(double, value))

    def build():
        detector = build_tiny_detector()
        module = detector.get_submodule(path)
        base_class = type(module)
        module.__class__ = type(
            "Custom", (base_class,), {"forward": lambda *args: double(base_class.forward(*args))}
        )
        return detector

    return build


def build_custom_stage_detector():
    detector = build_tiny_detector()

    def filter_to_five(*args):
        return tuple(
            [tensor[:5] for tensor in outputs] for outputs in RegionProposalNetwork.filter_proposals(*args)
        )

    def postprocess_scaled_logits(self, logits, *args):
        return RoIHeads.postprocess_detections(self, 3 * logits, *args)

    detector.rpn.__class__ = type("Custom", (RegionProposalNetwork,), {"filter_proposals": filter_to_five})
    detector.roi_heads.__class__ = type(
        "Custom", (RoIHeads,), {"postprocess_detections": postprocess_scaled_logits}
    )
    return detector


CUSTOM_MODULES = ("rpn.head", "rpn.anchor_generator", "roi_heads.box_roi_pool", "roi_heads.box_head")
BUILDERS = ("fasterrcnn_resnet50_fpn_v2", "fasterrcnn_mobilenet_v3_large_320_fpn")
DETECTORS = {
    "single level": build_single_level_detector,
    "custom stages": build_custom_stage_detector,
    **{f"custom {path}": make_custom_module_builder(path) for path in CUSTOM_MODULES},
    **{name: make_torchvision_builder(name) for name in BUILDERS},
}


def spread_scores(detector):
    """New heads score all anchors almost alike, so rounding would decide between them."""
    nn.init.normal_(detector.rpn.head.cls_logits.weight, std=0.1)
    return detector


def assert_training_equals_torchvision(detector, images, targets):
    detector = disable_sampling(spread_scores(detector)).train()
    reference = copy.deepcopy(detector)
    actual, expected = compute_adapter_losses(detector, images, targets), reference(images, targets)
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    actual_grads, expected_grads = (
        compute_named_gradients(sum(actual.values()), detector),
        compute_named_gradients(sum(expected.values()), reference),
    )
    for name, gradient in expected_grads.items():
        assert (actual_grads[name] - gradient).norm() <= 1e-5 + 0.02 * gradient.norm(), name


@pytest.mark.parametrize("name", DETECTORS)
def test_losses_gradients_and_detections_equal_torchvisions(name):
    detector, (images, targets) = DETECTORS[name](), make_random_batch([3, 0, 1], SIZES)
    # A deep, random network with trainable BatchNorm amplifies rounding errors beyond any tolerance.
    if name in BUILDERS:
        for norm in detector.backbone.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.eval().train = lambda mode: None
    assert_training_equals_torchvision(detector, images, targets)
    with torch.no_grad():
        expected = detector.eval()(images)
    assert all(len(result["boxes"]) for result in expected)
    assert_close(build_adapter(detector).detect(images), expected, atol=1e-2, rtol=1e-4)


@pytest.mark.usefixtures("methods")
@pytest.mark.parametrize("counts", [(3, 0, 1), (0, 0)])
def test_sparse_rpn_head_trains_like_torchvision(monkeypatch, counts):
    monkeypatch.setattr(rpn, "should_use_sparse_head", lambda *_: True)
    assert_training_equals_torchvision(build_tiny_detector(), *make_random_batch(counts, SIZES))


@pytest.mark.usefixtures("methods")
def test_no_proposals_and_no_boxes_give_finite_losses_and_no_detections():
    detector, (images, targets) = build_tiny_detector(), make_random_batch([0, 0])
    detector.rpn.score_thresh = 0.99
    losses = compute_adapter_losses(detector, images, targets)
    assert all(
        gradient.isfinite().all()
        for gradient in compute_named_gradients(sum(losses.values()), detector).values()
    )
    assert losses["loss_classifier"] == 0
    assert [result["boxes"].shape for result in build_adapter(detector.eval()).detect(images)] == [(0, 4)] * 2


def test_boxes_stay_float32_under_autocast():
    """In bf16, a 5 px box at x = 1101 has no width."""
    detector, images = build_tiny_detector(min_size=32, max_size=1216), [torch.rand(3, 32, 1216)]
    targets = [{"boxes": torch.tensor([[1101.0, 8, 1106, 13]]), "labels": torch.tensor([1])}]
    with torch.autocast("cpu", torch.bfloat16):
        losses = compute_adapter_losses(detector, images, targets)
        result = build_adapter(detector.eval()).detect(images)[0]
    assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses.values())
    assert all(anchors.dtype == torch.float32 for anchors in detector.rpn.anchor_generator.cell_anchors)
    assert result["boxes"].dtype == torch.float32
    assert not torch.equal(result["boxes"], result["boxes"].bfloat16().float())


def test_every_weight_gets_a_gradient_under_autocast():
    detector = build_tiny_detector(min_size=256, max_size=256)
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(compute_adapter_losses(detector, *make_random_batch(sizes=[(256, 256)])).values())
    assert all(gradient.any() for gradient in compute_named_gradients(loss, detector).values())


def test_custom_stages_are_named_in_warnings():
    assert not build_adapter(build_tiny_detector()).compatibility_warnings
    assert [
        warning.split()[0] for warning in build_adapter(build_custom_stage_detector()).compatibility_warnings
    ] == [
        "detector.rpn",
        "detector.roi_heads",
    ]


@pytest.mark.parametrize("is_built_from_spec", [True, False])
def test_thin_first_image_does_not_set_the_pooler_scales(is_built_from_spec):
    detector, thin = build_tiny_detector().eval(), [torch.rand(3, 20, 96)]
    if is_built_from_spec:
        detector(thin)
    else:
        detector.roi_heads.box_roi_pool = MultiScaleRoIAlign(["0", "1"], 7, 2)
        build_adapter(detector).detect(thin)
    assert detector.roi_heads.box_roi_pool.scales == [1 / 8, 1 / 16]


def test_anchor_cache_follows_a_modified_generator():
    detector, batch = build_family_detector("faster_rcnn"), make_random_batch()
    generator = detector.rpn.anchor_generator
    with torch.inference_mode():
        compute_adapter_losses(detector, *batch)
    generator.cell_anchors = [2 * anchors for anchors in generator.cell_anchors]
    assert_close(compute_adapter_losses(detector, *batch), detector(*batch), atol=1e-4, rtol=1e-3)
