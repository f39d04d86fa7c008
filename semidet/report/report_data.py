"""The JSON files in a run's `evidence` directory: the report's inputs besides the summary and metrics."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from semidet.utils.file_io import atomic_write
from semidet.utils.resize import resize_boxes, resize_image

REPORT_DATA_DIRECTORY = "evidence"
MAX_THUMBNAIL_SIZE = 360
MAX_BOXES_PER_IMAGE = 150
CROP_CONTEXT_SCALE = 2.0
MIN_CROP_SIZE = 48  # in pixels


def save_report_data(run_directory: Path, name: str, content: Mapping[str, Any]) -> None:
    (run_directory / REPORT_DATA_DIRECTORY).mkdir(exist_ok=True)
    with atomic_write(run_directory / REPORT_DATA_DIRECTORY / f"{name}.json") as file:
        file.write(json.dumps(content).encode())


def load_report_data(run_directory: Path, name: str) -> dict[str, Any]:
    """Return the content saved under `name`, or an empty dict if the run has not written it."""
    path = run_directory / REPORT_DATA_DIRECTORY / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def get_thumbnail_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, MAX_THUMBNAIL_SIZE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def encode_annotated_image(
    image: NDArray[np.uint8], boxes: NDArray, annotations: Sequence[tuple[str, str, float | None]]
) -> dict[str, Any]:
    """Encode a JPEG thumbnail and its boxes. The page draws the boxes, so class names stay text.

    Args:
        image: (H, W, 3) RGB.
        boxes: (N, 4) xyxy in the pixels of `image`.
        annotations: The CSS class, class name and score of each box.
    """
    height, width = image.shape[:2]
    file = io.BytesIO()
    Image.fromarray(resize_image(image, get_thumbnail_size(width, height))).save(file, "JPEG", quality=80)
    # An edge outside the image stays just outside, where the page hides it.
    percent_boxes = (
        (100 * boxes.astype(float) / [width, height, width, height]).clip(-2, 102).round(1).tolist()
    )
    return {
        "jpeg": base64.b64encode(file.getvalue()).decode(),
        "aspect": round(width / height, 3),
        "boxes": [
            {"box": box, "kind": kind, "name": name, "score": score}
            for box, (kind, name, score) in zip(percent_boxes, annotations, strict=True)
        ][:MAX_BOXES_PER_IMAGE],
    }


def get_crop_scale(focus_box: NDArray) -> float:
    """Return the smallest scale of an image at which the crop around `focus_box` loses no visible detail."""
    return min(1.0, MAX_THUMBNAIL_SIZE / _get_crop_side(focus_box))


def encode_crop(
    image: NDArray[np.uint8],
    original_size: tuple[int, int],
    focus_box: NDArray,
    boxes: NDArray,
    annotations: Sequence[tuple[str, str, float | None]],
) -> dict[str, Any]:
    """Call `encode_annotated_image` on the square around `focus_box`, with the `boxes` that it shows.

    Args:
        image: (H, W, 3) RGB, at any scale.
        original_size: The (width, height) that the xyxy `focus_box` and `boxes` refer to.
    """
    image_size = image.shape[1::-1]
    boxes = resize_boxes(np.vstack([focus_box, boxes]), original_size, image_size)
    focus_box, boxes = boxes[0], boxes[1:]
    center = (focus_box[:2] + focus_box[2:]) / 2
    crop_size = np.minimum(round(_get_crop_side(focus_box)), image_size)
    start = np.clip(center - crop_size / 2, 0, image_size - crop_size).astype(int)
    end = start + crop_size
    is_visible = ((boxes[:, :2] < end) & (boxes[:, 2:] > start)).all(1)
    # The nearest boxes come first, since the page limits the numbers of boxes and of captions.
    order = np.abs(boxes - focus_box).sum(1).argsort(kind="stable")
    order = order[is_visible[order]]
    return encode_annotated_image(
        image[start[1] : end[1], start[0] : end[0]],
        boxes[order] - np.tile(start, 2),
        [annotations[index] for index in order],
    )


def _get_crop_side(focus_box: NDArray) -> float:
    return max(MIN_CROP_SIZE, CROP_CONTEXT_SCALE * float((focus_box[2:] - focus_box[:2]).max()))
