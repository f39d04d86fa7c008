"""Columnar storage of records, which forked loader workers share without copy-on-write."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from semidet.structures.records import Classes, Record, TileOrigin
from semidet.utils.rgb import DEFAULT_INTENSITY, IntensityMapping

NO_CLASSES = Classes((), ())
_IMAGE_COLUMNS = (
    "packed_ids",
    "packed_paths",
    "packed_sequences",
    "packed_model_ids",
    "packed_source_paths",
    "tile_origins",
    "times",
    "sizes",
    "box_counts",
)
_BOX_COLUMNS = ("boxes", "labels", "areas", "crowd", "difficult")


@dataclass(frozen=True, eq=False, repr=False)
class Records(Sequence[Record]):
    """n images and their N boxes, which are ordered by image. `Record` documents the columns."""

    classes: Classes
    packed_ids: NDArray[np.bytes_]  # (n,) JSON-encoded, to distinguish 7 from "7"
    packed_paths: NDArray[np.bytes_]  # (n,)
    packed_sequences: NDArray[np.bytes_]  # (n,) empty for a still image
    packed_model_ids: NDArray[np.bytes_]  # (n,) empty unless a model made the image's labels
    packed_source_paths: NDArray[np.bytes_]  # (n,) empty unless the record is a tile
    tile_origins: NDArray[np.int32]  # (n, 5) the integer fields of `TileOrigin`
    times: NDArray[np.float64]  # (n,) NaN for a still image
    sizes: NDArray[np.int64]  # (n, 2) width, height
    box_counts: NDArray[np.int64]  # (n,) boxes per image
    boxes: NDArray[np.float32]  # (N, 4)
    labels: NDArray[np.int64]
    areas: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    # The path "name[7]" refers to the image `datasets["name"](7)`.
    datasets: Mapping[str, Callable[[int], NDArray]] = field(default_factory=dict)
    model_lineages: Mapping[str, Any] = field(default_factory=dict)
    intensity: IntensityMapping = DEFAULT_INTENSITY

    @classmethod
    def from_paths(
        cls,
        paths: Sequence[str],
        sizes: ArrayLike | None = None,
        ids: Iterable[int | str] | None = None,
        sequence: str = "",
        times: ArrayLike = np.nan,
    ) -> Records:
        """Return records without boxes. `ids` defaults to `paths`."""
        image_count = len(paths)
        return cls(
            classes=NO_CLASSES,
            packed_ids=_pack_strings(map(json.dumps, paths if ids is None else ids)),
            packed_paths=_pack_strings(paths),
            packed_sequences=np.repeat(_pack_strings([sequence]), image_count),
            packed_model_ids=np.zeros(image_count, "S1"),
            packed_source_paths=np.zeros(image_count, "S1"),
            tile_origins=np.zeros((image_count, 5), np.int32),
            times=np.full(image_count, times, np.float64),
            sizes=np.zeros((image_count, 2), np.int64)
            if sizes is None
            else np.array(sizes, np.int64).reshape(image_count, 2),
            box_counts=np.zeros(image_count, np.int64),
            boxes=np.zeros((0, 4), np.float32),
            labels=np.zeros(0, np.int64),
            areas=np.zeros(0),
            crowd=np.zeros(0, bool),
            difficult=np.zeros(0, bool),
        )

    @classmethod
    def concatenate(cls, shards: Sequence[Records]) -> Records:
        """Concatenate `shards` in order. All shards that have boxes must have the same classes."""
        shards = shards or [cls.from_paths([])]
        columns: dict[str, Any] = {
            name: np.concatenate([getattr(shard, name) for shard in shards])
            for name in _IMAGE_COLUMNS + _BOX_COLUMNS
        }
        datasets = {name: dataset for shard in shards for name, dataset in shard.datasets.items()}
        lineages = {
            model_id: lineage for shard in shards for model_id, lineage in shard.model_lineages.items()
        }
        classes = max((shard.classes for shard in shards), key=len)
        return cls(
            classes, **columns, datasets=datasets, model_lineages=lineages, intensity=shards[0].intensity
        )

    def with_provenance(self, model_ids: Iterable[str], lineages: Mapping[str, Any]) -> Records:
        """Return a copy with `model_ids`: for each image the model that labeled it, or an empty string."""
        return replace(self, packed_model_ids=_pack_strings(model_ids), model_lineages=lineages)

    def with_ids(self, ids: Iterable[int | str]) -> Records:
        return replace(self, packed_ids=_pack_strings(map(json.dumps, ids)))

    def select_boxes(
        self, box_indices: NDArray[np.int64], image_indices: NDArray[np.int64] | None = None
    ) -> Records:
        """Return all images with the boxes at `box_indices`, which must be in the order of their images.

        `image_indices` assigns those boxes to other images.
        """
        image_indices = self.image_indices[box_indices] if image_indices is None else image_indices
        columns: dict[str, Any] = {name: getattr(self, name)[box_indices] for name in _BOX_COLUMNS}
        return replace(self, box_counts=np.bincount(image_indices, minlength=len(self)), **columns)

    def without_classless_boxes(self) -> Records:
        return self.select_boxes(np.flatnonzero(~self.is_classless))

    def select(self, indices: ArrayLike) -> Records:
        """Return the images at integer `indices`, in that order, or those of a boolean mask."""
        index_array = np.asarray(indices)
        image_indices = (
            np.flatnonzero(index_array) if index_array.dtype == bool else index_array.astype(np.int64)
        )
        counts = self.box_counts[image_indices]
        box_indices = np.arange(counts.sum()) + np.repeat(
            self._box_offsets[image_indices] - (counts.cumsum() - counts), counts
        )
        return replace(
            self,
            **{name: getattr(self, name)[image_indices] for name in _IMAGE_COLUMNS},
            **{name: getattr(self, name)[box_indices] for name in _BOX_COLUMNS},
        )

    def get_path(self, index: int) -> str:
        return os.fsdecode(self.packed_paths[index])

    def get_source_path(self, index: int) -> str:
        """Return the path of a tile's source image, or of a whole image itself."""
        return os.fsdecode(self.packed_source_paths[index] or self.packed_paths[index])

    @property
    def paths(self) -> list[str]:
        return list(map(os.fsdecode, self.packed_paths.tolist()))

    def get_source(self, index: int) -> str | Record:
        """Return the argument of `load_image` for one image. A path is much cheaper than a `Record`."""
        return self[index] if self.datasets or self.packed_source_paths[index] else self.get_path(index)

    @property
    def is_tiled(self) -> bool:
        """Whether the records are tiles. Tiles and whole images are never mixed."""
        return bool(len(self) and self.packed_source_paths[0])

    @cached_property
    def source_indices(self) -> NDArray[np.int64]:
        """(n,) the index of each record's image in `get_source_images()`."""
        if not self.is_tiled:
            return np.arange(len(self))
        return np.unique(self.packed_source_paths, return_inverse=True)[1]

    def get_source_images(self) -> Records:
        """Return the images that these tiles are cut from, without boxes. Whole images return themselves."""
        if not self.is_tiled:
            return self
        paths = list(map(os.fsdecode, np.unique(self.packed_source_paths).tolist()))
        return replace(Records.from_paths(paths), datasets=self.datasets, intensity=self.intensity)

    @property
    def ids(self) -> list[int | str]:
        return json.loads(b"[%b]" % b",".join(self.packed_ids.tolist()))

    @cached_property
    def image_indices(self) -> NDArray[np.int64]:
        """(N,) the index of each box's image."""
        return np.repeat(np.arange(len(self)), self.box_counts)

    @property
    def not_ignored(self) -> NDArray[np.bool_]:
        """(N,) mask of the boxes used for training and scoring: neither crowd nor difficult."""
        return ~(self.crowd | self.difficult)

    @property
    def is_classless(self) -> NDArray[np.bool_]:
        """(N,) mask of the ignore regions without a class. Each is a crowd of area 0, in every class."""
        return self.crowd & (self.areas == 0)

    @property
    def object_counts(self) -> NDArray[np.int64]:
        """(n,) boxes per image, without those of `is_classless`."""
        return np.bincount(self.image_indices[~self.is_classless], minlength=len(self))

    @property
    def is_model_labeled(self) -> NDArray[np.bool_]:
        """(n,) mask of the images whose labels record the model that made them."""
        return self.packed_model_ids != b""

    @property
    def lineages(self) -> dict[str, Any]:
        """The JSON lineage of each model that labeled these images, or None if the labels lack it."""
        model_ids = map(os.fsdecode, np.unique(self.packed_model_ids[self.is_model_labeled]))
        return {model_id: self.model_lineages.get(model_id) for model_id in model_ids}

    def count_boxes_by_class(self, exclude_ignored: bool = False) -> dict[str, int]:
        labels = self.labels[self.not_ignored if exclude_ignored else ~self.is_classless]
        counts = np.bincount(labels, minlength=len(self.classes) + 1)[1:]
        return dict(zip(self.classes.names, counts.tolist(), strict=True))

    @cached_property
    def _box_offsets(self) -> NDArray[np.int64]:
        return self.box_counts.cumsum() - self.box_counts

    def __len__(self) -> int:
        return len(self.box_counts)

    def __repr__(self) -> str:
        return f"Records(images={len(self)}, boxes={len(self.boxes)}, classes={len(self.classes)})"

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> Records: ...
    def __getitem__(self, index: int | slice) -> Record | Records:
        if isinstance(index, slice):
            return self.select(np.arange(*index.indices(len(self))))
        start = self._box_offsets[index]
        boxes = slice(start, start + self.box_counts[index])
        path = self.get_path(index)
        source_path = os.fsdecode(self.packed_source_paths[index])
        dataset, _, item = (source_path or path).removesuffix("]").rpartition("[")
        sequence = os.fsdecode(self.packed_sequences[index]) or None
        return Record(
            id=json.loads(self.packed_ids[index]),
            path=path,
            width=int(self.sizes[index, 0]),
            height=int(self.sizes[index, 1]),
            **{name: getattr(self, name)[boxes].copy() for name in _BOX_COLUMNS},
            sequence=sequence,
            time=float(self.times[index]) if sequence else None,
            load_pixels=partial(self.datasets[dataset], int(item)) if dataset in self.datasets else None,
            intensity=self.intensity,
            tile_origin=TileOrigin(source_path, *self.tile_origins[index].tolist()) if source_path else None,
        )


def _pack_strings(strings: Iterable[str]) -> NDArray[np.bytes_]:
    return np.array([os.fsencode(text) for text in strings], np.bytes_)
