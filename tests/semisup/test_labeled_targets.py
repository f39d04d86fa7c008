import pytest
import torch

from semidet import UserError
from semidet.semisup.labeled_targets import build_labeled_targets


def build_targets(boxes, labels, **flags):
    target = {"boxes": boxes, "labels": labels, **flags}
    tensors = {key: torch.tensor(value) for key, value in target.items()}
    return build_labeled_targets([torch.zeros(3, 40, 60)], [tensors], 3, torch.device("cpu"))


def test_crowd_and_difficult_boxes_become_ignore_regions():
    targets = build_targets([[0, 0, 9, 9]] * 3, [1, 2, 3], iscrowd=[0, 1, 0], difficult=[False, False, True])
    assert targets.accepted_mask.tolist() == [[True, False, False]]
    assert targets.ignore_mask.tolist() == [[False, True, True]]


def test_box_outside_its_image_is_dropped():
    assert build_targets([[45, 0, 55, 9], [0, 45, 9, 55]], [1, 1]).accepted_mask.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("box", "label", "message"),
    [
        ([0, 0, torch.nan, 9], 1, "must be finite"),
        ([20, 20, 5, 5], 1, "x1 < x2"),
        ([0, 0, 9, 9], 0, "0 is background"),
        ([0, 0, 9, 9], 4, "from 1 to 3"),
        ([0, 0, 9], 1, r"\(N, 4\)"),
    ],
)
def test_invalid_target_error_states_the_constraint(box, label, message):
    with pytest.raises(UserError, match=message):
        build_targets([box], [label])
