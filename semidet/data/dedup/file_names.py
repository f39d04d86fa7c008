"""Parsing of source names and frame numbers from file names."""

import os
import re
from itertools import pairwise

from semidet.data.io.files import get_natural_sort_key, get_stem
from semidet.data.records import Records

# No export makes more copies of one image. A name that occurs more often is generic, such as "image.jpg".
MAX_AUGMENTED_COPIES = 51

_ROBOFLOW_SUFFIX = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+$", re.IGNORECASE)
_AUGMENTATION_SUFFIX = re.compile(
    r"(?:[ _.-](?:aug(?:mented)?|[hv]?flip(?:ped)?|rot(?:ated)?|copy)[_-]?\d*)+$", re.I
)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


def parse_source_name(path: str) -> tuple[str, bool]:
    """Return the name of the source image of `path`, and whether `path` has an augmentation suffix.

    `a.b.jpg`, `a-b_jpg.rf.3f2a.jpg` (Roboflow) and `a.b_aug2.jpg` all have the source name `a-b`.
    """
    name = get_stem(path)
    source_name = _AUGMENTATION_SUFFIX.sub("", _ROBOFLOW_SUFFIX.sub("", name))
    return re.sub(r"[^\w]", "-", source_name), source_name != name


def find_consecutive_pairs(records: Records, *, across_directories: bool = False) -> list[tuple[int, int]]:
    """Return the index pairs of consecutive images in a directory whose names differ only by a number.

    `across_directories` ignores the directory, for frames that were distributed over train/ and val/.
    """
    sequences: dict[tuple[str, str], list[tuple[str, int]]] = {}
    for index in range(len(records)):
        path = records.get_path(index)
        name, _ = parse_source_name(path)
        pattern, has_number = _LAST_NUMBER.subn("", name)
        if has_number:
            directory = "" if across_directories else os.path.dirname(path)
            sequences.setdefault((directory, pattern), []).append((get_natural_sort_key(name), index))
    sorted_sequences = ([index for _, index in sorted(entries)] for entries in sequences.values())
    return [pair for sequence in sorted_sequences for pair in pairwise(sequence)]
