"""Review marks, which state that the user has checked an image's labels.

A sidecar beside the label files holds a digest of each reviewed entry. The user's files stay as they are, and
a mark never applies to labels that were written or changed after it.
"""

import glob
import json
import os
import secrets
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from semidet.data.annotations.builder import BOX_COLUMN_COUNT, AnnotationBuilder
from semidet.data.annotations.provenance import hash_text
from semidet.data.io.documents import read_json
from semidet.data.io.files import get_stem
from semidet.errors import UserError
from semidet.utils.file_io import atomic_write

# The suffix is none that an annotation reader or a labeling tool opens.
SIDECAR_NAME_FORMAT = "semidet-{}.reviewed"


def write_review_marks(builder: AnnotationBuilder, entry_indices: Collection[int]) -> list[Path]:
    """Mark the entries as reviewed, and return the sidecars written: one for each label directory."""
    digests_by_directory = defaultdict(list)
    for index, digest in _compute_entry_digests(builder, entry_indices).items():
        digests_by_directory[Path(builder.entries[index].annotation_path).parent].append(digest)
    paths = []
    for directory, digests in digests_by_directory.items():
        paths.append(directory / SIDECAR_NAME_FORMAT.format(secrets.token_hex(4)))
        with atomic_write(paths[-1]) as file:
            file.write(json.dumps(digests).encode())
    return paths


def apply_review_marks(builder: AnnotationBuilder) -> None:
    """Set `is_reviewed`, and clear `model_id`, on each entry that a sidecar lists."""
    directories = [os.path.dirname(entry.annotation_path) for entry in builder.entries]
    digests_by_directory = {directory: _read_sidecars(directory, builder) for directory in set(directories)}
    indices = [index for index, directory in enumerate(directories) if digests_by_directory[directory]]
    for index, digest in _compute_entry_digests(builder, indices).items():
        if digest in digests_by_directory[directories[index]]:
            builder.entries[index] = builder.entries[index]._replace(model_id="", is_reviewed=True)


def _read_sidecars(directory: str, builder: AnnotationBuilder) -> set[str]:
    digests: set[str] = set()
    for name in glob.glob(SIDECAR_NAME_FORMAT.format("*"), root_dir=directory):
        path = os.path.join(directory, name)
        try:
            digests.update(read_json(path))
        except (TypeError, UserError) as error:
            raise UserError(
                f"{path}, which marks labels as reviewed, is unreadable or corrupt. Delete it, and run "
                "`semidet mark-reviewed` again."
            ) from error
        builder.metadata_files.add(path)
    return digests


def _compute_entry_digests(builder: AnnotationBuilder, entry_indices: Collection[int]) -> dict[int, str]:
    """Hash each entry's names and boxes. No directory affects a digest, so the files may be moved."""
    class_names = builder.get_names_by_label()
    rows = np.frombuffer(builder.box_rows).reshape(-1, BOX_COLUMN_COUNT)
    boxes_by_entry = defaultdict(list)
    for entry_index, label, *corners in rows[np.isin(rows[:, 0], list(entry_indices)), :6].round(6).tolist():
        boxes_by_entry[int(entry_index)].append([class_names[int(label)], *corners])
    digests = {}
    for index in entry_indices:
        entry = builder.entries[index]
        names = [os.path.basename(entry.annotation_path), get_stem(entry.file_names[0]), entry.id]
        text = json.dumps([names, boxes_by_entry[index]], ensure_ascii=False)
        digests[index] = hash_text(unicodedata.normalize("NFC", text))
    return digests
