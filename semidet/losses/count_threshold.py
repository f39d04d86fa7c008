"""Per-class thresholds that match the number of accepted predictions to the labeled class frequencies.

This follows LabelMatch (Chen et al., 2022), and suits a variable number of predictions per image.
"""

import torch
from torch import Tensor

from semidet.losses._numerics import FullPrecisionBuffers

# The histogram's bins are uniform in logit space, which resolves scores near both 0 and 1.
NUM_BINS = 512
LOGIT_RANGE = 12.0


class CountMatchedThreshold(FullPrecisionBuffers):
    """Per-class thresholds that accept `count_ratio` times the labeled number of objects per image.

    The methods take `labels`, `scores` and `valid_mask` of shape (images, max_boxes).

    Args:
        num_classes: Labels are in [0, num_classes). With 1, all labels are counted as one class.
        count_ratio: Accepted predictions per unlabeled image, divided by labels per labeled image.
        window_size: The time constant of the score histogram's exponential decay, in images.
    """

    edges: Tensor
    histogram: Tensor
    labeled: Tensor
    images: Tensor

    def __init__(self, num_classes: int, count_ratio: float = 1.0, window_size: int = 400) -> None:
        super().__init__()
        self.count_ratio = count_ratio
        self.window_size = window_size
        edges = torch.linspace(-LOGIT_RANGE, LOGIT_RANGE, NUM_BINS).sigmoid()
        self.register_buffer("edges", torch.cat([torch.zeros(1), edges[1:]]), persistent=False)
        self.register_buffer("histogram", torch.zeros(num_classes, NUM_BINS))
        self.register_buffer("labeled", torch.zeros(num_classes))
        self.register_buffer("images", torch.zeros(2))  # The image counts of `labeled` and `histogram`.

    @torch.no_grad()
    def update_labeled_counts(self, labels: Tensor, valid_mask: Tensor) -> None:
        """Add a batch of ground-truth labels to the per-class counts.

        Args:
            labels: (B, M) zero-based class indices, one row per image.
            valid_mask: (B, M), false for entries to skip, such as padding.
        """
        rows = (self._get_histogram_rows(labels) * valid_mask).flatten()
        self.labeled.index_add_(0, rows, valid_mask.flatten().to(self.labeled))
        self.images[0].add_(len(labels))

    @torch.no_grad()
    def update_scores(self, scores: Tensor, labels: Tensor, valid_mask: Tensor) -> None:
        """Add a batch of predictions on unlabeled images to the score histogram.

        Args:
            scores: (B, M) confidences from 0 to 1, one row per image.
            labels: (B, M) zero-based predicted class indices.
            valid_mask: (B, M), false for entries to skip, such as padding.
        """
        decay = (1 - 1 / self.window_size) ** len(labels)
        bins = (torch.bucketize(scores.contiguous(), self.edges, right=True) - 1).clamp(0, NUM_BINS - 1)
        flat_indices = ((self._get_histogram_rows(labels) * NUM_BINS + bins) * valid_mask).flatten()
        self.histogram.mul_(decay).view(-1).index_add_(
            0, flat_indices, valid_mask.flatten().to(self.histogram)
        )
        self.images[1].mul_(decay).add_(len(labels))

    def forward(self) -> Tensor:
        """Return thresholds (C,): 0 for a class with too few predictions, near 1 for one with no labels."""
        expected_counts = self.count_ratio * self.labeled / self.images[0].clamp(min=1) * self.images[1]
        cumulative_counts = self.histogram.flip(1).cumsum(1).flip(1)
        return self.edges[((cumulative_counts >= expected_counts[:, None]).sum(1) - 1).clamp(min=0)]

    def _get_histogram_rows(self, labels: Tensor) -> Tensor:
        return labels if len(self.labeled) > 1 else torch.zeros_like(labels)
