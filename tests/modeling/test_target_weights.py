"""Gradients show which loss reads which target weight, and that ignore regions are never negatives."""

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_iou

from semidet.modeling import build_adapter, roi_heads, rpn
from semidet.ops.feature_pyramid import FeaturePyramid
from tests.support import build_tiny_detector, compute_named_gradients, disable_sampling, make_image_targets

LEFT, RIGHT = [6, 10, 38, 44], [56, 16, 90, 50]
CLASS_LAYERS = ("rpn.head.cls_logits.weight", "roi_heads.box_predictor.cls_score.weight")
REGRESSION_LAYERS = ("rpn.head.bbox_pred.weight", "roi_heads.box_predictor.bbox_pred.weight")


@pytest.fixture
def compute_loss():
    detector, image = disable_sampling(build_tiny_detector(train_proposals=200)), torch.rand(3, 64, 96)
    return lambda targets: (
        detector,
        sum(build_adapter(detector).compute_losses([image], targets, [1])[0].values()),
    )


@pytest.mark.parametrize("weight", [0.0, 0.25])
def test_reg_weight_scales_only_the_regression_loss(compute_loss, weight):
    full, scaled = (
        compute_named_gradients(*compute_loss(make_image_targets([LEFT], reg_weight=value))[::-1])
        for value in (1.0, weight)
    )
    for name in CLASS_LAYERS:
        assert full[name].any()
        assert_close(scaled[name], full[name])
    for name in REGRESSION_LAYERS:
        assert full[name].any()
        assert_close(scaled[name], weight * full[name])


def test_cls_weight_scales_only_the_classification_loss(compute_loss):
    full, scaled = (
        compute_named_gradients(
            *compute_loss(make_image_targets([LEFT], cls_weight=value, has_background=False))[::-1]
        )
        for value in (1.0, 0.5)
    )
    for name in CLASS_LAYERS:
        assert_close(scaled[name], 0.5 * full[name])
    for name in REGRESSION_LAYERS:
        assert_close(scaled[name], full[name])


def compute_objectness_gradients(compute_loss, monkeypatch, targets):
    """Return the regions and their gradients toward background, for the RPN and for the box head."""
    calls = {}

    def spy(module, name):
        def call(*args, original=getattr(module, name)):  # noqa: B008
            calls[name] = args, original(*args)
            return calls[name][1]

        patch.setattr(module, name, call)

    with monkeypatch.context() as patch:
        for module, name in (
            (FeaturePyramid, "generate_anchors"),
            (rpn, "run_dense_head"),
            (roi_heads, "_run_box_branch"),
        ):
            spy(module, name)
        _, loss = compute_loss(targets)
    levels = [logits for logits, _ in calls["run_dense_head"][1]]
    (*_, (regions, _)), (logits, _) = calls["_run_box_branch"]
    *anchor_grads, roi_grads = torch.autograd.grad(loss, [*levels, logits])
    return (calls["generate_anchors"][1][0], torch.cat(anchor_grads, 1)[0]), (regions[0], -roi_grads[0, :, 0])


def test_ignore_region_is_not_trained_as_background(compute_loss, monkeypatch):
    with_ignore_region, without_box = (
        make_image_targets([LEFT, RIGHT], cls_weight=[1.0, 0.0]),
        make_image_targets([LEFT]),
    )
    for targets, has_gradient in ((with_ignore_region, False), (without_box, True)):
        for regions, gradient in compute_objectness_gradients(compute_loss, monkeypatch, targets):
            left, right = box_iou(torch.tensor([LEFT, RIGHT]).float(), regions)
            assert (right > 0.5).any()
            assert (gradient[right > 0.5] != 0).any() == has_gradient
            assert (gradient[(left == 0) & (right == 0)] > 0).any()
            assert gradient[left.argmax()] < 0
