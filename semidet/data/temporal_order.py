"""Assignment of unlabeled and labeled images to temporal sequences."""

import os
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from semidet.data.dedup.fingerprints import compute_fingerprints
from semidet.data.dedup.sequences import get_source_clips
from semidet.data.dedup.timestamps import find_video_timestamps
from semidet.data.io.files import get_natural_sort_key
from semidet.data.records import Records
from semidet.data.settings import DataSettings


class SequencedRecords(NamedTuple):
    labeled: Records  # those in an unlabeled sequence, once per timestamp
    unlabeled: Records


def assign_timestamps(labeled: Records, unlabeled: Records, settings: DataSettings) -> SequencedRecords:
    """Return the records with `sequence` and `time` set wherever a video or the file order gives them."""
    sequenced = []
    if clips := get_source_clips(unlabeled, settings):
        images = compute_fingerprints(labeled)[0]
        for clip in clips:
            image_indices, times = find_video_timestamps(images, clip)
            sequences = np.full(len(image_indices), os.fsencode(clip.path))
            sequenced.append(
                replace(images.records.select(image_indices), packed_sequences=sequences, times=times)
            )
    if settings.ordered and len(unlabeled):
        labeled, unlabeled = _sequence_by_name(labeled, unlabeled)
        sequenced.append(labeled.select(np.isin(labeled.packed_sequences, unlabeled.packed_sequences)))
    return SequencedRecords(Records.concatenate(sequenced), unlabeled)


def _sequence_by_name(labeled: Records, unlabeled: Records) -> SequencedRecords:
    """Treat each directory as a sequence with one time unit per image. Video frames keep their timestamps."""
    paths, inverse = np.unique(np.append(labeled.packed_paths, unlabeled.packed_paths), return_inverse=True)
    keys = [
        (os.path.dirname(path) + b"/", get_natural_sort_key(os.fsdecode(path))) for path in paths.tolist()
    ]
    directories = np.array([directory for directory, _ in keys])
    ranks = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))

    def assign_sequences(records: Records, path_indices: np.ndarray) -> Records:
        is_still = records.packed_sequences == b""
        sequences = np.where(is_still, directories[path_indices], records.packed_sequences)
        return replace(
            records, packed_sequences=sequences, times=np.where(is_still, ranks[path_indices], records.times)
        )

    return SequencedRecords(
        assign_sequences(labeled, inverse[: len(labeled)]),
        assign_sequences(unlabeled, inverse[len(labeled) :]),
    )
