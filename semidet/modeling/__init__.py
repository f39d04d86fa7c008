"""Detector builders, pretrained weights and one adapter for each architecture."""

from semidet.modeling.adapter import DetectorAdapter
from semidet.modeling.build import build_detector
from semidet.modeling.families import build_adapter
from semidet.modeling.noise import add_model_noise
from semidet.modeling.spec import DetectorSpec

__all__ = [
    "DetectorAdapter",
    "DetectorSpec",
    "add_model_noise",
    "build_adapter",
    "build_detector",
]
