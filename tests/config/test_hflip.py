import cv2
import numpy as np
import pytest
import yaml

import semidet
from semidet.config.hflip import find_mirrored_classes, resolve_unflipped_classes
from semidet.config.train_config import TrainConfig
from semidet.data import load_validation_records
from semidet.experiments.baseline_comparison import BaselineComparison
from tests.data.samples import make_coco_document, save_image, write_file
from tests.support import TINY

RIGHT = [(0, 0), (0, 30), (30, 15)]
SQUARE = [(0, 0), (0, 30), (30, 30), (30, 0), (15, 12)]
LEFT = [(30 - x, y) for x, y in RIGHT]


def write_polygon_dataset(directory, shapes, count=4):
    """Write `count` images of each class in `shapes`, which maps class names to polygons."""
    rng = np.random.default_rng(0)
    boxes = {}
    for index, (name, corners) in enumerate(count * list(shapes.items())):
        image = rng.integers(0, 90, (64, 64, 3), np.uint8)
        x, y = rng.integers(0, 30, 2).tolist()
        cv2.fillPoly(image, [np.array(corners) + np.array([x, y])], rng.integers(150, 256, 3).tolist())
        save_image(directory / f"{index}.png", image)
        boxes[f"{index}.png"] = [(name, [x, y, x + 31, y + 31])]
    return write_file(directory / "labels.json", make_coco_document(boxes))


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a": LEFT, "b": RIGHT, "c": SQUARE}, {"a", "b"}),
        ({"a": RIGHT, "b": RIGHT, "c": SQUARE}, set()),
        (dict.fromkeys(["turn_l", "turn_r", "LeftHand", "RightHand"], SQUARE), "all"),
        (dict.fromkeys(["keep left", "light", "right", "lock", "rock"], SQUARE), set()),
    ],
)
def test_mirrored_classes_are_found_by_appearance_or_name(tmp_path, shapes, expected):
    mirrored_names = find_mirrored_classes(load_validation_records(write_polygon_dataset(tmp_path, shapes)))
    assert set(mirrored_names) == (set(shapes) if expected == "all" else expected)


def test_two_boxes_per_class_are_insufficient(tmp_path):
    assert (
        find_mirrored_classes(
            load_validation_records(write_polygon_dataset(tmp_path, {"a": LEFT, "b": RIGHT}, count=2))
        )
        == ()
    )


def test_explicit_unflipped_classes_are_validated_and_kept(tmp_path):
    labeled = load_validation_records(write_polygon_dataset(tmp_path, {"2": LEFT, "5": RIGHT}))
    assert resolve_unflipped_classes((), labeled, can_flip=True) == ()
    assert resolve_unflipped_classes(TrainConfig(unflipped=[2]).unflipped, labeled, can_flip=True) == ("2",)
    with pytest.raises(semidet.UserError, match="unflipped names 'two', but the classes are '2'"):
        resolve_unflipped_classes(("two",), labeled, can_flip=True)


def test_training_does_not_flip_mirrored_classes(tmp_path, monkeypatch):
    labels = write_polygon_dataset(tmp_path, {"a": LEFT, "b": RIGHT, "c": SQUARE})
    comparisons = []
    monkeypatch.setattr(
        BaselineComparison,
        "close",
        lambda comparison, close=BaselineComparison.close: (
            comparisons.append(comparison) or close(comparison)
        ),
    )
    run = semidet.train(labels, **TINY, steps=1, out=tmp_path / "run")
    assert yaml.safe_load((run.path / "config.yaml").read_text())["unflipped"] == ["a", "b"]
    assert comparisons[0].trainer.model.views.unflipped == {1, 2}
