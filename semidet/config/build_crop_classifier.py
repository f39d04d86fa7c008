"""Build the crop classifier (the `second_opinion` setting), fitted to a sample of the labeled boxes."""

import logging
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from semidet.augment import Views
from semidet.data import Records
from semidet.data.cache import get_file_signature
from semidet.errors import UserError
from semidet.modeling import crop_encoder, weights
from semidet.semisup.crop_classifier import CropClassifier
from semidet.semisup.labeled_crops import sample_labeled_crops
from semidet.semisup.online_crop_classifier import OnlineCropClassifier
from semidet.teachers.offline.foundation_models import CachedCropEncoder
from semidet.utils.device import DeviceConfig
from semidet.utils.events import log_event

if TYPE_CHECKING:
    from semidet.config.resolve import ResolvedConfig

log = logging.getLogger("semidet")

MAX_SAMPLED_BOXES = 600
MIN_SKILL = 0.1
DISABLED_MESSAGE = "Training runs without a crop classifier for the pseudo-labels."

ClassifierStatus = Literal["used", "disabled", "unavailable", "inaccurate"]


class DownloadError(UserError):
    """The crop encoder's weights cannot be downloaded. A new run continues without them."""


def build_crop_classifier(
    config: ResolvedConfig,
    labeled: Records,
    views: Views,
    device_config: DeviceConfig,
    saved_status: ClassifierStatus | None,
) -> tuple[OnlineCropClassifier | None, ClassifierStatus]:
    """Return the run's crop classifier, or None, and the reason.

    Args:
        saved_status: The status that a resumed run began with. It overrides the outcome of the download
            and of the accuracy check.

    Raises:
        DownloadError: If `saved_status` is "used" and the encoder's weights cannot be downloaded.
    """
    if saved_status not in (None, "used"):
        log_event(DISABLED_MESSAGE)
        return None, saved_status
    if config.second_opinion == "none" or len(labeled.classes) == 1:
        log_event(DISABLED_MESSAGE)
        return None, "disabled"
    try:
        encoder = load_crop_encoder(config.second_opinion, device_config)
    except DownloadError as error:
        if saved_status:
            raise DownloadError(
                f"The run began with a crop classifier, but {crop_encoder.MODEL_NAME!r} cannot be "
                "downloaded now. Restore the network or the Hugging Face cache, then run again with "
                "`resume=True`."
            ) from error
        log.warning(
            "The crop classifier is unavailable, so training continues without a second opinion. %s", error
        )
        return None, "unavailable"
    crops, labels, image_indices = sample_labeled_crops(labeled, MAX_SAMPLED_BOXES, views.get_resized_size)
    classifier = CropClassifier(encoder.encode_crops(crops), labels, image_indices, len(labeled.classes))
    message = f"The crop classifier's accuracy on held-out labeled boxes is {classifier.accuracy:.0%}"
    if saved_status or classifier.skill >= MIN_SKILL:
        log_event(f"{message}.")
        return OnlineCropClassifier(encoder.encode_uncached, classifier), "used"
    log_event(f"{message}, so training runs without it.")
    return None, "inaccurate"


def load_crop_encoder(source: str, device_config: DeviceConfig) -> CachedCropEncoder:
    """Return the encoder in `source`, which is "pretrained" or the path of a state dict.

    Consecutive calls for the same weights and `device_config` return one instance.

    Raises:
        DownloadError: If `source` is "pretrained" and the download fails.
        UserError: If the file is unreadable or holds another architecture.
    """
    file_signature = get_file_signature(source) if Path(source).is_file() else None
    return _build_crop_encoder(source, file_signature, device_config)


@lru_cache(maxsize=1)
def _build_crop_encoder(
    source: str, file_signature: str | None, device_config: DeviceConfig
) -> CachedCropEncoder:
    """Load the weights. `file_signature` only invalidates the cached instance when the file changes."""
    if source == "pretrained":
        try:
            state_dict = weights.download_weights(crop_encoder.MODEL_NAME, "second_opinion")
        except UserError as error:
            raise DownloadError(str(error)) from error
    else:
        state_dict = weights.read_state_dict(Path(source), "second_opinion")
    try:
        encoder = crop_encoder.CropEncoder(state_dict).to(device_config.device)
    except RuntimeError as error:
        raise UserError(
            f"second_opinion={source} does not hold timm's {crop_encoder.MODEL_NAME}. "
            "Pass that model's file, or set second_opinion=none."
        ) from error
    encoder.network.to(torch.bfloat16 if device_config.precision == "bf16" else torch.float32)
    return CachedCropEncoder(encoder)
