import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder

from semidet.ops.box_coder import decode_boxes, encode_boxes
from tests.support import make_random_boxes


class NegatedBoxCoder(BoxCoder):
    def encode_single(self, boxes, regions):
        return -super().encode_single(boxes, regions)

    def decode_single(self, deltas, regions):
        return super().decode_single(-deltas, regions)


@pytest.mark.parametrize("coder_class", [BoxCoder, NegatedBoxCoder])
@pytest.mark.parametrize("shape", [(0,), (7,), (3, 5)])
def test_deltas_and_boxes_equal_torchvisions(coder_class, shape):
    box_coder = coder_class((10.0, 9.0, 5.0, 4.0))
    boxes, regions = (make_random_boxes(torch.Size(shape).numel()) for _ in range(2))
    deltas = 20 * torch.randn_like(boxes)  # Some exceed `bbox_xform_clip`.
    for function, reference, values in (
        (encode_boxes, box_coder.encode_single, boxes),
        (decode_boxes, box_coder.decode_single, deltas),
    ):
        actual = function(box_coder, values.view(*shape, 4), regions.view(*shape, 4))
        assert_close(actual, reference(values, regions).view(*shape, 4))
