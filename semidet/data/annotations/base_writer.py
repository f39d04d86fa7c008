"""The base class of the annotation writers."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from semidet.data.annotations import provenance
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.structures.records import Classes
from semidet.utils.text import quote_text


class AnnotationWriter(ABC):
    """Streams detections to annotation files, one image at a time.

    Nothing is written before the first `add`, and an existing file is never opened for writing.
    """

    IMAGE_DIRECTORY = "images"  # where the format expects the images, relative to the output directory
    USES_XML = False

    def __init__(
        self, output_directory: Path, classes: Classes, model_provenance: provenance.ModelProvenance
    ) -> None:
        for name in classes.names if self.USES_XML else ():
            if name != name.strip() or any(char < " " for char in name):
                raise UserError(
                    f"XML can't store the class name {quote_text(name)}, which has control characters "
                    'or surrounding spaces. Set `format` to "coco", "yolo" or "labelme".'
                )
        self.output_directory = output_directory
        self.classes = classes
        self.provenance = model_provenance
        self.image_count = 0
        self._footers: dict[IO[str], str] = {}  # the text that ends each open stream

    def add(self, file_name: str, detections: Detections) -> None:
        """Write the detections of one image, whose `file_name` is relative to `IMAGE_DIRECTORY`."""
        if not self.image_count:
            self._write_header()
        self._write_image(file_name, detections)
        self.image_count += 1

    def close(self) -> None:
        while self._footers:
            stream, footer = self._footers.popitem()
            with stream:
                stream.write(footer)

    @abstractmethod
    def _write_header(self) -> None: ...
    @abstractmethod
    def _write_image(self, file_name: str, detections: Detections) -> None: ...

    def _create_file(self, relative_path: str, text: str) -> Path:
        path = self.output_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", newline="\n")
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()  # a truncated YOLO file would be read as an image with fewer objects
            raise
        return path

    def _open_stream(self, path: Path, footer: str = "") -> IO[str]:
        """Open `path` for appending, with line buffering. `close` appends `footer`."""
        stream = path.open("a", encoding="utf-8", newline="\n", buffering=1)
        self._footers[stream] = footer
        return stream

    def _create_sidecar(self) -> Path:
        # A unique name prevents a collision when several outputs are merged into one directory.
        name = provenance.SIDECAR_NAME_FORMAT.format(secrets.token_hex(4))
        return self._create_file(name, self.provenance.format_header(self.classes) + "\n")


class JsonListWriter(AnnotationWriter):
    """The base class of the formats whose file is one JSON list."""

    def _open_list(self, file_name: str) -> None:
        self._list_stream = self._open_stream(self._create_file(file_name, "["), "\n]\n")
        self._separator = ""

    def _append_item(self, item: dict[str, Any]) -> None:
        self._list_stream.write(f"{self._separator}\n{json.dumps(item)}")
        self._separator = ","


def iterate_detections(detections: Detections) -> Iterator[tuple[int, list[float], float]]:
    """Yield each detection's zero-based class index, xyxy box (rounded to 0.001 pixel) and score."""
    boxes = detections.boxes.astype(float).round(3)
    scores = detections.scores.astype(float).round(5)
    return zip((detections.labels - 1).tolist(), boxes.tolist(), scores.tolist(), strict=True)


def convert_to_xywh(box: list[float]) -> list[float]:
    x1, y1, x2, y2 = box
    return [x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)]
