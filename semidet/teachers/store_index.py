"""An index of a `PseudoLabelStore`'s images by content, so that the store opens without a checkpoint."""

import logging
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from semidet.data import Records
from semidet.data.dedup.fingerprints import compute_fingerprints, compute_fingerprints_strict
from semidet.structures.records import Classes
from semidet.teachers.store import PseudoLabelStore
from semidet.utils.file_io import atomic_write

logger = logging.getLogger("semidet")

INDEX_FILE = "index.npz"
CORRUPTION_WARNING = "Continuing without the offline labeler's output, which is corrupt in %s."


class StoreIndex(NamedTuple):
    class_names: tuple[str, ...]
    digests: list[tuple[int, ...]]  # of each image's content, in the order of the store


def write_store_index(directory: Path, records: Records, classes: Classes) -> None:
    """Write the index of the store that `PseudoLabelStore.write` made in `directory` for `records`."""
    # `table` has a row for each record. That of a file that has become unreadable is zero, and matches none.
    digests = compute_fingerprints(records)[0].table["digest"]
    with atomic_write(directory / INDEX_FILE) as file:
        np.savez(file, digests=digests, class_names=np.array(classes.names))


def read_store_index(directory: Path) -> StoreIndex | None:
    """Return the index in `directory`, or None if it has none or, with a warning, a corrupt one."""
    if not (directory / INDEX_FILE).is_file():
        return None
    try:
        with (directory / INDEX_FILE).open("rb") as file, np.load(file) as index:
            return StoreIndex(
                tuple(index["class_names"].tolist()), list(map(tuple, index["digests"].tolist()))
            )
    except BadZipFile, EOFError, KeyError, ValueError:
        logger.warning(CORRUPTION_WARNING, directory)
        return None


def open_indexed_store(directory: Path, records: Records, classes: Classes) -> PseudoLabelStore | None:
    """Open the store in `directory` under the current paths of `records`, with the labels of `classes`.

    Returns:
        The store, or None if it has no index, lacks one of `classes` or is corrupt. The last logs a warning.
    """
    index = read_store_index(directory)
    if index is None or not set(classes.names) <= set(index.class_names):
        return None
    digests = map(tuple, compute_fingerprints_strict(records).digests.tolist())
    paths_by_digest = dict(zip(digests, records.paths, strict=True))
    paths = [paths_by_digest.get(digest, "") for digest in index.digests]
    store = PseudoLabelStore.open(directory, paths, len(index.class_names))
    if store is None:
        logger.warning(CORRUPTION_WARNING, directory)
    elif classes.names != index.class_names:
        store.select_classes([index.class_names.index(name) for name in classes.names])
    return store
