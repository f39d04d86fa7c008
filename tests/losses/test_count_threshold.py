import pytest
import torch

from semidet.losses.count_threshold import CountMatchedThreshold


def test_thresholds_match_labeled_class_frequencies():
    rule = CountMatchedThreshold(3, window_size=10**6)
    rule.update_labeled_counts(torch.tensor([[0, 1, 1, 2]]), torch.tensor([[True, True, True, False]]))
    scores, labels = torch.rand(500, 12), torch.arange(3).repeat(500, 4)
    rule.update_scores(scores, labels, torch.ones(500, 12, dtype=torch.bool))
    # Each class has four uniform scores per image, of which one, two and none are expected.
    assert rule().tolist() == pytest.approx([0.75, 0.5, 1.0], abs=0.03)


def test_one_class_counts_all_labels_together():
    rule, valid_mask = CountMatchedThreshold(1, window_size=10**6), torch.ones(500, 12, dtype=torch.bool)
    rule.update_labeled_counts(torch.tensor([[0, 1, 2]]), valid_mask[:1, :3])
    rule.update_scores(torch.rand(500, 12), torch.arange(3).repeat(500, 4), valid_mask)
    assert rule().tolist() == pytest.approx([0.75], abs=0.03)


def test_score_histogram_decays():
    rule, labels = (
        CountMatchedThreshold(1, count_ratio=0.8, window_size=20),
        torch.zeros(100, 1, dtype=torch.int64),
    )
    rule.update_labeled_counts(labels, labels == 0)
    for score in (0.95, 0.3):
        rule.update_scores(torch.full((100, 1), score), labels, labels == 0)
    assert float(rule()) == pytest.approx(0.3, abs=0.02)
