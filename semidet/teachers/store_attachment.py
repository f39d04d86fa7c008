"""The one way in which a store reaches a student, in `train` and in a user's own loop."""

import numpy as np

from semidet.augment.object_bank import ObjectBank
from semidet.data import Records
from semidet.modeling import build_adapter
from semidet.semisup import TeacherStudent
from semidet.teachers.store import PseudoLabelStore
from semidet.teachers.store_reader import StoreReader
from semidet.teachers.stored_objects import build_object_bank


def attach_store(
    model: TeacherStudent, store: PseudoLabelStore, stored: Records, sampled: Records
) -> ObjectBank | None:
    """Make `model` fuse the boxes of `store` with its teacher's, and paste their objects.

    Args:
        stored: The images in `store` that the model may get.
        sampled: Those of them whose objects are pasted.

    Returns:
        The objects to paste into labeled images, if any.
    """
    original_sizes = np.zeros((store.image_count, 2), np.int64)
    original_sizes[list(map(store.get_index, stored.paths))] = stored.sizes
    reader = StoreReader(store, original_sizes, model.views, build_adapter(model.student).device)
    object_bank = build_object_bank(store, sampled, model.views)
    model.attach_stored_labels(reader, object_bank)
    # The labeled losses have no `unlabeled_weight`, so with 0 they must not see a pseudo-label.
    return object_bank if model.unlabeled_weight else None
