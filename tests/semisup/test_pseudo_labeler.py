import pytest
import torch

from semidet.augment import View, ViewPair
from semidet.semisup.box_voting import apply_nms_and_box_voting
from semidet.semisup.pseudo_label_cache import PseudoLabelCache
from semidet.semisup.pseudo_labeler import PseudoLabeler, transform_targets
from semidet.structures.targets import Candidates, one_hot
from tests.support import make_image_targets

LEFT, MIDDLE, RIGHT = [0, 0, 40, 40], [50, 0, 90, 40], [100, 0, 140, 40]


def make_pseudo_boxes(*rows):
    """Return the pseudo-boxes of one image from `rows` of box, label and score."""
    boxes, labels, scores = (torch.tensor([column]) for column in zip(*rows, strict=True))
    return apply_nms_and_box_voting(
        Candidates(boxes.float(), labels, scores, scores, one_hot(labels, 3)), 0.3
    )


def test_nms_keeps_one_label_per_object():
    targets = PseudoLabeler(2, 0.3, 0.4)(make_pseudo_boxes((LEFT, 1, 0.4), ([1, 0, 41, 40], 2, 0.5)))
    assert targets.labels[targets.labels > 0].tolist() == [2]


def test_score_selects_accepted_ignored_or_background():
    targets = PseudoLabeler(1, 0.7, 0.4)(
        make_pseudo_boxes((LEFT, 1, 0.7), (MIDDLE, 1, 0.5), (RIGHT, 1, 0.05))
    )
    assert targets.boxes[targets.accepted_mask].round().tolist() == [LEFT]
    assert targets.boxes[targets.ignore_mask].round().tolist() == [MIDDLE]


def test_reg_weight_depends_on_voter_iou_not_score():
    scattered = [(LEFT, 1, 0.99), ([10, 0, 50, 40], 1, 0.9), ([0, 10, 40, 50], 1, 0.9)]
    clustered = [(RIGHT, 1, 0.71), ([101, 0, 141, 40], 1, 0.2), ([100, 1, 140, 41], 1, 0.2)]
    targets = PseudoLabeler(1, 0.7, 0.4)(make_pseudo_boxes(*scattered, *clustered))
    assert targets.cls_weight.tolist() == [[1, 1]]
    assert targets.reg_weight.tolist() == [[0, 1]]


def test_box_voting_averages_overlapping_candidates():
    targets = PseudoLabeler(1, 0.7, 0.4)(
        make_pseudo_boxes((LEFT, 1, 0.9), ([2, 0, 42, 40], 1, 0.8), (RIGHT, 1, 0.1))
    )
    left, top, right, bottom = targets.boxes[0, 0].tolist()
    assert 0.5 < left < 1
    assert (top, right - left, bottom) == pytest.approx((0, 40, 40))


def test_min_score_rejects_boxes_in_images_without_objects():
    labeler = PseudoLabeler(1, None, 0.4)
    labeler.update_labeled_counts(torch.tensor([[1, 1]]), torch.tensor([[True, True]]))
    targets = labeler(make_pseudo_boxes((LEFT, 1, 0.35), (MIDDLE, 1, 0.1)))
    assert not targets.accepted_mask.any()


def test_targets_transform_from_weak_to_strong_view():
    image = torch.zeros(3, 60, 150, dtype=torch.uint8)
    hflip_matrix, scale_matrix = (
        torch.tensor([[-1.0, 0, 150], [0, 1, 0], [0, 0, 1]]),
        torch.tensor([2.0, 2, 1]).diag(),
    )
    cache = PseudoLabelCache()
    # The second call hits the cache, so its boxes are still in the first view's coordinates.
    for weak_matrix in (hflip_matrix, torch.eye(3)):
        pair = ViewPair(View(image, weak_matrix), View(image, scale_matrix), id="a")
        strong = cache.get_targets([pair], 0, lambda _: make_image_targets([LEFT, RIGHT]))
        assert strong.boxes[strong.accepted_mask].tolist() == [[20, 0, 100, 60]]


def test_rot90_keeps_reg_weight_and_shear_zeroes_it():
    image, shear_matrix = torch.zeros(3, 150, 150, dtype=torch.uint8), torch.eye(3)
    shear_matrix[0, 1] = 0.05
    views = [View(image, torch.tensor([[0.0, -1, 150], [1, 0, 0], [0, 0, 1]])), View(image, shear_matrix)]
    strong = transform_targets(
        make_image_targets([LEFT]).concatenate(make_image_targets([LEFT])), [torch.eye(3)] * 2, views
    )
    assert strong.cls_weight.tolist() == [[1], [1]]
    assert strong.reg_weight.tolist() == [[1], [0]]
