from dataclasses import replace

import numpy as np
import pytest
import torch

from semidet.data import Records
from semidet.teachers.offline.labeled_boxes import LabeledBoxes
from semidet.teachers.offline.temporal_smoothing import smooth_classes
from tests.semisup.test_temporal_smoother import NUM_CLASSES, make_noisy_probabilities

TIMES = np.random.default_rng(0).permutation(640)
PERSISTENT_CLASSES = TIMES // 40 % NUM_CLASSES


def make_frames(times, sequence="clip"):
    records = Records.from_paths([f"{index}.jpg" for index in range(len(times))])
    sequences = np.full(len(times), sequence.encode())
    return replace(records, packed_sequences=sequences, times=np.array(times, float))


def make_boxes(probabilities):
    """Return one box for each image."""
    count = len(probabilities)
    ones = torch.ones(count)
    return LabeledBoxes(torch.arange(count), torch.zeros(count, 4), ones, ones, probabilities, ones < 0, ones)


def make_noisy_boxes(classes):
    return make_boxes(make_noisy_probabilities(classes, np.random.default_rng(0)))


def compute_accuracy(boxes, classes):
    return (boxes.probabilities.argmax(1).numpy() == classes).mean()


def test_neighboring_frames_correct_the_classes_of_persistent_objects():
    boxes = make_noisy_boxes(PERSISTENT_CLASSES)
    smoothed = smooth_classes(boxes, make_frames(TIMES), [])
    assert compute_accuracy(boxes, PERSISTENT_CLASSES) < 0.75
    assert compute_accuracy(smoothed, PERSISTENT_CLASSES) > 0.95
    torch.testing.assert_close(smoothed.probabilities.sum(1), torch.ones(len(TIMES)))


@pytest.mark.parametrize(("times", "sequence"), [(range(len(TIMES)), "clip"), (TIMES, "")])
def test_shuffled_frames_and_still_images_are_unchanged(times, sequence):
    boxes = make_noisy_boxes(PERSISTENT_CLASSES)
    smoothed = smooth_classes(boxes, make_frames(times, sequence), [])
    assert torch.equal(smoothed.probabilities, boxes.probabilities)


def test_labeled_frame_decides_an_ambiguous_neighbor():
    ambiguous = torch.tensor([[0.6, 0.4] + [0.0] * (NUM_CLASSES - 2)])
    boxes = make_boxes(torch.cat([make_noisy_boxes(PERSISTENT_CLASSES).probabilities, ambiguous]))
    frames = Records.concatenate([make_frames(TIMES), make_frames([1], "other")])
    labeled_frame = replace(make_frames([0], "other")[0], labels=np.array([2]))
    assert smooth_classes(boxes, frames, []).probabilities[-1].argmax() == 0
    assert smooth_classes(boxes, frames, [labeled_frame]).probabilities[-1].argmax() == 1


def test_single_class_is_unchanged():
    boxes = make_boxes(torch.ones(len(TIMES), 1))
    assert torch.equal(smooth_classes(boxes, make_frames(TIMES), []).probabilities, boxes.probabilities)


def test_frames_without_boxes_are_accepted():
    smoothed = smooth_classes(make_boxes(torch.zeros(0, NUM_CLASSES)), make_frames(TIMES), [])
    assert smoothed.probabilities.shape == (0, NUM_CLASSES)
