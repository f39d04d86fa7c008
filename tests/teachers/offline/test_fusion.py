"""Properties of proposal matching, and of score and box fusion."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torchvision.ops import box_iou

from semidet.inference.pseudo_boxes import ImagePseudoBoxes, batch_pseudo_boxes, unbatch_pseudo_boxes
from semidet.semisup.stored_label_fusion import TEACHER_WEIGHT, fuse_with_stored_labels
from semidet.teachers.offline.fusion import BoxFusion, CropScores, Matches, ScoreFusion
from semidet.teachers.offline.nested_boxes import has_nested_objects, suppress_nested_boxes
from semidet.teachers.offline.proposals import Proposals, add_coco_proposals
from tests.support import CLASSES, make_random_boxes

for_each_seed = pytest.mark.parametrize("seed", range(4))


def make_proposals(boxes, image_indices, image_count):
    objectness = 0.1 + 0.8 * torch.rand(len(boxes))
    probabilities = torch.randn(len(boxes), CLASSES).softmax(1)
    images, scales = [None] * image_count, [1.0] * image_count
    return Proposals(images, scales, image_indices, boxes, boxes, objectness, 0 * objectness, probabilities)


def make_pseudo_boxes(boxes, reg_weight=1.0):
    objectness = torch.rand(len(boxes))
    probabilities = torch.randn(len(boxes), CLASSES).softmax(1)
    scores = objectness * probabilities.amax(1)
    return ImagePseudoBoxes(boxes, scores, objectness, probabilities, torch.full_like(scores, reg_weight))


@for_each_seed
def test_proposals_match_only_boxes_of_their_own_image(records, seed):
    torch.manual_seed(seed)
    image_indices = torch.randint(len(records), (60,)).sort().values
    proposals = make_proposals(make_random_boxes(60, 128, 128), image_indices, len(records))
    matches = Matches.from_records(proposals, records)
    for index, image_index in enumerate(image_indices.tolist()):
        record = records[image_index]
        iou, box_index = box_iou(proposals.boxes[index, None], torch.from_numpy(record.boxes))[0].max(0)
        assert_close(matches.iou[index], iou)
        if iou > 0:
            assert matches.boxes[index].tolist() == record.boxes[box_index].tolist()
            assert matches.labels[index] == record.labels[box_index]


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
def test_proposals_on_ignored_boxes_are_neither_positive_nor_negative(records, flag):
    is_flagged = np.arange(len(records.boxes)) % 2 == 0
    boxes, image_indices = torch.from_numpy(records.boxes), torch.from_numpy(records.image_indices)
    matches = Matches.from_records(
        make_proposals(boxes, image_indices, len(records)), replace(records, **{flag: is_flagged})
    )
    assert matches.is_ignored.tolist() == is_flagged.tolist() == (~matches.is_positive).tolist()


def test_proposals_in_images_without_boxes_are_negative(records):
    proposals = make_proposals(make_random_boxes(2), torch.arange(2), 2)
    matches = Matches.from_records(proposals, records.from_paths(["first", "second"]))
    assert not (matches.is_positive | matches.is_ignored).any()


def test_coco_proposal_merges_only_with_a_match_in_its_own_image():
    box = torch.tensor([[10.0, 10, 50, 50]])
    queries = torch.tensor([[12.0, 10, 52, 50, 0.8], [60, 0, 90, 30, 0.01]])
    proposals = make_proposals(box, torch.tensor([1]), 2)
    merged = add_coco_proposals(proposals, SimpleNamespace(propose_boxes=lambda _: [queries] * 2), 5)
    assert merged.image_indices.tolist() == [0, 1]
    assert_close(merged.boxes, torch.cat([queries[:1, :4], box]))
    assert_close(merged.coco_boxes, queries[[0, 0], :4])
    assert merged.detector_objectness.tolist() == [0, proposals.detector_objectness.item()]
    assert merged.coco_objectness.tolist() == pytest.approx([0.8, 0.8])


@for_each_seed
def test_box_fusion_corrects_a_biased_model_and_ignores_a_noisy_one(seed):
    torch.manual_seed(seed)
    ground_truth = make_random_boxes(100, 300, 300)
    sizes = (ground_truth[:, 2:] - ground_truth[:, :2]).repeat(1, 2)
    noisy_boxes = ground_truth + 0.1 * sizes * torch.randn(100, 4)
    tight_boxes = ground_truth + sizes * torch.tensor([0.1, 0.05, -0.1, 0])
    fusion = BoxFusion.fit(noisy_boxes, tight_boxes, ground_truth)
    assert_close(fusion.apply(noisy_boxes, tight_boxes), ground_truth, atol=1e-2, rtol=0)
    assert torch.equal(fusion.apply(noisy_boxes, noisy_boxes), noisy_boxes)
    assert BoxFusion.fit(ground_truth, noisy_boxes, ground_truth).weight == 0


@for_each_seed
def test_score_fusion_is_calibrated_and_follows_the_informative_model(seed):
    torch.manual_seed(seed)
    count = 2000
    proposals = make_proposals(make_random_boxes(count), torch.zeros(count).long(), 1)
    foreground_logits = 2 * torch.randn(count)
    is_positive = torch.rand(count) < foreground_logits.sigmoid()
    labels = torch.randint(1, CLASSES + 1, (count,))
    no_boxes = torch.zeros(count, dtype=torch.bool)
    crop_scores = CropScores(5.0 * one_hot(labels - 1), foreground_logits, no_boxes, None)
    fusion = ScoreFusion.fit(proposals, crop_scores, Matches(None, is_positive, no_boxes, None, labels))
    objectness = fusion.compute_objectness(proposals, crop_scores)
    assert (objectness - foreground_logits.sigmoid()).abs().mean() < 0.03
    assert torch.equal(fusion.compute_class_probabilities(proposals, crop_scores).argmax(1) + 1, labels)

    assert fusion.estimate_prior_shift(objectness) == pytest.approx(0, abs=0.1)
    assert fusion.estimate_prior_shift(objectness[is_positive]) == 0
    keep_mask = ~is_positive | (torch.rand(count) < 0.2)
    assert fusion.estimate_prior_shift(objectness[keep_mask]) == pytest.approx(np.log(0.2), abs=0.5)


def test_only_the_less_likely_of_two_nested_boxes_in_one_image_is_suppressed():
    whole, part, neighbor = [0.0, 0, 40, 40], [5, 5, 15, 15], [30, 0, 70, 40]
    boxes = torch.tensor([whole, part, neighbor, whole, part, part])
    objectness = torch.tensor([0.9, 0.8, 0.7, 0.6, 0.9, 0.5])
    result = suppress_nested_boxes(boxes, objectness, torch.tensor([0, 0, 0, 2, 2, 3]))
    assert (result < objectness).tolist() == [False, True, False, True, False, False]
    assert len(suppress_nested_boxes(boxes[:0], objectness[:0], torch.zeros(0).long())) == 0


def test_labels_decide_whether_objects_can_be_nested(records):
    offsets = np.arange(len(records.boxes), dtype=np.float32)[:, None]
    box = np.array([0, 0, 10, 10], np.float32)
    assert not has_nested_objects(replace(records, boxes=box + 8 * offsets))
    assert has_nested_objects(replace(records, boxes=box * (1 + offsets)))


def test_ignore_regions_are_not_nested_objects(records):
    boxes = np.tile(np.array([0, 0, 10, 10], np.float32), (len(records.boxes), 1))
    regions = replace(records, boxes=boxes, crowd=np.ones(len(boxes), bool), areas=np.zeros(len(boxes)))
    assert not has_nested_objects(regions)


@for_each_seed
def test_fusion_with_stored_labels_keeps_one_box_for_each_object(seed):
    torch.manual_seed(seed)
    boxes = torch.tensor([0.0, 0, 40, 40]) + 50 * torch.arange(4)[:, None]
    online = [make_pseudo_boxes(boxes[:3] + 1, reg_weight=0.5) for _ in range(3)]
    stored = [make_pseudo_boxes(boxes[1:]), make_pseudo_boxes(boxes[1:], 0), make_pseudo_boxes(boxes[:0])]
    batch = fuse_with_stored_labels(
        batch_pseudo_boxes(online), batch_pseudo_boxes(stored), torch.tensor([True, True, False])
    )
    fused = unbatch_pseudo_boxes(batch)
    assert all((image.scores.diff() <= 0).all() for image in fused)
    refined, unrefined, uncovered = (image.select(image.boxes[:, 0].argsort()) for image in fused)
    assert_close(refined.boxes, boxes + torch.tensor([1, TEACHER_WEIGHT, TEACHER_WEIGHT, 0])[:, None])
    assert_close(unrefined.boxes, boxes + torch.tensor([1, 1, 1, 0])[:, None])
    assert unrefined.reg_weight.tolist() == [0.5, 0.5, 0.5, 0]
    zero = torch.zeros(1)
    expected_objectness = torch.cat([zero, stored[0].objectness]).lerp(
        torch.cat([online[0].objectness, zero]), TEACHER_WEIGHT
    )
    assert_close(refined.objectness, expected_objectness)
    assert_close(uncovered, online[2])


@pytest.mark.parametrize(("online_count", "stored_count"), [(0, 2), (2, 0), (0, 0)])
def test_fusion_with_stored_labels_accepts_an_empty_side(online_count, stored_count):
    online, stored = (
        batch_pseudo_boxes([make_pseudo_boxes(make_random_boxes(count))])
        for count in (online_count, stored_count)
    )
    fused = fuse_with_stored_labels(online, stored, torch.tensor([True]))
    assert fused.valid_mask.sum() == online_count + stored_count
