"""`PseudoLabelStore`: the final pseudo-boxes of each unlabeled image, in sharded files on disk.

A shard starts with the byte offsets of its images' rows, followed by one `_ROW_DTYPE` row per box.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from semidet.data import Records, compute_fingerprints
from semidet.inference.pseudo_boxes import ImagePseudoBoxes
from semidet.utils.file_io import atomic_write
from semidet.utils.progress import ProgressLogger

IMAGES_PER_SHARD = 128
# Part of each cached shard's key. Increment it when the layout changes.
SHARD_FORMAT_VERSION = 2
TOP_K = 5  # classes whose probabilities are stored; the other classes divide the remainder equally
_ROW_DTYPE = np.dtype(
    [
        ("box", "<f4", 4),
        ("score", "<f4"),
        ("objectness", "<f4"),
        ("reg_weight", "<f4"),
        ("top_classes", "<u2", TOP_K),
        ("top_probabilities", "<f2", TOP_K),
    ]
)
_OFFSET_DTYPE = np.dtype("<i8")


class PseudoLabelStore:
    """Maps an image's path to its pseudo-boxes, in the pixels of the upright original.

    Create one with `write` or `load_or_compute`. It holds no open file, so it can be pickled.

    Args:
        image_paths: The encoded paths, in shard order.
        shard_paths: One file per `IMAGES_PER_SHARD` images.
        num_classes: K.
        uncovered_classes: The classes that the labeler cannot detect, whose objects may be anywhere.
    """

    def __init__(
        self,
        image_paths: NDArray[np.bytes_],
        shard_paths: Sequence[Path],
        num_classes: int,
        uncovered_classes: tuple[str, ...] = (),
    ) -> None:
        self._image_paths = image_paths
        self._sorted_indices = np.argsort(image_paths)
        self._shard_paths = shard_paths
        self.num_classes = num_classes
        self.uncovered_classes = uncovered_classes
        self._stored_class_count = num_classes
        self._class_indices: list[int] | None = None

    @property
    def image_count(self) -> int:
        return len(self._image_paths)

    def select_classes(self, class_indices: list[int]) -> None:
        """Load only the stored classes at these zero-based indices from now on, in this order."""
        self._class_indices = class_indices
        self.num_classes = len(class_indices)

    @classmethod
    def write(
        cls,
        directory: Path,
        image_paths: Sequence[str],
        pseudo_boxes: Iterable[ImagePseudoBoxes],
        num_classes: int,
    ) -> Self:
        """Write a store from `pseudo_boxes`, which has one entry per path and is consumed shard by shard."""
        directory.mkdir(parents=True, exist_ok=True)
        images = (_serialize(boxes) for _, boxes in zip(image_paths, pseudo_boxes, strict=True))
        for shard_index, shard in enumerate(batched(images, IMAGES_PER_SHARD, strict=False)):
            write_shard(directory / f"{shard_index}.labels", shard)
        store = cls.open(directory, image_paths, num_classes)
        assert store is not None
        return store

    @classmethod
    def open(cls, directory: Path, image_paths: Sequence[str], num_classes: int) -> Self | None:
        """Return the store that `write` made for `image_paths`, or None if a shard is incomplete."""
        shards = list(batched(image_paths, IMAGES_PER_SHARD, strict=False))
        shard_paths = [directory / f"{shard_index}.labels" for shard_index in range(len(shards))]
        if not all(map(is_shard_complete, shard_paths, map(len, shards), strict=True)):
            return None
        return cls(np.array(list(map(os.fsencode, image_paths)), np.bytes_), shard_paths, num_classes)

    @classmethod
    def load_or_compute(
        cls,
        directory: Path,
        records: Records,
        label_records: Callable[[Records], Iterable[ImagePseudoBoxes]],
        labeler_key: bytes,
        num_classes: int,
        *,
        uncovered_classes: tuple[str, ...] = (),
        rank: int = 0,
        world_size: int = 1,
    ) -> Self:
        """Label `records`, and reuse the shards in `directory` that have the same labeler and image hashes.

        Args:
            directory: Receives the shards.
            records: The images. An unreadable one gets no boxes.
            label_records: Returns the boxes of each readable record of one shard, on the CPU.
            labeler_key: Identifies everything except the images that the boxes depend on.
            num_classes: K.
            uncovered_classes: The classes that `label_records` cannot detect.
            rank: This process writes the shards whose index is `rank` modulo `world_size`.
            world_size: The number of processes. All must return before any reads from the store.
        """
        directory.mkdir(parents=True, exist_ok=True)
        shard_paths = []
        progress = ProgressLogger("Pseudo-labeling the unlabeled images", len(records))
        for shard_index, start in enumerate(range(0, len(records), IMAGES_PER_SHARD)):
            progress.update(start)
            shard = records[start : start + IMAGES_PER_SHARD]
            readable, errors = compute_fingerprints(shard)
            unreadable_indices = sorted(errors)
            digest = hashlib.sha256(labeler_key + readable.digests.tobytes())
            digest.update(repr([SHARD_FORMAT_VERSION, unreadable_indices]).encode())
            shard_paths.append(directory / f"{shard_index}-{digest.hexdigest()[:32]}.labels")
            if shard_index % world_size == rank and not is_shard_complete(shard_paths[-1], len(shard)):
                images = list(map(_serialize, label_records(readable.records)))
                for index in unreadable_indices:
                    images.insert(index, b"")
                write_shard(shard_paths[-1], images)
        return cls(records.packed_paths, shard_paths, num_classes, uncovered_classes)

    def load_pseudo_boxes(self, image_path: str) -> ImagePseudoBoxes:
        """Return the image's boxes on the CPU. An unknown path raises `KeyError`."""
        shard_index, index_in_shard = divmod(self.get_index(image_path), IMAGES_PER_SHARD)
        with self._shard_paths[shard_index].open("rb") as file:
            file.seek(index_in_shard * _OFFSET_DTYPE.itemsize)
            start, end = np.frombuffer(file.read(2 * _OFFSET_DTYPE.itemsize), _OFFSET_DTYPE).tolist()
            file.seek(start)
            boxes = _deserialize(file.read(end - start), self._stored_class_count)
        return boxes if self._class_indices is None else boxes.select_classes(self._class_indices)

    def __contains__(self, image_path: str) -> bool:
        try:
            self.get_index(image_path)
        except KeyError:
            return False
        return True

    def get_index(self, image_path: str) -> int:
        """Return the image's index in the store, by binary search. An unknown path raises `KeyError`."""
        encoded_path = os.fsencode(image_path)
        position = int(np.searchsorted(self._image_paths, encoded_path, sorter=self._sorted_indices))
        indices = self._sorted_indices[position : position + 1]
        if not len(indices) or self._image_paths[indices[0]] != encoded_path:
            raise KeyError(image_path)
        return int(indices[0])


def write_shard(path: Path, serialized_images: Sequence[bytes]) -> None:
    """Atomically write one shard."""
    header_size = (len(serialized_images) + 1) * _OFFSET_DTYPE.itemsize
    offsets = np.cumsum([header_size, *map(len, serialized_images)], dtype=_OFFSET_DTYPE)
    with atomic_write(path) as file:
        file.writelines([offsets.tobytes(), *serialized_images])


def is_shard_complete(path: Path, image_count: int) -> bool:
    """Return whether the shard exists and is not truncated, as an interrupted copy may leave it."""
    if not path.exists():
        return False
    return np.fromfile(path, _OFFSET_DTYPE, image_count + 1)[image_count:].tolist() == [path.stat().st_size]


def _serialize(pseudo_boxes: ImagePseudoBoxes) -> bytes:
    top_k = min(TOP_K, pseudo_boxes.probabilities.shape[1])
    top_probabilities, top_classes = pseudo_boxes.probabilities.topk(top_k)
    rows = np.zeros(len(pseudo_boxes.boxes), _ROW_DTYPE)
    rows["box"] = pseudo_boxes.boxes.numpy()
    rows["score"] = pseudo_boxes.scores.numpy()
    rows["objectness"] = pseudo_boxes.objectness.numpy()
    rows["reg_weight"] = pseudo_boxes.reg_weight.numpy()
    rows["top_classes"][:, :top_k] = top_classes.numpy()
    rows["top_probabilities"][:, :top_k] = top_probabilities.numpy()
    return rows.tobytes()


def _deserialize(data: bytes, num_classes: int) -> ImagePseudoBoxes:
    rows = np.frombuffer(data, _ROW_DTYPE)
    top_k = min(TOP_K, num_classes)
    top_classes = rows["top_classes"][:, :top_k].astype(np.int64)
    top_probabilities = rows["top_probabilities"][:, :top_k].astype(np.float32)
    remainder = (1 - top_probabilities.sum(1, keepdims=True)).clip(0) / max(1, num_classes - top_k)
    probabilities = np.repeat(remainder, num_classes, 1)
    np.put_along_axis(probabilities, top_classes, top_probabilities, 1)
    # Rounding to float16 can tie the top class with another. This keeps it the argmax.
    top_probability = probabilities.max(1, keepdims=True) + 1e-6
    np.put_along_axis(probabilities, top_classes[:, :1], top_probability, 1)
    probabilities /= probabilities.sum(1, keepdims=True)
    columns = (rows["box"], rows["score"], rows["objectness"], probabilities, rows["reg_weight"])
    return ImagePseudoBoxes(*(torch.from_numpy(values.copy()) for values in columns))
