"""Which unlabeled images the student samples."""

import math

import numpy as np
import pytest
import torch

from semidet.teachers.offline.image_selection import select_training_images
from semidet.teachers.offline.labeled_boxes import LabeledBoxes
from semidet.teachers.offline.unlabeled_pass import LabeledImages

ORDER = np.arange(10)[::-1]


@pytest.mark.parametrize(
    ("objectness", "draw_count", "expected"),
    [
        ([0.9, 0.9, 0.9, 0.3, 0.06], 0, [6, 7, 8, 9]),
        ([0.9, 0.9, 0.9, 0.3, 0.06], 6, [3, 4, 6, 7, 8, 9]),
        ([0.9, 0.9, 0.9, 0.3, 0.06], math.inf, [0, 1, 2, 3, 4, 6, 7, 8, 9]),
        ([0.9, 0.3, 0.3, 0.3, 0.06], math.inf, [9]),
    ],
)
def test_uncertain_and_unreached_images_are_sampled_only_if_most_images_hold_objects(
    objectness, draw_count, expected
):
    boxes = LabeledBoxes(
        torch.arange(5), None, None, torch.tensor(objectness), None, torch.zeros(5).bool(), None
    )
    assert select_training_images(LabeledImages(ORDER[:5], boxes), ORDER, draw_count).tolist() == expected
