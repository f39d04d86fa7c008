"""Data augmentation: invertible geometric transforms, photometric transforms and copy-paste."""

from semidet.augment.classification import strong_augment, weak_augment
from semidet.augment.copy_paste import Paster
from semidet.augment.copy_paste import estimate_paste_count as estimate_paste_count
from semidet.augment.geometric import transform_boxes, transform_points
from semidet.augment.object_bank import ObjectBank as ObjectBank
from semidet.augment.patches import Patch as Patch
from semidet.augment.settings import AugmentSettings
from semidet.augment.views import View, ViewPair, Views

__all__ = [
    "AugmentSettings",
    "Paster",
    "View",
    "ViewPair",
    "Views",
    "strong_augment",
    "transform_boxes",
    "transform_points",
    "weak_augment",
]
