import numpy as np
import pytest
import torch

from semidet.augment import Paster
from semidet.augment.copy_paste import MAX_BACKGROUND_REUSES, estimate_paste_count
from tests.support import make_image_targets, make_random_boxes


def make_sample(label, box_count=1):
    """Return an image whose boxes are filled with the value `label`, and its target."""
    image, boxes = (
        torch.zeros(3, 96, 128, dtype=torch.uint8),
        make_random_boxes(box_count, 64, 64).round() + 10,
    )
    for left, top, right, bottom in boxes.int():
        image[:, top:bottom, left:right] = label
    return image, {"boxes": boxes, "labels": torch.full((box_count,), label)}


@pytest.mark.parametrize("seed", range(5))
def test_pasted_pixels_and_boxes_correspond(seed):
    torch.manual_seed(seed)
    paster = Paster()
    rng = np.random.default_rng(seed)
    pasted_count = 0
    for index in range(30):
        original = make_sample(1 + index % 3, box_count=1 + index % 2)
        before = original[0].clone()
        image, target = paster.into_view(*original, rng)
        assert torch.equal(original[0], before)
        pasted_count += target["pasted"].sum()
        assert torch.equal(target["boxes"][~target["pasted"]], original[1]["boxes"])
        unboxed_pixels = image.clone()
        for (left, top, right, bottom), label, is_ignored, _ in zip(*target.values(), strict=True):
            window = np.s_[:, int(top) : int(bottom), int(left) : int(right)]
            assert is_ignored or (image[window] == label).float().mean() > 0.6
            unboxed_pixels[window] = 0
        assert not unboxed_pixels.any()
    assert pasted_count > 30


def test_rare_class_is_pasted_as_often_as_a_common_class():
    paster, rng = Paster(), np.random.default_rng(0)
    targets = [paster.into_view(*make_sample(1 if index % 10 else 2), rng)[1] for index in range(200)]
    assert 0.35 < torch.cat([target["labels"][1:] == 2 for target in targets]).float().mean() < 0.65


def test_weights_are_pasted_with_objects_and_ignore_regions_are_not_pasted():
    paster, image = Paster(), torch.zeros(3, 96, 128, dtype=torch.uint8)
    original = make_image_targets(
        [[5, 5, 20, 20], [100, 70, 120, 90]], cls_weight=[1, 0], reg_weight=[0.25, 0]
    )
    _, result = paster.paste_into_batch([image] * 2, original.concatenate(original))
    assert result.accepted_mask.sum(1).tolist()[0] == 1 < result.accepted_mask[1].sum()
    assert result.ignore_mask.sum(1).tolist() == [1, 1]
    assert (result.reg_weight[result.accepted_mask] == 0.25).all()


def test_zero_probability_pastes_nothing():
    paster = Paster(probability=0)
    assert all(len(paster.into_view(*make_sample(1))[1]["labels"]) == 1 for _ in range(5))


def test_recent_image_replaces_one_without_known_background():
    paster, (dark, light) = (
        Paster(),
        (torch.full((3, 64, 64), value, dtype=torch.uint8) for value in (10, 200)),
    )
    ignored_only = make_image_targets([[5, 5, 20, 20]], cls_weight=0.0, has_background=False)
    (image,), targets = paster.paste_into_batch([light], ignored_only)
    assert torch.equal(image, light) and not targets.has_background
    paster.paste_into_batch([dark], make_image_targets([[30, 30, 40, 40]]))
    (image,), targets = paster.paste_into_batch([light], ignored_only)
    assert torch.equal(image, dark) and targets.has_background
    assert targets.boxes[0, 0].tolist() == [30, 30, 40, 40]
    has_background = [
        bool(paster.paste_into_batch([light], ignored_only)[1].has_background)
        for _ in range(MAX_BACKGROUND_REUSES)
    ]
    assert has_background == [True] * (MAX_BACKGROUND_REUSES - 1) + [False]


def test_keep_positions_pastes_at_the_original_position_after_a_state_round_trip():
    paster, rng = Paster(keep_positions=True), np.random.default_rng(0)
    image, box = torch.zeros(3, 96, 128, dtype=torch.uint8), torch.tensor([[90.0, 10, 110, 30]])
    paster.into_view(image, {"boxes": box, "labels": torch.tensor([1])}, rng)
    restored = Paster(keep_positions=True)
    restored.load_state_dict(paster.state_dict())
    _, target = restored.into_view(image, {"boxes": box[:0], "labels": torch.tensor([])}, rng)
    assert torch.equal(target["boxes"], box)


@pytest.mark.parametrize(("side", "expected_count"), [(4, 24), (24, 12), (48, 6)])
def test_smaller_objects_are_pasted_more_often(side, expected_count):
    paster, rng = Paster(), np.random.default_rng(0)
    image = torch.zeros(3, 300, 340, dtype=torch.uint8)
    target = {"boxes": torch.tensor([[50.0, 50, 50 + side, 50 + side]]), "labels": torch.tensor([1])}
    counts = [int(paster.into_view(image, target, rng)[1]["pasted"].sum()) for _ in range(40)]
    assert np.mean(counts[10:]) == pytest.approx(expected_count, rel=0.15)
    assert estimate_paste_count(np.array([side]), (340, 300)) == pytest.approx(expected_count, rel=0.15)
