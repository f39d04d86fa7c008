"""Gradient and hue histograms of crops, which complement DINOv2's features.

DINOv2 was trained to ignore color jitter and flips, so it confuses classes that differ only by their color or
by the direction of a few edges.
"""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, normalize

DOWNSCALE_FACTOR = 2
ORIENTATION_BINS = 12
GRADIENT_GRID_SIZE = (6, 6)
HUE_BINS = 16
HUE_GRID_SIZE = (3, 1)
CONTEXT_FRACTION = 0.1  # of each side; the hue histogram omits it


def compute_pixel_descriptors(crops: Tensor) -> list[Tensor]:
    """Return the (N, D1) histograms of oriented gradients and the (N, D2) histograms of hue.

    Args:
        crops: (N, 3, S, S) with values in 0..255.
    """
    pixels = avg_pool2d(crops.float().cpu() / 255, DOWNSCALE_FACTOR)
    gradient_y, gradient_x = torch.gradient(pixels.mean(1), dim=(1, 2))
    gradients = _compute_histograms(gradient_x, gradient_y, 1, ORIENTATION_BINS, GRADIENT_GRID_SIZE)
    margin = round(CONTEXT_FRACTION * pixels.shape[2])
    red, green, blue = pixels[..., margin:-margin, margin:-margin].unbind(1)
    # Squaring the chroma lets a small saturated region, such as a lamp, outweigh a large dull one.
    hues = _compute_histograms(red - green, (red + green) / 2 - blue, 2, HUE_BINS, HUE_GRID_SIZE)
    return [normalize(gradients, dim=1), hues]


def _compute_histograms(
    x: Tensor, y: Tensor, magnitude_exponent: int, bin_count: int, grid_size: tuple[int, int]
) -> Tensor:
    """Return the square root of each cell's histogram of the angles of the (N, H, W) vectors `x`, `y`."""
    angles = torch.atan2(y, x)[:, None] - (2 * torch.pi / bin_count * torch.arange(bin_count))[:, None, None]
    concentration = 0.6 * bin_count  # of a von Mises kernel about one bin wide
    votes = (concentration * (angles.cos() - 1)).exp() * torch.hypot(x, y)[:, None] ** magnitude_exponent
    return adaptive_avg_pool2d(votes, grid_size).flatten(1).sqrt()
