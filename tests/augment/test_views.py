import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

from semidet import UserError
from semidet.augment import AugmentSettings, Views, transform_boxes, transform_points
from semidet.augment.photometric import A  # That module disables the network version check.

GEOMETRY_ONLY = AugmentSettings(turn=0.5, rotation=20, shear=10, color=0, blur=0, noise=0, cutout=0)
SEEDS = range(40)


def make_rectangle_image(rng):
    """Return a black image of random size with one red rectangle, and that rectangle's box."""
    size = rng.integers(40, 300, 2)
    box_min = (rng.uniform(0, 0.6, 2) * size).astype(int)
    box_max = box_min + (rng.uniform(0.15, 0.4, 2) * size).astype(int)
    array = np.zeros((size[1], size[0], 3), np.uint8)
    array[box_min[1] : box_max[1], box_min[0] : box_max[0], 0] = 255
    return array, torch.tensor([[*box_min, *box_max]], dtype=torch.float32)


def find_red_points(image):
    return (image[0].int() - image[2] > 140).nonzero().flip(1) + 0.5


def get_view_size(view):
    return torch.tensor(view.image.shape[:0:-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_view_matrices_are_invertible_and_compose(seed):
    rng = np.random.default_rng(seed)
    pair, points = (
        Views(96, 160, GEOMETRY_ONLY).pair(make_rectangle_image(rng)[0], rng),
        300 * torch.rand(9, 2).double(),
    )
    weak, strong = (transform_points(points, view.matrix) for view in pair[:2])
    assert_close(transform_points(weak, pair.weak.matrix.inverse()), points)
    assert_close(transform_points(strong, pair.strong.matrix.inverse()), points)
    assert_close(transform_points(weak, pair.weak_to_strong), strong)


@pytest.mark.parametrize("seed", SEEDS)
def test_rectangle_pixels_stay_inside_the_transformed_box(seed):
    rng = np.random.default_rng(seed)
    array, box = make_rectangle_image(rng)
    pair = Views(96, 160, GEOMETRY_ONLY, canvas=(128, 96) if seed % 2 else None).pair(array, rng)
    weak, _ = transform_boxes(box, pair.weak.matrix, get_view_size(pair.weak))
    red = find_red_points(pair.weak.image)
    assert_close(torch.cat([red.amin(0) - 0.5, red.amax(0) + 0.5]), weak[0], atol=1, rtol=0)
    strong, _ = transform_boxes(weak, pair.weak_to_strong, get_view_size(pair.strong))
    red = find_red_points(pair.strong.image)
    assert ((red >= strong[:, :2] - 0.5) & (red <= strong[:, 2:] + 0.5)).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_labeled_box_stays_tight_without_rotation_or_shear(seed):
    rng, settings = np.random.default_rng(seed), GEOMETRY_ONLY.model_copy(update={"rotation": 0, "shear": 0})
    array, box = make_rectangle_image(rng)
    image, target = Views(96, 160, settings).labeled(array, {"boxes": box, "labels": torch.tensor([2])}, rng)
    assert target["labels"].tolist() == [2] * len(target["boxes"])
    for transformed in target["boxes"]:
        red = find_red_points(image)
        assert_close(torch.cat([red.amin(0) - 0.5, red.amax(0) + 0.5]), transformed, atol=1.2, rtol=0)


def test_boxes_are_clipped_and_dropped_below_min_visibility():
    boxes = torch.tensor([[10.0, 10, 30, 30], [70, 10, 90, 30], [78, 10, 98, 30], [200, 0, 220, 20]])
    shift = torch.tensor([[1.0, 0, 20], [0, 1, 0], [0, 0, 1]])
    transformed, keep = transform_boxes(boxes, shift, torch.tensor([100, 50]))
    assert keep.tolist() == [True, True, False, False]
    assert transformed[keep].tolist() == [[30, 10, 50, 30], [90, 10, 100, 30]]


def test_fill_value_is_the_mean_color():
    settings = GEOMETRY_ONLY.model_copy(update={"scale": (0.1, 0.1)})
    image = Views(64, 64, settings).pair(torch.zeros(3, 64, 64)).strong.image
    assert image.flatten(1).median(1).values.tolist() == [124, 116, 104]


def test_all_input_types_give_the_same_views():
    array = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    inputs = (array, Image.fromarray(array), tensor, tensor / 255)
    first, *others = (Views(64, 96).pair(image, np.random.default_rng(1)).strong.image for image in inputs)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("image", [torch.full((3, 8, 8), 255.0), torch.zeros(8, 8, 3), "a.jpg"])
def test_invalid_image_raises_user_error(image):
    with pytest.raises(UserError, match="An image"):
        Views().pair(image)


class ConstantImageDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.views = Views(32, 32, AugmentSettings(scale=(1, 1), shift=0, rotation=0, shear=0, noise=1))

    def __len__(self):
        return 6

    def __getitem__(self, _):
        return self.views.pair(torch.full((3, 32, 32), 0.5)).strong.image


@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process .* is multi-threaded)")
def test_workers_and_epochs_never_repeat_an_augmentation():
    loader = DataLoader(ConstantImageDataset(), batch_size=None, num_workers=2)
    assert len({image.numpy().tobytes() for _ in range(2) for image in loader}) == 12


def test_identically_seeded_ranks_differ(monkeypatch):
    images = []
    for rank in "010":
        monkeypatch.setenv("RANK", rank)
        torch.manual_seed(0)
        images.append(ConstantImageDataset()[0])
    assert torch.equal(images[0], images[2])
    assert not torch.equal(images[0], images[1])


def test_photometric_transforms_activate_independently():
    pipeline = A.Compose([A.InvertImg(p=0.5), A.ToGray(p=0.5)])
    views = Views(32, 32, AugmentSettings(scale=(2, 2)), pixels=pipeline)
    image = np.full((32, 32, 3), (200, 30, 10), np.uint8)
    assert len({tuple(views.pair(image).strong.image[:, 16, 16].tolist()) for _ in range(50)}) == 4


def test_geometric_transform_in_pipeline_raises_user_error():
    with pytest.raises(UserError, match="HorizontalFlip"):
        Views(pixels=A.Compose([A.Blur(), A.OneOf([A.HorizontalFlip()])]))


def test_unflipped_classes_disable_hflip_and_rot90():
    views, rng = (
        Views(32, 32, AugmentSettings(turn=1, scale=(1, 1), shift=0), unflipped=[2]),
        np.random.default_rng(0),
    )
    array = np.zeros((32, 32, 3), np.uint8)

    def sample_left_edges(label):
        target = {"boxes": torch.tensor([[0, 0, 8, 8]]), "labels": torch.tensor([label])}
        return {round(float(views.labeled(array, target, rng)[1]["boxes"][0, 0])) for _ in range(20)}

    assert (sample_left_edges(1), sample_left_edges(2)) == ({0, 24}, {0})
    assert all(view.matrix[0, 0] > 0 for _ in range(20) for view in views.pair(array, rng)[:2])


def test_rot90_gives_all_four_orientations_without_hflip():
    views, array = Views(32, 32, AugmentSettings(flip=False, turn=1)), np.zeros((32, 32, 3), np.uint8)
    orientations = {
        tuple(views.pair(array).strong.matrix[:2, :2].sign().flatten().tolist()) for _ in range(40)
    }
    assert orientations == {(1, 0, 0, 1), (0, -1, 1, 0), (-1, 0, 0, -1), (0, 1, -1, 0)}


def test_16_bit_pil_image_is_scaled_to_8_bits():
    image = Image.fromarray(np.full((32, 32), 2**15, np.uint16))
    assert Views(32, 32).pair(image).weak.image.unique().tolist() == [128]
