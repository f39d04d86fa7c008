"""The settings that map the classes, and select and split the images."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from semidet.structures.records import ClassMapping
from semidet.utils.text import quote_text

ClassName = Annotated[str, Field(coerce_numbers_to_str=True)]


class ClassSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    class_map: dict[ClassName, ClassName] = Field(
        default_factory=dict,
        description="New names for classes, as in `{van: car, truck: car}`; classes with one name are "
        "merged. By default that of `start_from`.",
    )
    ignore_classes: tuple[ClassName, ...] = Field(
        default=(),
        description="The classes whose boxes are ignore regions in training and evaluation. By default those "
        "of `start_from`.",
    )

    @property
    def class_mapping(self) -> ClassMapping:
        return ClassMapping(self.class_map, self.ignore_classes)

    def inherit_class_mapping(self, mapping: ClassMapping) -> Self:
        """Return these settings with the values of `mapping` for the keys that the user has not set."""
        # A class that the user names in one setting must not be inherited in the other.
        inherited = {
            "class_map": {
                old: new for old, new in mapping.class_map.items() if old not in self.ignore_classes
            },
            "ignore_classes": tuple(name for name in mapping.ignore_classes if name not in self.class_map),
        }
        return self.model_copy(
            update={
                key: value for key, value in inherited.items() if value and key not in self.model_fields_set
            }
        )

    @field_validator("class_map", mode="before")
    @classmethod
    def _validate_class_map_syntax(cls, value: Any) -> Any:
        if isinstance(value, str) or (
            isinstance(value, dict) and not all(map(str.strip, map(str, value.values())))
        ):
            raise ValueError('Write class_map="{van: car, truck: car}", with a space after each colon')
        return value

    @field_validator("ignore_classes", mode="before")
    @classmethod
    def _wrap_single_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_class_mapping(self) -> Self:
        for name, new_name in self.class_map.items():
            if name in self.ignore_classes:
                raise ValueError(f"{quote_text(name)} is in both class_map and ignore_classes. Keep one")
            # Labels that a model wrote have the new names already, so mapping again must not change them.
            if (final_name := self.class_map.get(new_name, new_name)) != new_name:
                raise ValueError(
                    f"class_map maps {quote_text(name)} to {quote_text(new_name)}, and that to "
                    f"{quote_text(final_name)}. Map each class to a name that is not mapped again"
                )
        return self


class DataSettings(ClassSettings):
    # An image without boxes may be empty or unannotated. As a negative, the latter trains objects as
    # background.
    empty_images: Literal["unlabeled", "negative"] = Field(
        default="unlabeled",
        description="Whether a training image without boxes is used as an unlabeled image or as background.",
    )
    holdout: float = Field(
        default=0.2,
        ge=0,
        le=0.5,
        description="The fraction of labeled images held out if there is no validation set; 0 disables it.",
    )
    ordered: bool = Field(
        default=True, description="Whether a directory's images, sorted by name, may be consecutive frames."
    )
    video_fps: float = Field(
        default=2.0, gt=0, allow_inf_nan=False, description="The frames sampled per second of video."
    )
    video_cache_gb: float = Field(
        default=20.0, gt=0, allow_inf_nan=False, description="The maximum disk space for decoded videos."
    )
    leaks: Literal["drop", "keep"] = Field(
        default="drop",
        description="Whether labeled and unlabeled images that duplicate a validation image are dropped, or "
        "trained on with a warning.",
    )
    leak_seconds: float = Field(
        default=1.0,
        ge=0,
        allow_inf_nan=False,
        description="Video frames within this many seconds of a validation image are leaks too.",
    )
