"""Calibration and the precision-coverage curve."""

import math

import pytest
import torch

from semidet.losses import (
    confident_pseudo_labels,
    expected_calibration_error,
    fit_temperature,
    precision_coverage_curve,
    threshold_for_precision,
)

# All predict class 0. By descending confidence: two correct, an incorrect-correct tie, one incorrect.
LOGITS = torch.tensor([[p, 1 - p] for p in (0.9, 0.8, 0.7, 0.7, 0.6)]).log()
LABELS = torch.tensor([0, 0, 1, 0, 1])


def test_the_temperature_makes_confidence_equal_accuracy():
    # The confidence is 0.9 and the accuracy 0.75, so the log-odds must be halved.
    logits = torch.tensor([[0.9, 0.1, 0.0]]).log().expand(4, 3)
    assert fit_temperature(logits, torch.tensor([0, 0, 0, 1])) == pytest.approx(2)
    assert fit_temperature(logits[:1], torch.tensor([[0.75, 0.25, 0]])) == pytest.approx(2)
    weights = torch.tensor([3, 1, 5, 5])
    assert fit_temperature(logits, torch.tensor([0, 1, 2, -100]), weights=weights) == pytest.approx(2)


@pytest.mark.parametrize("scale", [0.1, 1, 30])
def test_the_temperature_recovers_a_scale_and_lowers_the_calibration_error(scale):
    true_logits = 2 * torch.randn(5000, 5)
    labels = torch.multinomial(true_logits.softmax(1), 1).squeeze(1)
    with torch.inference_mode():
        temperature = fit_temperature(scale * true_logits, labels)
    assert temperature == pytest.approx(scale, rel=0.08)
    assert expected_calibration_error(scale * true_logits / temperature, labels) < 0.03


def test_temperature_is_bounded_and_defaults_to_one():
    assert 0.01 <= fit_temperature(torch.eye(2), torch.tensor([0, 1])) < 0.1
    assert fit_temperature(torch.eye(2), torch.tensor([1, 0])) == pytest.approx(100)
    assert fit_temperature(torch.zeros(2, 2), torch.tensor([0, 1])) == 1
    assert fit_temperature(LOGITS[:0], LABELS[:0]) == 1


def test_calibration_error_weights_bins_by_example_count():
    # Bins (0.75, 1] and (0.5, 0.75] have gaps |2 - 1.7| and |1 - 2.0|, over five examples.
    assert expected_calibration_error(LOGITS, LABELS, 4) == pytest.approx(1.3 / 5)
    assert expected_calibration_error(torch.eye(2).log(), torch.tensor([0, 0])) == 0.5


def test_the_curve_has_one_point_for_each_distinct_score():
    thresholds, precision, coverage = precision_coverage_curve(LOGITS, LABELS)
    assert thresholds.tolist() == pytest.approx([0.6, 0.7, 0.8, 0.9])
    assert precision.tolist() == [0.6, 0.75, 1, 1]
    assert coverage.tolist() == [1, 0.8, 0.4, 0.2]


def test_integer_weights_equal_repeated_examples():
    copies = torch.tensor([2, 0, 1, 3, 1])
    repeated = LOGITS.repeat_interleave(copies, 0), LABELS.repeat_interleave(copies)
    for metric in precision_coverage_curve, expected_calibration_error, fit_temperature:
        torch.testing.assert_close(metric(LOGITS, LABELS, weights=copies), metric(*repeated))


def test_threshold_for_precision_returns_lowest_threshold():
    thresholds = [threshold_for_precision(LOGITS, LABELS, precision) for precision in (0.6, 0.75, 0.76)]
    assert thresholds == pytest.approx([0.6, 0.7, 0.8])
    assert threshold_for_precision(LOGITS, 1 - LABELS, 0.5) is None
    assert threshold_for_precision(LOGITS[:0], LABELS[:0], 0.5) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_curve_matches_confident_pseudo_labels(dtype):
    logits, labels = torch.randn(40, 4).to(dtype), torch.randint(4, (40,))
    for threshold, precision, coverage in zip(*precision_coverage_curve(logits, labels), strict=True):
        predicted, accepted = confident_pseudo_labels(logits, threshold.item())
        assert accepted.double().mean() == coverage
        assert (predicted == labels)[accepted].double().mean() == precision


def test_example_without_prediction_reduces_coverage():
    logits = torch.tensor([[0.0, -math.inf], [-math.inf, -math.inf]])
    assert [values.tolist() for values in precision_coverage_curve(logits, LABELS[:2])] == [[1], [1], [0.5]]
