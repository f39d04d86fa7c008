"""Per-class adaptive thresholds: FreeMatch's moving averages, and batch quantiles."""

import torch
from torch import Tensor

from semidet.losses._checks import check_count, check_fraction, check_logits
from semidet.losses._numerics import RunningAverages, flatten_examples, sort_by_class, upcast
from semidet.losses.threshold import get_top_class


class SelfAdaptiveThreshold(RunningAverages):
    """FreeMatch's threshold (Wang et al., 2023): `threshold_c = confidence * marginal_c / max(marginal)`.

    `confidence` is the moving average of the top probability, and `marginal` that of each class's
    probability. Both start at 1 / C. Choose `1 / (1 - decay)` well below the run's number of steps.
    """

    confidence: Tensor
    marginal: Tensor

    def __init__(self, num_classes: int, decay: float = 0.999) -> None:
        super().__init__(decay)
        check_count(num_classes, "num_classes")
        self.register_buffer("confidence", torch.tensor(1 / num_classes))
        self.register_buffer("marginal", torch.full((num_classes,), 1 / num_classes))

    def forward(self, logits: Tensor) -> Tensor:
        """Update the averages with `logits` (N, C, ...) in training mode, and return thresholds (C,)."""
        check_logits(logits, num_classes=len(self.marginal))
        probabilities = flatten_examples(upcast(logits.detach()).softmax(1))
        self._update_average(self.confidence, probabilities.amax(1))
        self._update_average(self.marginal, probabilities)
        return self.confidence * (self.marginal / self.marginal.max())


def quantile_thresholds(logits: Tensor, quantile: float) -> Tensor:
    """Compute, per class, a quantile of the confidence of the examples predicted as that class.

    Args:
        logits: (N, C, ...).
        quantile: In [0, 1]. For example, 0.8 accepts the most confident 20% of each class.

    Returns:
        A loss's `threshold` (C,). A class with no predictions gets 1.
    """
    check_fraction(quantile, "quantile")
    scores, labels = get_top_class(logits)
    if scores.numel() == 0:
        return scores.new_ones(logits.shape[1])
    order, starts, counts = sort_by_class(scores, labels, ~scores.isnan(), logits.shape[1])
    sorted_scores = scores.flatten()[order]
    # Scores are not interpolated, so that the example at the quantile is accepted.
    # The factor 1 - 1e-6 keeps an integer index, such as 0.6 * 5, from being rounded up to the next.
    quantile_indices = starts + (quantile * (1 - 1e-6) * (counts - 1)).ceil().long()
    return torch.where(counts > 0, sorted_scores[quantile_indices.clamp(0, len(sorted_scores) - 1)], 1.0)
