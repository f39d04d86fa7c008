import pytest
import torch
from torchvision.ops import nms

from semidet.ops.nms import batched_nms
from tests.support import make_random_boxes

pytestmark = pytest.mark.usefixtures("methods")


@pytest.mark.parametrize(("count", "group_count"), [(1, 1), (50, 1), (900, 2), (900, 200), (5000, 3)])
def test_each_group_equals_torchvisions_nms(count, group_count):
    boxes, scores, groups = (
        make_random_boxes(count),
        torch.rand(count),
        torch.randint(-1, group_count, (count,)),
    )
    expected = torch.zeros(count, dtype=torch.bool)
    for group in range(group_count):
        indices = (groups == group).nonzero()[:, 0]
        expected[indices[nms(boxes[indices], scores[indices], 0.4)]] = True
    assert torch.equal(batched_nms(boxes, scores, groups, 0.4), expected)


@pytest.mark.parametrize("count", [0, 5])
def test_excluded_boxes_are_not_kept(count):
    keep_mask = batched_nms(make_random_boxes(count), torch.rand(count), torch.full((count,), -1), 0.5)
    assert keep_mask.tolist() == [False] * count
