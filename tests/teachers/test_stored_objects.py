"""The object bank: from stored boxes to the pixels and labels that copy-paste adds."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import one_hot

from semidet.augment import AugmentSettings, Paster, Views
from semidet.data import Records
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.teachers import stored_objects
from semidet.teachers.store import PseudoLabelStore

NO_PHOTOMETRIC = {"color": 0, "blur": 0, "noise": 0, "cutout": 0}
# Near a corner, the margins are asymmetric, so that a wrong flip or rotation moves the box.
BOXES = torch.tensor([[4.0, 8, 44, 28], [160, 120, 184, 168]])


def build_bank(directory, labels, objectness=0.9, confidence=1.0, **settings):
    """Return the bank of one image for each of `labels`, whose boxes are filled with 80 times the label."""
    paths, stored = [], []
    for index, label in enumerate(labels):
        pixels = np.zeros((192, 256, 3), np.uint8)
        for left, top, right, bottom in BOXES.int().tolist():
            pixels[top:bottom, left:right] = 80 * label
        paths.append(str(directory / f"{index}.png"))
        Image.fromarray(pixels).save(paths[-1])
        probabilities = confidence * one_hot(torch.full((2,), label - 1), 3) + (1 - confidence) / 3
        scores = torch.full((2,), objectness)
        stored.append(ImagePseudoBoxes(BOXES, scores, scores, probabilities, torch.ones(2)))
    store = PseudoLabelStore.write(directory / "store", paths, stored, 3)
    records = Records.from_paths(paths, [(256, 192)] * len(paths))
    views = Views(96, 128, AugmentSettings(**NO_PHOTOMETRIC, **settings))
    return stored_objects.build_object_bank(store, records, views)


def sample_patches(bank, count, use_soft_labels=True):
    rng = np.random.default_rng(0)
    return [patch for _ in range(count) if (patch := bank.sample_patch(rng, use_soft_labels))]


def test_boxes_enclose_their_pixels_after_augmentation(tmp_path):
    patches = sample_patches(build_bank(tmp_path, [1, 2, 3], turn=1), 200)
    assert len({patch.image.shape for patch in patches}) > 20
    for image, ((*box, label, _, _, first, second, third),), _ in patches:
        rows, columns = np.nonzero(image[0].numpy() > 40 * label)
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.7)
        assert np.argmax([first, second, third]) + 1 == label


def test_classes_are_balanced_unless_they_have_very_few_objects(tmp_path):
    patches = sample_patches(build_bank(tmp_path, [1] * 40 + [2] * 10 + [3]), 900)
    counts = Counter(int(patch.objects[0, 4]) for patch in patches)
    assert counts[1] < 1.4 * counts[2]
    assert 0 < counts[3] < 0.5 * counts[2]


def test_uncertain_boxes_are_not_pasted_as_positives(tmp_path):
    assert sample_patches(build_bank(tmp_path, [1], objectness=0.4), 5) == []
    bank = build_bank(tmp_path, [1] * 5, confidence=0.2)
    assert sample_patches(bank, 20, use_soft_labels=False) == []
    assert min(patch.objects[0, 5] for patch in sample_patches(bank, 20)) > 0


def test_memory_limit_keeps_every_class(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_objects, "MAX_BYTES", 12_000)
    bank = build_bank(tmp_path, [1] * 20 + [2, 3])
    assert len(bank) < 10
    assert {int(patch.objects[0, 4]) for patch in sample_patches(bank, 100)} == {1, 2, 3}


def test_paster_adds_bank_objects_to_labeled_images_and_does_not_keep_them(tmp_path):
    paster = Paster()
    paster.object_bank = build_bank(tmp_path, [2] * 20)
    image = torch.zeros(3, 96, 128, dtype=torch.uint8)
    target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
    rng = np.random.default_rng(0)
    assert set(paster.into_view(image, target, rng)[1]["labels"].tolist()) == {2}
    paster.object_bank = None
    assert len(paster.into_view(image, target, rng)[1]["labels"]) == 0
