"""Measure the offline labeler's mAP and cost on the hidden labels, for each combination of its parts.

    python -m tools.benchmark_labeler DATA --out runs/labeler --folds 0 --steps 500

DATA is laid out as for `tools.benchmark_accuracy`. A detector trains for `--steps` on a fold without its
calibration images, as in burn-in. That run is reused if it has finished. Model outputs are cached, so
the cost is that of a first run only in the row "selected", and only if SEMIDET_CACHE starts empty.
"""

import time
from itertools import combinations

import numpy as np

from semidet.config.train_config import load_config
from semidet.data import Records
from semidet.data.annotations.loading import load_validation_records
from semidet.data.tiles import Tiler
from semidet.evaluation.coco import compute_ap_and_ap50
from semidet.experiments.standalone_labeler import BurnIn, detect_objects
from semidet.teachers.offline.labeler import OfflineLabeler
from semidet.teachers.offline.part_selection import format_part_results
from semidet.utils.logger import setup_logging
from tools.fold_options import build_fold_parser, build_training_settings

OPTIONAL_PARTS = ("crop_classifier", "coco_proposals", "box_refinement")


def format_row(title: str, labeler: OfflineLabeler, hidden: Records, tiler: Tiler) -> str:
    """Label `hidden`, and return a table row with mAP50-95, mAP50 and the CPU seconds per image."""
    start_time = time.process_time()
    detections = list(detect_objects(labeler, hidden, tiler))
    seconds = (time.process_time() - start_time) / len(hidden)
    ap, ap50 = compute_ap_and_ap50(hidden, detections)
    return f"| {title} | {100 * ap:.1f} | {100 * ap50:.1f} | {seconds:.2f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = build_fold_parser(__doc__)
    parser.add_argument("--images", type=int, default=200, help="the number of unlabeled images to label")
    parser.add_argument("--selected-only", action="store_true", help="skip the other combinations")
    options = parser.parse_intermixed_args(arguments)
    setup_logging()
    image_root = options.data / "images"
    for fold in options.folds:
        labels_path = options.data / f"labeled-{fold}.json"
        labeled = load_validation_records(labels_path, image_root)
        run_directory = options.out / options.data.name / f"burn-in-{fold}-seed{options.seed}"
        settings = build_training_settings(options, empty_images="negative")
        burn_in = BurnIn(
            load_config(None, {"labeled": labels_path, "images": image_root} | settings), run_directory
        )
        selector = burn_in.train_detector()
        selected, results = selector.select_parts()
        print(format_part_results(results, len(burn_in.calibration)))

        hidden = load_validation_records(options.data / "train.json", image_root, labeled.classes)
        hidden = hidden.select(~np.isin(hidden.packed_paths, labeled.packed_paths))
        hidden = hidden.select(np.random.default_rng(0).permutation(len(hidden))[: options.images])
        print(f"| Parts, fold {fold} | mAP50-95 | mAP50 | CPU seconds per image |\n|---|--:|--:|--:|")
        print(format_row("selected", selected, hidden, burn_in.tiler), flush=True)
        for count in () if options.selected_only else range(len(OPTIONAL_PARTS) + 1):
            for parts in combinations(OPTIONAL_PARTS, count):
                if "coco_proposals" not in parts or "crop_classifier" in parts:
                    labeler = selector.refit_labeler(selector.fit_labeler(parts)[0])
                    title = " + ".join(["detector", *parts])
                    print(format_row(title, labeler, hidden, burn_in.tiler), flush=True)


if __name__ == "__main__":
    main()
