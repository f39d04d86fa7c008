"""The confusion matrix of a detector. It is stored sparsely, since most pairs of classes never occur."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from semidet.evaluation.error_types import ErrorTable, ErrorType


class ConfusionCell(TypedDict):
    label: str | None  # None for a detection that matches no ground-truth box
    predicted: str | None  # None for a ground-truth box that no detection matches
    count: int


class ConfusionMatrix(NamedTuple):
    """A dense matrix with a row for each label and a column for each prediction.

    The indices are those of `names`, then one for all other classes if `has_others`, and last "no match".
    """

    names: list[str]
    has_others: bool
    counts: list[list[int]]


def count_confusions(table: ErrorTable, is_accepted: NDArray[np.bool_]) -> list[ConfusionCell]:
    """Return the nonzero cells by descending count. Each box and accepted detection is counted once.

    The diagonal holds the true positives. A false negative is paired with its best wrong-class detection.
    """
    ground_truth = table.ground_truth
    is_paired = is_accepted & table.is_true_positive
    is_paired[table.select_corrections(table.error_types == ErrorType.CLASS, is_accepted)] = True
    box_labels = ground_truth.labels
    predicted_labels = table.detections.labels
    counts = Counter(zip(box_labels[table.box_indices[is_paired]], predicted_labels[is_paired], strict=True))
    counts.update((label, 0) for label in box_labels[table.find_uncovered_boxes(is_paired)])
    counts.update(
        (0, label) for label in predicted_labels[is_accepted & table.is_false_positive & ~is_paired]
    )
    names = (None, *ground_truth.classes.names)
    return [
        {"label": names[label], "predicted": names[predicted], "count": count}
        for (label, predicted), count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    ]


def build_confusion_matrix(
    cells: Sequence[ConfusionCell], class_names: Collection[str], max_classes: int
) -> ConfusionMatrix:
    """Expand the result of `count_confusions`, in the order of `class_names`.

    Args:
        max_classes: The number of classes to keep apart: first the most confused pairs, then the classes
            with the most other errors.
    """

    def get_priority(cell: ConfusionCell) -> tuple[bool, bool]:
        return cell["label"] == cell["predicted"], None in (cell["label"], cell["predicted"])

    ranked_names = dict.fromkeys(
        name
        for cell in sorted(cells, key=get_priority)
        for name in (cell["label"], cell["predicted"])
        if name is not None
    )
    selected_names = set(list(ranked_names)[:max_classes])
    names = [name for name in class_names if name in selected_names]
    has_others = len(ranked_names) > max_classes
    size = len(names) + has_others + 1
    indices: dict[str | None, int] = {name: index for index, name in enumerate(names)}
    indices[None] = size - 1
    counts = [[0] * size for _ in range(size)]
    for cell in cells:
        row, column = (indices.get(name, len(names)) for name in (cell["label"], cell["predicted"]))
        counts[row][column] += cell["count"]
    return ConfusionMatrix(names, has_others, counts)
