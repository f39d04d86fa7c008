import numpy as np
import pytest

from semidet.config.positional_classes import resolve_position_settings
from semidet.config.train_config import TrainConfig
from semidet.data import load_validation_records
from semidet.utils.events import EventLog
from tests.data.samples import make_coco_document, save_image, write_file

# The ranges of a box's left and top edges.
ANYWHERE = ((0, 56), (0, 56))
UPPER = ((0, 56), (0, 18))
LOWER = ((0, 56), (38, 56))
LEFT = ((0, 18), (0, 56))
RIGHT = ((38, 56), (0, 56))


def make_labels(directory, regions, image_count=20, has_distinct_colors=False):
    rng, boxes = np.random.default_rng(0), {}
    for index in range(image_count):
        image, name = rng.integers(0, 90, (64, 64, 3), np.uint8), f"{index}.png"
        for label, ranges in enumerate(regions):
            x, y = (int(rng.integers(*limits)) for limits in ranges)
            image[y : y + 8, x : x + 8, label * has_distinct_colors] = 255
            boxes.setdefault(name, []).append((f"class{label}", [x, y, x + 8, y + 8]))
        save_image(directory / name, image)
    return load_validation_records(write_file(directory / "labels.json", make_coco_document(boxes)))


@pytest.mark.parametrize(
    ("regions", "expected_flip"),
    [([UPPER, LOWER], True), ([LEFT, RIGHT], False), ([ANYWHERE, UPPER, LOWER], True)],
)
def test_positional_classes_restrict_the_geometry(tmp_path, regions, expected_flip):
    with EventLog() as events:
        config = TrainConfig(**resolve_position_settings(TrainConfig(), make_labels(tmp_path, regions)))
    assert (config.keep_positions, config.flip, config.turn, config.shift) == (True, expected_flip, 0, 0)
    assert config.scale == (0.9, 1.1)
    assert "keep_positions=true" in events.messages[0]


@pytest.mark.parametrize(
    ("regions", "options"),
    [
        ([ANYWHERE] * 3, {}),
        ([UPPER], {}),
        ([UPPER, LOWER], {"has_distinct_colors": True}),
        ([UPPER, LOWER], {"image_count": 3}),
    ],
)
def test_other_data_keeps_the_default_augmentation(tmp_path, regions, options):
    labeled = make_labels(tmp_path, regions, **options)
    assert resolve_position_settings(TrainConfig(), labeled) == {"keep_positions": False}


def test_explicit_settings_are_kept(tmp_path):
    labeled = make_labels(tmp_path, [LEFT, RIGHT])
    settings = resolve_position_settings(TrainConfig(flip=True, shift=0.2), labeled)
    assert settings == {"keep_positions": True, "scale": (0.9, 1.1), "turn": 0}
    assert resolve_position_settings(TrainConfig(keep_positions=False), labeled) == {"keep_positions": False}
