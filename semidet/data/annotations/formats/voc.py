"""Reader and writer for Pascal VOC: one XML file per image, with optional split lists in `ImageSets`."""

import json
from pathlib import Path
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape

from semidet.data.annotations import provenance
from semidet.data.annotations.base_writer import AnnotationWriter, iterate_detections
from semidet.data.annotations.builder import AnnotationBuilder, ImageEntry
from semidet.data.annotations.formats import _values
from semidet.data.annotations.formats._shapes import add_shapes
from semidet.data.annotations.formats._voc_objects import parse_objects
from semidet.data.annotations.split_names import Split, get_split_from_directory
from semidet.data.io.documents import file_contains, read_lines, read_xml
from semidet.data.io.files import get_stem, have_same_content, is_image_path, list_files, normalize_path
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.utils.text import format_count, format_list

NAME = "Pascal VOC"

_LABEL_MAP_FILE_NAME = "labelmap.txt"
_JSON_LABEL_MAP_FILE_NAME = "dataset_meta.json"


def matches_format(files: list[str]) -> bool:
    if len(files) == 1 and _get_split_list_root(files[0]):
        return True
    return any(
        file_contains(path, "<annotation>") or file_contains(path, "<annotation ")
        for path in _filter_xml_files(files)
    )


def read_annotations(files: list[str], builder: AnnotationBuilder) -> None:
    if root := _get_split_list_root(builder.source):
        paths = _find_listed_files(builder.source, root)
        splits_by_stem = {}
        builder.metadata_files.add(builder.source)
    else:
        paths = _filter_xml_files(files)
        splits_by_stem = _read_split_lists(files, builder)
        builder.has_file_per_image = True
    for path in paths:
        *_, annotation = read_xml(path)
        if annotation.tag != "annotation":
            continue
        # <filename> is often stale, so it only selects the suffix.
        label_file_name = Path(path).name
        stem = get_stem(label_file_name)
        recorded_name = _get_text(annotation, "filename")
        is_consistent = get_stem(recorded_name) == stem and is_image_path(recorded_name)
        file_names = (recorded_name, label_file_name) if is_consistent else (label_file_name,)
        size = _values.parse_size(
            _get_text(annotation, "size/width"), _get_text(annotation, "size/height"), path
        )
        builder.provenance.load_sidecars(path)
        model_id = _get_text(annotation, provenance.PROVENANCE_KEY)
        entry_index = builder.add_image(
            ImageEntry(path, file_names, size=size, split=splits_by_stem.get(stem), model_id=model_id)
        )
        add_shapes(builder, entry_index, parse_objects(annotation, path, builder))
    builder.add_files_beside_sidecars(_LABEL_MAP_FILE_NAME, _JSON_LABEL_MAP_FILE_NAME)


def _filter_xml_files(files: list[str]) -> list[str]:
    return [path for path in files if path.lower().endswith(".xml")]


def _get_text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _get_split_list_root(path: str) -> Path | None:
    """Return the export directory if `path` is a split list such as `ImageSets/Main/val.txt`, else None."""
    if not path.lower().endswith(".txt") or "ImageSets" not in path:
        return None
    ancestors = Path(path).parents[:2]
    return next((directory.parent for directory in ancestors if directory.name == "ImageSets"), None)


def _read_stems(list_path: str) -> list[str]:
    lines = [Path(normalize_path(line)).name for _, line in read_lines(list_path)]
    return [get_stem(line) if is_image_path(line) else line for line in lines]


def _find_listed_files(list_path: str, root: Path) -> list[str]:
    stems = dict.fromkeys(_read_stems(list_path))
    paths_by_stem: dict[str, str] = {}
    for path in _filter_xml_files(list_files(str(root))):
        if (stem := get_stem(path)) not in stems:
            continue
        first_path = paths_by_stem.setdefault(stem, path)
        if not have_same_content(first_path, path):
            raise UserError(f"{list_path} lists {stem}, which could be {first_path} or {path}. Remove one.")
    if missing_stems := [stem for stem in stems if stem not in paths_by_stem]:
        raise UserError(
            f"{list_path} lists {format_count(len(missing_stems), 'image')} with no XML file under {root}: "
            f"{format_list(missing_stems)}. Add the files, or remove those lines."
        )
    return [paths_by_stem[stem] for stem in stems]


def _read_split_lists(files: list[str], builder: AnnotationBuilder) -> dict[str, Split]:
    """Return the split of each listed stem. `trainval.txt` is ignored, because it mixes two splits."""
    stems_by_split: dict[Split | None, set[str]] = {"train": set(), "val": set(), "test": set()}
    lists_directory = Path(builder.source).parent / "ImageSets"
    if (
        not any(map(_get_split_list_root, files))
        and Path(builder.source).is_dir()
        and lists_directory.is_dir()
    ):
        files = list_files(str(lists_directory))  # the source is Annotations/, and ImageSets/ is its sibling
    for path in files:
        if (
            _get_split_list_root(path)
            and Path(path).parent.name in ("Main", "ImageSets")
            and get_stem(path) != "trainval"
        ):
            builder.metadata_files.add(path)
            stems_by_split.setdefault(get_split_from_directory(get_stem(path)), set()).update(
                _read_stems(path)
            )
    # Some exports put every image in every list, so a copy of the train list is ignored.
    precedence: tuple[Split, ...] = ("train", "test", "val")
    splits = [
        split for split in precedence if split == "train" or stems_by_split[split] != stems_by_split["train"]
    ]
    builder.splits_by_stem = {stem: split for split in splits for stem in stems_by_split[split]}
    return builder.splits_by_stem


_HEADER_TEMPLATE = """<annotation>
  <folder>JPEGImages</folder>
  <filename>{name}</filename>
  <{key}>{model_id}</{key}>
  <size><width>{0}</width><height>{1}</height><depth>3</depth></size>
  <segmented>0</segmented>
"""
_OBJECT_TEMPLATE = """  <object>
    <name>{name}</name>
    <pose>Unspecified</pose><truncated>0</truncated><difficult>0</difficult>
    <score>{score}</score>
    <bndbox><xmin>{0}</xmin><ymin>{1}</ymin><xmax>{2}</xmax><ymax>{3}</ymax></bndbox>
  </object>
"""


class VocWriter(AnnotationWriter):
    IMAGE_DIRECTORY = "JPEGImages"
    USES_XML = True

    def _write_header(self) -> None:
        self._create_sidecar()
        self._write_label_map()
        self._split_list_file = self._open_stream(self._create_file("ImageSets/Main/default.txt", ""))

    def _write_label_map(self) -> None:
        """Without a label map, Datumaro accepts only the 20 classes of the VOC challenge."""
        names = self.classes.names
        # labelmap.txt has no escape for its separator or its comment character.
        if any(":" in name or name.startswith("#") for name in names):
            self._create_file(_JSON_LABEL_MAP_FILE_NAME, json.dumps({"labels": names}) + "\n")
        else:
            self._create_file(_LABEL_MAP_FILE_NAME, "".join(f"{name}:::\n" for name in names))

    def _write_image(self, file_name: str, detections: Detections) -> None:
        header = _HEADER_TEMPLATE.format(
            *detections.size,
            name=escape(file_name),
            key=provenance.PROVENANCE_KEY,
            model_id=self.provenance.model_id,
        )
        objects = "".join(
            _OBJECT_TEMPLATE.format(*box, name=escape(self.classes.names[class_index]), score=score)
            for class_index, box, score in iterate_detections(detections)
        )
        self._create_file(f"Annotations/{get_stem(file_name)}.xml", f"{header}{objects}</annotation>\n")
        print(get_stem(file_name), file=self._split_list_file)
