"""The format-independent image record and class list that every annotation reader returns."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from semidet.utils.rgb import DEFAULT_INTENSITY, IntensityMapping

IGNORE_CLASS_NAME = "__ignore__"  # labelme's convention, which applies without a setting


@dataclass(frozen=True)
class ClassMapping:
    """The settings that turn the class names of annotation files into those of a model."""

    class_map: dict[str, str] = field(default_factory=dict)
    ignore_classes: tuple[str, ...] = ()

    def map_name(self, name: str) -> str | None:
        """Return the model's name for the class `name`, or None if its boxes are ignore regions."""
        name = self.class_map.get(name, name)
        return None if name == IGNORE_CLASS_NAME or name in self.ignore_classes else name


@dataclass(frozen=True)
class Classes:
    """Class names and their ids in the user's file. Label `k` is entry `k - 1`; 0 is background."""

    names: tuple[str, ...]
    ids: tuple[int | str, ...]
    mapping: ClassMapping = field(default_factory=ClassMapping, compare=False)  # for labels matched to these

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class TileOrigin:
    """Where a tile lies in its source image. The part of a tile that extends beyond that image is padding."""

    source_path: str
    left: int  # in the pixels of the upright source image
    top: int
    source_width: int
    source_height: int
    reduction: int  # the source is decoded and cached at 1 / reduction of its size


@dataclass(frozen=True)
class Record:
    """One image and its N boxes. An unlabeled image has no boxes, and may have size 0 x 0 until decoded."""

    id: int | str  # the image id in the user's annotations, reused in outputs
    path: str
    width: int  # after EXIF orientation
    height: int
    boxes: NDArray[np.float32]  # (N, 4) xyxy, in original pixels, after EXIF orientation
    labels: NDArray[np.int64]  # (N,) in 1..K
    areas: NDArray[np.float64]  # (N,) as annotated, if available: COCO's size ranges use mask areas
    crowd: NDArray[np.bool_]  # (N,) COCO's iscrowd: a region that contains many objects
    difficult: NDArray[np.bool_]  # (N,) VOC's difficult: an object that training and evaluation ignore
    sequence: str | None = None  # the source video of a frame
    time: float | None = None  # that frame's timestamp in seconds
    load_pixels: Callable[[], NDArray] | None = None  # set for a Dataset item, whose `path` is only a name
    intensity: IntensityMapping = DEFAULT_INTENSITY  # the same for all images of a dataset
    tile_origin: TileOrigin | None = None  # set for a tile, whose `path` is only a name
