"""The leak audit: finds the training images that duplicate or neighbor a validation image."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from semidet.data.cache import load_or_compute
from semidet.data.dedup.augmented_copies import find_augmented_copies
from semidet.data.dedup.duplicates import find_duplicates
from semidet.data.dedup.fingerprints import FingerprintedImages
from semidet.data.dedup.timestamps import VideoTimestamps, find_video_timestamps
from semidet.data.io.video_cache import Clip
from semidet.data.records import Records

REASONS = ("is a copy of", "was made from the same image as", "is next in a video to")
# Indices into REASONS.
DUPLICATE = 0
AUGMENTED = 1
TEMPORAL_NEIGHBOR = 2


@dataclass(frozen=True)
class Leak:
    image: str  # a path, or a video and a time
    labeled: bool
    reason: str
    validation: str

    def __str__(self) -> str:
        if self.image == self.validation:
            return f"{self.image} is a validation image"
        return f"{self.image} {self.reason} {self.validation}"


@dataclass(frozen=True)
class LeakAudit:
    """For each of `images`, the index of the reference image that it leaks, or -1, and the reason."""

    images: FingerprintedImages
    reference_images: FingerprintedImages
    matches: NDArray[np.int64]
    reasons: NDArray[np.int64]

    @property
    def clean_mask(self) -> NDArray[np.bool_]:
        return self.matches < 0

    def flag_temporal_neighbors(
        self, timestamps: VideoTimestamps, reference_timestamps: VideoTimestamps, leak_seconds: float
    ) -> None:
        """Also flag the images within `leak_seconds` of a reference image in one video."""
        neighbor_indices = reference_timestamps.find_images_near(timestamps.times, leak_seconds)
        is_new_leak = (neighbor_indices >= 0) & self.clean_mask[timestamps.image_indices]
        self.matches[timestamps.image_indices[is_new_leak]] = neighbor_indices[is_new_leak]
        self.reasons[timestamps.image_indices[is_new_leak]] = TEMPORAL_NEIGHBOR

    def get_leaks(self, labeled: bool) -> list[Leak]:
        records, reference_records = self.images.records, self.reference_images.records
        return [
            Leak(
                _format_image_name(records, index),
                labeled,
                REASONS[self.reasons[index]],
                reference_records.get_path(self.matches[index]),
            )
            for index in np.flatnonzero(~self.clean_mask).tolist()
        ]


def audit_leaks(images: FingerprintedImages, references: FingerprintedImages) -> LeakAudit:
    """Find the `images` that are `references` under another name, size, encoding or augmentation."""

    def find_matches() -> NDArray[np.int64]:
        matches = find_duplicates(images, references)
        reasons = np.full(len(images), DUPLICATE)
        unmatched_indices = np.flatnonzero(matches < 0)
        matches[unmatched_indices] = find_augmented_copies(images.select(unmatched_indices), references)
        reasons[unmatched_indices] = AUGMENTED
        return np.stack([matches, reasons])

    if not len(images) or not len(references):
        return LeakAudit(images, references, *np.full((2, len(images)), -1))
    cache_key = [
        column for side in (images, references) for column in (side.digests, side.records.packed_paths)
    ]
    return LeakAudit(images, references, *load_or_compute(cache_key, find_matches))


def audit_unlabeled_leaks(
    unlabeled: FingerprintedImages,
    references: FingerprintedImages,
    clips: Sequence[Clip],
    leak_seconds: float,
) -> LeakAudit:
    """Apply `audit_leaks`, and also flag video frames within `leak_seconds` of a reference image."""
    leak_audit = audit_leaks(unlabeled, references)
    for clip in clips:
        frame_indices = np.flatnonzero(unlabeled.records.packed_sequences == os.fsencode(clip.path))
        leak_audit.flag_temporal_neighbors(
            VideoTimestamps(frame_indices, unlabeled.records.times[frame_indices]),
            find_video_timestamps(references, clip),
            leak_seconds,
        )
    return leak_audit


def _format_image_name(records: Records, index: int) -> str:
    if not records.packed_sequences[index]:
        return records.get_path(index)
    return f"{records[index].sequence} at {records.times[index]:.2f} s"
