"""Count the unlabeled images that a run has trained on. A short run samples only part of a large set."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from semidet.data.loader import TrainLoader
from semidet.engine.distributed import DistributedContext
from semidet.engine.trainer import HookBase


class UnlabeledUsage(HookBase):
    """Records which of the `image_count` unlabeled images this rank has trained on or failed to read.

    `source_indices` maps each of the loader's unlabeled records, which may be tiles, to its image.
    """

    def __init__(self, loader: TrainLoader, image_count: int, source_indices: NDArray[np.int64]) -> None:
        self._source_indices = source_indices
        self._loader = loader
        self._image_count = image_count
        # The mask is None after resuming from a checkpoint of format version 1.
        self._trained_mask: Tensor | None = torch.zeros(image_count, dtype=torch.bool)

    def after_step(self) -> None:
        has_unlabeled = self.trainer.last_result.pseudo_boxes_per_image is not None
        if has_unlabeled and self._trained_mask is not None:
            self._trained_mask[self._source_indices[self._loader.unlabeled_indices]] = True

    def gather_counts(self, distributed: DistributedContext) -> dict[str, int | None]:
        """Return the numbers of distinct images over all ranks. Every rank must call it."""
        states = distributed.all_gather(self.state_dict())
        masks = [state["trained_mask"] for state in states]
        return {
            "available": self._image_count,
            "trained_on": None if self._trained_mask is None else int(torch.stack(masks).any(0).sum()),
            "unreadable": len({path for state in states for path in state["unreadable"]}),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"trained_mask": self._trained_mask, "unreadable": sorted(self._loader.unreadable)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trained_mask = state["trained_mask"]
        self._loader.unreadable.update(state["unreadable"])
