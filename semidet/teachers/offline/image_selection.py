"""Selection of the unlabeled images that the student trains on, from the offline labeler's output."""

import numpy as np
from numpy.typing import NDArray

from semidet.teachers.offline.unlabeled_pass import LabeledImages

# With at least this fraction of images with objects, the unlabeled images are like the labeled ones.
MIN_HIT_RATE = 0.5
MIN_UNCERTAIN_OBJECTNESS = 0.15


def select_training_images(
    labeled: LabeledImages, order: NDArray[np.int64], draw_count: float
) -> NDArray[np.int64]:
    """Return the ascending indices of the images to sample: at least those with a confident box.

    If most images have one, an uncertain box is more likely a hard example than an unrelated object, so its
    image is included. Images that the labeler did not reach then raise the count to `draw_count`.

    Args:
        order: The indices of all readable images, in the order in which they are labeled.
    """
    with_objects = labeled.get_indices_with_objects()
    if len(with_objects) < MIN_HIT_RATE * len(labeled.record_indices):
        return np.sort(with_objects)
    is_candidate = labeled.boxes.objectness >= MIN_UNCERTAIN_OBJECTNESS
    selected = np.unique(labeled.record_indices[labeled.boxes.image_indices[is_candidate].numpy()])
    unreached = order[~np.isin(order, labeled.record_indices)]
    fill_count = int(np.clip(draw_count - len(selected), 0, len(unreached)))
    return np.union1d(selected, unreached[:fill_count])
