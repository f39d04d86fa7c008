"""Present a detector from the user's own training loop as a `SavedModel`."""

import copy
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral

from torch import nn

from semidet.data import Records
from semidet.data.classes import match_classes, merge_classes
from semidet.data.lineage.lineage import Lineage
from semidet.deploy import SavedModel
from semidet.errors import UserError
from semidet.modeling import build_adapter
from semidet.modeling.build import disable_label_zero
from semidet.modeling.introspection import read_inference_spec
from semidet.semisup import TeacherStudent
from semidet.structures.records import Classes, ClassMapping
from semidet.utils.text import format_list, format_names, format_value, quote_text

logger = logging.getLogger("semidet")

UNUSED_LABEL_NAME = "N/A"  # in the `categories` of torchvision's COCO weights
MIN_SIGMOID_SCORE_FLOOR = 1e-3  # above the score of the disabled label 0


def unwrap_detector(module: nn.Module) -> nn.Module:
    """Return the detector inside `torch.compile` and DDP, or the teacher of a `TeacherStudent`."""
    if isinstance(module, TeacherStudent):
        return unwrap_detector(module.teacher)
    children = dict(module.named_children())
    is_wrapper = len(children) == 1 and children.keys() <= {"module", "_orig_mod"}
    return unwrap_detector(*children.values()) if is_wrapper else module


def build_detector_model(module: nn.Module, class_names: Sequence[str] | None) -> SavedModel:
    """Return a model with a float32 copy of the detector. Its spec does not describe the architecture.

    Args:
        module: A supported detector, or a wrapper that `unwrap_detector` accepts.
        class_names: The names of the labels 1..K. None names each label by its number.

    Raises:
        UserError: If the detector is not supported, or `class_names` does not fit its outputs.
    """
    detector = unwrap_detector(module)
    adapter = build_adapter(detector)
    if adapter.has_custom_forward:
        logger.warning("%s.forward() is not called: semidet calls its submodules.", type(detector).__name__)
    names = parse_class_names(class_names, adapter.num_classes)
    detector = copy.deepcopy(detector).float().eval()
    disable_label_zero(detector)
    adapter = build_adapter(detector)
    if not adapter.has_background_logit and adapter.get_settings()["score_floor"] < MIN_SIGMOID_SCORE_FLOOR:
        adapter.set_settings({"score_floor": MIN_SIGMOID_SCORE_FLOOR})
    return SavedModel(
        detector,
        read_inference_spec(adapter, len(names)),
        Classes(names, tuple(range(1, len(names) + 1))),
        Lineage(external_sources=(type(detector).__name__,)),
    )


def adopt_class_names(
    model: SavedModel, records: Records, mapping: ClassMapping
) -> tuple[SavedModel, Records]:
    """Name the labels of a detector by the class ids of `records`, and return both with those classes.

    A label is the class id, as in torchvision's datasets, or the id plus 1 if the ids start at 0, as in YOLO.
    `mapping` is applied to `records` first.

    Raises:
        UserError: If the ids do not determine the labels.
    """
    records = match_classes(records, merge_classes([records.classes], mapping), "`data`", "`data`")
    labels = range(1, len(model.classes) + 1)
    class_ids = dict(zip(records.classes.names, records.classes.ids, strict=True))
    box_counts = records.count_boxes_by_class(exclude_ignored=True)
    used_ids = {class_ids[name] for name, box_count in box_counts.items() if box_count}
    offset = int(set(class_ids.values()) == set(range(len(labels))))
    names_by_label = {
        int(class_id) + offset: name for name, class_id in class_ids.items() if isinstance(class_id, Integral)
    }
    # Without boxes, id 0 may also be a placeholder for the background, as in Roboflow's exports.
    is_ambiguous = offset and 0 not in used_ids
    if is_ambiguous or not used_ids <= {label - offset for label in labels}:
        raise UserError(
            f"The detector has the labels 1 to {len(labels)}, and the annotations have the class ids "
            f"{format_value(records.classes.ids)}. Pass `class_names` in the order of its labels."
        )
    names = tuple(names_by_label.get(label, f"{UNUSED_LABEL_NAME} {label}") for label in labels)
    logger.info(
        "The detector's labels are read as %s. If they differ, pass `class_names`.",
        format_list([f"{label} = {quote_text(name)}" for label, name in enumerate(names, 1)]),
    )
    classes = Classes(names, tuple(label - offset for label in labels))
    return replace(model, classes=classes), match_classes(records, classes, "`data`", "the detector")


def parse_class_names(class_names: Sequence[str] | None, num_classes: int | None) -> tuple[str, ...]:
    """Return the unique names of the labels 1..K. `num_classes` is K, or None for a custom head."""
    if class_names is None:
        if num_classes is None:
            raise UserError("The detector's custom head has an unknown class count. Pass `class_names`.")
        return tuple(map(str, range(1, num_classes + 1)))
    if not isinstance(class_names, list | tuple) or not all(
        isinstance(name, str) and name.strip() for name in class_names
    ):
        raise UserError(f"`class_names` is {format_value(class_names)}. Pass a list of non-empty strings.")
    names = list(class_names)
    if names and "background" in names[0].lower() and len(names) != num_classes:
        del names[0]
    if not names or num_classes not in (None, len(names)):
        raise UserError(
            f"`class_names` has {len(names)} names, but the detector has {num_classes} classes besides label "
            "0, which is background. Name the labels from 1, in order."
        )
    names = [f"{name} {label}" if name == UNUSED_LABEL_NAME else name for label, name in enumerate(names, 1)]
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"`class_names` repeats {format_names(repeated_names)}. Give each label its own name."
        )
    return tuple(names)
