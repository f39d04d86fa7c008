"""The gradient and hue histograms of crops."""

import torch
from torch.nn.functional import cosine_similarity

from semidet.modeling.crop_encoder import CROP_SIZE
from semidet.modeling.pixel_descriptors import compute_pixel_descriptors


def make_triangle(color):
    return torch.ones(CROP_SIZE, CROP_SIZE).triu() * torch.tensor(color)[:, None, None]


def test_gradients_depend_on_orientation_and_hues_on_color():
    red, green = make_triangle([255.0, 0, 0]), make_triangle([0.0, 255, 0])
    gradients, hues = compute_pixel_descriptors(torch.stack([red, green, red.flip(2)]))
    same_shape, mirrored = cosine_similarity(gradients[:1], gradients[1:])
    other_color, same_color = cosine_similarity(hues[:1], hues[1:])
    assert min(same_shape, same_color) > 0.99
    assert max(mirrored, other_color) < 0.1


def test_uniform_gray_crops_and_empty_batches_are_finite():
    for crop_count in (0, 2):
        for descriptor in compute_pixel_descriptors(torch.full((crop_count, 3, CROP_SIZE, CROP_SIZE), 90.0)):
            assert len(descriptor) == crop_count
            assert not descriptor.any()
