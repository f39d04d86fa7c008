from dataclasses import replace

import numpy as np
import pytest

from semidet.data import Records
from semidet.data.lineage.lineage import Lineage
from semidet.teachers.offline.calibration_split import CALIBRATION_FRACTION, select_calibration_images


@pytest.mark.parametrize("seed", range(4))
def test_split_has_its_size_and_leaves_half_of_each_class(records, seed):
    labels = np.random.default_rng(seed).choice([1, 2, 3], len(records.labels), p=[0.8, 0.15, 0.05])
    labels[seed] = 4
    labeled = replace(records, labels=labels)
    is_calibration = select_calibration_images(labeled, Lineage())
    assert is_calibration.sum() == pytest.approx(CALIBRATION_FRACTION * len(records), abs=1)
    held_out_counts = np.bincount(labeled.select(is_calibration).labels, minlength=5)
    assert (2 * held_out_counts <= np.bincount(labels)).all()


def test_duplicates_stay_on_one_side(records):
    first, second = select_calibration_images(Records.concatenate([records] * 2), Lineage()).reshape(2, -1)
    assert first.any() and (first == second).all()


def test_model_labeled_images_are_not_held_out(records):
    is_calibration = select_calibration_images(records, Lineage())
    labeled = records.with_provenance(np.where(is_calibration, "model", ""), {})
    is_selected = select_calibration_images(labeled, Lineage())
    assert is_selected.any() and not (is_selected & is_calibration).any()


def test_images_that_the_initial_weights_trained_on_are_not_held_out(records):
    is_calibration = select_calibration_images(records, Lineage())
    lineage = Lineage.from_records(records.select(is_calibration))
    is_selected = select_calibration_images(records, lineage)
    assert is_selected.any() and not (is_selected & is_calibration).any()


def test_too_few_images_with_usable_boxes_give_no_split(records):
    assert not select_calibration_images(records[:12], Lineage()).any()
    assert not select_calibration_images(replace(records, crowd=records.image_indices > 3), Lineage()).any()
