"""From `model=` and its settings to a detector."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torchvision import models

import semidet
from semidet import UserError
from semidet.config.build_detector import build_detector_spec, build_initial_model, get_settings_from_spec
from semidet.deploy.script import generate_builder_source
from semidet.modeling import build_adapter, build_detector, weights
from semidet.modeling.model_zoo import MODEL_ZOO
from semidet.structures.records import Classes
from tests.config.test_resolve import make_records, resolve_settings
from tests.modeling.support import compute_adapter_losses
from tests.support import TINY, make_random_batch, randomize_norms

TORCHVISION_MODELS = [name for name, model in MODEL_ZOO.items() if model.coco_spec is not None]


@pytest.fixture(scope="module")
def labeled():
    return replace(make_records((400, 300), (60, 40)), classes=Classes(("a", "b", "c"), (1, 2, 3)))


def test_model_zoo_covers_every_torchvision_box_detector():
    assert set(TORCHVISION_MODELS) == set(
        models.list_models(models.detection, exclude=["mask*", "keypoint*"])
    )


@pytest.mark.parametrize("name", TORCHVISION_MODELS)
@torch.no_grad()
def test_torchvision_model_matches_its_builder(name, labeled):
    size = {} if MODEL_ZOO[name].has_fixed_input_size else {"image_size": (96, 64)}
    spec = build_detector_spec(resolve_settings(labeled, model=name, **size), labeled)
    spec = spec.model_copy(update={"train_proposals": 4, "test_proposals": 4, "norm_eps": 1e-5, "rois": 100})
    detector = randomize_norms(build_detector(spec))
    images, targets = make_random_batch([2])
    if spec.family == "faster_rcnn":
        detector.rpn.fg_bg_sampler.batch_size_per_image = 100_000
    losses = compute_adapter_losses(detector, images, targets)
    if spec.family == "faster_rcnn":
        detector.roi_heads.box_roi_pool.scales = None  # torchvision infers them.
    assert_close(losses, detector(images, targets), atol=1e-3, rtol=1e-3)
    with torch.device("meta"):
        reference = models.get_model(name, weights=None, weights_backbone=None, num_classes=4)
        exec(generate_builder_source(spec) + "rebuilt = build(SPEC)", namespace := {})
    for module in (reference, namespace["rebuilt"]):
        module.load_state_dict(detector.state_dict(), strict=True, assign=True)
    assert repr(namespace["rebuilt"]) == repr(detector)
    expected_normalization = (*reference.transform.image_mean, *reference.transform.image_std)
    assert (*spec.mean, *spec.std) == pytest.approx(expected_normalization)
    assert not build_adapter(detector).compatibility_warnings


@pytest.mark.parametrize("name", [name for name in MODEL_ZOO if name not in (*TORCHVISION_MODELS, "compact")])
def test_saved_compact_model_reproduces_the_validation_scores(name, scenes, tmp_path):
    settings = TINY | {"model": name, "image_size": (96, 64), "steps": 3, "baseline": False}
    run = semidet.train(**scenes, out=tmp_path / "run", **settings)
    scores = semidet.evaluate(scenes["val"], scenes["images"], model=tmp_path / "run")
    assert run.summary["val"].items() <= scores.items()


@pytest.mark.parametrize("name", MODEL_ZOO)
def test_settings_round_trip_through_the_spec(name, labeled):
    config = resolve_settings(labeled, model=name, weights="random")
    settings = get_settings_from_spec(build_detector_spec(config, labeled), labeled)
    settings["backbone"] = config.backbone  # The spec omits the timm tag.
    assert resolve_settings(labeled, weights="random", **settings) == config


@pytest.mark.parametrize(
    ("settings", "expected_weights"),
    [
        ({"model": "retinanet_resnet50_fpn"}, "retinanet_resnet50_fpn"),
        ({"model": "fasterrcnn_resnet50_fpn", "backbone": "resnet50.tv_in1k"}, "resnet50.tv_in1k"),
        ({"model": "compact_fcos"}, "resnet18.tv_in1k"),
    ],
)
def test_backbone_tag_selects_imagenet_weights(settings, expected_weights, labeled, monkeypatch):
    def record_download(name):
        raise LookupError(name)

    monkeypatch.setattr(weights, "download_weights", record_download)
    with pytest.raises(LookupError, match=f"^{expected_weights}$"), torch.device("meta"):
        build_initial_model(resolve_settings(labeled, **settings), labeled)


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_torchvision_weights_load_without_their_class_layers(name, labeled, monkeypatch):
    pretrained = models.get_model(name, weights=None, weights_backbone=None, num_classes=8)
    monkeypatch.setattr(weights, "download_weights", lambda _: pretrained.state_dict())
    detector = build_initial_model(resolve_settings(labeled, model=name), labeled).detector
    assert_close(*(next(module.parameters()) for module in (detector, pretrained)))
    assert len({weight.requires_grad for weight in detector.backbone.parameters()}) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "yolo"}, "Choose one of compact, "),
        ({"model": "compact_fcos", "rois": 64}, "rois=64 does not apply"),
        ({"model": "retinanet_resnet50_fpn", "stages": (2, 3)}, "stages=.* does not apply"),
        ({"model": "ssd300_vgg16", "image_size": 512}, r"input size is \(300, 300\)"),
        ({"model": "fcos_resnet50_fpn", "backbone": "resnet18"}, "built on resnet50"),
        ({"model": "ssdlite320_mobilenet_v3_large", "weights": "random", "batch_size": 1}, "too small"),
        ({"backbone": "resnet1.tv_in1k"}, "not a model and tag that timm"),
        ({"backbone": "hf-hub:timm/resnet26.bt_in1k"}, "not a model and tag that timm"),
        ({"backbone": "resnet26"}, "names no pretrained weights"),
        ({"anchor_sizes": [[8], [16]]}, "does not fit stages"),
    ],
)
def test_conflicting_settings_are_rejected(settings, message, labeled):
    with pytest.raises(UserError, match=message):
        build_initial_model(resolve_settings(labeled, **settings), labeled)


def test_resnet_uses_the_normalization_of_its_timm_tag(labeled):
    spec = build_detector_spec(resolve_settings(labeled, backbone="resnet34.ra4_e3600_r224_in1k"), labeled)
    assert (spec.backbone, spec.mean, spec.std) == ("resnet34", (0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize(("class_count", "expected_eps"), [(91, 0.0), (5, 1e-5)])
def test_coco_weights_from_a_file_keep_their_norm_eps(
    labeled, tmp_path, monkeypatch, class_count, expected_eps
):
    torch.save({"roi_heads.box_predictor.cls_score.bias": torch.zeros(class_count)}, tmp_path / "weights.pth")
    monkeypatch.setattr(weights, "load_pretrained", lambda *_: None)
    config = resolve_settings(labeled, model="fasterrcnn_resnet50_fpn", weights=str(tmp_path / "weights.pth"))
    with torch.device("meta"):
        model = build_initial_model(config, labeled)
        assert model.detector.backbone.body.bn1.eps == expected_eps
        resumed_spec = model.spec.model_copy(update={"norm_eps": 1e-3})
        assert build_initial_model(config, labeled, resumed_spec).spec == resumed_spec
