"""Exclude the images whose labels training would not use: duplicates of labeled and validation images."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
from numpy.typing import NDArray

from semidet.data import FingerprintedImages
from semidet.data.dedup.leaks import audit_leaks, audit_unlabeled_leaks
from semidet.data.io.video_cache import Clip
from semidet.inference.active_learning.facility_location import Pick


@dataclass(frozen=True)
class Exclusions:
    """The annotated images, and the audit that finds their duplicates and video neighbors."""

    labeled_sets: list[FingerprintedImages]
    val_sets: list[FingerprintedImages]
    clips: list[Clip]
    leak_seconds: float

    def drop_identical_files(self, images: FingerprintedImages) -> FingerprintedImages:
        """Return the first of each distinct file in `images`, unless it is an annotated file."""
        annotated_digests = [subset.digests for subset in (*self.labeled_sets, *self.val_sets)]
        digests = np.concatenate([*annotated_digests, images.digests])
        first_indices = np.unique(digests, axis=0, return_index=True)[1] - (len(digests) - len(images))
        return images.select(np.sort(first_indices[first_indices >= 0]))

    def take_clean_picks(self, images: FingerprintedImages, picks: Iterator[Pick], count: int) -> list[Pick]:
        """Return the first `count` of `picks`, which index `images`, that pass the audit.

        Auditing every image instead would cost more than running a detector on a fixed camera's frames.
        """
        clean_picks: list[Pick] = []
        audited_count = 0
        # After a rejection the batches grow, because each audit searches all annotated images again.
        while len(clean_picks) < count and (
            batch := list(islice(picks, count - len(clean_picks) + audited_count // 4))
        ):
            clean_mask = self._audit_images(images.select([pick.image_index for pick in batch]))
            clean_picks += compress(batch, clean_mask)
            audited_count += len(batch)
        return clean_picks[:count]

    def _audit_images(self, images: FingerprintedImages) -> NDArray[np.bool_]:
        clean_mask = np.ones(len(images), bool)
        for labeled_images in self.labeled_sets:
            clean_mask &= audit_leaks(images, labeled_images).clean_mask
        for val_images in self.val_sets:
            clean_mask &= audit_unlabeled_leaks(images, val_images, self.clips, self.leak_seconds).clean_mask
        return clean_mask
