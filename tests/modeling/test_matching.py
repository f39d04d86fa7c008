from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, Matcher
from torchvision.ops import box_iou

from semidet.modeling import matching
from semidet.modeling.matching import match_by_iou, match_regions, sample_balanced
from semidet.semisup.labeled_targets import build_labeled_targets
from tests.support import make_image_targets, make_random_batch, make_random_boxes


@pytest.mark.usefixtures("methods")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("matcher", [Matcher(0.7, 0.3, True), Matcher(0.5, 0.5, False)])
def test_batched_matching_equals_torchvisions(matcher, seed):
    torch.manual_seed(seed)
    images, targets = make_random_batch([5, 0, 1, 40])
    regions = torch.stack([make_random_boxes(3000) for _ in images])
    matches = match_regions(
        partial(match_by_iou, matcher),
        regions,
        build_labeled_targets(images, targets, 3, torch.device("cpu")),
    )
    for matched, positive, negative, image_regions, target in zip(*matches, regions, targets, strict=True):
        expected = (
            matcher(box_iou(target["boxes"], image_regions))
            if len(target["boxes"])
            else torch.full((3000,), -1)
        )
        assert torch.equal(positive, expected >= 0)
        assert torch.equal(negative, expected == Matcher.BELOW_LOW_THRESHOLD)
        assert torch.equal(matched[positive], expected[positive])


def test_box_without_overlap_has_no_positives():
    _, positive, negative = match_regions(
        partial(match_by_iou, Matcher(0.7, 0.3, True)),
        make_random_boxes(50)[None],
        make_image_targets([[500, 500, 600, 600]]),
    )
    assert not positive.any()
    assert negative.all()


def test_regions_in_an_ignore_region_are_neither_positive_nor_negative():
    regions = torch.tensor([[[0.0, 0, 40, 40], [5, 5, 10, 10], [60, 0, 90, 40]]])
    _, positive, negative = match_regions(
        partial(match_by_iou, Matcher(0.5, 0.5)),
        regions,
        make_image_targets([[0, 0, 40, 40]], cls_weight=0.0),
    )
    assert not positive.any()
    assert negative.tolist() == [[False, False, True]]


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"),
    [(20, 70, (4, 12)), (1, 70, (1, 15)), (20, 3, (4, 3)), (0, 0, (0, 0))],
)
def test_samples_have_torchvisions_counts(positives, negatives, expected):
    positions = torch.arange(100)[None]
    index, valid = sample_balanced(
        BalancedPositiveNegativeSampler(16, 0.25), positions < positives, positions >= 100 - negatives
    )
    sampled = index[valid]
    assert len(sampled.unique()) == sum(expected)
    assert ((sampled < positives).sum(), (sampled >= 100 - negatives).sum()) == expected


def test_sampling_is_uniform():
    positive = (torch.arange(20) < 8).expand(4000, -1)
    index, _ = sample_balanced(BalancedPositiveNegativeSampler(8, 0.25), positive, ~positive)
    expected = torch.where(positive[0], 2 / 8, 6 / 12)
    torch.testing.assert_close(index.flatten().bincount() / 4000, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("matcher", [Matcher(0.7, 0.3, True), Matcher(0.5, 0.5, False)])
def test_banded_matching_equals_unbanded_matching(matcher, seed, monkeypatch):
    torch.manual_seed(seed)
    images, targets = make_random_batch([40, 0, 3])
    targets[0]["iscrowd"] = torch.rand(40) < 0.2
    padded_targets, regions = (
        build_labeled_targets(images, targets, 3, torch.device("cpu")),
        make_random_boxes(3000),
    )
    regions = regions[regions[:, 1].argsort()].expand(3, -1, -1)
    stage = SimpleNamespace(proposal_matcher=matcher, fg_bg_sampler=BalancedPositiveNegativeSampler(3000, 1))
    monkeypatch.setattr(matching, "REGIONS_PER_BAND", 100)
    samples = []
    for pairs in (0, 2**30):
        monkeypatch.setattr(matching, "MAX_UNBANDED_PAIRS", pairs)
        torch.manual_seed(seed)
        samples.append(vars(matching.match_and_sample(stage, regions, padded_targets)))
    assert samples[0]["labels"].any()
    assert_close(*samples, rtol=0, atol=0)
