"""Reader and writer for YOLO: one text file per image, in the Ultralytics or Darknet layout."""

import json
import os

import numpy as np
import yaml

from semidet.data.annotations import provenance
from semidet.data.annotations.base_writer import AnnotationWriter
from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.annotations.formats._yolo_config import (
    Config,
    find_config,
    get_class_names,
    is_class_list,
    read_config,
    read_configs,
    read_darknet_options,
)
from semidet.data.annotations.formats._yolo_files import (
    has_label_rows,
    is_image_list,
    is_text_file,
)
from semidet.data.annotations.formats._yolo_rows import BOX_FORMAT, decode_row, infer_layout, parse_row
from semidet.data.annotations.formats._yolo_splits import (
    LabelFile,
    apply_outer_config,
    discover_label_files,
    list_configured_label_files,
    read_image_list,
)
from semidet.data.io.documents import read_lines
from semidet.data.io.files import (
    get_stem,
    is_inside,
    list_files,
)
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.utils.text import escape_controls, format_list

NAME = "YOLO"


def matches_format(files: list[str]) -> bool:
    if len(files) == 1 and _is_metadata_file(files[0]):
        return True
    # Other formats' exports have lists of classes and images too, so only label rows identify YOLO.
    return any(map(has_label_rows, files)) or (
        not any(path.lower().endswith((".json", ".xml")) for path in files) and any(map(read_config, files))
    )


def read_annotations(files: list[str], builder: AnnotationBuilder) -> None:
    builder.has_normalized_boxes = True
    builder.empty_is_negative = True
    builder.box_format = BOX_FORMAT
    source_file = builder.source if files == [builder.source] else None
    if source_file and _is_metadata_file(source_file):
        builder.metadata_files.add(source_file)
        files = list_files(builder.directory)
    read_paths: set[str] = set()
    for export_files in [files] if source_file else _group_files_by_export(files):
        unread_files = [path for path in export_files if path not in read_paths]
        if read_paths and not any(map(has_label_rows, unread_files)):
            continue
        is_source_config = source_file and (is_class_list(source_file) or not is_text_file(source_file))
        config_path, config = find_config(
            [builder.source] if is_source_config else export_files, files, builder
        )
        label_files = []
        if source_file and is_image_list(source_file):
            label_files = read_image_list(source_file, files, builder)
        else:
            if is_inside(config_path, builder.directory):
                configured = list_configured_label_files(config_path, config, builder)
                label_files = [label_file for label_file in configured if label_file.path not in read_paths]
            if not label_files:
                label_files = discover_label_files(unread_files, builder)
                if not source_file:
                    label_files = apply_outer_config(label_files, builder)
        _add_labels(label_files, config_path, config, builder)
        read_paths |= {label_file.path for label_file in label_files}


def _group_files_by_export(files: list[str]) -> list[list[str]]:
    """Group `files` by the innermost directory that has a dataset YAML, outermost first, then the rest."""
    directories = sorted(
        {os.path.dirname(path) + os.sep for path in read_configs(files)},
        key=lambda directory: (len(directory), directory),
    )
    exports: dict[str, list[str]] = {directory: [] for directory in (*directories, "")}
    for path in files:
        exports[next(filter(path.startswith, reversed(directories)), "")].append(path)
    return list(filter(None, exports.values()))


def _add_labels(
    label_files: list[LabelFile], config_path: str, config: Config, builder: AnnotationBuilder
) -> None:
    names = get_class_names(config_path, config)
    labels = {index: builder.add_class(name, config_path, index) for index, name in names.items()}
    rows = []
    entry_indices = []
    for label_path, image, split in label_files:
        lines = read_lines(label_path)
        model_id = builder.provenance.find_model_id(label_path, (line for _, line in lines))
        entry_index = builder.add_image(ImageEntry(label_path, (image,), split=split, model_id=model_id))
        entry_indices += [entry_index] * len(lines)
        rows += [parse_row(label_path, line_number, line) for line_number, line in lines]
    layout = infer_layout(rows, "kpt_shape" in config)
    for row, entry_index in zip(rows, entry_indices, strict=True):
        corners, has_score = decode_row(row, layout, builder.repairs)
        if has_score and not builder.entries[entry_index].model_id:
            builder.entries[entry_index] = builder.entries[entry_index]._replace(
                model_id=provenance.UNKNOWN_MODEL_ID
            )
        if row.class_index not in labels:
            if names:
                raise UserError(
                    f"{row.location}: the class is {row.class_index}, but {config_path} names only "
                    f"{format_list(names, 20)}. Add the name, or fix the line."
                )
            labels[row.class_index] = builder.add_class(row.class_index, row.location, row.class_index)
            builder.repairs["classes named by number, as there is no data.yaml or classes.txt"] += 1
        builder.add_box(entry_index, labels[row.class_index], corners)


def _is_metadata_file(path: str) -> bool:
    return bool(
        read_config(path)
        or is_class_list(path)
        or "names" in read_darknet_options(path)
        or is_image_list(path)
    )


class YoloWriter(AnnotationWriter):
    """Writes flat `images/` and `labels/` directories, which Ultralytics and Label Studio read."""

    _LABEL_DIRECTORY = "labels"
    _SPLITS: tuple[str, ...] = ("train", "val")  # Ultralytics requires both keys

    def _write_header(self) -> None:
        # YOLO numbers its classes from 0 without gaps. Ids that already do so are kept.
        consecutive_indices = list(range(len(self.classes)))
        self._class_indices = (
            self.classes.ids if set(self.classes.ids) == set(consecutive_indices) else consecutive_indices
        )
        names = dict(sorted(zip(self._class_indices, self.classes.names, strict=True)))
        config = {**dict.fromkeys(self._SPLITS, self.IMAGE_DIRECTORY), "names": names}
        self._create_file(
            "data.yaml", "# Model-labelled by semidet\n" + yaml.safe_dump(config, sort_keys=False)
        )
        self._create_file("classes.txt", "".join(escape_controls(name) + "\n" for name in names.values()))
        self._sidecar = self._open_stream(self._create_sidecar())

    def _write_image(self, file_name: str, detections: Detections) -> None:
        corners = detections.boxes.astype(float).reshape(-1, 2, 2) / detections.size
        boxes = np.hstack([corners.mean(1), corners[:, 1] - corners[:, 0]])
        lines = [
            f"{self._class_indices[label - 1]} " + " ".join(f"{value:.8f}" for value in box) + "\n"
            for label, box in zip(detections.labels.tolist(), boxes.tolist(), strict=True)
        ]
        label_file = f"{self._LABEL_DIRECTORY}/{get_stem(file_name)}.txt"
        # The digest is written first, so that a killed process leaves no label file without provenance.
        print(json.dumps(provenance.compute_rows_digest(label_file, lines)), file=self._sidecar)
        self._create_file(label_file, "".join(lines))


class CvatYoloWriter(YoloWriter):
    """CVAT requires a directory for each split, where Label Studio requires none."""

    IMAGE_DIRECTORY = "images/train"
    _LABEL_DIRECTORY = "labels/train"
    _SPLITS = ("train",)  # CVAT would import the images again for each further key

    def _write_header(self) -> None:
        super()._write_header()
        # CVAT requires the directory even when only labels are uploaded.
        (self.output_directory / self.IMAGE_DIRECTORY).mkdir(parents=True, exist_ok=True)
