"""Stratified group k-fold splits for cross-validation."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from semidet.data.dedup.fingerprints import (
    FingerprintedImages,
    compute_fingerprints,
    compute_fingerprints_strict,
)
from semidet.data.dedup.groups import find_similarity_groups
from semidet.data.dedup.sequences import get_source_clips
from semidet.data.dedup.timestamps import find_video_timestamps
from semidet.data.lineage.lineage import Lineage
from semidet.data.settings import DataSettings
from semidet.data.training_data import TrainingData, remove_leaks
from semidet.errors import UserError
from semidet.utils.text import format_count


def split_folds(
    data: TrainingData, fold_count: int, settings: DataSettings, seed: int = 0, avoid: Lineage | None = None
) -> list[TrainingData]:
    """Return the data of each fold. Each labeled image is validation data in one fold, and never leaks in it.

    Args:
        data: The result of `prepare_training_data` with holdout=0. Its validation split is not used.
        fold_count: The number of folds.
        settings: The video and leak settings.
        seed: Seeds the assignment of groups to folds.
        avoid: Images that stay in every training split, as do model-labelled images and their lineages.

    Raises:
        UserError: If some fold would have no validation group or no training box.
    """
    if fold_count < 2:
        raise UserError(f"`folds` is {fold_count}, but must be at least 2.")
    images = compute_fingerprints_strict(data.labeled)
    unlabeled = compute_fingerprints(data.unlabeled)[0]
    clips = get_source_clips(unlabeled.records, settings)
    groups = find_similarity_groups(
        images, [find_video_timestamps(images, clip) for clip in clips], settings.leak_seconds
    )
    excluded_mask = images.records.is_model_labeled | (avoid or Lineage()).get_exclusion_mask(images)
    fold_indices = _assign_folds(images, groups, np.isin(groups, groups[excluded_mask]), fold_count, seed)

    fold_data = []
    for fold in range(fold_count):
        val = images.select(fold_indices == fold)
        notes = [f"Fold {fold + 1} of {fold_count} holds out {format_count(len(val), 'labeled image')}."]
        if excluded_count := (fold_indices < 0).sum():
            notes.append(
                f"No fold scores {format_count(excluded_count, 'image')} that a model labeled or was "
                "trained on, or that are similar to those."
            )
        train, clean_unlabeled, leaks = remove_leaks(
            images.select(fold_indices != fold), unlabeled, val, clips, settings, notes
        )
        if not train.records.not_ignored.any():
            raise UserError(
                f"With `folds={fold_count}`, every training image of fold {fold + 1} with a box shows a "
                f"validation image: {leaks[0]}. Label more varied images."
            )
        split_data = replace(data, labeled=train.records, val=val.records, unlabeled=clean_unlabeled.records)
        fold_data.append(
            replace(split_data, leaks=tuple(leaks), split_notes=tuple(notes), val_neighbor_count=0)
        )
    return fold_data


def _assign_folds(
    images: FingerprintedImages,
    groups: NDArray[np.int64],
    excluded_mask: NDArray[np.bool_],
    fold_count: int,
    seed: int,
) -> NDArray[np.int64]:
    """Return each image's fold, or -1 if excluded.

    Groups are assigned greedily, each to the fold that has the smallest fraction of its classes so far.
    """
    # SciPy is slow to import.
    from scipy.sparse import csr_array

    records = images.records
    image_label_pairs = np.unique(
        np.column_stack([records.image_indices, records.labels])[records.not_ignored], axis=0
    )
    # Every image also counts as class 0, which balances the fold sizes.
    class_zero_pairs = np.zeros((len(records), 2), int)
    class_zero_pairs[:, 0] = np.arange(len(records))
    image_label_pairs = np.vstack([image_label_pairs, class_zero_pairs])
    image_indices, labels = image_label_pairs[~excluded_mask[image_label_pairs[:, 0]]].T
    shape = (groups.max() + 1, len(records.classes) + 1)
    class_sizes = np.bincount(labels)[labels]
    class_fractions = csr_array((1 / class_sizes, (groups[image_indices], labels)), shape=shape)
    class_counts = np.diff(class_fractions.indptr)
    if (scorable_group_count := int((class_counts > 1).sum())) < fold_count:
        exclusion_note = (
            f"A model labeled or was trained on {format_count(excluded_mask.sum(), 'image')} "
            "or similar ones. "
            if excluded_mask.any()
            else ""
        )
        remedy = "Use fewer folds, or label" if scorable_group_count > 1 else "Label"
        raise UserError(
            f"`folds` is {fold_count}, but the labels that can be scored make only "
            f"{format_count(scorable_group_count, 'group')} of near-duplicates and neighboring frames, "
            f"and each fold needs one. {exclusion_note}{remedy} more varied images."
        )
    # The random keys follow the content digests, so the order of the annotation file has no effect.
    digests = np.full(shape[0], 2**64 - 1, np.uint64)
    np.minimum.at(digests, groups, images.digests[:, 0])
    random_keys = np.random.default_rng(seed).permutation(shape[0])[digests.argsort().argsort()]
    rarities = np.bincount(groups[image_indices], 1 / class_sizes**2, shape[0]).astype(np.float32)
    fold_fractions = np.zeros((fold_count, shape[1]))
    fold_indices = np.full(shape[0], -1)
    # Rare classes and large groups are the hardest to balance, so they are assigned first.
    for group in np.lexsort([random_keys, -rarities * np.bincount(groups), class_counts < 2]):
        if class_counts[group]:
            row = slice(*class_fractions.indptr[group : group + 2])
            fold_indices[group] = (
                fold_fractions[:, class_fractions.indices[row]] @ class_fractions.data[row]
            ).argmin()
            fold_fractions[fold_indices[group], class_fractions.indices[row]] += class_fractions.data[row]
    return fold_indices[groups]
