import torch

from semidet.modeling.build import freeze_stages
from semidet.modeling.families.faster_rcnn import share_box_regression
from semidet.modeling.families.ssd import share_class_scores
from tests.modeling.support import build_family_detector
from tests.support import build_tiny_detector, make_random_batch


def test_frozen_stages_include_the_stem():
    detector = build_tiny_detector()
    freeze_stages(detector, 2)
    body = detector.backbone.body
    assert {name.split(".")[0] for name, weight in body.named_parameters() if weight.requires_grad} == {
        "layer3"
    }


def test_shared_regression_stays_equal_across_classes_during_training():
    detector = build_tiny_detector()
    share_box_regression(detector)
    rows = detector.roi_heads.box_predictor.bbox_pred.weight.detach().unflatten(0, (-1, 4))
    initial_rows, optimizer = rows.clone(), torch.optim.AdamW(detector.parameters())
    for _ in range(3):
        sum(detector(*make_random_batch([1])).values()).backward()
        optimizer.step()
    assert not torch.allclose(rows, initial_rows)
    torch.testing.assert_close(rows, rows[:1].expand_as(rows))


def test_shared_class_scores_tie_foreground_but_not_background_logits():
    detector = build_family_detector("ssd")
    share_class_scores(detector)
    rows = detector.head.classification_head.module_list[0][1].weight.detach().unflatten(0, (3, -1))
    initial_rows, optimizer = rows.clone(), torch.optim.AdamW(detector.parameters())
    sum(detector(*make_random_batch([4])).values()).backward()
    optimizer.step()
    assert not torch.allclose(rows[:, 1:], initial_rows[:, 1:])
    assert torch.equal(rows[0, 1:], rows[2, 1:])
    assert not torch.allclose((rows - initial_rows)[0, 0], (rows - initial_rows)[2, 0], atol=1e-4)
