"""GPU counterparts of the CPU tests. They are skipped without a CUDA device."""

import copy
import json

import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection._utils import SSDMatcher

import semidet
from semidet import TeacherStudent, losses
from semidet.deploy import load_model
from semidet.engine.shampoo import Shampoo
from semidet.modeling import build_adapter
from semidet.modeling.families import FAMILIES
from semidet.semisup.labeled_targets import build_labeled_targets
from tests.modeling.support import SIZES, build_family_detector
from tests.support import CLASSES, TINY, compute_named_gradients, make_random_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CUDA = torch.device("cuda")
CUDA_SETTINGS = TINY | {"device": "cuda"}


@pytest.fixture
def _disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def move_to_cuda(images, targets):
    cuda_targets = [{key: tensor.to(CUDA) for key, tensor in target.items()} for target in targets]
    return [image.to(CUDA) for image in images], cuda_targets


@pytest.mark.usefixtures("_disable_tf32")
@pytest.mark.parametrize("counts", [(3, 0, 12), (0, 0)])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_gradients_and_detections_match_torchvision(family, counts, monkeypatch):
    detector = build_family_detector(family, max_detections=10).to(CUDA)
    images, targets = move_to_cuda(*make_random_batch(counts, SIZES))
    labeled_targets = build_labeled_targets(images, targets, CLASSES, CUDA)
    adapter_losses = build_adapter(detector).compute_losses(images, labeled_targets, [len(images)])[0]
    # If two boxes have the same best anchor, torchvision's choice between them is undefined on CUDA.
    match_anchors = SSDMatcher.__call__
    monkeypatch.setattr(SSDMatcher, "__call__", lambda self, iou: match_anchors(self, iou.cpu()).to(CUDA))
    torchvision_losses = detector(images, targets)
    assert_close(adapter_losses, torchvision_losses, atol=1e-4, rtol=1e-3)
    expected_gradients = compute_named_gradients(sum(torchvision_losses.values()), detector)
    for name, gradient in compute_named_gradients(sum(adapter_losses.values()), detector).items():
        assert (gradient - expected_gradients[name]).norm() <= 1e-5 + 0.02 * expected_gradients[
            name
        ].norm(), name
    with torch.no_grad():
        expected_detections = detector.eval()(images)
    assert_close(build_adapter(detector).detect(images), expected_detections, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_teacher_student_trains_on_cpu_and_cuda_inputs(family, dtype):
    model = TeacherStudent(build_family_detector(family), burn_in=0, threshold=0.0).to(CUDA)
    optimizer = torch.optim.SGD(model.student.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cuda", 4.0)
    initial_weight = next(model.teacher.parameters()).clone()
    for batch in [make_random_batch(), move_to_cuda(*make_random_batch())] * 3:
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            terms = model(*batch, unlabeled=batch[0])
        optimizer.zero_grad()
        scaler.scale(sum(terms.values())).backward()
        scaler.step(optimizer)
        scaler.update()
        model.update_teacher()
        assert all(term.isfinite() for term in terms.values()) and model.pseudo_boxes_per_image > 0
    assert not torch.equal(initial_weight, next(model.teacher.parameters()))
    cpu_model = copy.deepcopy(model).cpu()
    cpu_model.load_state_dict(model.state_dict())
    assert sum(cpu_model(*make_random_batch(), unlabeled=make_random_batch()[0]).values()).isfinite()


@pytest.mark.usefixtures("_disable_tf32")
def test_shampoo_updates_match_the_cpu():
    initial_layer = torch.nn.Conv2d(3, 5, 3)
    inputs = torch.randn(2, 3, 6, 6)
    weights = []
    for device in ("cpu", "cuda"):
        layer = copy.deepcopy(initial_layer).to(device)
        optimizer = Shampoo([{"params": [layer.weight], "places": 1, "bf16": False}], lr=0.02)
        for _ in range(6):
            layer.zero_grad()
            (layer(inputs.to(device)) - 1).square().mean().backward()
            optimizer.step()
        weights.append(layer.weight.cpu())
    assert_close(*weights, atol=1e-4, rtol=0)


def test_classification_loss_matches_the_cpu():
    weak, strong = 4 * torch.randn(2, 64, 10)
    cuda_loss = losses.fixmatch_unlabeled_loss(weak.to(CUDA), strong.to(CUDA), threshold=0.7)
    assert_close(cuda_loss, losses.fixmatch_unlabeled_loss(weak, strong, threshold=0.7), check_device=False)


def test_trained_model_runs_inference_on_both_devices(scenes, tmp_path):
    run = semidet.train(**scenes, **CUDA_SETTINGS, steps=500, out=tmp_path / "run")
    assert run.summary["val"]["AP50"] > 0.1 and "gain" in run.summary  # about 0.2 on a CPU
    for device in ("cuda", "cpu"):
        scores = semidet.evaluate(scenes["val"], scenes["images"], run.path, device=device)
        assert scores["AP"] == pytest.approx(run.summary["val"]["AP"], abs=0.03)
    semidet.predict(run.path, scenes["unlabeled"], out=tmp_path / "predictions.json", device="cuda")
    assert len(json.loads((tmp_path / "predictions.json").read_text())["images"]) == 12
    suggestions = semidet.suggest(
        run.path, scenes["unlabeled"], count=3, out=tmp_path / "next", device="cuda"
    )
    assert suggestions.images == 3
    assert not next(load_model(run.path).detector.parameters()).is_cuda


def test_self_training_completes_every_generation(scenes, tmp_path):
    run = semidet.train(**scenes, **CUDA_SETTINGS, steps=20, generations=2, baseline=False, out=tmp_path)
    assert len(run.summary["generations"]) == 2
