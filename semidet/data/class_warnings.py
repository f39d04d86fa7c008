"""Warnings about ambiguous, missing and rare classes."""

import numpy as np

from semidet.data.classes import find_similar_class_names
from semidet.data.records import Records
from semidet.data.splits.holdout import MIN_VALIDATION_IMAGES
from semidet.utils.text import format_count, format_list, quote_text

MIN_TRAINING_BOXES = 3  # per class
MIN_VALIDATION_BOXES = 3


def get_class_warnings(labeled: Records, val: Records | None, max_examples: int) -> list[str]:
    """Return warnings that list up to `max_examples` classes each. Classes absent from training are all
    listed.
    """
    train_counts = labeled.count_boxes_by_class(exclude_ignored=True)
    val_counts = val.count_boxes_by_class(exclude_ignored=True) if val else {}
    warnings = [
        f"The classes {' and '.join(map(repr, names))} differ only by case or spacing. "
        "If they are one class, give them one name."
        for names in find_similar_class_names(labeled.classes)
    ]
    if missing_classes := [
        quote_text(name) for name, box_count in val_counts.items() if box_count and not train_counts[name]
    ]:
        warnings.append(
            f"No training box shows {', '.join(missing_classes)}, which validation has and will score 0. "
            "Label some for training, or remove them from validation."
        )
    if rare_classes := [
        f"{quote_text(name)} ({box_count})"
        for name, box_count in train_counts.items()
        if 0 < box_count < MIN_TRAINING_BOXES
    ]:
        warnings.append(
            f"Too rare to learn, with under {MIN_TRAINING_BOXES} training boxes: "
            f"{format_list(rare_classes, max_examples)}."
        )
    if rare_classes := [
        f"{quote_text(name)} ({box_count})"
        for name, box_count in val_counts.items()
        if train_counts[name] and box_count < MIN_VALIDATION_BOXES
    ]:
        warnings.append(
            f"Too rare to score, with under {MIN_VALIDATION_BOXES} validation boxes: "
            f"{format_list(rare_classes, max_examples)}."
        )
    if val and (image_count := len(np.unique(val.image_indices[val.not_ignored]))) < MIN_VALIDATION_IMAGES:
        warnings.append(
            f"Validation has only {format_count(image_count, 'image')} with boxes: its score is unreliable."
        )
    return warnings
