"""The groups of settings that `TrainConfig` inherits. docs/settings.md is generated from their fields."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from semidet.data.settings import ClassName
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.semisup.schedule import BURN_IN_FRACTION
from semidet.structures.tiling import DEFAULT_TILE_OVERLAP, MAX_TILE_OVERLAP, MIN_TILE_SIZE
from semidet.utils.device import DeviceName, Precision

BACKBONE_STAGES = (1, 2, 3, 4)

Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
ImageSide = Annotated[int, Field(ge=32, le=8192)]
ModelPath = Annotated[str, Field(min_length=1)]


class InputSettings(BaseModel):
    """Paths, or in Python also torch Datasets. `semidet.data` validates them when it reads them."""

    labeled: Any = Field(
        default=None,
        description="The training annotations: a file or an export directory, or a list of them.",
    )
    unlabeled: list[Any] = Field(
        default_factory=list, description="The unlabeled images: directories, globs, videos or `.txt` lists."
    )
    val: Any = Field(
        default=None,
        description="The validation annotations; by default the export's validation split, or a holdout.",
    )
    images: Any = Field(
        default=None,
        description="The directory that the annotations' file names are relative to, or a list with one for "
        "each source of `labeled`.",
    )


class RunSettings(BaseModel):
    minutes: PositiveFloat | None = Field(
        default=None,
        description="The wall time, with loading, the baseline and evaluation; 10 unless `steps` is set.",
    )
    steps: PositiveInt | None = Field(
        default=None, description="The optimizer steps for each model, in place of `minutes`."
    )
    seed: int = Field(default=0, ge=0, lt=2**63, description="The seed for initialization and sampling.")
    baseline: bool = Field(
        default=True, description="Whether to train a supervised baseline too, and save the better model."
    )
    device: DeviceName = Field(
        default="auto",
        description="The device type; `auto` is `cuda` if it is available, and otherwise `cpu`.",
    )
    devices: PositiveInt | None = Field(
        default=None,
        description="The number of GPUs or CPU processes on this machine; by default 1, or the launcher's.",
    )
    precision: Precision = Field(
        default="auto",
        description="The compute precision; `auto` is `bf16` where the hardware supports it, else `float32`. "
        "`float16` trains with a gradient scaler, for GPUs without bf16 such as the T4.",
    )
    cache_gb: NonNegativeFloat = Field(
        default=2.0, description="The memory for decoded images, which are cached at the model's input size."
    )

    @model_validator(mode="after")
    def _validate_run_length(self) -> Self:
        if self.minutes is not None and self.steps is not None:
            raise ValueError(f"Both minutes={self.minutes:g} and steps={self.steps} are given. Keep one")
        return self


class OptimizerSettings(BaseModel):
    batch_size: PositiveInt | None = Field(
        default=None,
        description="The labeled and unlabeled images in a step of each process; by default 4, or 2 from "
        "0.12 megapixels, and on CUDA as many as fit, up to 16.",
    )
    lr: PositiveFloat | None = Field(
        default=None,
        description="The peak learning rate; by default 1.2e-3 for the compact models (2e-3 from random "
        "weights) and 2e-4 for torchvision's.",
    )
    backbone_lr: NonNegativeFloat | None = Field(
        default=None,
        description="The backbone's peak learning rate; by default `lr` / 4, or `lr` from random weights.",
    )
    weight_decay: NonNegativeFloat = Field(
        default=0.05, description="The weight decay, from which biases and normalization layers are exempt."
    )


class ResolutionSettings(BaseModel):
    """The model settings that determine the scale at which the detector sees objects."""

    model: str | None = Field(
        default=None,
        description="`compact`, `compact_retinanet`, `compact_fcos`, `compact_ssdlite` or the name of a "
        "torchvision detector; by default `compact`, and on CUDA `fasterrcnn_resnet50_fpn`.",
    )
    image_size: tuple[ImageSide, ImageSide] | None = Field(
        default=None,
        description="The input size as `[width, height]` or one number; by default the median aspect ratio, "
        "scaled so that the 10th percentile of object sizes reaches 18 px within 192² to 448² pixels "
        "(for torchvision's models 32 px within 512² to 1024², unless the model has its own size). With "
        "tiles, it is the size to which each tile is resized.",
    )
    tile_size: Literal["auto", "none"] | Annotated[int, Field(ge=MIN_TILE_SIZE)] | None = Field(
        default=None,
        description="The longer side, in original pixels, of the tiles into which images are cut; `auto` by "
        "default, which tiles only if objects would be too small in a whole image, or as `start_from` does.",
    )
    tile_overlap: Annotated[float, Field(ge=0, le=MAX_TILE_OVERLAP)] | None = Field(
        default=None,
        description=f"The minimum fraction of a tile's side that neighboring tiles share; by default "
        f"{DEFAULT_TILE_OVERLAP}, or that of `start_from`.",
    )

    @field_validator("model")
    @classmethod
    def _validate_model_name(cls, name: str | None) -> str | None:
        if name is not None and name not in MODEL_ZOO:
            raise ValueError(f"Choose one of {', '.join(MODEL_ZOO)}")
        return name

    @field_validator("image_size", mode="before")
    @classmethod
    def _expand_square_size(cls, size: Any) -> Any:
        return (size, size) if isinstance(size, int | str) else size

    @field_validator("tile_size", mode="wrap")
    @classmethod
    def _validate_tile_size(cls, size: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(size)
        except ValidationError:  # It has one message for each member of the union.
            raise ValueError(f"Use auto, none, or at least {MIN_TILE_SIZE} whole pixels") from None


class ModelSettings(ResolutionSettings):
    backbone: str | None = Field(
        default=None,
        description="A timm model with its weight tag, or `tiny`; by default `resnet18.tv_in1k` for the "
        "compact models, while torchvision's keep their architecture.",
    )
    weights: str = Field(
        default="pretrained",
        description="`pretrained`, `random`, or a `.safetensors` or `.pth` state dict of a detector or "
        "(except for torchvision's SSDs) of its backbone.",
    )
    stages: tuple[int, ...] | None = Field(
        default=None,
        description="The consecutive backbone stages under the FPN, where stage n has stride 2^(n+1); by "
        "default `[2, 3]`, with stage 1 for objects under 10 px and stage 4 for a median over 200 px, and "
        "all four for `fasterrcnn_resnet50_fpn`.",
    )
    frozen_stages: Annotated[int, Field(ge=0, le=4)] | None = Field(
        default=None,
        description="The stages frozen along with the stem; by default 1, or 0 from random weights.",
    )
    anchor_sizes: tuple[tuple[PositiveInt, ...], ...] | None = Field(
        default=None,
        description="A list of sizes for each of `stages` and one for the level above them; by default from "
        "the labeled boxes, and COCO's for `fasterrcnn_resnet50_fpn`.",
    )
    anchor_ratios: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] | None = Field(
        default=None,
        description="The anchors' heights over their widths; the default is as for `anchor_sizes`.",
    )
    rois: Annotated[int, Field(ge=4)] | None = Field(
        default=None,
        description="The regions that Faster R-CNN's box head samples in an image; by default 8 for each "
        "object in a crowded image, from 48 to 512, and 512 for torchvision's models.",
    )

    @field_validator("stages")
    @classmethod
    def _validate_stages(cls, stages: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if stages is not None and (
            not stages or stages != BACKBONE_STAGES[max(0, stages[0] - 1) : stages[-1]]
        ):
            raise ValueError("Give consecutive stages from 1 to 4, such as [2,3,4]")
        return stages


class SemiSupervisedSettings(BaseModel):
    unflipped: tuple[ClassName, ...] | None = Field(
        default=None,
        description="The classes that are never flipped, because a flip turns them into each other; by "
        "default detected from their names and appearance.",
    )
    offline_labeler: Literal["auto", "none"] | None = Field(
        default=None,
        description="Whether foundation models label the unlabeled images after burn-in; `auto` by default, "
        "and always `none` with a `teacher`, a `target_precision` or no pretrained weights.",
    )
    second_opinion: str | None = Field(
        default=None,
        description="The crop classifier's encoder: `pretrained`, `none` or a file of timm's "
        "`vit_small_patch14_dinov2.lvd142m`; by default `pretrained` if `weights` is, and otherwise `none`.",
    )
    unlabeled_ratio: PositiveFloat = Field(
        default=1.0,
        description="The unlabeled images for each labeled image in a batch, which has at least one of each.",
    )
    views_a_frame: Annotated[int, Field(ge=1, le=5)] = Field(
        default=2, description="The strong views of an unlabeled image that share one pass of the teacher."
    )
    unlabeled_weight: NonNegativeFloat = Field(default=1.0, description="The weight of the unlabeled losses.")
    burn_in_share: FractionBelowOne = Field(
        default=BURN_IN_FRACTION,
        description="The fraction of the run that trains on labeled images only; unless it is given, 0 with "
        "a `start_from` model that knows every class, or with a `teacher` and no `ema_decay`.",
    )
    threshold: Fraction | None = Field(
        default=None, description="A fixed score threshold for pseudo-labels, in place of the adaptive ones."
    )
    min_score: Fraction | None = Field(
        default=None,
        description="The lower bound of the adaptive thresholds; by default 0.2 with the crop classifier, "
        "and 0.5 without it.",
    )
    soft_targets: bool | None = Field(
        default=None,
        description="Whether to train on class probabilities in place of the top class; by default only with "
        "the crop classifier or the offline labeler.",
    )
    ema_decay: FractionBelowOne | None = Field(
        default=None, description="A fixed EMA decay for the teacher, in place of a window of 4% of the run."
    )


class MonitoringSettings(BaseModel):
    target_precision: Annotated[float, Field(gt=0, le=1)] | None = Field(
        default=None,
        description="The pseudo-label precision to calibrate the threshold for, on labeled images that are "
        "withheld from training; it excludes `threshold`.",
    )
    pool_sample: Any = Field(
        default=None,
        description="Annotations for some of the unlabeled images, which then measure pseudo-label precision "
        "and are not trained on.",
    )
    looks: Annotated[int, Field(ge=0, le=100)] | None = Field(
        default=None,
        description="The number of evaluations of the teacher after burn-in; by default 3 to 20, by the "
        "run's length.",
    )
    look_images: PositiveInt | None = Field(
        default=None,
        description="The number of images in each of those evaluations; by default up to 256, by the run's "
        "length.",
    )

    @model_validator(mode="after")
    def _validate_single_threshold(self) -> Self:
        if self.target_precision is not None and (threshold := getattr(self, "threshold", None)) is not None:
            raise ValueError(
                f"Both threshold={threshold:g} and target_precision={self.target_precision:g} are given, and "
                "each sets the pseudo-labels' threshold. Keep one"
            )
        return self


STUDENT_KEYS = (*ModelSettings.model_fields, "batch_size", "lr", "backbone_lr")


class SelfTrainingSettings(BaseModel):
    start_from: ModelPath | None = Field(
        default=None, description="A run, model file or torchvision state dict that initializes the model."
    )
    teacher: list[ModelPath] = Field(
        default_factory=list,
        description="Saved models that pseudo-label the images, in place of the EMA teacher.",
    )
    generations: Annotated[int, Field(ge=1, le=100)] = Field(
        default=1, description="The number of models to train in sequence, each as the teacher of the next."
    )
    student: dict[str, Any] = Field(
        default_factory=dict,
        description="Overrides of the model settings, `batch_size`, `lr` and `backbone_lr` from generation 2 "
        "on; with `model`, `backbone` or `weights` among them, those students ignore `start_from`.",
    )
    refit: bool = Field(
        default=False,
        description="Whether to train a final model on all labels, including the validation set.",
    )
    dropout: FractionBelowOne = Field(
        default=0.1, description="The dropout before the class scores, for the student of a fixed teacher."
    )
    stochastic_depth: FractionBelowOne = Field(
        default=0.1,
        description="The probability of skipping the backbone's last residual block (lower for earlier "
        "blocks), for the student of a fixed teacher.",
    )

    @field_validator("student")
    @classmethod
    def _validate_student_keys(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        if not overrides.keys() <= set(STUDENT_KEYS):
            raise ValueError(f"Give only these keys, each as `key: value`: {', '.join(STUDENT_KEYS)}")
        return overrides
