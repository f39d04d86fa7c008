"""A frozen ImageNet ResNet-18 that embeds the patches of whole images, before any detector exists."""

from pathlib import Path

from torch import Tensor, channels_last, nn
from torchvision.models import resnet18

from semidet.errors import UserError
from semidet.modeling import weights
from semidet.modeling.frozen import FrozenModel

MODEL_NAME = "resnet18.tv_in1k"  # the default backbone, so `train` reuses the download
INPUT_SIZE = 224
GRID_SIZE = 14


class PatchEncoder(FrozenModel):
    """ResNet-18 without its last stage, whose stride is too coarse for small objects.

    Raises:
        UserError: If `state_dict` is not a ResNet-18's.
    """

    def __init__(self, state_dict: dict[str, Tensor]) -> None:
        network = resnet18()
        try:
            network.load_state_dict(state_dict)
        except RuntimeError as error:
            raise UserError(f"`weights` holds no ResNet-18. Pass the file of timm's {MODEL_NAME}.") from error
        super().__init__(nn.Sequential(*list(network.children())[:-3]))
        self.to(memory_format=channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, 3, INPUT_SIZE, INPUT_SIZE) uint8 images to (N, GRID_SIZE ** 2, D) float32 on the CPU."""
        return self.network(self.normalize(images)).flatten(2).mT.float().cpu()


def load_patch_encoder(path: Path | None = None) -> PatchEncoder:
    """Load the encoder from the state dict at `path`, or else from the hub.

    Raises:
        UserError: If the file is unusable, or the download fails.
    """
    return PatchEncoder(
        weights.read_state_dict(path, "`weights`")
        if path
        else weights.download_weights(MODEL_NAME, "`weights`")
    )
