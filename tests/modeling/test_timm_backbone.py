import pytest
import timm
import torch
from torch.testing import assert_close

from semidet import UserError
from semidet.modeling import add_model_noise, build_detector, weights
from semidet.modeling.build import freeze_stages
from semidet.modeling.timm_backbone import find_unused_parameters
from tests.modeling.support import compute_adapter_losses, make_family_spec
from tests.support import make_random_batch

# The smallest model for each of timm's three feature extractors, and one with NHWC feature maps.
BACKBONES = ["test_resnet", "test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"]


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_has_the_specified_strides_and_is_trainable(name):
    spec = make_family_spec("fcos", backbone=name, stages=(1, 2))
    detector, unused = build_detector(spec), find_unused_parameters(spec)
    maps = detector.backbone(torch.rand(1, 3, 64, 96)).values()
    assert [level.shape[1:] for level in maps] == [(32, 16, 24), (32, 8, 12), (32, 4, 6)]
    add_model_noise(detector, 0.1, 0.1)
    sum(compute_adapter_losses(detector, *make_random_batch()).values()).backward()
    assert [name for name, weight in detector.backbone.named_parameters() if weight.grad is None] == unused
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in detector.modules())


@pytest.mark.parametrize("name", BACKBONES[:4])
def test_classifier_weights_load_and_mismatched_weights_are_rejected(name):
    detector, classifier = build_detector(make_family_spec("fcos", backbone=name)), timm.create_model(name)
    weights.load_pretrained(detector, classifier.state_dict(), "a file")
    first_convs = [
        next(weight for weight in module.parameters() if weight.ndim == 4)
        for module in (detector.backbone.body, classifier)
    ]
    assert_close(*first_convs)
    with pytest.raises(UserError, match="do not fit"):
        weights.load_pretrained(detector, timm.create_model("test_byobnet").state_dict(), "a file")


def test_unnamed_stages_are_frozen_by_stride():
    detector = build_detector(make_family_spec("fcos", backbone="test_convnext"))
    freeze_stages(detector, 2)
    trainable = {name for name, weight in detector.backbone.body.named_parameters() if weight.requires_grad}
    assert {name.split(".")[0] for name in trainable} == {"stages_2"}
    assert detector.backbone.body.training


def test_fixed_input_size_backbone_is_rejected():
    with pytest.raises(UserError, match="no feature maps for images of any size"):
        find_unused_parameters(make_family_spec("fcos", backbone="mixer_s32_224"))
