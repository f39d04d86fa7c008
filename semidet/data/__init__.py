"""Dataset loading, splits and the leak audit. Only `loader` imports torch."""

from semidet.data.annotations.loading import load_validation_records
from semidet.data.dedup.fingerprints import FingerprintedImages, compute_fingerprints
from semidet.data.io.images import load_image
from semidet.data.records import Records
from semidet.data.settings import DataSettings
from semidet.data.training_data import TrainingData, prepare_training_data

__all__ = [
    "DataSettings",
    "FingerprintedImages",
    "Records",
    "TrainingData",
    "compute_fingerprints",
    "load_image",
    "load_validation_records",
    "prepare_training_data",
]
