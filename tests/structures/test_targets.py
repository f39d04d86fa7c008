from dataclasses import replace
from functools import reduce

import pytest
import torch
from torch.testing import assert_close

from semidet.structures.targets import Targets, stack_targets
from tests.support import make_image_targets, make_random_boxes


@pytest.mark.parametrize("has_soft_labels", [False, True])
def test_stack_targets_equals_concatenation_and_inverts_split_images(has_soft_labels):
    image_targets = [
        make_image_targets(make_random_boxes(count).tolist(), 0.5, 0.25, has_background=count > 1)
        for count in (2, 1, 4)
    ]
    if has_soft_labels:
        image_targets[1] = replace(image_targets[1], soft_labels=torch.rand(1, 1, 3))
    stacked = stack_targets(image_targets)
    expected = reduce(Targets.concatenate, image_targets)
    assert_close(vars(stacked), vars(expected))
    assert_close(vars(stack_targets(stacked.split_images())), vars(stacked))
