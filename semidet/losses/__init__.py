"""Semi-supervised losses as plain functions on logits (N, C) or (N, C, ...). See docs/python-api.md."""

from semidet.losses.adaptive_threshold import SelfAdaptiveThreshold, quantile_thresholds
from semidet.losses.alignment import DistributionAlignment, align_distribution
from semidet.losses.balance import class_balance_of_pseudo_labels, class_balanced_mask
from semidet.losses.calibration import expected_calibration_error, fit_temperature
from semidet.losses.consistency import mean_teacher_consistency, pi_model_consistency
from semidet.losses.entropy import entropy_minimization_loss, sharpen
from semidet.losses.fixmatch import fixmatch_loss, fixmatch_unlabeled_loss
from semidet.losses.focal import focal_loss, sigmoid_focal_loss
from semidet.losses.masks import energy_mask, energy_score, margin_mask
from semidet.losses.mixmatch import MixedBatch, guess_labels, mixmatch_batch, mixmatch_loss, mixup
from semidet.losses.objective import Objective, ramp_up_weight
from semidet.losses.precision_coverage import (
    PrecisionCoverage,
    precision_coverage_curve,
    threshold_for_precision,
)
from semidet.losses.pseudo_label import pseudo_label_loss, semi_supervised_loss
from semidet.losses.temporal_ensemble import TemporalEnsemble
from semidet.losses.threshold import confident_pseudo_labels, reaches_threshold
from semidet.losses.weighted_cross_entropy import binary_cross_entropy, cross_entropy

__all__ = [
    "DistributionAlignment",
    "MixedBatch",
    "Objective",
    "PrecisionCoverage",
    "SelfAdaptiveThreshold",
    "TemporalEnsemble",
    "align_distribution",
    "binary_cross_entropy",
    "class_balance_of_pseudo_labels",
    "class_balanced_mask",
    "confident_pseudo_labels",
    "cross_entropy",
    "energy_mask",
    "energy_score",
    "entropy_minimization_loss",
    "expected_calibration_error",
    "fit_temperature",
    "fixmatch_loss",
    "fixmatch_unlabeled_loss",
    "focal_loss",
    "guess_labels",
    "margin_mask",
    "mean_teacher_consistency",
    "mixmatch_batch",
    "mixmatch_loss",
    "mixup",
    "pi_model_consistency",
    "precision_coverage_curve",
    "pseudo_label_loss",
    "quantile_thresholds",
    "ramp_up_weight",
    "reaches_threshold",
    "semi_supervised_loss",
    "sharpen",
    "sigmoid_focal_loss",
    "threshold_for_precision",
]
