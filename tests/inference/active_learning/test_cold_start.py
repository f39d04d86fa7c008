from itertools import islice

import numpy as np
import pytest

from semidet.data import Records
from semidet.data.dedup.fingerprints import compute_fingerprints_strict
from semidet.inference.active_learning import facility_location
from semidet.inference.active_learning.cold_start import rank_by_diversity
from semidet.modeling.patch_encoder import GRID_SIZE
from tests.data.samples import add_square, make_scene, save_image

FEATURE_DIM = 32


def make_patches(rng, camera, object_class):
    """Return a fixed camera's cluttered background, with an object at a random position unless None."""
    patches = np.random.default_rng([0, camera]).normal(size=(GRID_SIZE, GRID_SIZE, FEATURE_DIM))
    if object_class is not None:
        row, column = rng.integers(1, GRID_SIZE - 3, 2)
        patches[row : row + 3, column : column + 3] = np.random.default_rng([1, object_class]).normal(
            size=FEATURE_DIM
        )
    exposure = rng.uniform(0.5, 2)
    return (exposure * rng.normal(patches, 0.1)).reshape(-1, FEATURE_DIM).astype(np.float32)


def select_classes(directory, object_classes, count, camera_count=1, labeled_classes=()):
    """Return the object class and reason of each pick, and the number of images that were encoded."""
    rng = np.random.default_rng(0)
    patches_by_path = {}
    for index, object_class in enumerate([*object_classes, *labeled_classes]):
        image = make_scene(index % camera_count, (32, 32))
        if object_class is not None:
            image = add_square(image, *rng.integers(28, size=2), side=4)
        path = str(save_image(directory / f"{index}.png", image))
        patches_by_path[path] = make_patches(rng, index % camera_count, object_class)
    records = Records.from_paths(list(patches_by_path))
    encoded_records = []

    def get_patches(selected):
        encoded_records.extend(selected)
        return (patches_by_path[record.path] for record in selected)

    unlabeled = compute_fingerprints_strict(records[: len(object_classes)])
    ranking = rank_by_diversity(get_patches, unlabeled, list(records[len(object_classes) :]), count)
    picks = [(object_classes[index], reason) for index, reason in islice(ranking, count)]
    return *zip(*picks, strict=True), len(encoded_records)


@pytest.mark.parametrize("camera_count", [1, 3])
def test_rare_objects_precede_repeated_ones_and_empty_frames(tmp_path, camera_count):
    classes, _, _ = select_classes(tmp_path, [None] * 50 + [0] * 20 + [1] * 3 + [2] * 2, 5, camera_count)
    assert set(classes[:3]) == {0, 1, 2} and None not in classes


def test_empty_frames_fill_the_count_and_are_named(tmp_path):
    classes, reasons, _ = select_classes(tmp_path, [None] * 10 + [0], 2)
    assert classes == (0, None)
    assert reasons[0] == "foreground in 5% of it; represents 1 image"
    assert reasons[1].startswith("background only")


@pytest.mark.parametrize("labeled_class", [0, 1])
def test_labeled_objects_are_selected_later(tmp_path, labeled_class):
    classes, _, _ = select_classes(tmp_path, [0, 1] * 5, 1, labeled_classes=[labeled_class])
    assert classes == (1 - labeled_class,)


def test_large_set_is_sampled_without_losing_rare_events(tmp_path, monkeypatch):
    monkeypatch.setattr(facility_location, "MAX_CANDIDATES", 20)
    classes, _, encoded_count = select_classes(tmp_path, [None] * 200 + [0, 1, 2], 3)
    assert set(classes) == {0, 1, 2} and encoded_count == 20


def test_single_image_is_not_its_own_background(tmp_path):
    _, (reason,), _ = select_classes(tmp_path, [0], 1)
    assert reason.startswith("foreground")
