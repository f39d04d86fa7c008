"""The settings of the weak and the strong augmentation."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]
ScaleFactor = Annotated[float, Field(ge=0.05, le=20)]


class AugmentSettings(BaseModel):
    """`train` derives `turn` and `keep_positions` from the labels. Elsewhere, None disables them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    flip: bool = Field(default=True, description="Whether to flip horizontally, in the weak view too.")
    turn: Fraction | None = Field(
        default=None,
        description="The probability of rotating a strong view by a random multiple of 90 degrees; by "
        "default 0.5 if the labeled objects have no canonical orientation, and otherwise 0.",
    )
    scale: tuple[ScaleFactor, ScaleFactor] = Field(
        default=(0.6, 1.5), description="The range of the strong view's scale jitter."
    )
    shift: Fraction = Field(
        default=0.1,
        description="The maximum translation, as a fraction of the input size, beyond the range that keeps "
        "the image in view.",
    )
    rotation: float = Field(
        default=0.0,
        ge=0,
        le=180,
        description="The maximum rotation in degrees, for a quarter of the strong views; it loosens boxes.",
    )
    shear: float = Field(
        default=0.0,
        ge=0,
        le=45,
        description="The maximum shear in degrees, for a quarter of the strong views; it loosens boxes.",
    )
    color: Fraction = Field(
        default=0.9, description="The probability of color jitter, which barely changes the hue."
    )
    blur: Fraction = Field(default=0.3, description="The probability of blur.")
    noise: Fraction = Field(default=0.1, description="The probability of pixel noise.")
    cutout: Fraction = Field(default=0.1, description="The probability of cutout.")
    paste: Fraction = Field(
        default=1.0,
        description="The probability of copy-paste, which fills a view's empty space with objects from "
        "recent views: about six, or up to 24 small ones.",
    )
    keep_positions: bool | None = Field(
        default=None,
        description="Whether to paste objects only at their original position and barely move the image; by "
        "default true if position predicts the class.",
    )
