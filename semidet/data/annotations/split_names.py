"""Infers the train, validation or test split from a file or directory name."""

import re
from functools import lru_cache
from typing import Literal

Split = Literal["train", "val", "test"]

_SPLITS_BY_WORD: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IGNORED_WORDS = {
    "obj",
    "data",
    "dataset",
    "set",
    "split",
    "dev",
    "images",
    "labels",
    "annotations",
    "voc",
    "coco",
}


def get_split_from_file_name(name: str) -> Split | None:
    """Return the last split that `name` mentions: "val" for `instances_val2017.json`."""
    return next(
        (_SPLITS_BY_WORD[word] for word in reversed(_split_words(name)) if word in _SPLITS_BY_WORD), None
    )


@lru_cache(4096)
def get_split_from_directory(path: str) -> Split | None:
    """Return the split of the innermost directory of `path` that names one.

    `valid/images` and `obj_train_data` name splits; `test_tubes` and `train_station` do not.
    """
    for name in reversed(re.split(r"[/\\]", path)):
        words = [word for word in _split_words(name) if word not in _IGNORED_WORDS]
        if len(words) == 1 and words[0] in _SPLITS_BY_WORD:
            return _SPLITS_BY_WORD[words[0]]
    return None


def _split_words(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())
