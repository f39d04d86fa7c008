"""Part selection and the pass over the unlabeled images, with a detector of known accuracy."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from semidet.data import Records, load_image
from semidet.evaluation.coco import compute_pooled_ap
from semidet.structures.detections import Detections
from semidet.structures.records import Classes
from semidet.teachers.offline import crop_scorer, unlabeled_pass
from semidet.teachers.offline.foundation_models import FoundationModels
from semidet.teachers.offline.part_selection import PartSelector, format_part_results
from semidet.teachers.offline.proposals import MAX_IMAGE_SIZE, propose_with_detector
from semidet.teachers.offline.unlabeled_pass import LabeledImages, label_in_order, order_by_diversity
from tests.teachers.offline.fakes import JitteredPredictor, OracleRefiner, RandomProposer, write_records
from tests.teachers.offline.tiny_models import get_tiny_foundation_models

ALL_PARTS = ("crop_classifier", "coco_proposals", "box_refinement")
NO_MODELS = FoundationModels(None, None, None)


def build_selector(records, models, predictor=None, use_rot90=False):
    return PartSelector(
        predictor or JitteredPredictor(records), models, records[:4], records[4:10], use_rot90
    )


def label_records(labeler, records):
    boxes = LabeledImages.concatenate(label_in_order(labeler, records, np.arange(len(records)))).boxes
    return labeler.adapt_to_unlabeled(boxes, records)


def test_oracle_part_is_selected_and_harmful_part_never_runs_again(records):
    proposer = RandomProposer()
    labeler, results = build_selector(
        records, FoundationModels(None, proposer, OracleRefiner(records))
    ).select_parts()
    assert {result.name: result.status for result in results} == {
        "detector": "used",
        "crop_classifier": "unavailable",
        "box_refinement": "used",
        "coco_proposals": "no_gain",
    }
    assert results[0].ap < 0.8
    assert labeler.model_names == ["facebook/sam2.1-hiera-tiny"]
    calibration_count = proposer.image_count
    hidden = records[10:]
    boxes = label_records(labeler, hidden)
    assert proposer.image_count == calibration_count == 6
    assert compute_pooled_ap(hidden, boxes.to_detections(hidden, hidden.classes)) == pytest.approx(1)
    assert boxes.reg_weight.all()


@pytest.mark.parametrize(
    ("missed_labels", "expected_status"), [([], "(not used)"), ([1], "(used, for {gain:.1f} more mAP)")]
)
def test_classifier_without_a_pooled_gain_is_kept_only_for_a_map_gain(
    records, monkeypatch, missed_labels, expected_status
):
    selector = build_selector(records, get_tiny_foundation_models().select(["crop_encoder"]))
    calibration = records[4:10]
    fit_labeler = selector.fit_labeler

    def fit_with_equal_pooled_ap(parts):
        detections = []
        for record in calibration:
            is_found = ~np.isin(record.labels, [] if parts else missed_labels)
            columns = (record.boxes[is_found], np.ones(is_found.sum()), record.labels[is_found])
            detections.append(
                Detections(*columns, records.classes, record.path, (record.width, record.height))
            )
        return fit_labeler(parts)[0], detections, 0.5

    monkeypatch.setattr(selector, "fit_labeler", fit_with_equal_pooled_ap)
    labeler, results = selector.select_parts()
    assert (labeler.crop_scorer is not None) == bool(missed_labels)
    status = expected_status.format(gain=100 / len(np.unique(calibration.labels)))
    assert f"crop classifier 50.0 {status}" in format_part_results(results, len(calibration))


def test_no_part_is_tried_after_the_stop_condition(records):
    proposer = RandomProposer()
    selector = build_selector(records, FoundationModels(None, proposer, None))
    labeler, results = selector.select_parts(should_stop=lambda: True)
    assert (results[-1].status, labeler.model_names, proposer.image_count) == ("timeout", [], 0)


@pytest.mark.parametrize("has_calibration_proposals", [True, False])
@pytest.mark.parametrize("parts", [(), ("crop_classifier", "box_refinement")])
def test_images_without_proposals_get_no_boxes(records, parts, has_calibration_proposals):
    predictor = JitteredPredictor(records[: 10 * has_calibration_proposals])
    selector = build_selector(records, get_tiny_foundation_models(), predictor)
    labeler = selector.refit_labeler(selector.fit_labeler(parts)[0])
    detections = label_records(labeler, records[10:12]).to_detections(records[10:12], records.classes)
    assert [len(image.boxes) for image in detections] == [0, 0]


def test_one_class_with_crowds_and_negative_images(records, monkeypatch):
    monkeypatch.setattr(crop_scorer, "MAX_PROPOSAL_CROPS", 8)
    labeled = replace(
        records,
        classes=Classes(("shape",), (1,)),
        labels=np.ones_like(records.labels),
        crowd=np.arange(len(records.boxes)) % 4 == 0,
    )
    negatives = Records.from_paths(records.paths[-2:], records.sizes[-2:])
    labeled = Records.concatenate([labeled[:3], negatives, labeled[3:10]])
    selector = build_selector(labeled, get_tiny_foundation_models(), use_rot90=True)
    labeler, _, ap = selector.fit_labeler(ALL_PARTS)
    boxes = label_records(selector.refit_labeler(labeler), labeled[10:])
    assert ap > 0.4
    assert boxes.is_confident.any() and (boxes.probabilities == 1).all()


@pytest.mark.parametrize("size", [(4000, 1500), (20, 20_000), (20_000, 20)])
def test_boxes_scale_with_a_reduced_16_bit_image(records, tmp_path, size):
    path = str(tmp_path / "image.png")
    cv2.imwrite(path, np.zeros(size[::-1], np.uint16))
    proposals = propose_with_detector(JitteredPredictor(records), Records.from_paths([path], [size]), 5)
    (image,) = proposals.images
    assert (image.dtype, max(image.shape)) == (torch.uint8, MAX_IMAGE_SIZE)
    assert_close(
        proposals.scales[0] * torch.tensor(size), torch.tensor(image.shape[:0:-1]).float(), atol=1, rtol=0
    )


@pytest.fixture
def detector_labeler(records, monkeypatch):
    monkeypatch.setattr(unlabeled_pass, "IMAGES_PER_BATCH", 2)
    return build_selector(records, NO_MODELS).select_parts()[0]


@pytest.mark.parametrize(
    ("limit", "expected_count"),
    [({"target_count": 3}, 4), ({"max_box_count": 1}, 2), ({"should_stop": lambda: True}, 0), ({}, 7)],
)
def test_pass_ends_at_the_first_limit(records, detector_labeler, limit, expected_count):
    order = np.arange(7)[::-1]
    batches = label_in_order(detector_labeler, records, order, **limit)
    assert [index for batch in batches for index in batch.record_indices] == order[:expected_count].tolist()


def test_pass_skips_files_that_became_unreadable(detector_labeler, tmp_path, caplog):
    records = write_records(tmp_path / "images", 6, seed=1)
    labeler = replace(detector_labeler, predictor=JitteredPredictor(records))
    Path(records.paths[0]).write_bytes(b"corrupt")
    for path in records.paths[2:4]:
        Path(path).unlink()
    labeled = LabeledImages.concatenate(label_in_order(labeler, records, np.arange(6)))
    assert labeled.record_indices.tolist() == [1, 4, 5]
    assert labeled.boxes.image_indices.bincount().tolist() == records.box_counts[[1, 4, 5]].tolist()
    assert "0.png" in caplog.text


def test_order_puts_distinct_images_before_duplicates_and_omits_unreadable_ones(records, tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(10)]
    for index, path in enumerate(paths[1:], 1):
        cv2.imwrite(path, load_image(records[index % 3])[0])
    order = order_by_diversity(Records.from_paths(paths))
    assert sorted(order) == list(range(1, 10))
    assert sorted(order[:3] % 3) == [0, 1, 2]
    assert len(order_by_diversity(Records.from_paths(paths[:1]))) == 0
