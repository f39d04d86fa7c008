import json

import numpy as np
import pytest

from semidet.cli.formatting import format_run
from semidet.data import load_validation_records
from semidet.evaluation import evaluate_detections
from semidet.experiments.monitoring.final_evaluation import summarize_evaluation
from semidet.experiments.reserved_splits import ReservedSplits
from semidet.report import write_report
from semidet.structures.detections import Detections
from tests.data.samples import make_scenes, write_labeled_images


def evaluate_hits(ground_truth, hit_count):
    """Evaluate a model that detects the object in the first `hit_count` images, and nothing else."""
    detections = [
        Detections(record.boxes, np.full(1, 0.9), record.labels, ground_truth.classes)
        for record in ground_truth[:hit_count]
    ]
    empty = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), ground_truth.classes)
    return evaluate_detections(ground_truth, detections + [empty] * (len(ground_truth) - hit_count))


@pytest.fixture
def ground_truth(tmp_path):
    return load_validation_records(write_labeled_images(tmp_path / "val", make_scenes(range(8))))


def test_verdict_counts_neighbors_and_scores_without_them(tmp_path, ground_truth):
    semi, baseline = evaluate_hits(ground_truth, 6), evaluate_hits(ground_truth, 4)
    summary = summarize_evaluation(
        tmp_path, ReservedSplits(val_neighbor_mask=np.arange(8) < 4), semi, semi, baseline
    )
    neighbors = summary["neighbors"]
    assert (neighbors["images"], neighbors["of"]) == (4, 8)
    assert neighbors["val_without"]["AP"] == neighbors["gain_without"]["AP"] == pytest.approx(51 / 101)
    assert "make up 4 of the 8 validation images" in summary["verdict"]
    assert "mAP50-95 is 50.5 and the gain is +50.5 mAP50-95" in summary["verdict"]


@pytest.mark.parametrize(("neighbor_count", "expected"), [(4, "mAP50-95 is 50.5."), (8, "No box is left")])
def test_run_without_baseline_reports_neighbors(tmp_path, ground_truth, neighbor_count, expected):
    evaluation = evaluate_hits(ground_truth, 6)
    summary = summarize_evaluation(
        tmp_path, ReservedSplits(val_neighbor_mask=np.arange(8) < neighbor_count), evaluation
    )
    summary |= {"val": evaluation.scores, "steps": 1, "seconds": 1, "arms": {}}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert expected in format_run(summary, "")
    assert expected in write_report(tmp_path).read_text("utf-8")
