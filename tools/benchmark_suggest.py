"""Compare labeling suggested images with labeling equally many random images.

    python -m tools.benchmark_suggest DATA --out runs/suggest [--cold-start]

DATA has the layout of `tools.benchmark_accuracy`. The hidden labels in `train.json` simulate the annotation.
For each fold, an initial model suggests images, and a new model is trained with them added. Another model
gets random images instead. With --cold-start there is no initial model: each fold's number seeds a draw of
80% of the images, from which both methods select. Finished runs and patch features in --out are reused.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np

import semidet
from semidet.data import Records
from semidet.data.dedup.fingerprints import compute_fingerprints_strict
from semidet.inference.active_learning.cold_start import PatchFunction, encode_patches, rank_by_diversity
from semidet.modeling.patch_encoder import load_patch_encoder
from semidet.structures.records import Record
from semidet.utils.device import select_device
from semidet.utils.file_io import atomic_write
from tools.fold_options import build_fold_parser, train_or_load_summary

DEFAULT_COUNT = 50
SOURCE_FRACTION = 0.8


def train_and_evaluate(options: argparse.Namespace, labels: Path, run_directory: Path) -> float:
    """Return AP in points. Every run has the same budget, so only its labels differ."""
    return 100 * train_or_load_summary(options, labels, not options.labels_only, run_directory)["val"]["AP"]


def write_label_subset(hidden_labels: dict, names: set[str], path: Path) -> Path:
    """Write the labels of the images in `names` to `path`, and return `path`."""
    images = [image for image in hidden_labels["images"] if image["file_name"] in names]
    ids = {image["id"] for image in images}
    annotations = [annotation for annotation in hidden_labels["annotations"] if annotation["image_id"] in ids]
    path.write_text(json.dumps(hidden_labels | {"images": images, "annotations": annotations}))
    return path


def suggest_images(options: argparse.Namespace, directory: Path, count: int) -> list[str]:
    path = directory / "suggested.json"
    if not path.exists():
        semidet.suggest(directory / "first", options.data / "images/train", count=count, out=path)
    return [f"train/{image['file_name']}" for image in json.loads(path.read_text())["images"]]


def benchmark_fold(options: argparse.Namespace, hidden_labels: dict, fold: int) -> tuple[float, ...]:
    """Return the initial model's AP, and the gains from random and from suggested images."""
    labels = options.data / f"labeled-{fold}.json"
    count = options.count or DEFAULT_COUNT
    directory = options.out / options.data.name / f"fold{fold}-seed{options.seed}-count{count}"
    initial_ap = train_and_evaluate(options, labels, directory / "first")
    labeled_names = {image["file_name"] for image in json.loads(labels.read_text("utf-8"))["images"]}
    unlabeled_names = sorted({image["file_name"] for image in hidden_labels["images"]} - labeled_names)
    random_names = (
        np.random.default_rng([options.seed, fold]).choice(unlabeled_names, count, replace=False).tolist()
    )
    gains = [
        train_and_evaluate(
            options,
            write_label_subset(hidden_labels, labeled_names | set(added), directory / f"{name}-labels.json"),
            directory / name,
        )
        - initial_ap
        for name, added in (
            ("random", random_names),
            ("suggested", suggest_images(options, directory, count)),
        )
    ]
    return initial_ap, *gains


def load_cached_patches(records: Records, path: Path) -> PatchFunction:
    """Return a lookup of the patch features of `records`, which are computed once and saved at `path`."""
    if not path.exists():
        device_config = select_device()
        patches = encode_patches(load_patch_encoder().to(device_config.device), device_config, records)
        with atomic_write(path) as file:
            np.save(file, np.stack([image_patches.astype(np.float16) for image_patches in patches]))
    patches_by_path = dict(zip(records.paths, np.load(path, "r"), strict=True))

    def get_patches(selected: Sequence[Record]) -> Iterator[np.ndarray]:
        return (np.asarray(patches_by_path[record.path], np.float32) for record in selected)

    return get_patches


def benchmark_cold_start(options: argparse.Namespace, hidden_labels: dict, fold: int) -> list[float]:
    """Return the measures of `measure_selection`, each for random and then for suggested images."""
    count = options.count or len(json.loads((options.data / f"labeled-{fold}.json").read_bytes())["images"])
    directory = options.out / options.data.name / f"cold-fold{fold}-seed{options.seed}-count{count}"
    directory.mkdir(parents=True, exist_ok=True)
    names = np.array([image["file_name"] for image in hidden_labels["images"]])
    records = Records.from_paths([str(options.data.absolute() / "images" / name) for name in names])
    get_patches = load_cached_patches(records, directory.with_name("patches.npy"))
    source_indices = np.random.default_rng(fold).permutation(len(names))[: int(SOURCE_FRACTION * len(names))]
    images = compute_fingerprints_strict(records.select(source_indices))
    picks = islice(rank_by_diversity(get_patches, images, [], count), count)
    selections = {"random": range(count), "suggested": [pick.image_index for pick in picks]}
    measures = []
    for arm, positions in selections.items():
        selected_names = set(names[source_indices[positions]].tolist())
        labels = write_label_subset(hidden_labels, selected_names, directory / f"{arm}-labels.json")
        measures.append(measure_selection(options, labels, directory / arm))
    return [measure for pair in zip(*measures, strict=True) for measure in pair]


def measure_selection(options: argparse.Namespace, labels: Path, run_directory: Path) -> list[float]:
    """Return the numbers of classes, of classes in three or more images, and of boxes, and then the AP."""
    annotations = json.loads(labels.read_bytes())["annotations"]
    pairs = {(annotation["category_id"], annotation["image_id"]) for annotation in annotations}
    image_counts = Counter(class_id for class_id, _ in pairs).values()
    measures = [len(image_counts), sum(count >= 3 for count in image_counts), len(annotations)]
    return (
        measures if options.no_training else [*measures, train_and_evaluate(options, labels, run_directory)]
    )


def main() -> None:
    parser = build_fold_parser(__doc__)
    parser.add_argument("--count", type=int, help="Default: 50, or with --cold-start the fold's size.")
    parser.add_argument("--labels-only", action="store_true", help="Train without unlabeled images.")
    parser.add_argument("--cold-start", action="store_true", help="Select without a model.")
    parser.add_argument("--no-training", action="store_true", help="With --cold-start, omit the AP.")
    options = parser.parse_intermixed_args()
    hidden_labels = json.loads((options.data / "train.json").read_text("utf-8"))
    columns = ["First AP", "Gain, random", "Gain, suggested"]
    if options.cold_start:
        measures = ["Classes", "Classes in 3+ images", "Boxes"] + ["AP"] * (not options.no_training)
        columns = [f"{measure}, {arm}" for measure in measures for arm in ("random", "suggested")]
    print("| Fold |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    rows = []
    for fold in options.folds:
        rows.append(
            (benchmark_cold_start if options.cold_start else benchmark_fold)(options, hidden_labels, fold)
        )
        print_row(str(fold), rows[-1])
    print_row("mean", list(map(fmean, zip(*rows, strict=True))))


def print_row(name: str, values: Sequence[float]) -> None:
    print(f"| {name} |", " | ".join(f"{value:.1f}" for value in values), "|", flush=True)


if __name__ == "__main__":
    main()
