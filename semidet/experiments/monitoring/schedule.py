"""When a run is evaluated, and on how many images. The cost depends on the run's steps, never on a clock."""

import numpy as np
from pydantic import BaseModel

from semidet.config.train_config import TrainConfig

# Both are fractions of the run.
FIRST_EVALUATION_DELAY = 0.02  # after burn-in, so that the adaptive thresholds have seen some images
LAST_EVALUATION_PROGRESS = 0.97  # so that the last evaluation fits in the time budget
# The budget: forward passes on an evaluation image, per labeled image that is trained on.
FORWARDS_PER_TRAINING_IMAGE = 0.08
# One each for the teacher, the student and the pseudo-labels, and once per run an unlabeled image.
FORWARDS_PER_EVALUATION_IMAGE = 3.3
EVALUATION_COUNT_RANGE = (3, 20)
CALIBRATION_COUNT_RANGE = (3, 10)
TARGET_IMAGES_PER_EVALUATION = 128
MAX_IMAGES_PER_EVALUATION = 256
# Even the shortest run evaluates this many images, unless they exceed this many pixels in total.
MIN_IMAGES_PER_EVALUATION = 24
MIN_PIXELS_PER_EVALUATION = 2**20


class EvaluationSchedule(BaseModel):
    """The remaining events of a run. Checkpoints store these field names."""

    images: int  # per evaluation
    looks: list[float]  # the progress at which each evaluation is due
    calibrations: list[float]  # the progress at which each threshold calibration is due

    def is_due(self, progress: float) -> bool:
        return any(_count_due_events(events, progress) for events in (self.looks, self.calibrations))


def build_evaluation_schedule(
    config: TrainConfig, step: int, progress: float, pixels_per_image: int, calibration_image_count: int
) -> EvaluationSchedule:
    """Build the schedule at the end of burn-in.

    Args:
        config: Its `looks` and `look_images` override the evaluation and image counts.
        step: The current step.
        progress: The completed fraction of the run.
        pixels_per_image: The area of the detector's input.
        calibration_image_count: The images that are reserved for `target_precision`, or 0.
    """
    forward_budget = FORWARDS_PER_TRAINING_IMAGE * step / max(progress, 1e-4) * (config.batch_size or 1)
    evaluation_count = config.looks
    if evaluation_count is None:
        affordable_count = forward_budget / (FORWARDS_PER_EVALUATION_IMAGE * TARGET_IMAGES_PER_EVALUATION)
        evaluation_count = int(np.clip(affordable_count, *EVALUATION_COUNT_RANGE))
    min_images = np.clip(MIN_PIXELS_PER_EVALUATION // pixels_per_image, 2, MIN_IMAGES_PER_EVALUATION)
    affordable_images = forward_budget / (FORWARDS_PER_EVALUATION_IMAGE * max(1, evaluation_count))
    calibration_count = 0
    if calibration_image_count:
        calibration_count = int(np.clip(forward_budget / calibration_image_count, *CALIBRATION_COUNT_RANGE))
    first_progress = min(1, progress + FIRST_EVALUATION_DELAY)
    last_progress = max(first_progress, LAST_EVALUATION_PROGRESS)
    return EvaluationSchedule(
        images=config.look_images or int(np.clip(affordable_images, min_images, MAX_IMAGES_PER_EVALUATION)),
        looks=np.linspace(first_progress, last_progress, evaluation_count).tolist(),
        calibrations=np.linspace(progress, 1, calibration_count, endpoint=False).tolist(),
    )


def pop_due_events(events: list[float], progress: float) -> bool:
    """Remove the entries of the sorted `events` that `progress` has reached. Return whether there was one."""
    due_count = _count_due_events(events, progress)
    del events[:due_count]
    return due_count > 0


def _count_due_events(events: list[float], progress: float) -> int:
    # Metrics records round the progress to four decimals.
    return sum(round(progress, 4) >= due_progress for due_progress in events)
