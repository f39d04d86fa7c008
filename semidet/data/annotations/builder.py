"""`AnnotationBuilder`, in which every format's reader collects the annotations before validation."""

import math
import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from semidet.data.annotations.provenance import ProvenanceIndex
from semidet.data.annotations.split_names import Split, get_split_from_directory
from semidet.data.classes import assign_unique_ids
from semidet.errors import UserError
from semidet.structures.records import IGNORE_CLASS_NAME, Classes
from semidet.utils.text import format_value

BoxCorners = Sequence[float]  # x1, y1, x2, y2
BOX_COLUMN_COUNT = 9  # of `AnnotationBuilder.box_rows`
_BACKGROUND_CLASS_NAMES = ("background", "_background_", "__background__", IGNORE_CLASS_NAME)


class ImageEntry(NamedTuple):
    """One annotated image, before its file is located."""

    annotation_path: str  # the file that contains the image's labels
    # Candidate paths in order of preference. One without an image suffix is matched by stem.
    file_names: tuple[str, ...]
    id: int | str | None = None
    size: tuple[float, float] = (0, 0)  # the recorded width and height; 0 if unknown
    split: Split | None = None
    model_id: str = ""  # empty unless the image is model-labelled
    is_reviewed: bool = False  # marked by `mark_reviewed`


class AnnotationBuilder:
    """Accumulates the images, classes and unvalidated boxes of the file or directory `source`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.directory = source if os.path.isdir(source) else os.path.dirname(source)
        self.files: list[str] = []  # every file under the source
        self.entries: list[ImageEntry] = []
        self.repairs: Counter[str] = Counter()
        self.provenance = ProvenanceIndex()
        self.class_ids: dict[str, int | str | None] = {}
        self._labels: dict[str, int] = {}
        # One row per box: entry index, label, x1, y1, x2, y2, area, is crowd, is difficult.
        self.box_rows = array("d")

        # Properties of the format, which its reader may set.
        self.box_format = "corners in pixels"  # quoted in the error for a wrong box convention
        self.has_normalized_boxes = False  # corners are fractions of the image's size
        self.empty_is_negative = False  # an entry without boxes is a verified background image
        self.has_file_per_image = False  # an image without a label file beside labeled ones is unlabeled
        self.unlisted_images: dict[str, Split | None] = {}  # images of the export that have no label file
        self.unannotated_entries: list[ImageEntry] = []  # listed as not labeled yet, so never negatives
        self.splits_by_stem: dict[str, Split] = {}  # from split lists, for images that have no label file
        self.metadata_files: set[str] = set()  # class lists, split lists and configs in use, or their copies

    def add_image(self, entry: ImageEntry) -> int:
        """Append `entry` and return its index. Its split defaults to that of its label file's directory."""
        if entry.split is None:
            entry = entry._replace(split=self.get_split(entry.annotation_path))
        self.entries.append(entry)
        return len(self.entries) - 1

    def add_class(self, name: object, location: str, class_id: int | str | None = None) -> int:
        """Register the class `name` if it is new, and return its one-based label.

        Args:
            name: The class name as parsed.
            location: The file and record, for error messages.
            class_id: The id that the format gives the class, if any.
        """
        if isinstance(name, str) and name in self._labels:
            return self._labels[name]
        if not isinstance(name, str | int) or not str(name).strip():
            raise UserError(f"{location}: the class name is {format_value(name)}. Give the class a name.")
        # macOS stores accents decomposed (NFD), and other systems composed (NFC).
        normalized_name = unicodedata.normalize("NFC", str(name))
        self.class_ids.setdefault(normalized_name, class_id)
        self._labels[str(name)] = self._labels.setdefault(normalized_name, len(self.class_ids))
        return self._labels[normalized_name]

    def add_box(
        self,
        entry_index: int,
        label: int,
        corners: BoxCorners,
        area: float = math.nan,
        crowd: bool = False,
        difficult: bool = False,
    ) -> None:
        self.box_rows.extend((entry_index, label, *corners, area, crowd, difficult))

    def add_files_beside_sidecars(self, *file_names: str) -> None:
        """Count a writer's class lists as read. They repeat the classes of the sidecar beside them."""
        directories = map(os.path.dirname, self.provenance.files)
        paths = {os.path.join(directory, name) for directory in directories for name in file_names}
        self.metadata_files |= paths.intersection(self.files)

    def restore_classes(self) -> None:
        """Restore the class ids, and the classes without detections, of model-labelled annotations."""
        if (model_class_ids := self.provenance.class_ids) and self.class_ids.keys() <= model_class_ids.keys():
            for name in model_class_ids:
                self.add_class(name, self.source)
            self.class_ids = dict(model_class_ids)

    def get_verified_mask(self, entry_indices: Iterable[int]) -> NDArray[np.bool_]:
        """Return the mask of the entries that are verified negatives if they have no boxes."""
        entries = (self.entries[index] for index in entry_indices)
        # A model-labelled image without boxes may contain false negatives.
        return np.array(
            [entry.is_reviewed or (self.empty_is_negative and not entry.model_id) for entry in entries], bool
        )

    def get_names_by_label(self) -> dict[int, str]:
        return {self._labels[name]: name for name in self.class_ids}

    def get_split(self, path: str) -> Split | None:
        """Return the split that the directories of `path` name, ignoring those above the source."""
        directory = os.path.dirname(path)
        return (
            get_split_from_directory(directory[len(self.directory) :])
            if directory.startswith(self.directory + os.sep)
            else None
        )

    def build_classes(self, used_labels: set[int]) -> tuple[Classes, list[int]]:
        """Return the final classes, and for each the label that `add_class` returned.

        A background class that is not in `used_labels` is dropped. Classes without ids are sorted by name.
        """
        ids = self.class_ids
        names = [
            name
            for name in ids
            if self._labels[name] in used_labels or name.lower() not in _BACKGROUND_CLASS_NAMES
        ]
        if all(ids[name] is None for name in names):
            names.sort(key=lambda name: (name == IGNORE_CLASS_NAME, name))
        # A class that only a later split has may have an id that the first split uses for another class.
        unique_ids = assign_unique_ids([ids[name] for name in names])
        return Classes(tuple(names), unique_ids), [self._labels[name] for name in names]
