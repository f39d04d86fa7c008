"""Provenance of model-labelled annotations: the id and lineage of the model that produced them.

A COCO file stores both. A YOLO file stores neither, and the other formats only the model id, so the remainder
is in a JSON Lines sidecar: a header, then the digest of each YOLO file as the model wrote it.
"""

import glob
import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

from semidet.data.io.documents import read_lines
from semidet.data.io.files import get_stem
from semidet.errors import UserError
from semidet.structures.records import Classes

PROVENANCE_KEY = "model_labelled"
SIDECAR_NAME_FORMAT = "model-labelled-{}.jsonl"
UNKNOWN_MODEL_ID = "unknown"  # for model-labelled annotations that do not identify their model
_SIDECAR_SEARCH_DEPTH = 3  # the sidecar of labels/train/a.txt is in the third ancestor directory


class ModelProvenance(NamedTuple):
    model_id: str
    lineage: Any  # JSON, opaque to this package

    @classmethod
    def from_lineage(cls, lineage: Any) -> ModelProvenance:
        return cls(hash_text(json.dumps(lineage)), lineage)

    def format_header(self, classes: Classes) -> str:
        names_and_ids = dict(zip(classes.names, classes.ids, strict=True))
        return json.dumps({PROVENANCE_KEY: self.model_id, "classes": names_and_ids, "lineage": self.lineage})


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def compute_rows_digest(label_file: str, rows: Iterable[str]) -> str:
    """Hash a YOLO file's stem and rows. Its directory, line endings and spacing do not affect the digest."""
    return hash_text(" ".join([unicodedata.normalize("NFC", get_stem(label_file)), *" ".join(rows).split()]))


class ProvenanceIndex:
    """The provenance of all models that labeled one source."""

    def __init__(self) -> None:
        self.lineages: dict[str, Any] = {}
        self.class_ids: dict[str, int | str] = {}  # only COCO files can store these
        self.files: set[str] = set()  # the sidecars that were read
        self._model_ids_by_digest: dict[str, str] = {}
        self._searched_directories: set[str] = set()

    def load_sidecars(self, label_file: str) -> None:
        directory = label_file
        for _ in range(_SIDECAR_SEARCH_DEPTH):
            if (directory := os.path.dirname(directory)) not in self._searched_directories:
                self._searched_directories.add(directory)
                for name in sorted(glob.glob(SIDECAR_NAME_FORMAT.format("*"), root_dir=directory)):
                    self._read_sidecar(os.path.join(directory, name))

    def parse_model_id(self, mark: object, label_file: str) -> str:
        """Return the model id in the value `mark` of `PROVENANCE_KEY`, and load that model's lineage."""
        if not mark:
            return ""
        self.load_sidecars(label_file)
        return mark if isinstance(mark, str) else UNKNOWN_MODEL_ID

    def find_model_id(self, label_file: str, rows: Iterable[str]) -> str:
        self.load_sidecars(label_file)
        return (
            self._model_ids_by_digest.get(compute_rows_digest(label_file, rows), "")
            if self._model_ids_by_digest
            else ""
        )

    def _read_sidecar(self, path: str) -> None:
        self.files.add(path)
        try:
            header, *digests = (json.loads(line) for _, line in read_lines(path))
            model_id = str(header[PROVENANCE_KEY])
            self.lineages[model_id] = header["lineage"]
            self.class_ids |= {
                class_name: class_id
                for class_name, class_id in header["classes"].items()
                if isinstance(class_id, int | str)
            }
            # The empty files that `suggest` writes without a model must not be read as negatives.
            self._model_ids_by_digest |= dict.fromkeys(digests, model_id or UNKNOWN_MODEL_ID)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path}, which marks labels as model-labelled, is corrupt. Copy it again from where "
                "`semidet predict` wrote it, or delete it if you have checked all the labels."
            ) from error
