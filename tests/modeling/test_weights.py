import huggingface_hub
import pytest
import torch
from torchvision.models import mobilenet_v3_large, resnet18
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from semidet import UserError
from semidet.modeling import DetectorSpec, build_detector, weights
from tests.support import build_tiny_detector


def test_default_spec_builds_torchvisions_model():
    with torch.device("meta"):
        actual = build_detector(DetectorSpec(num_classes=4, norm="live"))
        expected = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=5)
    assert repr(actual) == repr(expected)
    assert actual.rpn.anchor_generator.sizes == expected.rpn.anchor_generator.sizes


def test_classifier_weights_load_into_the_body():
    detector, classifier = build_tiny_detector(backbone="resnet18", stages=(2, 3, 4)), resnet18()
    weights.load_pretrained(detector, classifier.state_dict(), "a file")
    assert torch.equal(detector.backbone.body.layer4[1].conv2.weight, classifier.layer4[1].conv2.weight)


def test_detector_weights_load_without_the_predictor():
    detector, trained = build_tiny_detector(), build_tiny_detector(num_classes=90)
    weights.load_pretrained(detector, trained.state_dict(), "a file")
    assert torch.equal(detector.roi_heads.box_head.fc6.weight, trained.roi_heads.box_head.fc6.weight)


@pytest.mark.parametrize("other", [{"fpn_channels": 16}, {"stages": (2, 3, 4)}])
def test_mismatched_weights_are_rejected(other):
    with pytest.raises(UserError, match="do not fit"):
        weights.load_pretrained(build_tiny_detector(), build_tiny_detector(**other).state_dict(), "a file")


def test_failed_download_names_the_local_file_option(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", raise_connection_error)
    with pytest.raises(UserError, match="weights=FILE"):
        weights.download_weights("resnet18.tv_in1k")


def test_mobilenet_classifier_loads_into_faster_rcnn_but_not_ssd():
    classifier = mobilenet_v3_large().state_dict()
    detector = build_detector(DetectorSpec(num_classes=2, stock="fasterrcnn_mobilenet_v3_large_fpn"))
    weights.load_pretrained(detector, classifier, "a file")
    assert torch.equal(detector.backbone.body["16"][0].weight, classifier["features.16.0.weight"])
    ssd = build_detector(DetectorSpec(num_classes=2, family="ssd", stock="ssdlite320_mobilenet_v3_large"))
    with pytest.raises(UserError, match="whole detector"):
        weights.load_pretrained(ssd, classifier, "a file")
