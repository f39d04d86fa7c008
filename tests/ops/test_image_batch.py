import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from semidet import UserError
from semidet.ops import image_batch
from semidet.ops.image_batch import ImageBatch
from tests.support import make_random_batch

CPU = torch.device("cpu")
TRANSFORM = GeneralizedRCNNTransform(64, 96, [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]).eval()


def test_pixels_and_boxes_equal_torchvisions():
    images, targets = make_random_batch([2] * 4, sizes=[(96, 64), (50, 131), (200, 200), (9, 8)])
    boxes = torch.stack([target["boxes"] for target in targets])
    batch, (image_list, resized_targets) = (
        ImageBatch(TRANSFORM, images, CPU, boxes),
        TRANSFORM(images, targets),
    )
    assert batch.image_shapes == image_list.image_sizes
    assert batch.tensors.is_contiguous(memory_format=torch.channels_last)
    assert_close(batch.tensors, image_list.tensors)
    assert_close(batch.boxes, torch.stack([target["boxes"] for target in resized_targets]))
    assert_close(batch.restore_boxes(batch.boxes), boxes)


@pytest.mark.usefixtures("methods")
@pytest.mark.parametrize("shapes", [[(3, 64, 80), (3, 90, 64), (1, 50, 96)], [(3, 64, 80), (3, 20, 30)]])
def test_uint8_equals_floats(shapes):
    images = [torch.randint(256, shape, dtype=torch.uint8) for shape in shapes]
    actual = ImageBatch(TRANSFORM, images, CPU)
    expected = ImageBatch(TRANSFORM, [image / 255 for image in images], CPU)
    assert actual.image_shapes == expected.image_shapes
    assert actual.tensors.is_contiguous(memory_format=torch.channels_last)
    assert_close(actual.tensors, expected.tensors)


def test_uint8_views_are_uploaded_as_one_tensor(monkeypatch):
    uploaded_shapes = []

    def record_upload(tensor, device):
        if tensor.dtype == torch.uint8:
            uploaded_shapes.append(tensor.shape)
        return tensor.to(device)

    monkeypatch.setattr(image_batch, "to_device", record_upload)
    images = [torch.zeros(3, 64, width, dtype=torch.uint8) for width in (70, 80, 90)]
    assert ImageBatch(TRANSFORM, images, torch.device("meta")).tensors.is_meta
    assert uploaded_shapes == [(3, 64, 96, 3)]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([torch.full((3, 64, 64), 200.0)], "Divide them by 255"),
        ([torch.zeros(64, 64, 3)], r"Pass \(C, H, W\)"),
        ([torch.zeros(3, 64, 64, dtype=torch.int64)], "torch.int64"),
        (["a.jpg"], "is a str"),
        ([], "no images"),
    ],
)
def test_invalid_images_are_rejected(images, message):
    with pytest.raises(UserError, match=message):
        ImageBatch(TRANSFORM, images, CPU)
