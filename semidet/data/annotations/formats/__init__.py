"""Annotation formats, one module each. Modules are discovered automatically.

A module defines `NAME` and two functions, and leaves all validation to `loading`:

- `matches_format(files) -> bool`: whether any of `files` is in its format, even if corrupt;
- `read_annotations(files, builder)`: adds the images, classes and boxes to an `AnnotationBuilder`.
"""

import os
import pkgutil
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from semidet.data.annotations import provenance
from semidet.data.annotations.builder import AnnotationBuilder
from semidet.data.annotations.review import apply_review_marks
from semidet.data.io.documents import file_contains, read_json, read_xml
from semidet.data.io.files import is_inside, list_files
from semidet.errors import UserError


def parse_annotations(source: str) -> AnnotationBuilder:
    """Detect the format of the label file or export directory `source`, and parse it.

    Raises:
        UserError: If no format or several formats match, or a file is malformed.
    """
    files = list_files(source) if Path(source).is_dir() else [source]
    module_names = [
        module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")
    ]
    formats = [import_module(f"{__name__}.{name}") for name in module_names]
    matching_formats = [module for module in formats if module.matches_format(files)]
    label_files = files
    if len(matching_formats) > 1:
        label_files = _exclude_predictions(files, source)
        matching_formats = [
            module for module in matching_formats if module.matches_format(label_files)
        ] or matching_formats
    if len(matching_formats) > 1:
        raise UserError(
            f"{source} contains labels in several formats: "
            f"{', '.join(module.NAME for module in matching_formats)}. "
            "Pass the file or directory of one of them."
        )
    if not matching_formats:
        # A file that is too corrupt to be recognized is better described by its syntax error.
        if source.lower().endswith(".json"):
            read_json(source)
        elif source.lower().endswith(".xml"):
            list(read_xml(source))
        is_archive = source.lower().endswith((".zip", ".tar", ".gz", ".7z", ".rar"))
        remedy = (
            "Unpack it and pass the directory." if is_archive else "Pass a label file or an export directory."
        )
        format_names = ", ".join(module.NAME for module in formats)
        raise UserError(f"{source} contains no labels in a known format ({format_names}). {remedy}")
    builder = AnnotationBuilder(source)
    builder.files = files
    matching_formats[0].read_annotations(label_files, builder)
    builder.restore_classes()
    apply_review_marks(builder)
    return builder


def _exclude_predictions(files: list[str], source: str) -> list[str]:
    """Return `files` without the labels that `predict` or `suggest` wrote into the `source` directory."""
    sidecars = [
        path for path in files if fnmatch(os.path.basename(path), provenance.SIDECAR_NAME_FORMAT.format("*"))
    ]
    output_paths = {os.path.dirname(path) for path in sidecars} - {source}
    output_paths |= {
        path
        for path in files
        if path.endswith(".json") and file_contains(path, f'"{provenance.PROVENANCE_KEY}"')
    }
    return [path for path in files if not any(is_inside(path, output) for output in output_paths)]
