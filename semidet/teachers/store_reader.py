"""Reading a `PseudoLabelStore` in the coordinates of a training step's weak views."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.augment import ViewPair, Views, transform_boxes
from semidet.augment.geometric import build_scale_matrix
from semidet.inference.pseudo_boxes import ImagePseudoBoxes, batch_pseudo_boxes
from semidet.semisup.box_voting import PseudoBoxes
from semidet.teachers.store import PseudoLabelStore
from semidet.utils.tensors import to_device


class StoreReader:
    """Implements `StoredLabels`. A view's `id` is the path of its image.

    Args:
        original_sizes: (n, 2) the width and height of each image, in the order of `store`.
        views: The student's views.
        device: The student's device.
    """

    def __init__(
        self, store: PseudoLabelStore, original_sizes: NDArray[np.int64], views: Views, device: torch.device
    ) -> None:
        self._store = store
        self._original_sizes = original_sizes
        self._get_resized_size = views.get_resized_size
        self._device = device

    def load_pseudo_boxes(self, pairs: Sequence[ViewPair]) -> tuple[PseudoBoxes, list[bool]]:
        """Return the (B, M) stored boxes in the weak views' pixels, and whether each image is stored."""
        is_covered = [pair.id is not None and str(pair.id) in self._store for pair in pairs]
        no_boxes = ImagePseudoBoxes.build_empty(self._store.num_classes)
        batch = batch_pseudo_boxes(
            [
                self.load_in_weak_view(pair) if has_entry else no_boxes
                for pair, has_entry in zip(pairs, is_covered, strict=True)
            ]
        )
        return PseudoBoxes(*(to_device(values, self._device) for values in batch)), is_covered

    def load_in_weak_view(self, pair: ViewPair) -> ImagePseudoBoxes:
        """Return the boxes of an image that is in the store, on the CPU."""
        path = str(pair.id)
        pseudo_boxes = self._store.load_pseudo_boxes(path)
        # The view's matrix starts from the loaded image, which already has the student's input size.
        width, height = self._original_sizes[self._store.get_index(path)].tolist()
        resize_matrix = build_scale_matrix((width, height), self._get_resized_size(width, height))
        matrix = pair.weak.matrix @ torch.from_numpy(resize_matrix)
        boxes, _ = transform_boxes(pseudo_boxes.boxes, matrix, torch.tensor(pair.weak.image.shape[:0:-1]))
        return pseudo_boxes._replace(boxes=boxes)
