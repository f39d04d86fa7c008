"""COCO metrics, bootstrap intervals on their differences, error analysis and pseudo-label diagnostics."""

from semidet.evaluation.calibration import (
    precision_coverage,
    reliability,
    select_default_thresholds,
    threshold_for_precision,
)
from semidet.evaluation.coco import METRIC_NAMES, Evaluation, evaluate_detections, get_max_detections
from semidet.evaluation.coco_evaluator import CocoEvaluator
from semidet.evaluation.coco_results import parse_results
from semidet.evaluation.comparison import PairedMatches, Verdict, compute_pooled_gain, gain, verdict
from semidet.evaluation.diagnostics import Diagnostic, Look, check_counts, check_looks
from semidet.evaluation.pseudo_labels import PseudoLabelQuality, pseudo_label_quality

__all__ = [
    "METRIC_NAMES",
    "CocoEvaluator",
    "Diagnostic",
    "Evaluation",
    "Look",
    "PairedMatches",
    "PseudoLabelQuality",
    "Verdict",
    "check_counts",
    "check_looks",
    "compute_pooled_gain",
    "evaluate_detections",
    "gain",
    "get_max_detections",
    "parse_results",
    "precision_coverage",
    "pseudo_label_quality",
    "reliability",
    "select_default_thresholds",
    "threshold_for_precision",
    "verdict",
]
