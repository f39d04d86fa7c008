import pytest
import torch

from semidet.modeling import build_adapter
from semidet.modeling.families.faster_rcnn import enable_iou_aware_training, prepare_compact_model
from tests.support import build_tiny_detector, disable_sampling, make_image_targets


@pytest.mark.parametrize(("shift", "score"), [(0.0, 1.0), (0.25, 0.4), (2.0, 0.1)])
def test_target_score_follows_the_iou_of_the_refined_box(shift, score):
    """The only region is the box itself, which the head moves sideways by `shift` of its width."""
    detector = disable_sampling(build_tiny_detector())
    enable_iou_aware_training(detector)
    detector.rpn.score_thresh, predictor = 2.0, detector.roi_heads.box_predictor
    for weight in predictor.parameters():
        weight.detach().zero_()
    predictor.bbox_pred.bias.detach()[::4] = shift * detector.roi_heads.box_coder.weights[0]
    (terms,) = build_adapter(detector).compute_losses(
        [torch.rand(3, 64, 96)], make_image_targets([[10, 10, 50, 50]]), [1]
    )
    (gradient,) = torch.autograd.grad(terms["loss_classifier"], predictor.cls_score.bias)
    assert (1 / len(gradient) - gradient).tolist() == pytest.approx([1 - score, score, 0, 0], abs=1e-5)


def test_compact_model_has_more_positive_anchors_and_heavier_rpn_losses():
    detector = disable_sampling(build_tiny_detector())
    inputs = (
        [torch.rand(3, 64, 96)],
        make_image_targets([[8, 0, 48, 34], [50, 20, 86, 60], [3, 40, 21, 58]]),
        [1],
    )

    def compute_rpn_loss():
        return build_adapter(detector).compute_losses(*inputs)[0]["loss_rpn_box_reg"].item()

    default_loss = compute_rpn_loss()
    prepare_compact_model(detector)
    assert compute_rpn_loss() > 4 * default_loss
    detector.rpn.proposal_matcher.high_threshold = 0.7
    assert compute_rpn_loss() == pytest.approx(4 * default_loss)
