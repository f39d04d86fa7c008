"""`semidet.attach_pseudo_labels`: feed the offline labeler's output to a `TeacherStudent` in any loop."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import Dataset

from semidet.augment import Paster, ViewPair, Views
from semidet.augment.views import ImageInput, create_rng
from semidet.config.parsing import validate_settings
from semidet.data import DataSettings, Records
from semidet.data.io.files import PathLike
from semidet.data.io.image_stream import log_skipped_files
from semidet.data.io.sources import find_sources
from semidet.data.sampler import SampleKey
from semidet.data.train_dataset import ImageCache, UnlabeledDataset
from semidet.data.unlabeled import load_unlabeled_images
from semidet.errors import UserError
from semidet.inference.detector_model import parse_class_names
from semidet.modeling import build_adapter
from semidet.semisup import TeacherStudent
from semidet.structures.records import Classes
from semidet.teachers.store_attachment import attach_store
from semidet.teachers.store_index import open_indexed_store, read_store_index
from semidet.utils.file_io import expand_user_path
from semidet.utils.logger import setup_logging
from semidet.utils.text import format_count, format_names, format_value

logger = logging.getLogger("semidet")

LabeledView = tuple[Tensor, dict[str, Tensor]]


class PseudoLabeledData(NamedTuple):
    """What a training loop needs besides the model."""

    unlabeled: Dataset[ViewPair]  # the stored images, as the view pairs to pass as `unlabeled`
    # `train`'s augmentation of a labeled image and its target, which pastes the labeler's objects too.
    augment: Callable[[ImageInput, dict[str, Any]], LabeledView]


def attach_pseudo_labels(
    model: TeacherStudent,
    store: PathLike,
    source: Any,
    class_names: Sequence[str],
    *,
    video_fps: float | None = None,
) -> PseudoLabeledData:
    """Make `model` fuse the offline labeler's boxes with its teacher's, as `train` does.

    Args:
        model: It also gets `train`'s thresholds for stored labels, and soft targets by default.
        store: The directory that `autolabel` wrote as `store`.
        source: The images and videos that it labeled. They are matched by content, so they may have moved.
        class_names: The names of the detector's labels 1..K, which are matched to the labeler's by name.
        video_fps: The value that `autolabel` got.

    Returns:
        The Dataset of the stored images of `source`, and the augmentation for labeled images.

    Raises:
        UserError: If `store` is unreadable, lacks one of the classes, or has no image of `source`.
    """
    setup_logging()
    if not isinstance(model, TeacherStudent):
        raise UserError(f"`model` is {format_value(model)}. Pass the TeacherStudent, outside any wrapper.")
    directory = expand_user_path(store)
    names = parse_class_names(class_names, build_adapter(model.student).num_classes)
    if not (index := read_store_index(directory)):
        raise UserError(f"`store` {directory} holds no labels. Pass the `store` of `semidet.autolabel`.")
    if missing_names := [name for name in names if name not in index.class_names]:
        raise UserError(
            f"The labeler of {directory} has the classes {format_names(index.class_names)}, and not "
            f"{format_names(missing_names)}. Spell `class_names` as its labels do."
        )
    settings = validate_settings(DataSettings, {} if video_fps is None else {"video_fps": video_fps})
    unlabeled = load_unlabeled_images(find_sources(source, "The source"), Records.from_paths([]), settings)
    log_skipped_files(unlabeled.skipped)
    records = unlabeled.images.records
    label_store = open_indexed_store(directory, records, Classes(names, ids=names))
    if not label_store or not (stored := records.select([path in label_store for path in records.paths])):
        raise UserError(
            f"{directory} has no usable labels for the images of `source`. Run `semidet.autolabel` on them, "
            "with the same `video_fps`."
        )
    logger.info("The offline labeler selected %s of %s.", len(stored), format_count(len(records), "image"))

    copy_paste = Paster.from_settings(model.views.settings)
    copy_paste.object_bank = attach_store(model, label_store, stored, sampled=stored)
    return PseudoLabeledData(
        _ViewPairDataset(stored, model.views), partial(_augment, model.views, copy_paste)
    )


def _augment(views: Views, copy_paste: Paster, image: ImageInput, target: dict[str, Any]) -> LabeledView:
    return copy_paste.into_view(*views.labeled(image, target))


class _ViewPairDataset(Dataset[ViewPair]):
    """`UnlabeledDataset` for any sampler: each access draws new views from torch's random generator."""

    def __init__(self, records: Records, views: Views) -> None:
        self._dataset = UnlabeledDataset(records, views, seed=0, cache=ImageCache(capacity_bytes=0))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> ViewPair:
        sample = self._dataset[
            SampleKey(image_index=index, draw_index=int(create_rng().integers(2**62)))
        ].sample
        if isinstance(sample, UserError):
            raise sample
        assert isinstance(sample, ViewPair)
        return sample
