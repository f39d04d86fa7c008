"""Records which files of an annotation source were read, and from where."""

import os

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.builder import AnnotationBuilder
from semidet.data.inventory import READ, TEST, Inventory
from semidet.data.io.files import is_inside
from semidet.utils.text import format_list

MISSING_TEST_IMAGE_REPAIR = "test images that are missing or unreadable not counted"
_ORPHAN_OUTCOME = "its image was not found"
_NOT_VALIDATION_OUTCOME = "not in the validation split"


def build_inventory(
    builder: AnnotationBuilder, paths: dict[int, str], splits: NDArray[np.str_], has_image_paths: bool
) -> Inventory:
    """Record the outcome of each file of the source. An entry without a key in `paths` has no image."""
    inventory = Inventory()
    inventory.assign_other_files((*builder.metadata_files, *builder.provenance.files), READ)
    inventory.assign_other_files((entry.annotation_path for entry in builder.entries), _ORPHAN_OUTCOME)
    inventory.assign_other_files((builder.entries[index].annotation_path for index in paths), READ)
    if has_image_paths:
        inventory.add_files(builder.files)
    for index, entry in enumerate(builder.entries):
        if index in paths:
            inventory.images[paths[index]] = TEST if splits[index] == "test" else _NOT_VALIDATION_OUTCOME
            continue
        builder.repairs[MISSING_TEST_IMAGE_REPAIR] += int(splits[index] == "test")
        if inventory.other_files[entry.annotation_path] == READ:
            inventory.images[f"{entry.annotation_path}: {entry.file_names[0]}"] = (
                "listed in an unused split, but not found"
            )
    return inventory


def describe_outside_files(
    builder: AnnotationBuilder, image_paths: dict[int, str], image_roots: list[str | None], argument: str
) -> list[str]:
    """Return a note that names what was read from outside the source's directory and `image_roots`."""
    named_directories = [builder.directory, *filter(None, image_roots)]
    directories = {os.path.dirname(path) + os.sep for path in image_paths.values()}
    directories |= {os.path.dirname(builder.entries[index].annotation_path) + os.sep for index in image_paths}
    outside = [
        path
        for path in (*sorted(builder.metadata_files | builder.provenance.files), *sorted(directories))
        if not any(is_inside(path, directory) for directory in named_directories)
    ]
    return [f"Read from outside `{argument}`: {format_list(outside, 10)}."] if outside else []
