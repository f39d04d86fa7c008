"""`semidet demo`: a run on synthetic images, with a small model that needs no download."""

import os
import time
from itertools import count
from pathlib import Path

import numpy as np

from semidet.api.train import train_in_directory
from semidet.data.synthetic import IMAGE_SIZE, write_labeled_scenes, write_unlabeled_scenes
from semidet.engine.run_directory import Run, lock_output_directory, write_summary
from semidet.utils.logger import setup_logging

LABELED_IMAGE_COUNT = 18
UNLABELED_IMAGE_COUNT = 1000
VALIDATION_IMAGE_COUNT = 200
MODEL_SETTINGS = {"model": "compact", "backbone": "tiny", "weights": "random", "image_size": IMAGE_SIZE}
VISUALIZATION_FILE = "detections.png"
VISUALIZED_IMAGE_COUNT = 12
VISUALIZATION_RESERVE_SECONDS = 1.0


def demo(out: str | os.PathLike[str] | None = None, seed: int = 0, minutes: float = 3.0) -> Run:
    """Generate a synthetic dataset, and train on it with and without its unlabeled images.

    Args:
        out: A new or empty directory. The default is the first unused runs/demo-N.
        seed: The random seed for the images and for training.
        minutes: The wall time for both models together.

    Returns:
        A regular run, whose directory also holds the dataset and an image of sample detections.
    """
    start_time = time.monotonic() - VISUALIZATION_RESERVE_SECONDS
    setup_logging()
    with lock_output_directory(out or _find_unused_directory()) as directory:
        from semidet.config.train_config import load_config

        data_directory = directory / "scenes"
        overrides = {
            "labeled": data_directory / "labeled.json",
            "unlabeled": data_directory / "unlabeled",
            "val": data_directory / "val.json",
            "images": data_directory,
            **MODEL_SETTINGS,
            "seed": seed,
            "minutes": minutes,
        }
        load_config(
            None, overrides
        )  # This rejects an invalid `seed` or `minutes` before any file is written.
        rng = np.random.default_rng(seed)
        write_labeled_scenes(data_directory / "labeled", LABELED_IMAGE_COUNT, rng)
        write_labeled_scenes(data_directory / "val", VALIDATION_IMAGE_COUNT, rng)
        write_unlabeled_scenes(data_directory / "unlabeled", UNLABELED_IMAGE_COUNT, rng)
        run = train_in_directory(directory, None, overrides, start_time)
        _draw_sample_detections(run, data_directory, directory / VISUALIZATION_FILE)
        return write_summary(directory, run.summary | {"picture": str(directory / VISUALIZATION_FILE)})


def _find_unused_directory() -> Path:
    candidates = (Path(f"runs/demo-{number}") for number in count(1))
    return next(path for path in candidates if not path.exists())


def _draw_sample_detections(run: Run, data_directory: Path, output_path: Path) -> None:
    from semidet.api.predict import load
    from semidet.data import load_validation_records
    from semidet.inference.visualization import draw_contact_sheet

    records = load_validation_records(data_directory / "val.json", data_directory)[:VISUALIZED_IMAGE_COUNT]
    predictor = load(run)
    predictions = [
        detections.filter_by_score(predictor.thresholds) for detections in predictor.detect(records)
    ]
    captions = [
        [f"{name}\t{score:.2f}" for name, score in zip(detections.names, detections.scores, strict=True)]
        for detections in predictions
    ]
    draw_contact_sheet(records, [detections.boxes for detections in predictions], captions, output_path)
