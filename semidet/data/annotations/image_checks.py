"""Checks of annotation entries against their decoded images."""

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.accounting import MISSING_TEST_IMAGE_REPAIR
from semidet.data.annotations.builder import BOX_COLUMN_COUNT, AnnotationBuilder
from semidet.data.dedup.fingerprints import FingerprintedImages
from semidet.data.records import Records
from semidet.errors import UserError
from semidet.utils.text import format_count, format_list


def find_superseded_labels(
    images: FingerprintedImages, entry_indices: NDArray[np.int64], builder: AnnotationBuilder
) -> NDArray[np.bool_]:
    """Return the mask of model-labelled images whose file content also has the user's own labels."""
    is_model_labeled = images.records.is_model_labeled
    has_boxes = np.isin(entry_indices, np.frombuffer(builder.box_rows)[::BOX_COLUMN_COUNT])
    has_labels = has_boxes | builder.get_verified_mask(entry_indices)
    digests = images.digests[:, 0]
    return is_model_labeled & np.isin(digests, digests[~is_model_labeled & has_labels])


def reject_unreadable_images(
    errors: dict[int, str], images: Records, splits: NDArray[np.str_], builder: AnnotationBuilder
) -> None:
    """Raise if `errors`, which is keyed by image index, includes an image outside the test split."""
    if indices := [index for index in errors if splits[index] != "test"]:
        message = errors[indices[0]]
        if other_paths := [images.get_path(index) for index in indices[1:]]:
            other_count = format_count(len(other_paths), "more labeled image")
            message += f" The same applies to {other_count}: {format_list(other_paths)}"
        raise UserError(message)
    builder.repairs[MISSING_TEST_IMAGE_REPAIR] += len(errors)


def validate_image_sizes(
    records: Records,
    recorded_sizes: NDArray[np.float64],
    entry_indices: NDArray[np.int64],
    builder: AnnotationBuilder,
) -> None:
    """Raise if an image's size differs from its (n, 2) `recorded_sizes`, which would misplace its boxes."""
    has_size = (recorded_sizes > 0).all(1)
    mismatch_indices = np.flatnonzero(has_size & (np.abs(recorded_sizes - records.sizes) > 1).any(1))
    if len(mismatch_indices):
        image = records[int(mismatch_indices[0])]
        entry = builder.entries[entry_indices[mismatch_indices[0]]]
        width, height = recorded_sizes[mismatch_indices[0]]
        remedy = (
            "Its boxes may have been drawn without its EXIF rotation. If so, remove the rotation tag from "
            "the image; if they fit the upright image, swap the recorded width and height."
            if (round(height), round(width)) == (image.width, image.height)
            else "If the image was resized after labeling, use the original; if not, fix the recorded size."
        )
        other_mismatches = (
            f" The sizes of {format_count(len(mismatch_indices) - 1, 'more image')} differ too."
            if len(mismatch_indices) > 1
            else ""
        )
        raise UserError(
            f"{entry.annotation_path} records {image.path} as "
            f"{width:g} x {height:g}, but upright it is {image.width} x {image.height}. "
            f"{remedy}{other_mismatches}"
        )
