"""The frozen models of the offline labeler, applied to lists of images through the output cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain

import torch
from torch import Tensor

from semidet.modeling.box_refiner import TILES_PER_MOSAIC, BoxRefiner, Tiles, extract_tiles
from semidet.modeling.coco_proposer import CocoProposer
from semidet.modeling.crop_encoder import CROP_SIZE, CropEncoder, extract_crops
from semidet.modeling.pixel_descriptors import compute_pixel_descriptors
from semidet.teachers.offline.output_cache import OutputCache
from semidet.utils.box_ops import clip_boxes

# A crop takes 115 kB, and a batch of crowded images has thousands.
CROPS_PER_CHUNK = 256
NO_CROPS = torch.zeros(0, 3, CROP_SIZE, CROP_SIZE)


class CachedCropEncoder:
    """The features of crops for `CropClassifier`: DINOv2's, and the pixel descriptors."""

    def __init__(self, encoder: CropEncoder) -> None:
        self._encoder = encoder
        self._cache = OutputCache(encoder)

    def encode_crops(self, crops: Tensor) -> list[Tensor]:
        """Return one (N, D) tensor for each feature type."""
        return [*self.load_network_features(crops), *compute_pixel_descriptors(crops)]

    def load_network_features(self, crops: Tensor) -> Sequence[Tensor]:
        """Return DINOv2's (N, D) spatial and semantic features, rounded to the cache's float16."""

        def encode(indices: list[int]) -> Tensor:
            return torch.cat(self._encoder(crops[indices]), 1).half()

        rows = self._cache.load_or_compute([[crop] for crop in crops], encode)
        features = torch.stack(rows).float() if rows else torch.zeros(0, sum(self._feature_sizes))
        return features.split(self._feature_sizes, 1)

    def encode_uncached(self, crops: Tensor) -> list[Tensor]:
        """Return the features of `crops` that will not recur."""
        return [*self._encoder(crops), *compute_pixel_descriptors(crops)]

    def encode_boxes(self, images: Sequence[Tensor], boxes: Sequence[Tensor]) -> list[Tensor]:
        """Return the features of each image's (N, 4) `boxes`, concatenated over the images."""
        crops = chain.from_iterable(map(extract_crops, images, boxes, strict=True))
        chunks = [
            self.encode_crops(torch.stack(chunk)) for chunk in batched(crops, CROPS_PER_CHUNK, strict=False)
        ]
        return list(map(torch.cat, zip(*chunks, strict=True))) or self.encode_crops(NO_CROPS)

    @cached_property
    def _feature_sizes(self) -> list[int]:
        crop = extract_crops(torch.zeros(3, 1, 1), torch.tensor([[0.0, 0, 1, 1]]))
        return [features.shape[1] for features in self._encoder(crop)]


class CachedCocoProposer:
    """DETR's proposals."""

    def __init__(self, proposer: CocoProposer) -> None:
        self._proposer = proposer
        self._cache = OutputCache(proposer)

    def propose_boxes(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return (Q, 5) xyxy boxes and objectness for each (3, H, W) uint8 image."""
        return self._cache.load_or_compute(
            [[image] for image in images],
            lambda indices: (self._proposer(images[index]) for index in indices),
        )


class CachedBoxRefiner:
    """SAM's boxes."""

    def __init__(self, refiner: BoxRefiner) -> None:
        self._refiner = refiner
        self._cache = OutputCache(refiner)

    def refine_boxes(self, images: Sequence[Tensor], boxes: Sequence[Tensor]) -> list[Tensor]:
        """Return the refinement of each image's (N, 4) `boxes`. Crops of different images share a mosaic."""
        per_image = [extract_tiles(*pair) for pair in zip(images, boxes, strict=True) if len(pair[1])]
        if not per_image:
            return list(boxes)
        tiles = Tiles(*map(torch.cat, zip(*per_image, strict=True)))
        mosaics = list(
            zip(tiles.crops.split(TILES_PER_MOSAIC), tiles.prompts.split(TILES_PER_MOSAIC), strict=True)
        )
        outputs = self._cache.load_or_compute(
            mosaics, lambda indices: (self._refiner(*mosaics[index]) for index in indices)
        )
        refined = tiles.to_image_boxes(torch.cat(outputs)).split([len(rows) for rows in boxes])
        return [
            clip_boxes(rows, torch.tensor(image.shape[:0:-1]))
            for image, rows in zip(images, refined, strict=True)
        ]


@dataclass(frozen=True)
class FoundationModels:
    """The models that the labeler may select from. One whose weights are unavailable is None."""

    crop_encoder: CachedCropEncoder | None
    coco_proposer: CachedCocoProposer | None
    box_refiner: CachedBoxRefiner | None

    @property
    def available_names(self) -> list[str]:
        """The names of the fields that are not None."""
        return [name for name, model in vars(self).items() if model]

    def select(self, names: Collection[str]) -> FoundationModels:
        """Return a copy in which the fields outside `names` are None."""
        return FoundationModels(*(model if name in names else None for name, model in vars(self).items()))
