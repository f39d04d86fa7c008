"""Readers for text, JSON, XML and YAML files in any Unicode encoding, with size and depth limits."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from xml.etree import ElementTree

import yaml

from semidet.data.io.limits import MAX_LABEL_BYTES, MAX_XML_DEPTH, MAX_YAML_BYTES
from semidet.errors import UserError


def read_bytes(path: str, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
    try:
        with open(path, "rb") as file:
            if (byte_count := os.fstat(file.fileno()).st_size) > max_bytes:
                raise UserError(
                    f"{path} has {byte_count:,} bytes; the limit is {max_bytes:,}. Split the file."
                )
            return file.read()
    except OSError as error:
        raise UserError(f"{path} can't be read ({error.strerror}). Check the path.") from error


def read_text(path: str, max_bytes: int = MAX_LABEL_BYTES) -> str:
    return _decode_text(read_bytes(path, max_bytes), path)


def _decode_text(data: bytes, path: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: byte {data[error.start]:#x} is not UTF-8. Save the file as UTF-8."
        ) from error


def read_lines(path: str) -> list[tuple[int, str]]:
    """Return (one-based line number, stripped line) for each line that is not blank or a comment."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line and not line.startswith("# ")]


def read_json(path: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path), object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Fix it or export it again.") from error
    except RecursionError as error:
        raise _make_nesting_error(path) from error


def read_xml(path: str) -> Iterator[ElementTree.Element]:
    """Yield each element at its end tag, so the root comes last and the caller may clear large elements."""
    data = read_bytes(path)
    # The parser trusts the encoding declaration, which is stale if an editor added a byte-order mark.
    has_explicit_encoding = json.detect_encoding(data) != "utf-8"
    document = (_decode_text(data, path) if has_explicit_encoding else data).lstrip()
    if "<!ENTITY" in document if isinstance(document, str) else b"<!ENTITY" in document:
        raise UserError(f"{path} declares an XML entity, which no labeling tool does. Remove the <!DOCTYPE>.")
    depth = 0
    try:
        stream = io.StringIO(document) if isinstance(document, str) else io.BytesIO(document)
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "end":
                depth -= 1
                yield element
            elif (depth := depth + 1) > MAX_XML_DEPTH:
                break
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not valid XML: {error}. Fix it, and save it as UTF-8.") from error
    if depth:
        raise _make_nesting_error(path)


def read_yaml(path: str) -> Any:
    """Parse every scalar as a string, so that a class `no` or `007` keeps its name and no tag runs code."""
    try:
        return yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except RecursionError as error:
        raise _make_nesting_error(path) from error
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{path} is not valid YAML: {reason}. Fix it or export it again.") from error


def file_contains(path: str, *substrings: str) -> bool:
    """Return whether the file contains all `substrings`, which identifies even a corrupt file's format."""
    text = _read_text_leniently(path)
    return all(substring in text for substring in substrings)


def find_json_keys(path: str, keys: Iterable[str]) -> set[str]:
    """Return those of `keys` that a JSON file, even a corrupt one, has as a key and not only as a value."""
    text = _read_text_leniently(path)
    return {key for key in keys if re.search(rf'"{re.escape(key)}"\s*:', text)}


def _read_text_leniently(path: str) -> str:
    data = read_bytes(path)
    return data.decode(json.detect_encoding(data), "replace")


def _make_nesting_error(path: str) -> UserError:
    return UserError(f"{path} is nested too deeply to be a label file. Export it again.")
