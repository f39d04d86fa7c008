"""Build the augmentation views and the `TeacherStudent` model from a run's config."""

import torch
from torch import nn

from semidet.augment import Views
from semidet.config.resolve import ResolvedConfig
from semidet.experiments.run_context import RunContext
from semidet.modeling import DetectorSpec
from semidet.semisup import TeacherStudent
from semidet.semisup.online_crop_classifier import OnlineCropClassifier
from semidet.structures.records import Classes
from semidet.utils.device import DeviceConfig

# With fewer labeled boxes per class, the teacher localizes too poorly to provide regression targets.
MIN_BOXES_PER_CLASS_FOR_REGRESSION = 2.5


def build_views(config: ResolvedConfig, spec: DetectorSpec, classes: Classes) -> Views:
    """Return the weak and strong augmentations for the input size of the detector `spec`."""
    unflipped = [label for label, name in enumerate(classes.names, 1) if name in config.unflipped]
    return Views(
        spec.min_size,
        spec.max_size,
        config,
        config.image_size,
        fixed_size=spec.fixed_size,
        unflipped=unflipped,
    )


def build_teacher_student(
    context: RunContext,
    detector: nn.Module,
    views: Views,
    device_config: DeviceConfig,
    crop_classifier: OnlineCropClassifier | None = None,
) -> TeacherStudent:
    """Wrap `detector` as the student, with an EMA teacher and the pseudo-labeling settings of the run."""
    config = context.config
    model = TeacherStudent(
        detector.to(device_config.device, memory_format=torch.channels_last),  # type: ignore[call-overload]
        config.steps,
        threshold=config.threshold,
        min_score=config.min_score,
        unlabeled_weight=config.unlabeled_weight,
        ema_decay=config.ema_decay,
        soft_targets=config.soft_targets,
        views=views,
        second_opinion=crop_classifier,
    )
    model.schedule.burn_in_fraction = config.burn_in_share
    box_counts = [
        count for count in context.data.labeled.count_boxes_by_class(exclude_ignored=True).values() if count
    ]
    if not config.start_from and sum(box_counts) < MIN_BOXES_PER_CLASS_FOR_REGRESSION * len(box_counts):
        model.use_pseudo_box_regression = False
    model.temporal_smoother.add_labeled_frames(context.sequenced_records.labeled)
    return model
