"""Measure tiled prediction on mosaics of validation frames, with a model that was trained without tiles.

    python -m tools.benchmark_tiling accuracy MODEL DATA --sahi
    python -m tools.benchmark_tiling scaling MODEL DATA

DATA has the layout of `tools.benchmark_accuracy`, with frames of one size, which is also the tile size.
`accuracy` compares 4 x 4 mosaics with their separate frames; each seed arranges the frames anew. `--sahi`
needs the sahi package, which is no dependency. `scaling` (Linux only) times JPEG mosaics of growing size.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import cv2
import numpy as np
from PIL import Image

import semidet
from semidet.data import Records, load_image, load_validation_records
from semidet.deploy import SavedModel, load_model, preprocessing
from semidet.evaluation import evaluate_detections
from semidet.inference.evaluator import predict_for_evaluation
from semidet.inference.predictor import Predictor
from semidet.inference.tiling_options import override_tiling
from semidet.modeling.adapter import DetectorAdapter
from semidet.structures.detections import Detections
from semidet.utils.device import select_device

MOSAIC_SIDE = 4  # in frames
SCALING_GRIDS = ((4, 4), (16, 10))  # columns and rows
CPU = select_device("cpu", "float32")

DetectFunction = Callable[[np.ndarray], Detections]


def join_frames(frames: list[np.ndarray], column_count: int) -> np.ndarray:
    return np.vstack([np.hstack(frames[i : i + column_count]) for i in range(0, len(frames), column_count)])


def write_mosaics(frames: Records, directory: Path) -> Records:
    """Write consecutive `frames` as mosaics with COCO annotations, and return the mosaics."""
    images, annotations = [], []
    for index, start in enumerate(range(0, len(frames), MOSAIC_SIDE**2)):
        records = list(frames[start : start + MOSAIC_SIDE**2])
        mosaic = Image.fromarray(join_frames([load_image(record)[0] for record in records], MOSAIC_SIDE))
        mosaic.save(directory / f"{index}.bmp")
        images.append(
            {"id": index, "file_name": f"{index}.bmp", "width": mosaic.width, "height": mosaic.height}
        )
        for position, record in enumerate(records):
            origin = (position % MOSAIC_SIDE * record.width, position // MOSAIC_SIDE * record.height)
            annotations += [
                {
                    "image_id": index,
                    "category_id": frames.classes.ids[label - 1],
                    "bbox": [*(box[:2] + origin).tolist(), *(box[2:] - box[:2]).tolist()],
                    "iscrowd": int(is_crowd),
                }
                for box, label, is_crowd in zip(record.boxes, record.labels, record.crowd, strict=True)
            ]
    classes = frames.classes
    content = {
        "images": images,
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
        "categories": [{"id": id, "name": name} for id, name in zip(classes.ids, classes.names, strict=True)],
    }
    (directory / "mosaics.json").write_text(json.dumps(content))
    return load_validation_records(directory / "mosaics.json", directory, classes)


@contextmanager
def time_method(owner: Any, name: str) -> Iterator[list[float]]:
    """Yield a list that receives the CPU seconds of each call of `owner`'s method `name`."""
    method, durations = getattr(owner, name), []

    def timed_method(*arguments: Any, **keywords: Any) -> Any:
        start = time.process_time()
        result = method(*arguments, **keywords)
        durations.append(time.process_time() - start)
        return result

    with mock.patch.object(owner, name, timed_method):
        yield durations


def measure_detection(detect: DetectFunction, model_pass: tuple[Any, str], mosaics: Records) -> list[float]:
    """Return the AP, and the CPU milliseconds per mosaic in the method `model_pass`, in resizing, and else.

    SAHI's tiles are resized within `model_pass`.
    """
    predictions, total_seconds = [], 0.0
    with time_method(*model_pass) as pass_seconds, time_method(cv2, "resize") as resize_seconds:
        for record in mosaics:
            image, _ = load_image(record)
            start = time.process_time()
            predictions.append(detect(image))
            total_seconds += time.process_time() - start
    seconds = (sum(pass_seconds), sum(resize_seconds), total_seconds - sum(pass_seconds + resize_seconds))
    return [compute_ap(mosaics, predictions), *(1000 * value / len(mosaics) for value in seconds)]


def compute_ap(ground_truth: Records, predictions: list[Detections]) -> float:
    return 100 * evaluate_detections(ground_truth, predictions).scores["AP"]


def build_sahi_detector(model: SavedModel, threshold: float) -> DetectFunction:
    """Return SAHI with its default merge, and with the tile size and overlap of `model`."""
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    names = {str(label): name for label, name in enumerate(model.classes.names, 1)}
    sahi_model = AutoDetectionModel.from_pretrained(
        "torchvision",
        model=model.detector,
        confidence_threshold=threshold,
        device="cpu",
        category_mapping=names,
    )
    width, height = model.spec.tiling.tile_size
    overlap = model.spec.tiling.overlap

    def detect(image: np.ndarray) -> Detections:
        result = get_sliced_prediction(image, sahi_model, height, width, overlap, overlap, verbose=0)
        rows = [
            (*box.bbox.to_xyxy(), box.score.value, box.category.id) for box in result.object_prediction_list
        ]
        table = np.array(rows, float).reshape(-1, 6)
        return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64), model.classes)

    return detect


def measure_accuracy(options: argparse.Namespace, model: SavedModel, frames: Records) -> None:
    tiled_model = override_tiling(model, int(frames.sizes.max()), None)
    predictor = Predictor.from_saved_model(tiled_model, CPU)
    frame_predictions = predict_for_evaluation(model, frames, CPU)
    detectors = {"semidet": (lambda image: next(predictor.detect([image])), (DetectorAdapter, "detect"))}
    if options.sahi:
        # SAHI gets the resize of the exports, without which its AP would be lower.
        sahi_input = override_tiling(load_model(options.model), int(frames.sizes.max()), None)
        preprocessing.resize_like_training(sahi_input.detector, model.spec)
        for threshold in options.sahi_thresholds:
            detect = build_sahi_detector(sahi_input, threshold)
            detectors[f"SAHI, threshold {threshold}"] = (detect, (sahi_input.detector, "forward"))
    rows = defaultdict(list)
    for seed in options.seeds:
        indices = np.random.default_rng(seed).permutation(len(frames))[len(frames) % MOSAIC_SIDE**2 :]
        selected = frames.select(indices)
        rows["Separate frames"].append([compute_ap(selected, [frame_predictions[i] for i in indices])])
        with tempfile.TemporaryDirectory() as directory:
            mosaics = write_mosaics(selected, Path(directory))
            rows["No tiles"].append([compute_ap(mosaics, predict_for_evaluation(model, mosaics, CPU))])
            for name, (detect, model_pass) in detectors.items():
                rows[name].append(measure_detection(detect, model_pass, mosaics))
    print_table(["", "mAP", "Model passes, ms", "Resize, ms", "Other, ms"], rows)


def read_memory_mib(key: str) -> float:
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_prediction(model_path: Path, tile_size: int, path: Path) -> list[float]:
    """Return the CPU seconds and the peak MiB of predicting on the image `path`, in this process."""
    predictor = semidet.load(model_path, "cpu", tile_size=tile_size)
    start = time.process_time()
    predictor.predict(path)
    return [time.process_time() - start, read_memory_mib("VmHWM")]


def measure_scaling(options: argparse.Namespace, _: SavedModel, frames: Records) -> None:
    rows = defaultdict(list)
    for seed in options.seeds:
        for column_count, row_count in SCALING_GRIDS:
            records = frames.select(np.random.default_rng(seed).choice(len(frames), column_count * row_count))
            mosaic = join_frames([load_image(record)[0] for record in records], column_count)
            with (
                tempfile.TemporaryDirectory() as directory,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
            ):
                path = Path(directory) / "mosaic.jpg"
                Image.fromarray(mosaic).save(path, quality=90)
                result = executor.submit(measure_prediction, options.model, int(frames.sizes.max()), path)
                rows[f"{mosaic.shape[1]} x {mosaic.shape[0]}"].append(
                    [mosaic.nbytes / 2**20, *result.result()]
                )
    print_table(["Image", "Decoded MiB", "CPU seconds", "Peak MiB"], rows)


def print_table(headings: list[str], rows: dict[str, list[list[float]]]) -> None:
    """Print the mean and the range over the seeds of each row's columns."""
    print(f"| {' | '.join(headings)} |\n|---|" + "--:|" * len(headings[1:]))
    for name, samples in rows.items():
        columns = zip(*samples, strict=True)
        cells = [f"{fmean(values):.1f} ({min(values):.1f} to {max(values):.1f})" for values in columns]
        print(f"| {' | '.join([name, *cells])} |")


def main() -> None:
    measurements = {"accuracy": measure_accuracy, "scaling": measure_scaling}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--frames", type=int, help="use a random subset of this size")
    parser.add_argument("--sahi", action="store_true")
    parser.add_argument("--sahi-thresholds", type=float, nargs="+", default=[0.001, 0.3])
    options = parser.parse_args()
    model = load_model(options.model)
    classes = model.classes if options.measurement == "accuracy" else None
    frames = load_validation_records(options.data / "val.json", options.data / "images", classes)
    frames = frames.select(np.sort(np.random.default_rng(0).permutation(len(frames))[: options.frames]))
    measurements[options.measurement](options, model, frames)


if __name__ == "__main__":
    main()
