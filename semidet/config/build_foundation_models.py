"""The foundation models that a run's settings allow, downloaded and on the run's device."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError

from semidet.config.build_crop_classifier import DownloadError, load_crop_encoder
from semidet.errors import UserError
from semidet.modeling import box_refiner, coco_proposer
from semidet.modeling.frozen import FrozenModel
from semidet.modeling.weights import download_transformers_model
from semidet.teachers.offline.foundation_models import CachedBoxRefiner, CachedCocoProposer, FoundationModels
from semidet.utils.device import DeviceConfig

logger = logging.getLogger("semidet")


# Building a network draws random numbers, and a resumed run loads the models at another step or never.
@torch.random.fork_rng(devices=[])
def build_foundation_models(
    weights: str, second_opinion: str, device_config: DeviceConfig
) -> FoundationModels:
    """Load each model that is allowed and can be downloaded. A failed download is logged as a warning.

    Args:
        weights: The setting of that name. A run that downloads no backbone downloads neither SAM nor DETR.
        second_opinion: The source of the crop encoder: "pretrained", "none" or a file.
    """
    encoder = None
    if second_opinion != "none":
        try:
            encoder = load_crop_encoder(second_opinion, device_config)
        except DownloadError as error:
            logger.warning("The offline labeler continues without a crop classifier. %s", error)
    proposer = refiner = None
    if weights == "pretrained":
        proposer = _load_hub_model(coco_proposer.MODEL_NAME, coco_proposer.load_coco_proposer, device_config)
        refiner = _load_hub_model(box_refiner.MODEL_NAME, box_refiner.load_box_refiner, device_config)
    return FoundationModels(
        encoder,
        CachedCocoProposer(proposer) if proposer else None,
        CachedBoxRefiner(refiner) if refiner else None,
    )


def _load_hub_model[Model: FrozenModel](
    name: str, load: Callable[[Path], Model], device_config: DeviceConfig
) -> Model | None:
    try:
        directory = download_transformers_model(name)
    except UserError as error:
        logger.warning("The offline labeler continues without %s. %s", name, error)
        return None
    try:
        model = load(directory).to(device_config.device)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The files of {name} in {directory} cannot be read ({type(error).__name__}). Delete that "
            "model from the Hugging Face cache to download it again, or set offline_labeler=none."
        ) from error
    model.network.to(torch.bfloat16 if device_config.precision == "bf16" else torch.float32)
    return model
