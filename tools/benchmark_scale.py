"""Measure each command's CPU time and peak memory, on datasets that are large in one dimension. Linux only.

    OMP_NUM_THREADS=1 python -m tools.benchmark_scale DIR [--sets NAME...] [--jobs NAME...] [--whole]

The datasets are generated in DIR, once. Each job runs in a forked process after its imports, so the time is
that of its Python function. Jobs that need a model use the one that the `train` job saved.
"""

import argparse
import cProfile
import io
import json
import multiprocessing
import os
import pstats
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import cv2
import numpy as np

from semidet.cli import app

FPS = 30
SCENE_SECONDS = 20


class DatasetSpec(NamedTuple):
    labeled: int = 60  # `eval` scores as many of the frames
    frames: int = 60
    size: tuple[int, int] = (640, 360)
    objects: int = 5
    classes: int = 5
    image_size: str = "[448,256]"
    is_video: bool = False
    is_fixed: bool = False  # a static background, and objects too small to be visible in a thumbnail


# At this input size, the overhead around the detector dominates the time.
LOW_RESOLUTION = DatasetSpec(100, 2000, (128, 96), image_size="[64,64]")
DATASETS = {
    "plain": DatasetSpec(),
    "4K": DatasetSpec(size=(3840, 2160)),
    "dense": DatasetSpec(objects=300),
    "classes": DatasetSpec(objects=20, classes=200),
    "usual": LOW_RESOLUTION,
    "pool": LOW_RESOLUTION._replace(labeled=1000, frames=20_000),
    "video": LOW_RESOLUTION._replace(frames=3600 * FPS, is_video=True),
    "HD": LOW_RESOLUTION._replace(labeled=20, frames=30 * FPS, size=(1920, 1080), is_video=True),
    "camera": LOW_RESOLUTION._replace(frames=500, size=(1280, 720), objects=1, is_fixed=True),
}
DATA_ARGUMENTS = "--labeled labeled.json --unlabeled {pool}"
TRAIN_ARGUMENTS = (
    f"{DATA_ARGUMENTS} --out {{out}} image_size={{image_size}} tile_size=none offline_labeler=none"
)
# The command, and the module of semidet that holds its imports. Those without torch come first.
JOBS = {
    "check": (f"check {DATA_ARGUMENTS}", "api.check"),
    "check-again": (f"check {DATA_ARGUMENTS}", "api.check"),
    "eval-file": ("eval --data val.json --detections results.json", "api.evaluate"),
    "train": (f"train {TRAIN_ARGUMENTS} --steps 10", "experiments.self_training"),
    "eval": ("eval --data val.json --model train --training-score", "api.predict"),
    "predict": ("predict --model train {pool} --out {out} --labels-only --video-fps 2", "api.predict"),
    "suggest": ("suggest --model train {pool} --count 50 --out {out}", "api.suggest"),
    "export": ("export --model train --format onnx --out {out}/model.onnx", "api.export"),
    "crossval": (
        f"crossval {TRAIN_ARGUMENTS} --folds 3 --steps 2 second_opinion=none",
        "experiments.cross_validation",
    ),
}
UNSUPPORTED_JOBS = {("crossval", "HD")}  # two scenes cannot be split into three folds


def generate_frames(
    spec: DatasetSpec, scene_length: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, list[list]]]:
    """Yield images and their (class, x, y, width, height) rows. A scene lasts `scene_length` frames."""
    colors = np.random.default_rng(0).integers(0, 256, (spec.classes, 3)).tolist()
    noise = rng.integers(0, 12, (*spec.size[::-1], 3), np.uint8)  # as slow to decode as camera images
    while True:
        patches = (np.random.default_rng(0) if spec.is_fixed else rng).integers(0, 256, (6, 6, 3), np.uint8)
        background = cv2.add(cv2.resize(patches, spec.size), noise)
        labels = rng.integers(spec.classes, size=(spec.objects, 1))
        sides = rng.uniform(0.2, 0.6, (spec.objects, 2)) * min(spec.size) / spec.objects**0.5
        sides /= 15 if spec.is_fixed else 1
        start, end = rng.random((2, spec.objects, 2)) * (spec.size - sides)
        for progress in np.arange(scene_length) / scene_length:
            rows = np.hstack([labels, start + progress * (end - start), sides]).astype(int).tolist()
            image = background.copy()
            for label, *box in rows:
                cv2.rectangle(image, box, colors[label], cv2.FILLED)
            yield image, rows


def write_dataset(directory: Path, spec: DatasetSpec) -> None:
    rng = np.random.default_rng(0)
    splits = {"labeled": {}, "val": {}}
    for name in ("labeled", "val", "frames"):
        (directory / name).mkdir(parents=True, exist_ok=True)

    def save_image(split: str, name: str, image: np.ndarray, rows: list[list]) -> None:
        cv2.imwrite(directory / name, image)
        if len(splits[split]) < spec.labeled:
            splits[split][name] = rows

    still_images = generate_frames(spec, 1, rng)
    if spec.is_video:
        video = cv2.VideoWriter(directory / "video.mp4", cv2.VideoWriter.fourcc(*"mp4v"), FPS, spec.size)
        for index, frame in zip(
            range(spec.frames), generate_frames(spec, SCENE_SECONDS * FPS, rng), strict=False
        ):
            video.write(frame[0])
            if index % (spec.frames // spec.labeled) == 0:
                save_image("labeled", f"labeled/{index}.jpg", *frame)
                save_image("val", f"val/{index}.jpg", *next(still_images))
        video.release()
    else:
        for split, name, count in (("labeled", "labeled", spec.labeled), ("val", "frames", spec.frames)):
            for index in range(count):
                save_image(split, f"{name}/{index}.jpg", *next(still_images))
    for split, images in splits.items():
        boxes = [
            {"image_id": index, "category_id": label, "bbox": box}
            for index, rows in enumerate(images.values())
            for label, *box in rows
        ]
        size = dict(zip(("width", "height"), spec.size, strict=True))
        coco = {
            "images": [{"id": index, "file_name": name} | size for index, name in enumerate(images)],
            "categories": [{"id": label, "name": f"c{label}"} for label in range(spec.classes)],
            "annotations": boxes,
        }
        (directory / f"{split}.json").write_text(json.dumps(coco))
    # As many detections as a model gives: one jittered box per object, and more with random classes.
    results = [
        box
        | {"bbox": (box["bbox"] + rng.uniform(0, 0.2, 4) * box["bbox"][2]).tolist(), "score": rng.random()}
        | ({"category_id": int(rng.integers(spec.classes))} if has_random_class else {})
        for box in boxes
        for has_random_class in range(max(2, 100 // spec.objects))
    ]
    (directory / "results.json").write_text(json.dumps(results))


class StepTiming(NamedTuple):
    seconds: float
    loading_seconds: float
    has_unlabeled: bool


def patch_step_timer(steps: list[StepTiming]) -> mock._patch:
    """Return a patch of `Trainer.fit` that appends each step's CPU time to `steps`."""
    from semidet.engine.trainer import HookBase, Trainer

    class StepTimer(HookBase):
        start_time = 0.0
        loading_seconds = 0.0

        def after_step(self) -> None:
            has_unlabeled = self.trainer.last_result.pseudo_boxes_per_image is not None
            steps.append(
                StepTiming(time.process_time() - self.start_time, self.loading_seconds, has_unlabeled)
            )

    fit = Trainer.fit

    def timed_fit(trainer: Trainer, next_batch: Callable, budget: object, hooks: list, *rest: object) -> None:
        timer = StepTimer()

        def timed_next_batch() -> tuple:
            timer.start_time = time.process_time()
            batch = next_batch()
            timer.loading_seconds = time.process_time() - timer.start_time
            return batch

        fit(trainer, timed_next_batch, budget, [timer, *hooks], *rest)

    return mock.patch.object(Trainer, "fit", timed_fit)


def measure_command(arguments: list[str], use_subprocess: bool, is_profiled: bool) -> str:
    steps = []
    profile = cProfile.Profile()
    with ExitStack() as stack:
        if use_subprocess:
            subprocess.run([sys.executable, "-m", "semidet", *arguments], check=True, capture_output=True)
        else:
            contexts = [redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO())]
            contexts += [patch_step_timer(steps)] if "--steps" in arguments else []
            for context in contexts + [profile] * is_profiled:
                stack.enter_context(context)
            app(arguments, standalone_mode=False)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if use_subprocess else resource.RUSAGE_SELF)
    if is_profiled:
        pstats.Stats(profile, stream=sys.stderr).sort_stats("cumulative").print_stats("semidet/", 45)
    seconds = usage.ru_utime + usage.ru_stime - sum(step.seconds for step in steps)
    cell = f"{seconds:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB"
    if arguments[0] == "train" and (semi_supervised_steps := [step for step in steps if step.has_unlabeled]):
        step_ms = 1000 * median(step.seconds for step in semi_supervised_steps)
        loading_ms = 1000 * median(step.loading_seconds for step in semi_supervised_steps)
        cell += f"; a step {step_ms:.0f} ms, {loading_ms:.0f} loading"
    return cell


def run_job(job: str, directory: Path, spec: DatasetSpec, use_subprocess: bool, is_profiled: bool) -> str:
    if not (directory / "results.json").exists():
        call_in_subprocess(write_dataset, directory, spec)
    os.chdir(directory)
    os.environ["SEMIDET_CACHE"] = str(directory / "cache")
    shutil.rmtree("cache" if job == "check" else job, ignore_errors=True)
    command, module = JOBS[job]
    import_module(f"semidet.{module}")
    command = command.format(
        pool="video.mp4" if spec.is_video else "frames", out=job, image_size=spec.image_size
    )
    return call_in_subprocess(measure_command, command.split(), use_subprocess, is_profiled)


def call_in_subprocess(function: Callable, *arguments: object) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--whole", action="store_true", help="include startup and training steps")
    parser.add_argument("--profile", action="store_true", help="also print a profile of the main thread")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    print("| |", " | ".join(options.sets), "|\n|---|" + "--:|" * len(options.sets))
    for job in filter(options.jobs.__contains__, JOBS):
        print(f"| `{job}` |", end="")
        for name in options.sets:
            cell = "-"
            if (job, name) not in UNSUPPORTED_JOBS:
                cell = run_job(job, options.folder / name, DATASETS[name], options.whole, options.profile)
            print(f" {cell} |", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
