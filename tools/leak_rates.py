"""Measure the leak audit's missed copies and false positives.

    python -m tools.leak_rates --set VAL_DIRECTORY UNLABELED_DIRECTORY --video CLIP.mp4

A set's unlabeled images are assumed to contain no validation image, so each flagged one is a false positive.
For a video, a few frames are extracted as validation images, and the whole video is the unlabeled data.
"""

import argparse
import io
import json
import os
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from semidet.data import (
    DataSettings,
    FingerprintedImages,
    Records,
    compute_fingerprints,
    load_image,
    prepare_training_data,
)
from semidet.data.dedup.leaks import audit_leaks
from semidet.data.io.files import is_image_path, list_files
from semidet.data.io.video import VideoReader

MAX_COPIED_IMAGES = 100
FRAMES_PER_TRIAL = 6
TRIAL_COUNT = 5
# A frame differs from a validation image if this fraction of its values differs by this many levels.
MIN_CHANGED_FRACTION = 0.002
MIN_CHANGED_LEVELS = 40


def scale_image(image: Image.Image, scale: float, method: int = Image.Resampling.BICUBIC) -> Image.Image:
    return image.resize((round(image.width * scale), round(image.height * scale)), method)


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


# The transform, file suffix and encoder quality of each kind of copy.
COPY_TRANSFORMS = {
    "as PNG": (lambda image: image, "png", 0),
    "JPEG quality 75": (lambda image: image, "jpg", 75),
    "JPEG quality 30": (lambda image: image, "jpg", 30),
    "JPEG quality 20": (lambda image: image, "jpg", 20),
    "JPEG quality 10": (lambda image: image, "jpg", 10),
    "WebP quality 50": (lambda image: image, "webp", 50),
    "half size, quality 60": (lambda image: scale_image(image, 0.5), "jpg", 60),
    "JPEG quality 20, then half size": (lambda image: scale_image(compress_jpeg(image, 20), 0.5), "jpg", 90),
    "quarter size": (lambda image: scale_image(image, 0.25), "jpg", 75),
    "0.6 size, nearest pixel": (lambda image: scale_image(image, 0.6, Image.Resampling.NEAREST), "jpg", 75),
    "stretched to 640 x 416": (lambda image: image.resize((640, 416)), "jpg", 75),
    "gray": (ImageOps.grayscale, "jpg", 75),
    "mirrored": (ImageOps.mirror, "jpg", 75),
    "20% darker": (lambda image: ImageEnhance.Brightness(image).enhance(0.8), "jpg", 75),
    "5% cropped off": (lambda image: ImageOps.crop(image, min(image.size) // 40), "jpg", 75),
}


def load_fingerprints(paths: list[str]) -> FingerprintedImages:
    return compute_fingerprints(Records.from_paths(paths))[0]


def count_missed_copies(val: list[str], temporary_directory: Path) -> dict[str, str]:
    val_images = load_fingerprints(val)
    source_images = [
        Image.fromarray(load_image(path)[0]) for path in val[:: -(-len(val) // MAX_COPIED_IMAGES)]
    ]
    missed = {}
    for name, (transform, suffix, quality) in COPY_TRANSFORMS.items():
        paths = [str(temporary_directory / f"{name} {index}.{suffix}") for index in range(len(source_images))]
        for image, path in zip(source_images, paths, strict=True):
            transform(image).save(path, quality=quality, compress_level=1)
        missed[f"missed: {name}"] = (
            f"{audit_leaks(load_fingerprints(paths), val_images).clean_mask.sum()} / {len(paths)}"
        )
    return missed


def measure_set(val_directory: str, unlabeled_directory: str, temporary_directory: Path) -> dict[str, str]:
    val, unlabeled = (
        list(filter(is_image_path, list_files(directory)))
        for directory in (val_directory, unlabeled_directory)
    )
    flagged_count = (~audit_leaks(load_fingerprints(unlabeled), load_fingerprints(val)).clean_mask).sum()
    return count_missed_copies(val, temporary_directory) | {
        "false positives": f"{flagged_count} / {len(unlabeled)}"
    }


def measure_video(path: str, temporary_directory: Path) -> dict[str, str]:
    times = np.array([frame.time for frame in VideoReader(path).read_frames()])
    trials = np.random.default_rng(0).choice(len(times), (TRIAL_COUNT, FRAMES_PER_TRIAL), replace=False)
    frame_paths = {index: str(temporary_directory / f"cut-{index}.jpg") for index in trials.ravel().tolist()}
    for index, frame in enumerate(VideoReader(path).read_frames()):
        if index in frame_paths:
            cv2.imwrite(frame_paths[index], frame.image, [cv2.IMWRITE_JPEG_QUALITY, 80])
    Image.effect_noise((64, 64), 50).save(temporary_directory / "other.png")
    labeled = write_annotations(
        [str(temporary_directory / "other.png")], temporary_directory / "labeled.json"
    )
    all_frames = prepare_training_data(labeled, path).unlabeled
    neighbor_count = neighbors_kept = static_count = static_dropped = changed_count = changed_dropped = 0
    for indices in trials.tolist():
        val_paths = [frame_paths[index] for index in indices]
        remaining = prepare_training_data(
            labeled, path, write_annotations(val_paths, temporary_directory / "val.json")
        ).unlabeled
        keep_mask = np.isin(all_frames.times, remaining.times)
        is_neighbor = (np.abs(all_frames.times[:, None] - times[indices]) <= DataSettings().leak_seconds).any(
            1
        )
        val_images = [load_image(val_path)[0] for val_path in val_paths]
        is_changed = np.array(
            [
                all(has_changed(load_image(frame)[0], val_image) for val_image in val_images)
                for frame in all_frames
            ]
        )
        neighbor_count, neighbors_kept = (
            neighbor_count + is_neighbor.sum(),
            neighbors_kept + (is_neighbor & keep_mask).sum(),
        )
        static_count += (~is_neighbor & ~is_changed).sum()
        static_dropped += (~is_neighbor & ~is_changed & ~keep_mask).sum()
        changed_count += (~is_neighbor & is_changed).sum()
        changed_dropped += (~is_neighbor & is_changed & ~keep_mask).sum()
    return count_missed_copies(list(frame_paths.values()), temporary_directory) | {
        "missed: frames within a second": f"{neighbors_kept} / {neighbor_count}",
        "false positives": f"{changed_dropped} / {changed_count}",
        "left out: later or earlier frames of an unchanged scene": f"{static_dropped} / {static_count}",
    }


def has_changed(first: np.ndarray, second: np.ndarray) -> bool:
    return (
        np.count_nonzero(cv2.absdiff(first, second) > MIN_CHANGED_LEVELS) > MIN_CHANGED_FRACTION * first.size
    )


def write_annotations(images: list[str], path: Path) -> Path:
    coco = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(images)],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [8, 8, 9, 9]} for index in range(len(images))
        ],
        "categories": [{"id": 1, "name": "thing"}],
    }
    path.write_text(json.dumps(coco))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("VAL", "UNLABELED"))
    parser.add_argument("--video", action="append", default=[])
    arguments = parser.parse_args()
    jobs = [(measure_set, directories) for directories in arguments.set]
    jobs += [(measure_video, [video]) for video in arguments.video]
    for measure, sources in jobs:
        with tempfile.TemporaryDirectory() as temporary_directory:
            os.environ["SEMIDET_CACHE"] = f"{temporary_directory}/cache"
            print(sources[0])
            for name, rate in measure(*sources, Path(temporary_directory)).items():
                print(f"{rate:>14}  {name}", flush=True)


if __name__ == "__main__":
    main()
