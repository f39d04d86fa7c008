"""Measure the training loader's throughput for each worker count, and the main process's share of the work.

    OMP_NUM_THREADS=1 python -m tools.benchmark_loader LABELS [--images DIR] [--size 1066 800] [--workers 1 2]

Images are decoded at every draw, as in a dataset that exceeds the cache. With --object-bank, the labeled
objects also stand in for the offline labeler's. The unlabeled stream includes copy-paste, on empty targets.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from semidet.augment import Paster, Views
from semidet.augment.object_bank import ObjectBank
from semidet.data import Records, TrainingData
from semidet.data.loader import TrainLoader
from semidet.data.training_data import prepare_training_data
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.structures.records import Record
from semidet.structures.targets import Targets, one_hot
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.stored_objects import build_object_bank

BATCH_SIZE = 8
WARMUP_BATCHES = 6


def measure_stream(next_batch: Callable[[int], Sequence], batch_count: int) -> tuple[float, float]:
    """Return the images per second, and this process's CPU milliseconds per image."""
    for _ in range(WARMUP_BATCHES):
        next_batch(BATCH_SIZE)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    image_count = sum(len(next_batch(BATCH_SIZE)) for _ in range(batch_count))
    cpu_seconds = time.process_time() - start_cpu_time
    return image_count / (time.perf_counter() - start_time), 1000 * cpu_seconds / image_count


def build_labeled_bank(labeled: Records, views: Views) -> ObjectBank:
    """Return the object bank of a store that holds the ground truth of `labeled`."""

    def to_pseudo_boxes(record: Record) -> ImagePseudoBoxes:
        ones = torch.ones(len(record.labels))
        probabilities = one_hot(torch.tensor(record.labels), len(labeled.classes))
        return ImagePseudoBoxes(torch.tensor(record.boxes), ones, ones, probabilities, ones)

    with TemporaryDirectory() as directory:
        store = PseudoLabelStore.write(
            Path(directory), labeled.paths, map(to_pseudo_boxes, labeled), len(labeled.classes)
        )
        return build_object_bank(store, labeled, views)


def measure_loader(
    data: TrainingData, size: tuple[int, int], worker_count: int, batch_count: int, use_object_bank: bool
) -> list[float]:
    """Return `measure_stream` of the labeled stream and then of the unlabeled one."""
    views = Views(min(size), max(size), canvas=size)
    with closing(TrainLoader(views, data, seed=0, cache_bytes=0, num_workers=worker_count)) as loader:
        copy_paste = Paster()
        copy_paste.object_bank = build_labeled_bank(data.labeled, views) if use_object_bank else None
        loader.set_object_bank(copy_paste.object_bank)
        zeros = torch.zeros(BATCH_SIZE, 1)
        targets = Targets(
            zeros[..., None].expand(-1, -1, 4),
            zeros.long(),
            zeros,
            zeros,
            torch.ones(BATCH_SIZE, dtype=torch.bool),
            zeros[..., None].expand(-1, -1, len(data.labeled.classes)),
        )

        def next_unlabeled_batch(size: int) -> Sequence:
            images = [pair.strong.image for pair in loader.next_unlabeled_batch(size)]
            return copy_paste.paste_into_batch(images, targets)[0]

        streams = (loader.next_labeled_batch, next_unlabeled_batch)
        return [value for next_batch in streams for value in measure_stream(next_batch, batch_count)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[1066, 800], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--object-bank", action="store_true")
    options = parser.parse_args(arguments)
    data = prepare_training_data(options.labels, images=options.images)
    data = replace(data, unlabeled=data.labeled)
    print("| Workers | Labeled images/s | Main process, ms | Unlabeled images/s | Main process, ms |")
    print("|---|--:|--:|--:|--:|")
    for worker_count in options.workers:
        values = measure_loader(data, tuple(options.size), worker_count, options.batches, options.object_bank)
        print(f"| {worker_count} |", " | ".join(f"{value:.1f}" for value in values), "|", flush=True)


if __name__ == "__main__":
    main()
