"""Datasets of augmented training samples. A view depends only on the seed and its `SampleKey`."""

import math
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from semidet.augment import ObjectBank, Paster, ViewPair, Views, estimate_paste_count
from semidet.data.io.images import load_image
from semidet.data.records import Records
from semidet.data.sampler import SampleKey
from semidet.errors import UserError
from semidet.structures.records import Record
from semidet.utils.resize import resize_boxes

ImageArray = NDArray[np.uint8]


class LabeledSample(NamedTuple):
    image: Tensor  # (3, H, W) uint8
    target: dict[str, Any]
    path: str


class DatasetItem(NamedTuple):
    image_index: int
    # A read error is returned, because `DataLoader` would add a traceback to its message and drop the batch.
    sample: LabeledSample | ViewPair | UserError
    rng: np.random.Generator  # continues this draw's random stream, for copy-paste augmentation
    # The images, objects and centers of patches from the object bank. As tensors, each would hold a file
    # descriptor.
    patches: Sequence[tuple[Any, ...]] = ()


class ImageCache:
    """Holds decoded images up to `capacity_bytes`. It is thread-safe, and a pickled copy starts empty.

    Nothing is evicted: every image occurs once per epoch, so no other policy has a higher hit rate.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._images: dict[str, ImageArray] = {}
        self._lock = threading.Lock()

    def get_image(self, path: str) -> ImageArray | None:
        return self._images.get(path)

    def add_image(self, path: str, image: ImageArray) -> None:
        with self._lock:
            if path not in self._images and self.used_bytes + image.nbytes <= self.capacity_bytes:
                self._images[path] = image
                self.used_bytes += image.nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageCache, (self.capacity_bytes,)


class TrainDataset(Dataset[DatasetItem], ABC):
    """Decodes `records` at the model's input size and augments them with `views`.

    Args:
        decode_executor: If set, `__getitems__` decodes a batch's images in parallel with it.

    Attributes:
        object_bank: The stored objects for the copy-paste of worker processes that start from now on.
    """

    stream_id: ClassVar[int]  # separates the random streams of the subclasses

    def __init__(
        self,
        records: Records,
        views: Views,
        seed: int,
        cache: ImageCache,
        decode_executor: Executor | None = None,
    ) -> None:
        self.records = records
        self.views = views
        self.seed = seed
        self.cache = cache
        self._decode_executor = decode_executor
        self.object_bank: ObjectBank | None = None

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: SampleKey) -> DatasetItem:
        return self.__getitems__([index])[0]

    def __getitems__(self, keys: Sequence[SampleKey]) -> list[DatasetItem]:
        records = [self.records[key.image_index] for key in keys]
        # Only decoding runs in threads. A thread that calls torch gets its own OpenMP thread pool, which
        # slows down every operator of a model on the CPU.
        map_function = self._decode_executor.map if self._decode_executor else map
        items = []
        for key, record, image in zip(keys, records, map_function(self._load_image, records), strict=True):
            rng = np.random.default_rng([self.seed, self.stream_id, 1, key.draw_index])
            sample = image if isinstance(image, UserError) else self._build_sample(record, image, rng)
            item = DatasetItem(key.image_index, sample, rng)
            items.append(self._run_worker_copy_paste(item) if get_worker_info() else item)
        return items

    def preload_images(self, keys: Iterable[SampleKey]) -> None:
        """Start loading these images into the caches in the background, if there is a `decode_executor`."""
        if self._decode_executor:
            for key in keys:
                self._decode_executor.submit(self._load_image, self.records[key.image_index])

    def __getstate__(self) -> dict[str, Any]:
        # A tensor reaches a worker through shared memory. Plain arrays would fill the pipe that starts the
        # worker, and block the parent until that worker has imported torch, one worker after another.
        return vars(self) | {"records": self._pickled_records, "_decode_executor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, records=pickle.loads(state["records"].numpy()))

    @cached_property
    def _pickled_records(self) -> Tensor:
        return torch.frombuffer(bytearray(pickle.dumps(self.records)), dtype=torch.uint8).clone()

    def _load_image(self, record: Record) -> ImageArray | UserError:
        if (image := self.cache.get_image(record.path)) is None:
            try:
                image, _ = load_image(record, self.views.get_resized_size)
            except UserError as error:
                return error
            self.cache.add_image(record.path, image)
        return image

    @abstractmethod
    def _run_worker_copy_paste(self, item: DatasetItem) -> DatasetItem:
        """Do the part of copy-paste that a worker process can take from the main process."""

    @abstractmethod
    def _build_sample(
        self, record: Record, image: ImageArray, rng: np.random.Generator
    ) -> LabeledSample | ViewPair:
        """Augment `image`, the resized (H, W, 3) image of `record`."""


class LabeledDataset(TrainDataset):
    """Yields a strong view of each image, with its transformed ground truth."""

    stream_id = 0

    def _build_sample(self, record: Record, image: ImageArray, rng: np.random.Generator) -> LabeledSample:
        boxes = resize_boxes(record.boxes, (record.width, record.height), image.shape[1::-1])
        target = {
            "boxes": torch.from_numpy(boxes),
            "labels": record.labels,
            "iscrowd": record.crowd,
            "difficult": record.difficult,
        }
        return LabeledSample(*self.views.labeled(image, target, rng), record.path)

    def _run_worker_copy_paste(self, item: DatasetItem) -> DatasetItem:
        self._copy_paste.object_bank = self.object_bank
        return paste_into_item(self._copy_paste, item)

    @cached_property
    def _copy_paste(self) -> Paster:
        return Paster.from_settings(self.views.settings)


class UnlabeledDataset(TrainDataset):
    """Yields a weak view of each image for the teacher, and a strong view for the student."""

    stream_id = 1

    def _build_sample(self, record: Record, image: ImageArray, rng: np.random.Generator) -> ViewPair:
        pair = self.views.pair(image, rng)
        return pair._replace(id=record.path, sequence=record.sequence, time=record.time)

    def _run_worker_copy_paste(self, item: DatasetItem) -> DatasetItem:
        """Augment the patches for one view. Pasting them must wait for the teacher's boxes."""
        if not self.object_bank or not isinstance(item.sample, ViewPair):
            return item
        _, height, width = item.sample.strong.image.shape
        patch_count = math.ceil(estimate_paste_count(self.object_bank.object_sizes, (width, height)))
        patches = filter(None, (self.object_bank.sample_patch(item.rng, True) for _ in range(patch_count)))
        return item._replace(patches=[(image.numpy(), *fields) for image, *fields in patches])


def paste_into_item(copy_paste: Paster, item: DatasetItem) -> DatasetItem:
    """Apply copy-paste to a labeled `item`. One that holds a read error is unchanged."""
    if not isinstance(sample := item.sample, LabeledSample):
        return item
    image, target = copy_paste.into_view(sample.image, sample.target, item.rng)
    return item._replace(sample=LabeledSample(image, target, sample.path))
