"""The image and category ids that a results list needs to be scored against a given annotation file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from semidet.data.annotations.formats import parse_annotations
from semidet.data.annotations.loading import resolve_existing_path
from semidet.data.classes import assign_unique_ids, merge_classes
from semidet.data.io.files import PathLike
from semidet.errors import UserError
from semidet.evaluation.coco_results import match_file_names
from semidet.structures.records import Classes
from semidet.utils.text import format_count, format_names


def read_result_ids(
    ids_from: PathLike, paths: Sequence[str], classes: Classes
) -> tuple[dict[str, int | str], Classes]:
    """Look up the images `paths` by file name, and `classes` by name, in the annotations `ids_from`.

    Returns:
        The id of each path, and `classes` with those annotations' ids. A class that they lack gets a new id.

    Raises:
        UserError: If the annotations are invalid, or have no id for one of `paths`.
    """
    builder = parse_annotations(resolve_existing_path(ids_from, "ids_from"))
    # The last name is the one in the file. An earlier one may be an absolute path.
    file_names = {str(index): entry.file_names[-1] for index, entry in enumerate(builder.entries)}
    matches = match_file_names(file_names, dict(enumerate(paths)), Path(builder.source))
    image_ids = {
        paths[path_index]: image_id
        for entry_index, path_index in matches.items()
        if (image_id := builder.entries[int(entry_index)].id) is not None
    }
    if missing_paths := [path for path in paths if path not in image_ids]:
        raise UserError(
            f"`ids_from` {builder.source} has no id for {format_count(len(missing_paths), 'source file')}: "
            f"{format_names(missing_paths, 3)}. Predict only on the images that it lists."
        )
    file_classes = merge_classes([builder.build_classes(set())[0]], classes.mapping)
    names = dict.fromkeys([*file_classes.names, *classes.names])
    ids = assign_unique_ids([*file_classes.ids, *[None] * (len(names) - len(file_classes))])
    ids_by_name = dict(zip(names, ids, strict=True))
    return image_ids, replace(classes, ids=tuple(ids_by_name[name] for name in classes.names))
