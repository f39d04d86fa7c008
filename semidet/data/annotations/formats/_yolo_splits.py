"""Lists the label files of a YOLO export with their splits, from `data.yaml` or Darknet image lists."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from semidet.data.annotations.builder import AnnotationBuilder
from semidet.data.annotations.formats._yolo_config import (
    Config,
    is_class_list,
    list_files_above,
    read_configs,
    read_darknet_options,
)
from semidet.data.annotations.formats._yolo_files import (
    ROW_PATTERN,
    find_label_file,
    get_label_directory,
    has_label_rows,
    is_image_list,
    is_text_file,
    read_first_line,
    resolve_paths,
)
from semidet.data.annotations.split_names import Split, get_split_from_directory
from semidet.data.io.documents import read_lines
from semidet.data.io.files import (
    get_stem,
    have_same_content,
    is_image_path,
    is_inside,
    list_files,
    normalize_path,
)
from semidet.errors import UserError
from semidet.utils.text import format_value

_SPLIT_PRECEDENCE: tuple[Split, ...] = ("train", "test", "val")  # an image in several gets the last


class LabelFile(NamedTuple):
    path: str
    image_name: str
    split: Split | None


def discover_label_files(files: list[str], builder: AnnotationBuilder) -> list[LabelFile]:
    """Return every label file in `files`, split by the Darknet lists inside or else beside the source."""
    builder.has_file_per_image = True
    image_stems = {get_stem(path) for path in files if is_image_path(path)}
    split_lists = _find_split_lists([path for path in files if get_stem(path) not in image_stems], builder)
    label_paths = [
        path
        for path in files
        if is_text_file(path)
        and path not in split_lists
        and (not is_class_list(path) or _is_label_file(path))
        and (get_stem(path) in image_stems or _looks_like_labels(path))
    ]
    if not split_lists and os.path.isdir(builder.source):
        outer_files = list_files_above(builder.directory, 0)
        split_lists = _find_split_lists(
            [path for path in outer_files if not is_text_file(path) or is_image_list(path)], builder
        )
    builder.metadata_files.update(split_lists)
    keys_by_split: dict[Split, set[tuple[Split | None, str]]] = {split: set() for split in _SPLIT_PRECEDENCE}
    for path, split in split_lists.items():
        keys_by_split[split].update(_get_list_key(normalize_path(line)) for _, line in read_lines(path))
    # A list that repeats the training list means that the split does not exist.
    splits = {
        key: split
        for split in keys_by_split
        if keys_by_split[split] != keys_by_split["train"]
        for key in keys_by_split[split]
    }
    builder.splits_by_stem |= {
        stem: split for (directory_split, stem), split in splits.items() if not directory_split
    }
    return [LabelFile(path, os.path.basename(path), splits.get(_get_list_key(path))) for path in label_paths]


def _find_split_lists(files: list[str], builder: AnnotationBuilder) -> dict[str, Split]:
    """Return each image list's split, from a Darknet `.data` file (`valid = test.txt`) or its name."""
    stated_splits: dict[str, Split] = {}
    for path in files:
        for key, name in read_darknet_options(path).items():
            if (split := get_split_from_directory(key)) and stated_splits.get(name) != "train":
                stated_splits[name] = split
                builder.metadata_files.add(path)
    return {
        path: split
        for path in filter(is_text_file, files)
        if (split := stated_splits.get(os.path.basename(path)) or get_split_from_directory(get_stem(path)))
        and not _is_label_file(path)
    }


def apply_outer_config(label_files: list[LabelFile], builder: AnnotationBuilder) -> list[LabelFile]:
    """Give the label files of a named `labels/` directory the splits of the `data.yaml` beside it."""
    label_paths = {label_path for label_path, _, _ in label_files}
    splits: dict[str, Split | None] = {}
    for path, config in read_configs(list_files_above(builder.directory, 0)).items():
        outer_builder = AnnotationBuilder(path)
        with suppress(UserError):  # the config may describe other data, which need not exist
            for label_path, _, split in list_configured_label_files(path, config, outer_builder):
                if label_path in label_paths:
                    splits.setdefault(label_path, split)
                    builder.metadata_files.add(path)
        for image, split in outer_builder.unlisted_images.items():
            if is_inside(get_label_directory(os.path.dirname(image)), builder.directory):
                builder.unlisted_images[image] = split
    return [
        LabelFile(label_path, image, splits.get(label_path, split))
        for label_path, image, split in label_files
    ]


def _is_label_file(path: str) -> bool:
    """Distinguish the label file of `test_01.jpg` or `labels.jpg` from a split list or a class list."""
    if line := read_first_line(path):
        return bool(ROW_PATTERN.match(line) and not is_image_path(line))
    return any(map(str.isdecimal, get_stem(path)))


def _looks_like_labels(path: str) -> bool:
    if get_stem(path).lower().startswith(("readme", "license")):
        return False
    return (
        "labels" in path.split(os.sep)[-3:-1]
        or not (line := read_first_line(path))
        or bool(ROW_PATTERN.match(line))
    )


def _get_list_key(path: str) -> tuple[Split | None, str]:
    """Return the (split, stem) that a listed image and its label file share, whatever the path prefix."""
    return get_split_from_directory("/".join(re.split(r"[/\\]", path)[-3:-1])), get_stem(path)


def read_image_list(list_path: str, files: list[str], builder: AnnotationBuilder) -> list[LabelFile]:
    """Return the label files of one image list that was passed as the source, such as `test.txt`."""
    label_paths_by_key = {_get_list_key(path): path for path in files if is_text_file(path)}
    label_files: list[LabelFile] = []
    lines = [line for _, line in read_lines(list_path)]
    for line, image in zip(lines, resolve_paths(lines, [builder.directory], builder.directory), strict=True):
        key = _get_list_key(normalize_path(line))
        if label_path := (image and find_label_file(image)) or label_paths_by_key.get(key):
            label_files.append(LabelFile(label_path, image or normalize_path(line), "train"))
        elif image:
            builder.unlisted_images[image] = "train"
        else:
            raise UserError(
                f"{list_path} lists {format_value(line)}, but neither it nor its label file exists. "
                "Fix or remove the line."
            )
    return label_files


def list_configured_label_files(
    config_path: str, config: Config, builder: AnnotationBuilder
) -> list[LabelFile]:
    """Return the label files of the splits in `config`, or [] if none of its paths has labeled images."""
    directory = os.path.dirname(config_path)
    root = config.get("path")
    base_directories = [directory, os.path.dirname(directory)]
    if isinstance(root, str) and (
        root_directory := resolve_paths([root], base_directories, builder.directory)[0]
    ):
        base_directories.insert(0, root_directory)
    stated_paths = _get_stated_paths(config_path, config)
    locations = resolve_paths([value for _, value in stated_paths], base_directories, builder.directory)
    splits_by_location: dict[str, Split] = {}
    missing_paths = []
    for (split, value), location in zip(stated_paths, locations, strict=True):
        if location is None:
            missing_paths.append((split, value))
        elif splits_by_location.get(location) != "train":  # a repeat of the train split is ignored
            splits_by_location[location] = split
    # If one split's directory is inside another's, the inner one takes precedence.
    sorted_locations = sorted(
        splits_by_location, key=lambda location: (not os.path.isdir(location), location.count(os.sep))
    )
    splits_by_image: dict[str, Split] = {}
    invalid_lines: list[str] = []
    for location in sorted_locations:
        splits_by_image |= dict.fromkeys(
            _list_split_images(location, base_directories, builder, invalid_lines),
            splits_by_location[location],
        )
    label_paths_by_image = {image: find_label_file(image) for image in splits_by_image}
    if not any(label_paths_by_image.values()):
        return []
    if invalid_lines:
        raise UserError(f"{invalid_lines[0]} names no image that exists. Fix or remove the line.")
    for split, value in missing_paths:
        # Roboflow names all three splits, whichever of them it exported.
        if split == "train" and "train" in splits_by_location.values():
            raise UserError(
                f"{config_path}: train names {format_value(value)}, which does not exist. Fix or remove it."
            )
        builder.repairs[f"{split} paths in {os.path.basename(config_path)} that do not exist skipped"] += 1
    label_files = _pair_images_with_labels(splits_by_image, label_paths_by_image, builder)
    paired_paths = {label_file.path for label_file in label_files}
    # A label file without its image is returned too, to be reported with the other missing images.
    orphans = {
        orphan: LabelFile(orphan, location + orphan[len(label_directory) :], splits_by_location[location])
        for location in sorted_locations
        if os.path.isdir(label_directory := get_label_directory(location))
        for orphan in list_files(label_directory)
        if orphan not in paired_paths and has_label_rows(orphan)
    }
    return [*label_files, *orphans.values()]


def _pair_images_with_labels(
    splits_by_image: dict[str, Split], label_paths_by_image: dict[str, str | None], builder: AnnotationBuilder
) -> list[LabelFile]:
    """Return one item for each label file. Images without one are added to `builder.unlisted_images`."""
    label_files = []
    images_by_label_path: dict[str, str] = {}
    for image, split in splits_by_image.items():
        if not (label_path := label_paths_by_image[image]):
            builder.unlisted_images[image] = split
        elif (first_image := images_by_label_path.setdefault(label_path, image)) == image:
            label_files.append(LabelFile(label_path, image, split))
        elif not have_same_content(first_image, image):
            raise UserError(
                f"{label_path} could label {first_image} or {image}. Rename or remove one of them."
            )
    return label_files


def _get_stated_paths(path: str, config: Config) -> list[tuple[Split, str]]:
    """Return each directory or image list with its split. CVAT writes subset names as keys: `Validation`."""
    stated_paths = []
    for split in _SPLIT_PRECEDENCE:
        for key in (key for key in config if get_split_from_directory(key) == split):
            for value in config[key] if isinstance(config[key], list) else [config[key]]:
                if not isinstance(value, str):
                    raise UserError(
                        f"{path}: {key} contains {format_value(value)}. Write a directory or an image list."
                    )
                if value not in ("", "~", "null"):
                    stated_paths.append((split, value))
    return stated_paths


def _list_split_images(
    location: str, base_directories: list[str], builder: AnnotationBuilder, invalid_lines: list[str]
) -> list[str]:
    """Return the images of a directory or list, and append to `invalid_lines` the lines that name none."""
    if os.path.isdir(location):
        return list(filter(is_image_path, list_files(location)))
    if not is_text_file(location):
        return []
    builder.metadata_files.add(location)
    lines = dict(read_lines(location))
    paths = resolve_paths(
        list(lines.values()), [os.path.dirname(location), *base_directories], builder.directory
    )
    images = []
    for line_number, path in zip(lines, paths, strict=True):
        if path and is_image_path(path):
            images.append(path)
        else:
            invalid_lines.append(f"{location}, line {line_number}")
    return images
