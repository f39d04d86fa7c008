import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from semidet.data.dedup.box_layout import have_matching_boxes
from semidet.data.dedup.nearest_neighbors import apply_dihedral_transform
from tests.data.samples import BOX, prepare_data, write_coco, write_scenes


def load_records(tmp_path, labels):
    write_scenes(tmp_path, labels)
    return prepare_data(write_coco(tmp_path, labels)).source_records


def test_most_boxes_must_match_a_box_of_the_same_class(tmp_path):
    cat, far = ("cat", BOX), ("cat", (60, 0, 90, 30))
    images = [[cat], [far, ("cat", (12, 20, 42, 50))], [("dog", BOX)], [far], [], []]
    records = load_records(tmp_path, {f"{index}.png": objects for index, objects in enumerate(images)})
    pairs = np.array([(0, 1, 0), (0, 2, 0), (0, 3, 0), (0, 4, 0), (4, 5, 0), (3, 1, 0)])
    assert have_matching_boxes(records, pairs, 0.5).tolist() == [True, False, False, False, True, True]
    assert have_matching_boxes(records, pairs, 0).tolist() == [True, False, True, False, True, True]


def test_box_orientations_match_image_orientations(tmp_path):
    grid = np.zeros((8, 8))
    grid[0, 2] = 1
    positions = [
        np.argwhere(apply_dihedral_transform(grid, orientation))[0].tolist() for orientation in range(8)
    ]
    boxes = [(12 * x, 8 * y, 12 * x + 12, 8 * y + 8) for y, x in positions]
    records = load_records(
        tmp_path, {f"{orientation}.png": [("cat", box)] for orientation, box in enumerate(boxes)}
    )
    pairs = np.array([(image, 0, orientation) for image in range(8) for orientation in range(8)])
    assert np.array_equal(have_matching_boxes(records, pairs, 0.9).reshape(8, 8), np.eye(8))


@pytest.mark.parametrize("min_iou", [0, 0.1, 0.5])
def test_sweep_and_prune_matches_brute_force(tmp_path, min_iou):
    rng = np.random.default_rng(0)
    corners = rng.integers([0, 0, 8, 30], [30, 5, 60, 40], (20, 6, 4))
    corners[..., 2:] += corners[..., :2]
    images = [
        [(str(rng.choice(["cat", "dog", "hen"])), box) for box in image_corners]
        for image_corners in corners.tolist()
    ]
    records = load_records(tmp_path, {f"{index}.png": objects for index, objects in enumerate(images)})
    pairs, expected = np.array([(a, b, 0) for a in range(20) for b in range(a)]), []
    for a, b in ((records[a], records[b]) for a, b, _ in pairs):
        ious = box_iou(torch.tensor(a.boxes).double(), torch.tensor(b.boxes).double()).numpy()
        is_match = (ious >= 1.0001 * min_iou) & (a.labels[:, None] == b.labels)
        expected.append(is_match.any(0).sum() + is_match.any(1).sum() > 6)
    assert (
        have_matching_boxes(records, pairs, 1.0001 * min_iou).tolist() == expected
        and 0 < np.mean(expected) < 1
    )
