"""The detections of one image, and the score thresholds that filter them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from semidet.errors import UserError
from semidet.structures.records import Classes
from semidet.utils.drawing import draw_boxes, get_display_names
from semidet.utils.image_input import decode_image
from semidet.utils.rgb import to_rgb

MAX_UNSCALED_PLOT_SIDE = 640  # in pixels; lines and captions grow with larger images


@dataclass(frozen=True)
class Thresholds:
    """The minimum score of a detection, for all classes or per class."""

    shared: float = 0.5
    by_class: dict[str, float] = field(default_factory=dict)  # overrides `shared`, by class name

    def get_per_class(self, classes: Classes) -> list[float]:
        """Return the threshold of each of `classes`, in label order."""
        return [self.by_class.get(name, self.shared) for name in classes.names]


def validate_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"`threshold` is {threshold}. It must be from 0 to 1.")


@dataclass(frozen=True)
class Detections:
    """The N detections of one image or video frame."""

    boxes: NDArray[np.floating]  # (N, 4) xyxy, in original pixels, after EXIF orientation
    scores: NDArray[np.floating]  # (N,)
    labels: NDArray[np.int64]  # (N,) in 1..K
    classes: Classes
    source: str = ""  # the path of the image or video
    size: tuple[int, int] = (0, 0)  # the original width and height, after EXIF orientation
    frame: int | None = None  # the zero-based index of a video frame
    time: float | None = None  # that frame's timestamp in seconds
    # Returns the (H, W, 3) RGB original, or None if it is no longer available.
    load_original: Callable[[], NDArray[np.uint8] | None] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes.names[label - 1] for label in self.labels]

    @property
    def class_ids(self) -> list[int | str]:
        """The class id of each detection, as in the annotation file."""
        return [self.classes.ids[label - 1] for label in self.labels]

    def filter_by_score(self, threshold: float | Thresholds) -> Detections:
        """Return the detections whose score is at least `threshold`."""
        if isinstance(threshold, Thresholds):
            return self.select(self.scores >= np.take(threshold.get_per_class(self.classes), self.labels - 1))
        return self.select(self.scores >= threshold)

    def select(self, keep: NDArray) -> Detections:
        """Return the detections at `keep`, a boolean mask or an array of indices."""
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep])

    def plot(self, image: Any = None) -> Image.Image:
        """Return a new RGB image with the boxes, class names and scores drawn on it.

        Args:
            image: The original, as a PIL image, an array or a tensor. By default it is read again.

        Raises:
            UserError: If the original is no longer available, or `image` has another size.
        """
        pixels: NDArray[np.uint8] | None
        if image is not None:
            pixels = to_rgb(decode_image(image, "`image`"))
        elif self.load_original is None or (pixels := self.load_original()) is None:
            raise UserError("These detections no longer hold their in-memory image. Pass it as `image`.")
        canvas = Image.fromarray(pixels)
        if self.size not in ((0, 0), canvas.size):
            raise UserError(
                f"The image's size is {canvas.size}, not {self.size}. Pass the original as `image`."
            )
        display_names = get_display_names(self.classes.names, self.classes.ids)
        captions = [
            f"{display_names[name]} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)
        ]
        scale = max(1, max(canvas.size) / MAX_UNSCALED_PLOT_SIDE)
        draw_boxes(canvas, self.boxes, captions, self.labels.tolist(), scale)
        return canvas

    def __len__(self) -> int:
        return len(self.scores)
