"""Temporal ensembling (Laine and Aila, 2017): an example's past predictions are its target."""

import torch
from torch import Tensor

from semidet.errors import UserError
from semidet.losses._checks import check_all, check_count, check_logits, check_shape, check_tensor
from semidet.losses._numerics import RunningAverages, upcast


class TemporalEnsemble(RunningAverages):
    """A per-example moving average of predictions: `Z <- decay * Z + (1 - decay) * p`.

    The target is `Z / (1 - decay^updates)`. This bias correction uses each example's own update count, so
    it holds for any sampler. For dense logits, `size` is their trailing shape, such as (H, W).
    """

    average: Tensor

    def __init__(
        self, num_examples: int, num_classes: int, decay: float = 0.6, *, size: tuple[int, ...] = ()
    ) -> None:
        super().__init__(decay)
        check_count(num_examples, "num_examples")
        check_count(num_classes, "num_classes")
        if decay == 1:
            raise UserError("decay must be below 1, or the ensemble would never be updated")
        self.register_buffer("average", torch.zeros(num_examples, num_classes, *size))

    def forward(self, indices: Tensor) -> Tensor:
        """Return the target probabilities (N, C, ...) of `indices` (N,); uniform before the first update."""
        average = self.average[self._validate_indices(indices)]
        # Probabilities sum to 1, so the sum over classes is exactly the correction 1 - decay^updates.
        correction = average.sum(1, keepdim=True)
        return torch.where(correction > 0, average / correction, 1 / average.shape[1])

    def seen(self, indices: Tensor) -> Tensor:
        """Return the mask (N, ...) of examples that have a target, to pass to a loss as `weights`."""
        return self.average[self._validate_indices(indices)].sum(1) > 0

    def update(self, indices: Tensor, logits: Tensor) -> Tensor:
        """Update the averages of `indices` (N,) with `logits` (N, C, ...), and return the new targets.

        A repeated index accumulates all of its predictions. NaN predictions are skipped.
        """
        indices = self._validate_indices(indices)
        check_logits(logits)
        check_shape(logits, (len(indices), *self.average.shape[1:]), "logits")
        probabilities = upcast(logits.detach()).softmax(1).nan_to_num().to(self.average.dtype)
        self.average[indices] *= self.decay
        self.average.index_add_(0, indices, probabilities, alpha=1 - self.decay)
        return self.forward(indices)

    def _validate_indices(self, indices: Tensor) -> Tensor:
        check_tensor(indices, "indices")
        if indices.ndim != 1 or indices.is_floating_point() or indices.dtype == torch.bool:
            raise UserError(
                f"indices must be integers of shape (N,); got {indices.dtype} of shape {tuple(indices.shape)}"
            )
        num_examples = len(self.average)
        check_all((indices >= 0) & (indices < num_examples), f"indices must be from 0 to {num_examples - 1}")
        return indices.to(self.average.device, torch.long, non_blocking=indices.is_cpu)
