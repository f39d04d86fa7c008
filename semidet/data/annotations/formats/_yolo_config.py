"""The files that name a YOLO export's classes: `data.yaml`, `classes.txt`, `obj.names` and `obj.data`."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from semidet.data.annotations.builder import AnnotationBuilder
from semidet.data.annotations.split_names import get_split_from_directory
from semidet.data.io.documents import read_bytes, read_json, read_lines, read_text, read_yaml
from semidet.data.io.files import get_stem, normalize_path
from semidet.errors import UserError
from semidet.utils.text import escape_controls, format_value

Config = dict[str, Any]

_TOP_LEVEL_NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names\s*:", re.MULTILINE)


def read_config(path: str) -> Config | None:
    """Return the content of a dataset YAML file, or None for any other file.

    Raises:
        UserError: If the file has a top-level `names` key but is not valid YAML.
    """
    if not path.lower().endswith((".yaml", ".yml")):
        return None
    try:
        content = read_yaml(path)
    except UserError:
        if os.access(path, os.R_OK) and _TOP_LEVEL_NAMES_KEY.search(read_bytes(path)):
            raise
        return None
    if not isinstance(content, dict):
        return None
    is_dataset = "names" in content or ("nc" in content and _get_split_paths(content))
    return content if is_dataset else None


def read_configs(paths: list[str]) -> dict[str, Config]:
    return {path: config for path in paths if (config := read_config(path))}


def is_class_list(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name in ("classes.txt", "labels.txt") or name.endswith((".names", ".labels"))


def read_darknet_options(path: str) -> dict[str, str]:
    """Return the file name that each key of a Darknet `.data` file refers to. Empty for any other file."""
    if path.lower().endswith(".data"):
        with suppress(UserError):
            pairs = (line.partition("=") for _, line in read_lines(path))
            return {
                key.strip(): os.path.basename(normalize_path(value)) for key, equals, value in pairs if equals
            }
    return {}


def list_files_above(directory: str, level: int) -> list[str]:
    """Return the files in the parent of `directory` (`level` 0) or in its grandparent (`level` 1)."""
    parents = Path(directory).parents[level : level + 1]
    return [str(path) for parent in parents for path in sorted(parent.glob("[!.]*.*")) if path.is_file()]


def find_config(
    preferred_paths: list[str], files: list[str], builder: AnnotationBuilder
) -> tuple[str, Config]:
    """Return the file that names the classes, and its content. A split's directory has it further up.

    Raises:
        UserError: If two candidates disagree on the classes or the splits.
    """
    for paths in (preferred_paths, files, *(list_files_above(builder.directory, level) for level in (0, 1))):
        configs = read_configs(paths)
        class_lists = _select_class_lists(paths)
        if configs:
            path = min(configs, key=lambda path: (path.count(os.sep), get_stem(path) != "data"))
            directory = os.path.dirname(path)
            class_lists = [
                other_path for other_path in class_lists if os.path.dirname(other_path) == directory
            ]
        elif class_lists:
            path = min(class_lists, key=lambda path: path.count(os.sep))
        else:
            continue
        configs |= {
            other_path: {"names": _read_class_list(other_path, builder)} for other_path in class_lists
        }
        config = configs[path]
        if class_lists and not config.get("names"):
            config["names"] = configs[class_lists[0]]["names"]
        for other_path, other_config in configs.items():
            _reject_disagreement(path, config, other_path, other_config)
        builder.metadata_files.update(configs)
        return path, config
    return "", {}


def get_class_names(path: str, config: Config) -> dict[int, str]:
    names = config.get("names", [])
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(name, str) for key, name in names.items()
    ):
        raise UserError(
            f"{path}: names is {format_value(names)}. Write a list of names, or a map from 0, 1, ..."
        )
    return dict(sorted((int(index), name) for index, name in names.items()))


def _select_class_lists(paths: list[str]) -> list[str]:
    """Return the class lists among `paths`: only those that a Darknet `.data` file names, if it names one."""
    stated_names = {read_darknet_options(path).get("names") for path in paths}
    return [path for path in paths if os.path.basename(path) in stated_names] or list(
        filter(is_class_list, paths)
    )


def _read_class_list(path: str, builder: AnnotationBuilder) -> list[str] | dict[str, str]:
    """Every line is a class name, including one that starts with `#`."""
    names = [line.strip() for line in re.split(r"\r*\n|\r", read_text(path).strip())]
    if names == [""]:
        return []
    if "" in names:
        raise UserError(
            f"{path} has a blank line after {format_value(names[names.index('') - 1])}, "
            "which Darknet counts as a class and other tools skip. "
            "Remove the line, or write a class name on it."
        )
    # Label Studio's class indices can have gaps, which only its notes.json records.
    notes_path = os.path.join(os.path.dirname(path), "notes.json")
    with suppress(UserError, KeyError, TypeError):
        names_by_index = {str(item["id"]): item["name"] for item in read_json(notes_path)["categories"]}
        if list(names_by_index.values()) == names:
            builder.metadata_files.add(notes_path)
            return names_by_index
    return names


def _reject_disagreement(path: str, config: Config, other_path: str, other_config: Config) -> None:
    # A class list has one line for each name, so it holds control characters in escaped form.
    names, other_names = (
        {index: escape_controls(name).strip() for index, name in get_class_names(*source).items()}
        for source in ((path, config), (other_path, other_config))
    )
    if other_names and names != other_names:
        raise UserError(f"{path} and {other_path} name different classes. Pass the one to use.")
    other_splits = _get_split_paths(other_config)
    is_sibling = os.path.dirname(path) == os.path.dirname(other_path)
    if is_sibling and other_splits and other_splits != _get_split_paths(config):
        raise UserError(f"{path} and {other_path} define different splits. Pass the one to use.")


def _get_split_paths(config: Config) -> Config:
    return {key: value for key, value in config.items() if get_split_from_directory(key) and value}
