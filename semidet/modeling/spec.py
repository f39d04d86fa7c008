"""`DetectorSpec`: the architecture and preprocessing of a detector, which its state dict does not hold."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from semidet.structures.tiling import Tiling
from semidet.utils.resize import compute_resized_size
from semidet.utils.rgb import DEFAULT_INTENSITY, IntensityMapping

# Built from torchvision's own layers. Any other name is timm's.
BUILTIN_BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101", "tiny")


class DetectorSpec(BaseModel):
    """The defaults describe `fasterrcnn_resnet50_fpn`. Each architecture ignores the fields it lacks.

    Model files store these field names.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    num_classes: int  # without background
    family: str = "faster_rcnn"  # a key of `families.FAMILIES`
    stock: str | None = None  # a torchvision builder, which then determines the layers and anchors
    backbone: str = Field(default="resnet50", pattern=r"^[\w.-]+$")  # timm would download a name with ":"
    has_torchvision_backbone: bool = False  # `backbone` is torchvision's ResNet even if it is not built in
    has_full_tail: bool = (
        False  # of SSDlite's MobileNet, which torchvision halves except for ImageNet weights
    )
    norm: Literal["frozen", "live"] = "frozen"
    norm_eps: float = 1e-5
    stages: tuple[int, ...] = (1, 2, 3, 4)  # the backbone stages under the FPN; stage n has stride 2^(n+1)
    fpn_channels: int = 256
    pooled_level_count: int | None = None  # the finest FPN levels that RoIAlign reads; None for all `stages`
    head_width: int = 1024  # of a box head
    head_depth: int = 4  # convolutions in a one-stage head
    # One entry per pyramid level. The last level is the previous one, subsampled.
    anchor_sizes: tuple[tuple[int | float, ...], ...] = ((32,), (64,), (128,), (256,), (512,))
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    min_size: int = 800
    max_size: int = 1333
    fixed_size: tuple[int, int] | None = None  # the (width, height) to which SSD resizes every image
    tiling: Tiling | None = None  # if set, the sizes above apply to each tile
    training_image_size: tuple[int, int] | None = None  # of the largest labeled original, if it is known
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    intensity: IntensityMapping = DEFAULT_INTENSITY  # applied to high-bit-depth images when they are read
    rois: int = 512  # sampled from each training image
    train_proposals: int = 2000  # per image, after NMS (rpn_post_nms_top_n_train)
    train_candidates: int = 2000  # per level, before NMS (rpn_pre_nms_top_n_train)
    test_proposals: int = 1000
    test_candidates: int = 1000  # per level, or per class in SSD
    score_floor: float = 0.05  # torchvision's score_thresh
    max_detections: int = 100
    # None leaves each of these at the default of torchvision's class or builder.
    nms_iou: float | None = None
    rpn_nms_iou: float | None = None
    rpn_score_floor: float | None = None

    @property
    def uses_timm(self) -> bool:
        return not (self.stock or self.has_torchvision_backbone or self.backbone in BUILTIN_BACKBONES)

    def get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the resized (width, height), which the detector's transform leaves unchanged."""
        return self.fixed_size or compute_resized_size(width, height, self.min_size, self.max_size)

    def with_max_detections(self, max_detections: int) -> DetectorSpec:
        """Return a spec whose limits allow at least `max_detections` per image."""
        if max_detections <= self.max_detections:
            return self
        limits = {
            key: max(2 * max_detections, getattr(self, key)) for key in ("test_proposals", "test_candidates")
        }
        return self.model_copy(update=limits | {"max_detections": max_detections})
