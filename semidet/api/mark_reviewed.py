"""`semidet mark-reviewed`: record that the user has checked model-labelled annotations."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from semidet.data.annotations.builder import BOX_COLUMN_COUNT, AnnotationBuilder
from semidet.data.annotations.formats import parse_annotations
from semidet.data.annotations.loading import resolve_existing_path
from semidet.data.annotations.review import write_review_marks
from semidet.data.io.files import PathLike, get_stem, is_image_path, normalize_path
from semidet.errors import UserError
from semidet.utils.text import escape_controls, format_count, format_list, quote_text


@dataclass
class ReviewSummary:
    """What `mark_reviewed` recorded."""

    images: int  # newly marked
    negatives: int  # those of them that have no box
    files: list[Path]  # the sidecars that were written

    def __str__(self) -> str:
        if not self.images:
            return "These images are already marked as reviewed."
        negatives = f" Those without boxes are now background images: {self.negatives:,}." * bool(
            self.negatives
        )
        return escape_controls(
            f"Marked {format_count(self.images, 'image')} as reviewed.{negatives} "
            f"To undo it, delete {format_list(self.files)}."
        )


def mark_reviewed(labeled: PathLike, names: PathLike | Sequence[PathLike] | None = None) -> ReviewSummary:
    """Mark labels as checked: they are no longer model-labelled, and an image without boxes is a negative.

    The label files are not modified. The mark of an image lapses if its labels change afterwards.

    Args:
        labeled: The corrected annotation file or directory, in any format.
        names: The file names or paths of the images to mark. None marks every image.

    Returns:
        The counts of the newly marked images, and the files that hold the marks.

    Raises:
        UserError: If the labels are invalid, or a name matches no image or several.
    """
    builder = parse_annotations(resolve_existing_path(labeled, "labeled"))
    if not builder.entries:
        raise UserError(f"{builder.source} has no annotated image. Submit the annotations, and export them.")
    if isinstance(names, str | os.PathLike):
        names = [names]
    selected_indices = range(len(builder.entries)) if names is None else _find_entries(builder, names)
    indices = {index for index in selected_indices if not builder.entries[index].is_reviewed}
    negative_count = len(indices - set(builder.box_rows[::BOX_COLUMN_COUNT]))
    return ReviewSummary(len(indices), negative_count, write_review_marks(builder, sorted(indices)))


def _find_entries(builder: AnnotationBuilder, names: Sequence[PathLike]) -> list[int]:
    """Match each name by its stem, and among equal stems by the directories of its path."""
    indices_by_stem = defaultdict(list)
    for index, entry in enumerate(builder.entries):
        indices_by_stem[get_stem(entry.file_names[0])].append(index)
    found_indices = []
    for name in (normalize_path(os.fspath(name)) for name in names):
        indices = indices_by_stem[get_stem(name) if is_image_path(name) else PurePosixPath(name).name]
        if len(indices) > 1:
            indices = [
                index for index in indices if f"/{builder.entries[index].file_names[0]}".endswith(f"/{name}")
            ] or indices
        if len(indices) != 1:
            raise UserError(
                f"{builder.source} has {format_count(len(indices), 'image')} named {quote_text(name)}. "
                "Give each image's path as the labels spell it, or pass its label file as the source."
            )
        found_indices += indices
    return found_indices
