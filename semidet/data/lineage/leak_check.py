"""The check that no model is scored on, or teaches a model that is scored on, images in its lineage."""

import os
from collections import Counter

from semidet.data import Records
from semidet.data.lineage.lineage import Lineage
from semidet.errors import UserError
from semidet.utils.text import escape_controls, format_count, format_list

_DIRECT_TRAINING = "in its own training"


def check_no_validation_leak(
    lineage: Lineage, val: Records | None, option: str, source: str | os.PathLike[str]
) -> None:
    """Reject the model `source` if its `lineage` contains an image of `val`.

    Args:
        lineage: The lineage of `source`.
        val: The validation images of the new run, if any.
        option: The argument that named `source`, as the error message shows it.
        source: The path of the teacher or initial model.
    """
    if val is not None and (overlap := lineage.find_images(val)):
        raise UserError(
            f"{option} {format_lineage_overlap(source, overlap, val)} It would leak those labels, and the "
            f"score would be too high. Pass other images as `val`, or a {option} not trained on them."
        )


def format_lineage_overlap(
    source: str | os.PathLike[str], overlap: dict[int, tuple[str, ...]], val: Records
) -> str:
    """Describe `overlap`, the result of `Lineage.find_images(val)` for the model `source`."""
    routes = [
        f"{image_count:,} "
        + (
            "through " + ", which had them from ".join(map(repr, ancestors))
            if ancestors
            else _DIRECT_TRAINING
        )
        for ancestors, image_count in Counter(overlap.values()).most_common()
    ]
    examples = format_list([val.get_path(index) for index in overlap], 3)
    return escape_controls(
        f"{os.fspath(source)} has learned from the labels of {len(overlap):,} of the "
        f"{format_count(len(val), 'validation image')} ({'; '.join(routes)}): {examples}."
    )
