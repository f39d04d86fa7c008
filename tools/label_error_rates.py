"""Measure how well `eval` finds wrong labels, by corrupting a fraction of the given ones.

    python -m tools.label_error_rates val.json results.json

RESULTS holds a model's detections at all scores. A finding is correct if its detection was a true positive
before the corruption, so errors that the labels already had count against the precision.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from semidet.data import Records, load_validation_records
from semidet.data.io.documents import read_json
from semidet.evaluation import evaluate_detections, parse_results
from semidet.evaluation.error_analysis import ErrorAnalysis
from semidet.evaluation.matching import NO_INDEX

CORRUPTIONS = ("none", "class", "shift", "delete")
CORRUPTION_RATE = 0.02  # of each kind
SHIFT_FRACTION = 0.3  # of a box's width and height, which leaves an IoU of 0.32
TRIAL_COUNT = 20


def corrupt_labels(records: Records, rng: np.random.Generator) -> tuple[Records, int]:
    """Return the records with some labels changed, shifted or deleted, and the number of those."""
    box_count = len(records.labels)
    class_count = len(records.classes)
    kinds = rng.choice(CORRUPTIONS, box_count, p=[1 - 3 * CORRUPTION_RATE, *[CORRUPTION_RATE] * 3])
    other_labels = (records.labels - 1 + rng.integers(1, class_count, box_count)) % class_count + 1
    sizes = records.boxes[:, 2:] - records.boxes[:, :2]
    shifts = np.tile(SHIFT_FRACTION * sizes * rng.choice([-1, 1], sizes.shape), 2)
    corrupted = replace(
        records,
        labels=np.where(kinds == "class", other_labels, records.labels),
        boxes=records.boxes + (kinds == "shift")[:, None] * shifts,
    )
    return corrupted.select_boxes(np.flatnonzero(kinds != "delete")), int((kinds != "none").sum())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="annotations with at least two classes")
    parser.add_argument("results", type=Path)
    options = parser.parse_args(arguments)
    ground_truth = load_validation_records(options.data, need_images=False)
    detections = parse_results(read_json(str(options.results)), options.results, ground_truth)
    evaluation = evaluate_detections(ground_truth, detections)
    original = ErrorAnalysis(evaluation)
    totals = np.zeros(3)
    for seed in range(TRIAL_COUNT):
        corrupted, corrupted_count = corrupt_labels(ground_truth, np.random.default_rng(seed))
        suspects = ErrorAnalysis(evaluate_detections(corrupted, detections)).suspect_labels
        indices = [suspect.detection_index for suspect in suspects if suspect.detection_index != NO_INDEX]
        totals += np.array([original.table.is_true_positive[indices].sum(), len(suspects), corrupted_count])
    precision, recall = totals[0] / np.maximum(totals[1:], 1)
    print("| mAP50 | Listed without corruption | Precision | Recall |\n|--:|--:|--:|--:|")
    print(
        f"| {100 * evaluation.scores['AP50']:.1f} | {len(original.suspect_labels)} of "
        f"{len(ground_truth.labels)} | {precision:.0%} | {recall:.0%} |"
    )


if __name__ == "__main__":
    main()
