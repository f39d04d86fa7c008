"""The common part of the frozen foundation models, which serve training only."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class FrozenModel(nn.Module):
    """A pretrained `network` in evaluation mode, with ImageNet's input normalization."""

    mean: Tensor
    std: Tensor
    network: Any

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD)[:, None, None])
        self.eval().requires_grad_(False)

    def normalize(self, images: Tensor) -> Tensor:
        """Map (..., 3, H, W) values in 0..255 to the network's input range, device and dtype."""
        return ((images.to(self.mean.device) - self.mean) / self.std).to(next(self.parameters()).dtype)


def load_transformers_model(
    model_class: Any, directory: Path, configure: Callable[[Any], None] = lambda config: None
) -> nn.Module:
    """Load a transformers model from a local `directory`, after `configure` has edited its config."""
    from transformers import logging

    # The checkpoints hold tensors that these classes do not use, which transformers reports at length.
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    tqdm_hook = logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        configure(config := model_class.config_class.from_pretrained(directory))
        return model_class.from_pretrained(directory, config=config)
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(tqdm_hook)
