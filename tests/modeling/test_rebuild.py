import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection import FasterRCNN, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

from semidet import UserError
from semidet.modeling import build_adapter, build_detector
from semidet.modeling.families import FAMILIES
from semidet.modeling.introspection import read_inference_spec
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.modeling.rebuild import _find_architecture, rebuild_detector
from tests.modeling.support import build_family_detector
from tests.support import CLASSES, build_tiny_detector, randomize_norms

NO_WEIGHTS = {"weights": None, "weights_backbone": None, "num_classes": CLASSES + 1}


def read_spec(detector):
    return read_inference_spec(build_adapter(detector), CLASSES)


def assert_rebuilt_identically(detector):
    """Check the outputs of a detector from the spec alone, on an image other than the probe."""
    rebuilt, spec = rebuild_detector(detector, read_spec(detector))
    restored = build_detector(type(spec).model_validate_json(spec.model_dump_json()))
    restored.load_state_dict(rebuilt.state_dict())
    images = [torch.rand(3, 64, 96)]
    with torch.no_grad():
        expected = detector.eval()(images)
        assert len(expected[0]["boxes"])
        assert_close(restored.eval()(images), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_detectors_that_semidet_builds_are_rebuilt(family):
    assert_rebuilt_identically(build_family_detector(family))


def test_faster_rcnn_on_resnet_fpn_backbone_is_rebuilt_with_its_arguments():
    detector = FasterRCNN(
        resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[1, 2]),
        91,
        min_size=(48, 64),
        max_size=128,
        image_mean=[0.1, 0.2, 0.3],
        rpn_anchor_generator=AnchorGenerator(((8, 12.5), (16, 25), (32, 50)), (0.4, 1.0)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
        rpn_nms_thresh=0.6,
        rpn_post_nms_top_n_test=20,
        box_nms_thresh=0.2,
        box_score_thresh=0.01,
        box_detections_per_img=7,
    )
    detector.roi_heads.box_predictor = FastRCNNPredictor(1024, CLASSES + 1)
    assert_rebuilt_identically(randomize_norms(detector))


@pytest.mark.parametrize("name", sorted(set(MODEL_ZOO) & set(dir(detection))))
def test_architecture_of_every_torchvision_builder_is_identified(name):
    with torch.device("meta"):
        detector = getattr(detection, name)(**NO_WEIGHTS)
    spec = _find_architecture(detector, read_spec(detector).model_copy(update={"norm": "live"}))
    assert spec.backbone == MODEL_ZOO[name].settings["backbone"]
    assert (spec.stock or name).replace("_320", "") == name.replace("_320", "")


def test_ssdlite_with_the_layers_for_imagenet_weights_is_rebuilt(monkeypatch):
    build_backbone = ssdlite.mobilenet_v3_large
    with monkeypatch.context() as patch:
        patch.setattr(
            ssdlite, "mobilenet_v3_large", lambda **kwargs: build_backbone(**kwargs | {"weights": None})
        )
        detector = detection.ssdlite320_mobilenet_v3_large(num_classes=CLASSES + 1)
    assert_rebuilt_identically(detector)


@pytest.mark.parametrize("norm", ["live", "frozen"])
def test_sync_batch_norm_and_mixed_norms_are_rebuilt(norm):
    detector = build_tiny_detector(norm=norm)
    detector.backbone.body.stem[1] = randomize_norms(nn.BatchNorm2d(16))
    assert_rebuilt_identically(nn.SyncBatchNorm.convert_sync_batchnorm(detector))


class ScaledPredictor(FastRCNNPredictor):
    def forward(self, features):
        return super().forward(2 * features)


@pytest.mark.parametrize(
    ("name", "modify"),
    [
        ("backbone.body.stem.2", lambda detector: detector.backbone.body.stem.__setitem__(2, nn.SiLU())),
        ("auxiliary_head", lambda detector: detector.add_module("auxiliary_head", nn.Linear(1, 1))),
        (
            "roi_heads.box_predictor",
            lambda detector: detector.roi_heads.add_module("box_predictor", ScaledPredictor(16, CLASSES + 1)),
        ),
        ("backbone.fpn", lambda detector: detector.backbone.fpn.register_forward_hook(_halve_feature_maps)),
        ("backbone.body.layer1.1", lambda detector: setattr(detector.backbone.body.layer1[1], "eps", 0.1)),
        ("roi_heads", lambda detector: setattr(detector.roi_heads.box_coder, "weights", (1, 1, 1, 1))),
        ("transform", lambda detector: setattr(detector.transform, "size_divisible", 64)),
        (
            "rpn.head.cls_logits.bias",
            lambda detector: detector.rpn.head.cls_logits.bias.data.fill_(torch.nan),
        ),
    ],
)
def test_module_that_cannot_be_rebuilt_is_refused_by_name(name, modify):
    detector = build_tiny_detector(score_floor=0.99)
    modify(detector)
    with pytest.raises(UserError, match=f"^detector.{name} "):
        rebuild_detector(detector, read_spec(detector))


def _halve_feature_maps(_module, _inputs, feature_maps):
    return {name: feature_map / 2 for name, feature_map in feature_maps.items()}


def test_backbone_without_an_fpn_is_refused_by_name():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8))
    backbone.out_channels = 4
    detector = FasterRCNN(backbone, CLASSES + 1, rpn_anchor_generator=AnchorGenerator())
    with pytest.raises(UserError, match=r"^detector\.backbone .* it is a Sequential"):
        rebuild_detector(detector, read_spec(detector))
