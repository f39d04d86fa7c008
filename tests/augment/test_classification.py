import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as TF

from semidet.augment.classification import OPERATIONS, strong_augment, weak_augment
from semidet.errors import UserError

parametrize_augment = pytest.mark.parametrize("augment", [weak_augment, strong_augment])
NO_FLIP_OR_SHIFT = {"flip": False, "max_shift": 0}


@parametrize_augment
@pytest.mark.parametrize("shape", [(60, 3, 12, 16), (60, 1, 8, 8), (3, 9, 9), (0, 3, 8, 8), (60, 3, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_shape_dtype_and_range_are_preserved_and_input_is_not_mutated(augment, shape, dtype):
    images = TF.to_dtype(torch.rand(shape), dtype, scale=True)
    before = images.clone()
    result = augment(images)
    assert result.shape == shape and result.dtype == dtype and torch.equal(images, before)
    assert ((result >= 0) & (result <= (255 if dtype == torch.uint8 else 1))).all()


@parametrize_augment
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_pil_input_returns_pil_image(augment, mode):
    result = augment(Image.new(mode, (12, 8), "white"))
    assert (result.mode, result.size) == (mode, (12, 8))


@parametrize_augment
def test_images_are_sampled_independently_and_reproducibly(augment):
    images = torch.rand(1, 3, 32, 32).expand(20, -1, -1, -1)
    first, second = (augment(images, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second) and len(first.unique(dim=0)) > 15
    assert not torch.equal(augment(images), augment(images))


@pytest.mark.parametrize("flip", [False, True])
def test_weak_views_are_exactly_the_crops_of_the_reflection_padded_image(flip):
    image = torch.randn(1, 1, 8, 16)
    padded = F.pad(image, (2, 2, 1, 1), mode="reflect")
    crops = torch.cat([padded[..., y : y + 8, x : x + 16] for y in range(3) for x in range(5)])
    expected = torch.cat([crops, crops.flip(3)]) if flip else crops
    assert torch.equal(
        weak_augment(image.expand(600, -1, -1, -1), flip=flip).unique(dim=0), expected.unique(dim=0)
    )


def test_cutout_fills_one_gray_square_that_may_cross_the_border():
    result = strong_augment(torch.ones(200, 1, 16, 16), num_ops=0, **NO_FLIP_OR_SHIFT)
    assert result.unique().tolist() == [0.5, 1]
    areas = (result == 0.5).sum((1, 2, 3))
    assert areas.max() == 64 and areas.min() >= 16


def test_strong_augment_with_all_steps_disabled_is_the_identity():
    images = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    assert torch.equal(strong_augment(images, num_ops=0, cutout=0, **NO_FLIP_OR_SHIFT), images)


def test_strong_augment_changes_images_more_than_weak_augment():
    images = F.interpolate(torch.rand(100, 3, 3, 3), size=32, mode="bilinear")
    weak, strong = (
        (augment(images, flip=False) - images).abs().mean() for augment in (weak_augment, strong_augment)
    )
    assert strong > 2 * weak


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"identity", "autocontrast", "equalize"}))
def test_operation_uses_per_image_strength(name):
    images = torch.randint(256, (2, 3, 16, 16)) / 255
    result = OPERATIONS[name](images, torch.tensor([0.0, 1.0]).view(2, 1, 1, 1))
    torch.testing.assert_close(result[0], images[0])
    assert (result[1] - images[1]).abs().mean() > 0.02


def test_rotation_is_rigid_on_a_wide_image():
    image = F.interpolate(torch.rand(1, 1, 4, 8), size=(32, 64), mode="bilinear")
    actual = OPERATIONS["rotate"](image, torch.ones(1, 1, 1, 1))
    expected = TF.rotate(image, 30, TF.InterpolationMode.BILINEAR)
    torch.testing.assert_close(actual[..., 10:22, 24:40], expected[..., 10:22, 24:40], atol=1e-4, rtol=0)


def test_posterize_keeps_four_bits_at_full_strength():
    image = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    expected = TF.pil_to_tensor(ImageOps.posterize(TF.to_pil_image(image), 4))
    torch.testing.assert_close(OPERATIONS["posterize"](image / 255, torch.ones(1, 1, 1)), expected / 255)


def test_autocast_does_not_change_the_result():
    images = torch.rand(60, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        result = strong_augment(images, generator=torch.Generator().manual_seed(0))
    assert torch.equal(result, strong_augment(images, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    ("images", "kwargs", "message"),
    [
        (torch.zeros(8, 8), {}, r"\(C, H, W\).*got \(8, 8\)"),
        (torch.zeros(8, 8, 3), {}, "1 or 3 channels"),
        (torch.zeros(3, 8, 8).numpy(), {}, "tensor or a PIL image"),
        (torch.zeros(3, 8, 8).long(), {}, "uint8 or floating point"),
        (torch.full((3, 8, 8), -2.0), {}, "Normalize after augmenting"),
        (Image.new("P", (8, 8)), {}, "mode L or RGB"),
        (torch.zeros(3, 8, 8), {"magnitude": 9}, "magnitude must be between 0 and 1"),
        (torch.zeros(3, 8, 8), {"max_shift": 4}, "max_shift must be between 0 and 1"),
    ],
)
def test_invalid_argument_error_states_the_constraint(images, kwargs, message):
    with pytest.raises(UserError, match=message):
        strong_augment(images, **kwargs)
