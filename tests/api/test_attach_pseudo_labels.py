import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.ops import box_iou

import semidet
from semidet import TeacherStudent, UserError
from semidet.augment import transform_boxes
from semidet.data import Records, compute_fingerprints
from semidet.structures.records import Classes
from semidet.teachers.offline.labeled_boxes import LabeledBoxes
from semidet.teachers.offline.unlabeled_pass import LabeledImages
from semidet.teachers.store_builder import StoreBuilder
from tests.support import build_tiny_detector, make_random_batch

BOX = torch.tensor([[20.0, 40, 60, 70]])
# The detector's order. The labeler has another, and one more class.
CLASS_NAMES = ["cow", "ant", "bee"]


@pytest.fixture
def store(scenes, tmp_path):
    """Ten images hold an ant, and in the other two the labeler found nothing."""
    records = compute_fingerprints(Records.from_paths(sorted(map(str, scenes["unlabeled"].iterdir()))))[
        0
    ].records
    ones = torch.ones(10)
    probabilities = torch.tensor([[0.85, 0.05, 0.05, 0.05]]).repeat(10, 1)
    boxes = LabeledBoxes(
        torch.arange(10), BOX.repeat(10, 1), ones, ones, probabilities, ones < 0, ones[:, None]
    )
    builder = StoreBuilder(Classes(("ant", "bee", "cow", "dog"), (1, 2, 3, 4)), can_filter=True)
    builder.add_shard(records, LabeledImages(np.arange(len(records)), boxes))
    builder.write(tmp_path / "store")
    return tmp_path / "store"


def test_stored_boxes_of_moved_images_become_pseudo_labels_by_class_name(store, scenes, tmp_path):
    model = TeacherStudent(build_tiny_detector(), burn_in=0, threshold=0.4)
    moved_directory = shutil.copytree(scenes["unlabeled"], tmp_path / "moved")
    unlabeled, _ = semidet.attach_pseudo_labels(model, store, moved_directory, CLASS_NAMES)
    assert len(unlabeled) == 10
    assert not torch.equal(unlabeled[0].strong.matrix, unlabeled[0].strong.matrix)

    pairs = next(iter(DataLoader(unlabeled, 2, collate_fn=list)))
    stored, _ = model.stored_labels.load_pseudo_boxes(pairs)
    assert_close(stored.objectness, torch.full((2, 1), 0.95), atol=1e-3, rtol=0)
    # The scenes have twice the detector's input size.
    expected_box, _ = transform_boxes(BOX / 2, pairs[0].weak.matrix, torch.tensor([64, 64]))
    assert box_iou(stored.boxes[0], expected_box) > 0.99

    model(*make_random_batch(), unlabeled=pairs)
    assert model.pseudo_label_stats().accepted == [0, 2, 0]


@pytest.mark.parametrize(("unlabeled_weight", "expected_labels"), [(1, {2}), (0, set())])
def test_augment_pastes_stored_objects_into_labeled_images(store, scenes, unlabeled_weight, expected_labels):
    model = TeacherStudent(build_tiny_detector(), unlabeled_weight=unlabeled_weight)
    _, augment = semidet.attach_pseudo_labels(model, store, scenes["unlabeled"], CLASS_NAMES)
    (image,), (target,) = make_random_batch([0])
    assert {
        label for _ in range(4) for label in augment(image, target)[1]["labels"].tolist()
    } == expected_labels


def test_each_mismatch_is_reported(store, scenes, tmp_path):
    model = TeacherStudent(build_tiny_detector())
    with pytest.raises(UserError, match="holds no labels"):
        semidet.attach_pseudo_labels(model, tmp_path, scenes["unlabeled"], CLASS_NAMES)
    with pytest.raises(UserError, match="and not 'Cow'"):
        semidet.attach_pseudo_labels(model, store, scenes["unlabeled"], ["Cow", "ant", "bee"])
    with pytest.raises(UserError, match="no usable labels for the images"):
        semidet.attach_pseudo_labels(model, store, scenes["images"] / "val", CLASS_NAMES)
    assert model.stored_labels is None
