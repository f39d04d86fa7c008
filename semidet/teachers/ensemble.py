"""An ensemble of saved models pseudo-labels the unlabeled images once, before the student is trained."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save
from torch import Tensor

import semidet
from semidet.augment import ViewPair, Views
from semidet.data import Records
from semidet.deploy import SavedModel
from semidet.errors import UserError
from semidet.inference.predictor import ImageSource, Predictor
from semidet.inference.pseudo_boxes import ImagePseudoBoxes, batch_pseudo_boxes, unbatch_pseudo_boxes
from semidet.semisup.box_voting import MIN_OBJECTNESS, PseudoBoxes, apply_nms_and_box_voting
from semidet.structures.records import Classes
from semidet.teachers.fusion import TeacherPrediction, fuse_predictions, map_to_student_classes
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.store_reader import StoreReader
from semidet.utils.device import DeviceConfig
from semidet.utils.tensors import to_device
from semidet.utils.text import escape_controls, format_list, format_names

logger = logging.getLogger("semidet")

# Part of the store's key. Increment it when the same teachers would produce different boxes.
ENSEMBLE_VERSION = 2
DEFAULT_MIN_OBJECTNESS = 0.2  # no default score threshold is lower


class ImageLabeler(Protocol):
    """Labels the images that are not in a `PseudoLabelStore`, such as the monitor's validation images."""

    device_config: DeviceConfig

    def predict_pseudo_boxes(self, images: Sequence[NDArray[np.uint8]], /) -> Sequence[ImagePseudoBoxes]:
        """Return the boxes of each (H, W, 3) RGB image, on the CPU and in its pixels."""


class TeacherEnsemble:
    """Fuses the predictions of saved models, in the student's classes.

    Args:
        teachers: The models, keyed by the names that error messages use.
        classes: The student's classes. A teacher's classes are matched to them by name.
        device_config: Where the teachers run. Between calls they stay on the CPU.
        min_objectness: Boxes with less objectness are dropped.

    Raises:
        UserError: If a teacher shares no class with `classes`, or has non-finite weights.
    """

    def __init__(
        self,
        teachers: Mapping[str, SavedModel],
        classes: Classes,
        device_config: DeviceConfig,
        min_objectness: float = DEFAULT_MIN_OBJECTNESS,
    ) -> None:
        teachers_by_hash = {
            _hash_model(model): _Teacher(name, model, classes) for name, model in teachers.items()
        }
        # Sorted, so that the result does not depend on the order of `teachers`.
        hashes = sorted(teachers_by_hash)
        self._teachers = [teachers_by_hash[model_hash] for model_hash in hashes]
        key = [ENSEMBLE_VERSION, semidet.__version__, hashes, classes.names, min_objectness]
        self._key = repr(key).encode()
        self._class_masks = torch.stack([teacher.class_mapping >= 0 for teacher in self._teachers])
        self._classes = classes
        self._min_objectness = min_objectness
        self.device_config = device_config
        is_covered = dict(zip(classes.names, self._class_masks.any(0).tolist(), strict=True))
        self._uncovered_classes = tuple(name for name in classes.names if not is_covered[name])
        if self._uncovered_classes:
            names = format_list(list(map(repr, self._uncovered_classes)), 20)
            logger.warning("No teacher knows these classes: %s.", escape_controls(names))

    def label_images(
        self, records: Records, directory: Path, rank: int = 0, world_size: int = 1
    ) -> PseudoLabelStore:
        """Pseudo-label `records` into a store. See `PseudoLabelStore.load_or_compute`."""
        return PseudoLabelStore.load_or_compute(
            directory,
            records,
            self.predict_pseudo_boxes,
            self._key,
            len(self._classes),
            uncovered_classes=self._uncovered_classes,
            rank=rank,
            world_size=world_size,
        )

    def predict_pseudo_boxes(self, sources: Sequence[ImageSource]) -> list[ImagePseudoBoxes]:
        """Return each image's boxes after fusion, NMS and box voting, on the CPU and in original pixels."""
        min_objectness = self._min_objectness
        per_teacher = [
            teacher.predict(sources, self.device_config, min_objectness) for teacher in self._teachers
        ]
        pseudo_boxes = []
        for predictions in zip(*per_teacher, strict=True):
            candidates = fuse_predictions(predictions, self._class_masks, min_objectness).to_candidates()
            voted = apply_nms_and_box_voting(candidates, min_objectness, min_objectness)
            pseudo_boxes += unbatch_pseudo_boxes(voted)
        return pseudo_boxes


class CachedTeacher:
    """An `OfflineTeacher` that reads `store` for views with an id, and calls `labeler` for the others.

    Args:
        labeler: Labels views without an id.
        store: The pseudo-boxes of `records`.
        records: The unlabeled images in the order of `store`, with their original sizes.
        views: The student's views.
    """

    def __init__(
        self, labeler: ImageLabeler, store: PseudoLabelStore, records: Records, views: Views
    ) -> None:
        self._labeler = labeler
        self._reader = StoreReader(store, records.sizes, views, labeler.device_config.device)
        self.covers_all_classes = not store.uncovered_classes

    def predict_pseudo_boxes(self, pairs: Sequence[ViewPair], min_score: float) -> PseudoBoxes:
        """Return the boxes that reach `min_score` or `MIN_OBJECTNESS`, in the weak views' pixels."""
        if pairs[0].id is None:
            images = [pair.weak.image.permute(1, 2, 0).numpy() for pair in pairs]
            per_image = self._labeler.predict_pseudo_boxes(images)
        else:
            per_image = [self._reader.load_in_weak_view(pair) for pair in pairs]
        batch = batch_pseudo_boxes(
            [
                pseudo_boxes.select(
                    (pseudo_boxes.scores >= min_score) | (pseudo_boxes.objectness >= MIN_OBJECTNESS)
                )
                for pseudo_boxes in per_image
            ]
        )
        return PseudoBoxes(*(to_device(values, self._labeler.device_config.device) for values in batch))


class _Teacher:
    """A saved model, with the mapping from the student's classes to its classes."""

    def __init__(self, name: str, model: SavedModel, student_classes: Classes) -> None:
        class_indices = {class_name: index for index, class_name in enumerate(model.classes.names)}
        self.model = model
        self.class_mapping: Tensor = torch.tensor(
            [class_indices.get(class_name, -1) for class_name in student_classes.names]
        )
        if (self.class_mapping < 0).all():
            raise UserError(
                f"`teacher` {name} shares no class with the labels: it has "
                f"{format_names(model.classes.names)}, and they have {format_names(student_classes.names)}. "
                "Classes are matched by name, so rename the labels' classes or use another teacher."
            )
        # Such a detector would silently detect nothing.
        if not all(tensor.isfinite().all() for tensor in model.detector.state_dict().values()):
            raise UserError(f"`teacher` {name} has weights that are not finite. Use another teacher.")

    def predict(
        self, sources: Sequence[ImageSource], device_config: DeviceConfig, min_objectness: float
    ) -> list[TeacherPrediction]:
        """Predict at this teacher's own input size, and then release the device memory for the student."""
        try:
            predictor = Predictor.from_saved_model(self.model, device_config)
            return [
                map_to_student_classes(candidates, self.class_mapping, min_objectness)
                for _, candidates in predictor.predict_candidates(sources, min_objectness)
            ]
        finally:
            self.model.detector.cpu()


def _hash_model(model: SavedModel) -> str:
    state = {name: tensor.cpu().contiguous() for name, tensor in model.detector.state_dict().items()}
    digest = hashlib.sha256(save(state))
    digest.update(repr([model.spec.model_dump(), model.classes.names]).encode())
    return digest.hexdigest()
