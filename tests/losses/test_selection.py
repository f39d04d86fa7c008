"""Stateless pseudo-label selection."""

import math

import pytest
import torch

from semidet.losses import (
    align_distribution,
    class_balance_of_pseudo_labels,
    class_balanced_mask,
    confident_pseudo_labels,
    energy_mask,
    energy_score,
    margin_mask,
    quantile_thresholds,
)


def test_quantiles_accept_the_same_fraction_of_an_easy_and_a_hard_class():
    easy = [[p, 1 - p, 0] for p in (0.99, 0.96, 0.98, 0.97)]
    hard = [[1 - p, p, 0] for p in (0.6, 0.7)]
    logits = torch.tensor([*easy, [math.nan] * 3, *hard]).log()
    thresholds = quantile_thresholds(logits, 0.5)
    assert thresholds.tolist() == pytest.approx([0.98, 0.7, 1])
    assert confident_pseudo_labels(logits, thresholds)[1].nonzero().flatten().tolist() == [0, 2, 6]


@pytest.mark.parametrize("quantile", [0, 0.1, 0.3, 0.6, 0.77, 1])
def test_quantiles_match_torch_per_class(quantile):
    logits = torch.randn(153, 3)
    logits[torch.arange(153), torch.arange(153) % 3] += 2
    scores, labels = logits.softmax(1).max(1)
    expected = [scores[labels == k].double().quantile(quantile, interpolation="higher") for k in range(3)]
    assert quantile_thresholds(logits, quantile).tolist() == torch.stack(expected).tolist()


def test_margin_mask_rejects_small_top_two_margin():
    logits = torch.tensor([[0.5, 0.45, 0.05], [0.25, 0.5, 0.25]]).log()
    assert margin_mask(logits, 0.2).tolist() == [False, True]


def test_energy_separates_logits_with_equal_softmax():
    logits = torch.tensor([[10.0, 5.0], [0.0, -5.0], [-math.inf, -math.inf]])
    assert energy_mask(logits, -5.0).tolist() == [True, False, False]
    assert energy_score(torch.ones(1, 4), 2.0).item() == pytest.approx(-1 - 2 * math.log(4))


def test_alignment_multiplies_by_the_prior_over_the_marginal():
    logits = torch.tensor([[0.6, 0.4]]).log().requires_grad_()
    aligned = align_distribution(logits, [1, 1], torch.tensor([0.75, 0.25]))
    torch.testing.assert_close(aligned.exp(), torch.tensor([[1 / 3, 2 / 3]]))
    assert not aligned.requires_grad


def test_alignment_defaults_to_batch_marginal_and_respects_zero_prior():
    aligned = align_distribution(torch.tensor([[0.1, 0.2, 0.7]]).log(), [3, 1, 0])
    torch.testing.assert_close(aligned.exp(), torch.tensor([[0.75, 0.25, 0.0]]))


def test_class_balance_is_fraction_of_accepted_labels():
    logits = torch.tensor([[9.0, 0, 0], [9, 0, 0], [9, 0, 0], [0, 9, 0], [0, 0, 1]])
    assert class_balance_of_pseudo_labels(logits, 0.9).tolist() == [0.75, 0.25, 0]
    assert class_balance_of_pseudo_labels(logits, 1.0).tolist() == [0, 0, 0]


LABELS = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1, 2])
ACCEPTED = torch.tensor([0, 1, 1, 1, 1, 1, 0, 1, 0]).bool()


@pytest.mark.parametrize(("per_class", "counts"), [(None, [2, 2, 0]), (3, [3, 2, 0]), (0, [0, 0, 0])])
def test_balanced_sampling_caps_each_class(per_class, counts):
    mask = class_balanced_mask(LABELS, ACCEPTED, 3, per_class)
    assert LABELS[mask].bincount(minlength=3).tolist() == counts
    assert not (mask & ~ACCEPTED).any()


def test_balanced_sampling_is_uniform_and_reproducible():
    def sample_mask(seed):
        return class_balanced_mask(LABELS, ACCEPTED, 3, generator=torch.Generator().manual_seed(seed))

    assert torch.equal(sample_mask(0), sample_mask(0))
    frequencies = torch.stack([sample_mask(seed) for seed in range(300)]).float().mean(0)
    assert frequencies.tolist() == pytest.approx([0, 0.5, 0.5, 0.5, 0.5, 1, 0, 1, 0], abs=0.1)
