import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from semidet.augment.geometric import MEAN_COLOR
from semidet.deploy import SavedModel
from semidet.deploy.tile_grid import build_tile_grid
from semidet.errors import UserError
from semidet.inference.predictor import Predictor
from semidet.inference.tiling import merge_outputs
from semidet.inference.tiling_options import override_tiling
from semidet.structures.records import Classes
from semidet.structures.tiling import Tiling
from semidet.utils.device import select_device
from semidet.utils.rgb import to_rgb
from tests.support import SPEC, build_tiny_detector

CLASSES = Classes(("a", "b", "c"), (1, 2, 3))
TILE_SIZE = (300, 200)


def build_model(**overrides):
    torch.manual_seed(0)
    return SavedModel(build_tiny_detector(**overrides).eval(), SPEC.model_copy(update=overrides), CLASSES)


def build_predictor(**overrides):
    return Predictor.from_saved_model(build_model(**overrides), select_device("cpu", "float32"))


def make_noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def sample_disjoint_boxes(rng, image_size, max_size):
    boxes = np.zeros((0, 4))
    for _ in range(40):
        size = rng.uniform(8, np.minimum(max_size, image_size))
        origin = rng.uniform(0, image_size - size)
        if not ((boxes[:, :2] < origin + size) & (boxes[:, 2:] > origin)).all(1).any():
            boxes = np.vstack([boxes, np.append(origin, origin + size)])
    return boxes


def detect_visible_parts(rng, boxes, windows):
    """Return the outputs of a detector that finds the part of each box in each window."""
    outputs = []
    for window in windows.numpy():
        parts = boxes.clip(np.tile(window[:2], 2), np.tile(window[2:], 2)) - np.tile(window[:2], 2)
        (indices,) = (parts[:, 2:] > parts[:, :2]).all(1).nonzero()
        scores = rng.uniform(0.6, 1, len(indices)).round(1).astype(np.float32)  # rounding causes ties
        outputs.append({"boxes": parts[indices].astype(np.float32), "scores": scores, "index": indices})
    return outputs


@pytest.mark.parametrize(
    ("include_whole_image", "max_size"), [(False, (45, 30)), (False, (100, 70)), (True, (700, 500))]
)
def test_merge_returns_each_object_once_and_complete(include_whole_image, max_size):
    rng = np.random.default_rng(0)
    for _ in range(30):
        tiling = Tiling(TILE_SIZE, rng.choice([0.15, 0.2, 0.4]), include_whole_image)
        grid = build_tile_grid(tiling, TILE_SIZE)
        image_size = rng.integers(50, 1000, 2)
        windows = grid.compute_windows(torch.from_numpy(image_size))
        boxes = sample_disjoint_boxes(rng, image_size, max_size)
        merged = merge_outputs(grid, windows, detect_visible_parts(rng, boxes, windows))
        assert sorted(merged["index"]) == list(range(len(boxes)))
        np.testing.assert_allclose(merged["boxes"], boxes[merged["index"]], atol=0.01)
        assert (np.diff(merged["scores"]) <= 0).all()


def test_whole_image_adds_only_boxes_that_no_tile_contains():
    grid = build_tile_grid(Tiling(TILE_SIZE), TILE_SIZE)
    whole_image = {"boxes": np.float32([[9, 9, 290, 90], [200, 99, 400, 190]]), "scores": np.float32([1, 1])}
    tile = {name: rows[:0] for name, rows in whole_image.items()}
    merged = merge_outputs(grid, grid.compute_windows(torch.tensor([540, 200])), [tile, tile, whole_image])
    assert merged["boxes"].tolist() == [[200, 99, 400, 190]]


def merge_two_tiles(left_rows, right_rows, **options):
    """Merge rows of (x1, x2, score, label) in the image's pixels. The tiles span 0 to 300 and 240 to 540."""
    grid = build_tile_grid(Tiling(TILE_SIZE, 0.2, False), TILE_SIZE)
    outputs = []
    for rows, offset in ((left_rows, 0), (right_rows, 240)):
        left, right, scores, labels = np.float32(rows).reshape(-1, 4).T
        boxes = np.stack([left - offset, 0 * left + 50, right - offset, 0 * left + 90], 1)
        outputs.append({"boxes": boxes, "scores": scores, "labels": labels.astype(np.int64)})
    merged = merge_outputs(grid, grid.compute_windows(torch.tensor([540, 200])), outputs, **options)
    columns = (*merged["boxes"][:, ::2].T, merged["scores"].astype(float).round(2), merged["labels"])
    return list(zip(*(column.tolist() for column in columns), strict=True))


def test_merge_keeps_other_classes_and_nested_objects():
    left, right = [(250, 290, 0.9, 1), (260, 270, 0.6, 1)], [(251, 290, 0.8, 1), (250, 290, 0.7, 2)]
    assert merge_two_tiles(left, right) == [left[0], right[1], left[1]]


def test_complete_box_replaces_a_truncated_one_unless_its_score_is_far_lower():
    truncated = (250, 300, 0.9, 1)
    assert merge_two_tiles([truncated], [(250, 400, 0.5, 1)]) == [(250, 400, 0.5, 1)]
    assert merge_two_tiles([truncated], [(250, 400, 0.05, 1)]) == [truncated]


def test_candidates_keep_their_voters_and_lose_their_fragments():
    left, right = [(250, 290, 0.9, 1), (250, 300, 0.7, 2)], [(251, 290, 0.8, 1)]
    assert merge_two_tiles(left, right, keep_duplicates=True) == [left[0], right[0]]


def test_merge_accepts_views_without_boxes():
    assert merge_two_tiles([], []) == []


@pytest.mark.parametrize("tile_size", [(192, 128), (96, 64), (48, 32)])
def test_tiles_of_a_mosaic_reproduce_its_frames(tile_size):
    width, height = tile_size
    mosaic = make_noise(3 * width, 2 * height)
    actual = build_predictor(tiling=Tiling(tile_size, 0, False), max_detections=5).detect([mosaic])
    origins = [(x, y) for y in (0, height) for x in (0, width, 2 * width)]
    frames = build_predictor(max_detections=5).detect(
        mosaic[y : y + height, x : x + width] for x, y in origins
    )
    expected = np.vstack([frame.boxes + origin * 2 for frame, origin in zip(frames, origins, strict=True)])
    (detections,) = actual
    assert len(detections) == len(expected) == 6 * 5
    assert np.abs(detections.boxes[:, None] - expected).max(2).min(0).max() < 0.01


def test_image_smaller_than_a_tile_keeps_the_scale_of_the_tiles():
    image = make_noise(100, 60)
    padded = np.full((128, 192, 3), MEAN_COLOR, np.uint8)
    padded[:60, :100] = image
    (actual,) = build_predictor(tiling=Tiling((192, 128))).detect([image])
    (expected,) = build_predictor().detect([padded])
    expected = expected.select((expected.boxes[:, :2] < (100, 60)).all(1))
    assert len(actual)
    np.testing.assert_allclose(actual.boxes, np.minimum(expected.boxes, (100, 60) * 2), atol=0.01)


def test_pseudo_boxes_and_candidates_cover_the_whole_tiled_image():
    predictor = build_predictor(tiling=Tiling((96, 64)))
    image = make_noise(300, 150)
    ((_, pseudo_boxes),) = predictor.predict_pseudo_boxes([image], 0.05)
    ((_, candidates),) = predictor.predict_candidates([image], 0.05)
    assert len(candidates.boxes[0]) > len(pseudo_boxes.boxes) > SPEC.test_proposals
    for boxes in (pseudo_boxes.boxes, candidates.boxes[0]):
        assert (boxes.amax(0) > torch.tensor([204, 86] * 2)).all()
        assert (boxes.amax(0) <= torch.tensor([300, 150] * 2)).all()


def test_saturated_tiles_are_detected_again_with_a_higher_limit():
    predictor = build_predictor(tiling=Tiling((96, 64), 0, False), max_detections=2)
    predictor.thresholds = replace(predictor.thresholds, shared=0.1)
    image = make_noise(192, 64)
    assert len(next(predictor.detect([image]))) == 4 < len(predictor.predict(image))


def test_arguments_override_the_saved_tiling():
    plain, tiled = build_model(), build_model(tiling=Tiling((80, 160), 0.3, False))
    assert override_tiling(tiled, "auto", None).spec == tiled.spec
    assert override_tiling(tiled, "none", None).spec == plain.spec
    assert override_tiling(tiled, 100, None).spec.tiling == Tiling((50, 100), 0.3, False)
    assert override_tiling(plain, "300", 0.1).spec.tiling == Tiling((300, 200), 0.1)
    assert override_tiling(build_model(training_image_size=(64, 51)), 64, None).spec.tiling == Tiling(
        (64, 51)
    )


@pytest.mark.parametrize(
    ("tile_size", "tile_overlap", "message"),
    [
        *((size, None, "whole pixels") for size in (0, "-64", 64.5, "big", None, True)),
        *((64, overlap, "from 0 to 0.9") for overlap in (-0.1, 20, float("nan"), "0.2")),
        ("auto", 0.2, "there are no tiles"),
    ],
)
def test_invalid_tiling_arguments_are_rejected(tile_size, tile_overlap, message):
    with pytest.raises(UserError, match=message):
        override_tiling(build_model(), tile_size, tile_overlap)


@pytest.mark.parametrize(
    ("overrides", "width", "expected"),
    [
        ({"training_image_size": (300, 200)}, 660, "`tile_size=300`"),
        ({"training_image_size": (300, 200)}, 540, None),
        ({"training_image_size": (30, 20)}, 150, None),
        ({}, 450, "their longer side as `tile_size`"),
        ({}, 300, None),
        ({"tiling": Tiling((300, 200))}, 660, None),
    ],
)
def test_one_warning_for_images_shrunk_far_below_the_training_scale(caplog, overrides, width, expected):
    with caplog.at_level(logging.WARNING, "semidet"):
        build_predictor(**overrides).predict([make_noise(width, width * 2 // 3)] * 2)
    assert [expected in message for message in caplog.messages] == ([True] if expected else [])


@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_large_image_is_converted_in_strips_without_change(mode):
    image = Image.fromarray(make_noise(700, 800)).convert(mode)
    assert np.array_equal(to_rgb(image), np.array(image.convert("RGB")))
