"""Verification of an export against the saved model, on synthetic images."""

import copy
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from semidet.data.io.image_stream import LoadedImage
from semidet.deploy import SavedModel, preprocessing
from semidet.deploy.onnx_export import (
    OUTPUT_NAMES,
    SingleImageDetector,
)
from semidet.deploy.tile_grid import TileGrid, build_tile_grid
from semidet.deploy.tiled_detector import TiledDetector
from semidet.inference.predictor import Predictor
from semidet.modeling import build_adapter
from semidet.utils.device import select_device
from semidet.utils.resize import resize_image

DetectFunction = Callable[[Tensor], list[Tensor]]
# The width, height and upscale factor of each synthetic image that an export is verified on.
TEST_IMAGE_SPECS = ((400, 300, 1), (900, 1600, 4), (1000, 400, 3), (500, 500, 2))
# The width and height, in tiles, of those for a tiled model.
TILED_TEST_IMAGE_SHAPES = ((0.6, 0.7), (1.7, 1.3), (0.9, 1.5), (2.2, 0.5))
MAX_COMPARED_DETECTIONS = 20  # per image, by score
BOX_TOLERANCE = 0.5  # in pixels
SCORE_TOLERANCE = 0.002
TIED_SCORE_TOLERANCE = 1e-5  # relative


def copy_detector_with_resize(saved_model: SavedModel) -> nn.Module:
    detector = copy.deepcopy(saved_model.detector)
    preprocessing.resize_like_training(detector, saved_model.spec)
    return detector


def build_model_grid(saved_model: SavedModel) -> TileGrid | None:
    tiling = saved_model.spec.tiling
    return build_tile_grid(tiling, saved_model.spec.get_resized_size(*tiling.tile_size)) if tiling else None


def compare_with_saved_model(detect_exported: DetectFunction, saved_model: SavedModel) -> tuple[int, int]:
    """Return how many top detections of both models were compared, and how many of them matched."""
    grid = build_model_grid(saved_model)
    matches = []
    for image, expected in (
        _detect_tiled_examples(saved_model, grid) if grid else _detect_examples(saved_model)
    ):
        actual = detect_exported(image)
        matches += match_detections(expected, actual) + match_detections(actual, expected)
    return len(matches), sum(matches)


def _detect_examples(saved_model: SavedModel) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield synthetic images with the saved model's boxes, labels and scores."""
    predictor = Predictor.from_saved_model(saved_model, select_device("cpu", "float32"))
    for seed, (width, height, upscale) in enumerate(TEST_IMAGE_SPECS, 1):
        # An integer upscale shrinks back to the saved model's exact input, so rounding has no effect.
        image = generate_test_image(predictor.get_resized_size(width, height), seed)
        upscaled_image = image.repeat(upscale, 0).repeat(upscale, 1)
        ((_, output),) = predictor.run(
            [LoadedImage("", image, (upscaled_image.shape[1], upscaled_image.shape[0]))],
            build_adapter(predictor.detector).detect,
        )
        yield to_float_tensor(upscaled_image), [torch.from_numpy(output[key]) for key in OUTPUT_NAMES]


def _detect_tiled_examples(saved_model: SavedModel, grid: TileGrid) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Like `_detect_examples`, but with the export's resize, since no image makes every view's exact."""
    detect = SingleImageDetector(TiledDetector(copy_detector_with_resize(saved_model), grid))
    for seed, shape in enumerate(TILED_TEST_IMAGE_SHAPES, 1):
        width, height = np.ceil(np.multiply(shape, grid.original_tile_size)).astype(int).tolist()
        image = to_float_tensor(generate_test_image((width, height), seed))
        yield image, detect(image)


def match_detections(queries: list[Tensor], references: list[Tensor]) -> list[bool]:
    """Return whether each top detection of `queries` is in `references`. Both are [boxes, labels, scores]."""
    boxes, labels, scores = (column[:MAX_COMPARED_DETECTIONS, None] for column in queries)
    same_label_and_score = (labels == references[1]) & ((scores - references[2]).abs() <= SCORE_TOLERANCE)
    same_box = (boxes - references[0]).abs().amax(2) <= BOX_TOLERANCE
    # It is arbitrary which of several boxes with equal scores NMS keeps.
    is_tied = torch.isclose(scores, queries[2], rtol=TIED_SCORE_TOLERANCE).sum(1, keepdim=True) > 1
    return (same_label_and_score & (same_box | is_tied)).any(1).tolist()


def generate_test_image(size: tuple[int, int], seed: int) -> NDArray[np.uint8]:
    """Return noisy multi-scale blobs, in which any detector has some low-score detections."""
    rng = np.random.default_rng(seed)
    layers = [
        resize_image(rng.integers(0, 256, (grid_size, grid_size, 3), np.uint8), size)
        for grid_size in (4, 9, 20)
    ]
    return (np.mean(layers, 0) // 64 * 80 + rng.integers(0, 16, layers[0].shape)).astype(np.uint8)


def to_float_tensor(image: NDArray[np.uint8]) -> Tensor:
    return torch.from_numpy(image).permute(2, 0, 1).contiguous() / 255
