"""`Predictor`: the one load-resize-batch-run-rescale loop, for saved models and for detectors in training."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from semidet.data.io.datasets import is_image_item
from semidet.data.io.files import get_absolute_path, is_image_path
from semidet.data.io.image_stream import ImageStream, LoadedImage, iterate_source_items
from semidet.data.io.images import ResizeRule
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import SavedModel
from semidet.deploy.tile_grid import TileGrid, build_tile_grid
from semidet.inference.detection_options import DetectionFilter
from semidet.inference.originals import OriginalLoader
from semidet.inference.pseudo_boxes import ImagePseudoBoxes, unbatch_pseudo_boxes
from semidet.inference.tiling import ArrayDict, MergeFunction, crop_views, merge_outputs
from semidet.inference.tiling_options import warn_if_shrunk
from semidet.modeling import build_adapter
from semidet.semisup.box_voting import MIN_OBJECTNESS, apply_nms_and_box_voting
from semidet.structures.detections import Detections, Thresholds, validate_threshold
from semidet.structures.records import Classes, Record
from semidet.structures.targets import Candidates
from semidet.structures.tiling import Tiling
from semidet.utils.device import DeviceConfig
from semidet.utils.prefetch import prefetch_map
from semidet.utils.resize import resize_boxes, resize_image
from semidet.utils.rgb import IntensityMapping

# A record, a file, or an (H, W, 3) uint8 RGB array.
ImageSource = Record | Path | NDArray[np.uint8]
# Maps (3, H, W) uint8 images to one dict each, whose "boxes" are in the pixels of those images.
ForwardFunction = Callable[[list[Tensor]], Iterable[Mapping[str, Tensor]]]

CPU_PIXELS_PER_BATCH = 2**19
GPU_PIXELS_PER_BATCH = 2**23
MAX_QUEUED_BYTES = 2**27  # of images that wait for a full batch of their shape
MIN_BOX_SIDE = 0.01  # in pixels; some families clip a box to zero area
# An image or tile is detected again with higher limits if confident detections fill this fraction of them.
# It is below 1 because the limit on proposals loses objects before the limit on detections is reached.
SATURATED_FRACTION = 0.75
MIN_CONFIDENT_SCORE = 0.1
MAX_DETECTIONS_MULTIPLIERS = (4, 16)


class Predictor:
    """Runs a detector on images of any size, and returns boxes in the pixels of the upright originals.

    The detector may be in training: each batch runs in evaluation mode, and afterwards the modules' modes
    and torch's random state are restored. Use `from_saved_model` for a `SavedModel`.

    Args:
        detector: A torchvision detector that is on `device_config.device`.
        classes: The names and ids of its labels 1..K.
        get_resized_size: Maps the width and height of an original or a tile to the detector's input size.
        device_config: The device and the precision.
        intensity: The mapping for high-bit-depth images. It defaults to each record's.
        tiling: If set, `run` and every method built on it split each image into tiles, and merge the outputs.

    Attributes:
        thresholds: The score thresholds that `predict` and `stream` use by default.
        detection_filter: The classes and the count that they return.
        lineage: The labeled images that the detector was trained on.
        saved_model: The argument of `from_saved_model`, or None.
    """

    def __init__(
        self,
        detector: nn.Module,
        classes: Classes,
        get_resized_size: ResizeRule,
        device_config: DeviceConfig,
        intensity: IntensityMapping | None = None,
        tiling: Tiling | None = None,
    ) -> None:
        self.detector = detector
        self.classes = classes
        self.device_config = device_config
        self.intensity = intensity
        self.tiling = tiling
        self.thresholds = Thresholds()
        self.detection_filter = DetectionFilter()
        self.lineage = Lineage()
        self._get_input_size = get_resized_size
        self._grid = build_tile_grid(tiling, get_resized_size(*tiling.tile_size)) if tiling else None
        self.saved_model: SavedModel | None = None
        self._has_scale_warning = False
        self._predictors_by_max_detections: dict[int, Predictor] = {}

    @classmethod
    def from_saved_model(cls, model: SavedModel, device_config: DeviceConfig) -> Self:
        """Build a predictor with the model's settings. `model.detector` is moved to the device in place."""
        model.detector.to(device_config.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        spec = model.spec
        predictor = cls(
            model.detector, model.classes, spec.get_resized_size, device_config, spec.intensity, spec.tiling
        )
        predictor.thresholds = model.thresholds
        predictor.lineage = model.lineage
        predictor.saved_model = model
        return predictor

    @property
    def accepts_raw_floats(self) -> bool:
        """Whether float arrays are raw values for `intensity` to map, instead of values from 0 to 1."""
        return self.intensity is not None and self.intensity.is_float

    def get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size at which an original is loaded: the input size, or the size that is tiled."""
        if self._grid is None:
            return self._get_input_size(width, height)
        width, height = self._grid.compute_scaled_size(torch.tensor([width, height])).tolist()
        return width, height

    def predict(self, source: Any, threshold: float | None = None, video_fps: float | None = None) -> Any:
        """Detect objects in `source`. The arguments are those of `stream`.

        Returns:
            `Detections` for one image (a file, an array, a tensor or a PIL image), and otherwise a list.
        """
        detections = list(self.stream(source, threshold, video_fps))
        if isinstance(source, str | os.PathLike):
            path = get_absolute_path(source)
            is_single_image = is_image_path(path) and Path(path).is_file()
        else:
            is_single_image = is_image_item(source)
        return detections[0] if is_single_image else detections

    def stream(
        self, source: Any, threshold: float | None = None, video_fps: float | None = None
    ) -> Iterator[Detections]:
        """Yield the detections of each image and video frame, sorted by score, in constant memory.

        Args:
            source: Any mix of files, directories, globs, in-memory images, Datasets and iterators.
            threshold: The minimum score. It defaults to `self.thresholds`.
            video_fps: The frames to sample per second of video. None takes every frame.
        """
        thresholds = self.get_thresholds(threshold)
        items = iterate_source_items(source, self.accepts_raw_floats)
        stream = ImageStream(items, video_fps, intensity=self.intensity)
        images = stream.load_images(self.get_resized_size, keep_original=True)  # for `Detections.plot`
        return (
            self.detection_filter.apply(filter_detections(detections, thresholds))
            for _, detections in self.detect_with_adaptive_cap(images)
        )

    def get_thresholds(self, threshold: float | None) -> Thresholds:
        """Return `threshold` for all classes, or the default thresholds if it is None."""
        validate_threshold(threshold)
        return self.thresholds if threshold is None else Thresholds(threshold)

    def load_image(self, source: ImageSource) -> LoadedImage:
        """Decode `source` and resize it by `get_resized_size`. An unreadable file raises `UserError`."""
        if isinstance(source, np.ndarray):
            size = (source.shape[1], source.shape[0])
            return LoadedImage("", resize_image(source, self.get_resized_size(*size)), size)
        return LoadedImage.load(source, self.get_resized_size, self.intensity)

    def load_images(self, sources: Iterable[ImageSource]) -> Iterator[LoadedImage]:
        """Yield `load_image` of each source in order, prefetched in threads."""
        return prefetch_map(self.load_image, sources, lambda image: image.nbytes)

    def detect(self, sources: Iterable[ImageSource]) -> Iterator[Detections]:
        """Yield all detections of each source, without the score thresholds, as COCO evaluation needs."""
        return (detections for _, detections in self.detect_images(self.load_images(sources)))

    def detect_images(self, images: Iterable[LoadedImage]) -> Iterator[tuple[LoadedImage, Detections]]:
        """Yield each loaded image with all of its detections."""
        results = self.run(images, build_adapter(self.detector).detect)
        return ((image, self.build_detections(image, output)) for image, output in results)

    def detect_with_adaptive_cap(
        self, images: Iterable[LoadedImage]
    ) -> Iterator[tuple[LoadedImage, Detections]]:
        """Like `detect_images`, but raise a saved model's `max_detections` for a view that saturates it."""
        results = self.run(images, self.detect_batch_with_adaptive_cap)
        return ((image, self.build_detections(image, output)) for image, output in results)

    def detect_batch_with_adaptive_cap(self, batch: list[Tensor]) -> Iterator[dict[str, Tensor]]:
        """The `ForwardFunction` of `detect_with_adaptive_cap`."""
        outputs = build_adapter(self.detector).detect(batch)
        if (model := self.saved_model) is None:
            yield from outputs
            return
        min_score = max(self.thresholds.shared, MIN_CONFIDENT_SCORE)
        for image, output in zip(batch, outputs, strict=True):
            max_detections = model.spec.max_detections
            for multiplier in MAX_DETECTIONS_MULTIPLIERS:
                if (output["scores"] >= min_score).sum() < SATURATED_FRACTION * max_detections:
                    break
                max_detections = multiplier * model.spec.max_detections
                if max_detections not in self._predictors_by_max_detections:
                    self._predictors_by_max_detections[max_detections] = Predictor.from_saved_model(
                        model.with_max_detections(max_detections), self.device_config
                    )
                (output,) = build_adapter(self._predictors_by_max_detections[max_detections].detector).detect(
                    [image]
                )
            yield output

    def build_detections(self, image: LoadedImage, output: ArrayDict) -> Detections:
        """Convert one result of `run` with "boxes", "scores" and "labels"."""
        if self.saved_model and not self.tiling and not self._has_scale_warning:
            self._has_scale_warning = warn_if_shrunk(self.saved_model.spec, image)
        boxes, scores, labels = (output[key] for key in ("boxes", "scores", "labels"))
        origin = (image.source, image.original_size, image.frame, image.time)
        return Detections(
            boxes, scores, labels, self.classes, *origin, OriginalLoader.from_loaded_image(image)
        )

    def predict_candidates(
        self, sources: Iterable[ImageSource], min_score: float
    ) -> Iterator[tuple[LoadedImage, Candidates]]:
        """Yield each loaded image with its boxes before NMS, as a batch of one on the CPU.

        Args:
            sources: The images.
            min_score: Replaces the detector's internal score thresholds where it is lower.
        """

        def forward(images: list[Tensor]) -> Iterator[dict[str, Tensor]]:
            candidates = build_adapter(self.detector).predict_candidates(images, min_score)
            for index, valid_mask in enumerate(candidates.labels > 0):
                yield {name: values[index, valid_mask] for name, values in vars(candidates).items()}

        merge = partial(merge_outputs, keep_duplicates=True)
        for image, output in self.run(self.load_images(sources), forward, merge):
            yield image, Candidates(**{name: torch.from_numpy(rows)[None] for name, rows in output.items()})

    def predict_pseudo_boxes(
        self, sources: Iterable[ImageSource], min_score: float, min_objectness: float = MIN_OBJECTNESS
    ) -> Iterator[tuple[LoadedImage, ImagePseudoBoxes]]:
        """Yield each loaded image with one box per object, after class-agnostic NMS and box voting.

        Args:
            sources: The images.
            min_score: A box is kept if its top class's score reaches this.
            min_objectness: A box is also kept if its objectness reaches this.

        Returns:
            Pairs of the image at `get_resized_size`, and its boxes on the CPU in original pixels.
        """

        def forward(images: list[Tensor]) -> Iterator[dict[str, Tensor]]:
            adapter = build_adapter(self.detector)
            candidates = adapter.predict_candidates(images, min(min_score, min_objectness))
            pseudo_boxes = apply_nms_and_box_voting(candidates, min_score, min_objectness)
            return (image_boxes._asdict() for image_boxes in unbatch_pseudo_boxes(pseudo_boxes))

        for image, output in self.run(self.load_images(sources), forward):
            yield image, ImagePseudoBoxes(**{name: torch.from_numpy(rows) for name, rows in output.items()})

    def run(
        self, images: Iterable[LoadedImage], forward: ForwardFunction, merge: MergeFunction = merge_outputs
    ) -> Iterator[tuple[LoadedImage, ArrayDict]]:
        """Batch `images` or their tiles, call `forward` on each batch, and rescale the boxes.

        Args:
            images: Loaded at `get_resized_size`.
            forward: Runs the detector on a batch.
            merge: Combines the outputs of one image's tiles. The default needs "boxes" and "scores".

        Returns:
            Each image with its output, in input order. "boxes" is (N, 4) float32 in original pixels.
        """
        if self._grid is None:
            return self._run_in_batches(images, forward)
        return ((image, self._run_on_tiles(image, self._grid, forward, merge)) for image in images)

    def _run_on_tiles(
        self, image: LoadedImage, grid: TileGrid, forward: ForwardFunction, merge: MergeFunction
    ) -> ArrayDict:
        windows = grid.compute_windows(torch.tensor(image.image.shape[1::-1]))
        views = crop_views(image.image, grid, windows, self._get_input_size)
        outputs = [output for _, output in self._run_in_batches(views, forward)]
        return _restore_boxes(merge(grid, windows, outputs), image)

    def _run_in_batches(
        self, images: Iterable[LoadedImage], forward: ForwardFunction
    ) -> Iterator[tuple[LoadedImage, ArrayDict]]:
        """Only images of one shape share a batch, because padding would change their detections."""
        is_cpu = self.device_config.device.type == "cpu"
        pixels_per_batch = CPU_PIXELS_PER_BATCH if is_cpu else GPU_PIXELS_PER_BATCH
        queue: deque[tuple[int, LoadedImage]] = deque()
        batches_by_shape: dict[tuple[int, ...], dict[int, LoadedImage]] = defaultdict(dict)
        outputs: dict[int, ArrayDict] = {}
        queued_bytes = 0

        def flush_batch(shape: tuple[int, ...]) -> None:
            batch = batches_by_shape.pop(shape)
            outputs.update(zip(batch, self._run_batch(list(batch.values()), forward), strict=True))

        def drain_queue(max_bytes: int) -> Iterator[tuple[LoadedImage, ArrayDict]]:
            nonlocal queued_bytes
            while queue and (queue[0][0] in outputs or queued_bytes > max_bytes):
                index, image = queue.popleft()
                if index not in outputs:
                    flush_batch(image.image.shape)
                queued_bytes -= image.nbytes
                yield image, outputs.pop(index)

        for index, image in enumerate(images):
            queue.append((index, image))
            queued_bytes += image.nbytes
            shape = image.image.shape
            batches_by_shape[shape][index] = image
            if (len(batches_by_shape[shape]) + 1) * shape[0] * shape[1] > pixels_per_batch:
                flush_batch(shape)
            yield from drain_queue(MAX_QUEUED_BYTES)
        yield from drain_queue(0)

    def _run_batch(self, images: Sequence[LoadedImage], forward: ForwardFunction) -> list[ArrayDict]:
        tensors = [torch.from_numpy(image.image).permute(2, 0, 1) for image in images]
        with inference_context(self.detector, self.device_config):
            outputs = [
                {name: values.cpu().numpy() for name, values in output.items()} for output in forward(tensors)
            ]
        return list(map(_restore_boxes, outputs, images, strict=True))


def _restore_boxes(output: ArrayDict, image: LoadedImage) -> ArrayDict:
    """Scale the "boxes" of `output`, if any, from the pixels of `image` to those of its original."""
    if "boxes" not in output:
        return output
    boxes = resize_boxes(output["boxes"], image.image.shape[1::-1], image.original_size)
    return output | {"boxes": boxes.astype(np.float32)}


@contextmanager
def inference_context(detector: nn.Module, device_config: DeviceConfig) -> Iterator[None]:
    """Enter evaluation mode, `no_grad` and autocast. On exit, restore each module's mode and the RNGs."""
    training_modules = [module for module in detector.modules() if module.training]
    cuda_devices = [device_config.device] if device_config.device.type == "cuda" else []
    try:
        if training_modules:
            detector.eval()
        with torch.random.fork_rng(cuda_devices), torch.no_grad(), device_config.autocast():
            yield
    finally:
        for module in training_modules:
            module.training = True


def filter_detections(detections: Detections, thresholds: Thresholds) -> Detections:
    """Drop degenerate boxes, and those whose score is below their class's threshold."""
    has_area = (detections.boxes[:, 2:] - detections.boxes[:, :2]).min(1) >= MIN_BOX_SIDE
    return detections.select(has_area).filter_by_score(thresholds)
