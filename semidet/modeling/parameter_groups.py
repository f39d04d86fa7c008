"""Selection of parameters for the optimizer's groups."""

from torch import nn

from semidet.modeling.families.faster_rcnn import ROI_OUTPUT_SIZE

# In torchvision's detectors, the modules of these names hold every layer but those that output predictions.
HIDDEN_MODULE_NAMES = {"backbone", "box_head", "conv"}


def get_hidden_weights(detector: nn.Module) -> dict[str, int]:
    """Return the names of the hidden layers' weights, each with its spatial positions per input channel.

    That count is 1 except for `fc6`, which reads a flattened RoI. Prediction layers are excluded.
    """
    return {
        f"{name}.weight": ROI_OUTPUT_SIZE**2 if name.endswith("box_head.fc6") else 1
        for name, layer in detector.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear) and HIDDEN_MODULE_NAMES & set(name.split("."))
    }


def is_backbone_body_weight(parameter_name: str) -> bool:
    """Return whether the parameter belongs to the backbone's body, rather than to the FPN or a head."""
    return parameter_name.startswith(("backbone.body.", "backbone.features."))
