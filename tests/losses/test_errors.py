import math

import pytest
import torch

from semidet import losses as L
from semidet.errors import UserError

X = torch.zeros(4, 3)
Y = torch.zeros(4, dtype=torch.long)

INVALID_CALLS = [
    (lambda: L.pseudo_label_loss(X, 95), "between 0 and 1; got 95. For 95%, pass 0.95"),
    (lambda: L.fixmatch_unlabeled_loss(X, X, -0.1), "threshold must be between 0 and 1"),
    (lambda: L.confident_pseudo_labels(X, math.nan), "threshold must be between 0 and 1"),
    (lambda: L.confident_pseudo_labels(X, None), "threshold must be a number"),
    (lambda: L.confident_pseudo_labels(X, torch.tensor([0.9, 95, 0.9])), "0.95, not 95"),
    (lambda: L.confident_pseudo_labels(X, [0.9, 0.9]), r"threshold must have shape \(3,\); got \(2,\)"),
    (lambda: L.reaches_threshold(X, X.long(), X), "one for each class"),
    (lambda: L.confident_pseudo_labels(X[0], 0.9), r"shape \(N, C\).*got torch.float32 of shape \(3,\)"),
    (lambda: L.entropy_minimization_loss(X.long()), "floating point"),
    (lambda: L.fixmatch_unlabeled_loss(X, X[:2]), r"logits_strong.*\(4, 3\); got \(2, 3\)"),
    (
        lambda: L.fixmatch_unlabeled_loss(X, X, weights=X[:, :1]),
        r"weights must have shape \(4,\); got \(4, 1\)",
    ),
    (lambda: L.fixmatch_loss(X[:, :2], Y, X, X), "logits_labeled.*3 classes"),
    (lambda: L.fixmatch_loss(X, Y, X, X, 0.9, -1), "unlabeled_weight"),
    (lambda: L.fixmatch_loss(X, Y, X, X, 0.9, torch.ones(4)), "unlabeled_weight is one number"),
    (lambda: L.fixmatch_loss(X, Y.tolist(), X, X), "labels must be a tensor; got list"),
    (lambda: L.pseudo_label_loss((X,)), "logits must be a tensor; got tuple"),
    (lambda: L.mean_teacher_consistency(X, X.numpy()), "must be a tensor; got ndarray"),
    (lambda: L.pseudo_label_loss(X, temperature=0), "temperature must be positive"),
    (lambda: L.cross_entropy(X, Y.float()), "floating-point labels are class probabilities"),
    (lambda: L.cross_entropy(X, Y[:, None]), "integer labels are class indices"),
    (lambda: L.binary_cross_entropy(X, X, X[0]), r"weights must have shape \(4, 3\)"),
    (lambda: L.focal_loss(X, Y, gamma=-1), "gamma"),
    (lambda: L.sigmoid_focal_loss(X, X, alpha=25), "alpha"),
    (lambda: L.mean_teacher_consistency(X, X[:1]), r"\(4, 3\); got \(1, 3\)"),
    (lambda: L.pi_model_consistency(X, X, divergence="l2"), "'mse' or 'kl'"),
    (lambda: L.ramp_up_weight(-1, 10), "step"),
    (lambda: L.ramp_up_weight(1, 10, shape="cosine"), "'sigmoid' or 'linear'"),
    (lambda: L.sharpen(X - 1), "probabilities, not logits"),
    (lambda: L.guess_labels([]), "at least one"),
    (lambda: L.guess_labels(X), "each of logits_views"),
    (lambda: L.mixup(X.byte(), X), "inputs must be floating point"),
    (lambda: L.mixmatch_batch(X, Y, [X[:2]], X), "each of views"),
    (lambda: L.mixmatch_batch(X, Y + 3, [X], X), "from 0 to 2"),
    (lambda: L.mixmatch_loss(X, X, X, X[:2]), "unlabeled_targets"),
    (lambda: L.quantile_thresholds(X, 80), "quantile"),
    (lambda: L.margin_mask(X[:, :1], 0.5), "two classes"),
    (lambda: L.energy_mask(X, X[:, :1]), "max_energy"),
    (lambda: L.class_balanced_mask(Y + 3, Y == 0, 3), "from 0 to 2"),
    (lambda: L.align_distribution(X, [1, 1]), r"prior must have shape \(3,\)"),
    (lambda: L.DistributionAlignment([0, 0]), "not all zero"),
    (lambda: L.DistributionAlignment([2, -1]), "not negative"),
    (lambda: L.SelfAdaptiveThreshold(2)(X), "2 classes"),
    (lambda: L.SelfAdaptiveThreshold(2, 999), "decay"),
    (lambda: L.TemporalEnsemble(4, 3, 1.0), "below 1"),
    (lambda: L.TemporalEnsemble(4, 3).update(Y - 1, X), "from 0 to 3"),
    (lambda: L.TemporalEnsemble(4, 3).update(Y[:2], X), r"logits must have shape \(2, 3\)"),
    (lambda: L.TemporalEnsemble(4, 3)(Y == 0), "indices must be integers"),
    (lambda: L.fit_temperature(X * math.nan, Y), "diverged"),
    (lambda: L.expected_calibration_error(X, Y + 3), "from 0 to 2"),
    (lambda: L.expected_calibration_error(X, Y, 2.5), "num_bins must be an integer"),
    (lambda: L.expected_calibration_error(X, Y, weights=Y - 1), "weights must be finite and at least 0"),
    (lambda: L.threshold_for_precision(X, Y, 95), "precision must be between 0 and 1"),
]


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS)
def test_invalid_argument_raises_user_error(call, message):
    with pytest.raises(UserError, match=message):
        call()


Z = torch.zeros(4, 1)
SINGLE_LOGIT_CALLS = [
    lambda: L.cross_entropy(Z, Z),
    lambda: L.focal_loss(Z, Y),
    lambda: L.fixmatch_loss(Z, Z, Z, Z),
    lambda: L.semi_supervised_loss(Z, Y, Z),
    lambda: L.mean_teacher_consistency(Z, Z),
    lambda: L.pi_model_consistency(Z, Z),
    lambda: L.entropy_minimization_loss(torch.zeros(4, 1, 8, 8)),
    lambda: L.guess_labels([Z, Z]),
    lambda: L.mixmatch_loss(Z, Z, Z, Z),
    lambda: L.sharpen(Z),
    lambda: L.confident_pseudo_labels(Z),
    lambda: L.quantile_thresholds(Z, 0.5),
    lambda: L.margin_mask(Z, 0.1),
    lambda: L.align_distribution(Z, [1.0]),
    lambda: L.SelfAdaptiveThreshold(1)(Z),
    lambda: L.fit_temperature(Z, Y),
    lambda: L.expected_calibration_error(Z, Y),
]


@pytest.mark.parametrize("call", SINGLE_LOGIT_CALLS)
def test_softmax_over_a_single_logit_is_rejected(call):
    with pytest.raises(UserError, match=r"at least two classes.*torch\.cat"):
        call()


def test_suggested_two_class_logits_give_the_binary_loss():
    logit, targets = torch.randn(4, 1), torch.tensor([0, 1, 1, 0])
    actual = L.cross_entropy(torch.cat([torch.zeros_like(logit), logit], 1), targets)
    torch.testing.assert_close(actual, L.binary_cross_entropy(logit[:, 0], targets))
