"""Writer for a COCO results list, which evaluators read. It is no annotation format: it has no reader."""

import os
from collections.abc import Mapping
from pathlib import Path

from semidet.data.annotations.base_writer import JsonListWriter, convert_to_xywh, iterate_detections
from semidet.data.annotations.provenance import ModelProvenance
from semidet.structures.detections import Detections
from semidet.structures.records import Classes


class CocoResultsWriter(JsonListWriter):
    """Writes one entry for each detection.

    Args:
        file_name: The file to write in `output_directory`. It defaults to `FILE_NAME`.
        image_ids: The id of each image, by its source path. Other images get an id from their file name.
    """

    FILE_NAME = "results.json"

    def __init__(
        self,
        output_directory: Path,
        classes: Classes,
        model_provenance: ModelProvenance,
        file_name: str | None = None,
        image_ids: Mapping[str, int | str] | None = None,
    ) -> None:
        super().__init__(output_directory, classes, model_provenance)
        self._file_name = file_name or self.FILE_NAME
        self._image_ids = image_ids or {}
        self._derived_ids: set[int | str] = set()

    def _write_header(self) -> None:
        self._open_list(self._file_name)

    def _write_image(self, file_name: str, detections: Detections) -> None:
        image_id = self._image_ids.get(detections.source)
        image_fields = {
            "image_id": self._derive_image_id(file_name) if image_id is None else image_id,
            "file_name": file_name,
        }
        for class_index, box, score in iterate_detections(detections):
            category_id = self.classes.ids[class_index]
            self._append_item(
                image_fields | {"category_id": category_id, "bbox": convert_to_xywh(box), "score": score}
            )

    def _derive_image_id(self, file_name: str) -> int | str:
        """Return the name without its suffix, as an integer if it is one: COCO's own naming convention."""
        stem = os.path.splitext(file_name)[0]
        image_id = int(stem) if stem.isdecimal() else stem
        if image_id in self._derived_ids:
            return file_name
        self._derived_ids.add(image_id)
        return image_id
