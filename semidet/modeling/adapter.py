"""The interface through which semidet runs a detector, and the code that all architectures share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from semidet.ops.allocator import disable_malloc_trim
from semidet.ops.conv_bn_fusion import fuse_conv_bn
from semidet.ops.dispatch import inherits_method
from semidet.ops.feature_pyramid import FeaturePyramid
from semidet.ops.image_batch import ImageBatch
from semidet.structures.targets import Candidates, Targets
from semidet.utils.tensors import pad_rows

TensorDict = dict[str, Tensor]
# For a field of `DetectorSpec`, the dict in which torchvision keeps its value, and the key in that dict.
SettingLocations = dict[str, tuple[dict[str, Any], str]]


class DetectorAdapter(ABC):
    """Runs a torchvision detector without owning it. Only `set_settings` modifies it.

    Images are (C, H, W), uint8 or float in 0..1. Input and output boxes are xyxy in their pixels.
    """

    torchvision_class: ClassVar[type]
    has_background_logit: ClassVar[bool] = True  # whether output 0 of the class layers is background
    # Whether localization degrades when the detector regresses to its own pseudo-boxes.
    has_regression_drift: ClassVar[bool] = False

    @classmethod
    def accepts(cls, detector: nn.Module) -> bool:
        return isinstance(detector, cls.torchvision_class)

    def __init__(self, detector: Any) -> None:
        self.detector = detector
        weight: Tensor = next(detector.parameters())
        self.device = weight.device
        self._dtype = weight.dtype
        if self.device.type == "cpu":
            disable_malloc_trim()

    @property
    def compatibility_warnings(self) -> list[str]:
        """Warnings about custom code in the detector that semidet bypasses or cannot pass weights to."""
        warnings = [
            f"detector.{name} is customized, so it runs unchanged on unweighted targets: "
            "it will learn ignore regions as background."
            for name in self.custom_stages
        ]
        if self.has_custom_forward:
            warnings.append("The detector's own forward() is not called: semidet calls its submodules.")
        return warnings

    @property
    def has_custom_forward(self) -> bool:
        return not inherits_method(self.detector, self.torchvision_class, "forward")

    @property
    def image_size(self) -> tuple[int, int]:
        """The transform's `min_size` and `max_size`."""
        return self.detector.transform.min_size[-1], self.detector.transform.max_size

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The (width, height) that every image is resized to instead, as in SSD, or None."""
        return getattr(self.detector.transform, "fixed_size", None)

    def get_settings(self) -> dict[str, Any]:
        """Return the detector's thresholds and limits as fields of `DetectorSpec`."""
        locations = self._locate_settings().items()
        return {name: values[key] for name, (values, key) in locations if key in values}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        """Set the thresholds and limits in `settings` that the detector has, and ignore the others."""
        for name, (values, key) in self._locate_settings().items():
            if name in settings and key in values:
                values[key] = settings[name]

    def compute_losses(
        self, images: Sequence[Tensor], targets: Targets, split_sizes: Sequence[int]
    ) -> list[TensorDict]:
        """Run one forward pass over all images, and compute the losses of consecutive sub-batches.

        Args:
            targets: Padded (B, M, ...) boxes with classification and regression weights.
            split_sizes: The image count of each sub-batch, such as the labeled and the unlabeled one.

        Returns:
            For each sub-batch, scalar losses under torchvision's names.
        """
        batch = ImageBatch(self.detector.transform, images, self.device, targets.boxes)
        image_slices = [slice(*bounds) for bounds in pairwise(accumulate(split_sizes, initial=0))]
        return self._compute_losses(
            batch, self._extract_features(batch), replace(targets, boxes=batch.boxes), image_slices
        )

    @torch.no_grad()
    def predict_candidates(self, images: Sequence[Tensor], score_threshold: float) -> Candidates:
        """Predict padded (B, N, ...) boxes before the final NMS, so several per object, for box voting.

        Args:
            score_threshold: Replaces the detector's objectness threshold, if it is lower.
        """
        batch = ImageBatch(self.detector.transform, images, self.device)
        candidates = self._predict_candidates(batch, self._extract_features(batch), score_threshold)
        return replace(candidates, boxes=batch.restore_boxes(candidates.boxes))

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor]) -> list[TensorDict]:
        """Return the detector's eval-mode output.

        Args:
            images: (C, H, W) tensors, as uint8 or as floats in 0..1. Their sizes may differ.

        Returns:
            Each image's (N, 4) xyxy `boxes` in its own pixels, (N,) `labels` and (N,) `scores`.
        """
        batch = ImageBatch(self.detector.transform, images, self.device)
        detections = self._detect(batch, self._extract_features(batch))
        restored_boxes = batch.restore_boxes(pad_rows([result["boxes"] for result in detections]))
        return [
            result | {"boxes": boxes[: len(result["boxes"])]}
            for result, boxes in zip(detections, restored_boxes, strict=True)
        ]

    def _extract_features(self, batch: ImageBatch) -> FeaturePyramid:
        maps = fuse_conv_bn(self.detector.backbone)(batch.tensors.to(self._dtype))
        return FeaturePyramid({"0": maps} if isinstance(maps, Tensor) else maps)

    # Each architecture implements the rest, with all boxes in the resized images' pixels.

    @property
    @abstractmethod
    def num_classes(self) -> int | None:
        """The number of foreground classes, or None if a custom head does not expose it."""

    @property
    @abstractmethod
    def class_layers(self) -> dict[nn.Module, int]:
        """The layers with (anchors, classes, n) outputs, each with its n: 1 for logits, 4 for deltas."""

    @property
    @abstractmethod
    def custom_stages(self) -> list[str]:
        """The names of the submodules or methods whose losses differ from torchvision's."""

    @abstractmethod
    def _locate_settings(self) -> SettingLocations: ...

    @abstractmethod
    def _compute_losses(
        self, batch: ImageBatch, pyramid: FeaturePyramid, targets: Targets, image_slices: list[slice]
    ) -> list[TensorDict]: ...

    @abstractmethod
    def _predict_candidates(
        self, batch: ImageBatch, pyramid: FeaturePyramid, score_threshold: float
    ) -> Candidates: ...

    @abstractmethod
    def _detect(self, batch: ImageBatch, pyramid: FeaturePyramid) -> list[TensorDict]: ...
