"""The contract of `DetectorAdapter`, tested for every architecture."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.ops import box_iou

from semidet import TeacherStudent, UserError, losses
from semidet.deploy.script import generate_builder_source
from semidet.modeling import add_model_noise, build_adapter, build_detector, dense
from semidet.modeling.families import FAMILIES
from semidet.modeling.weights import transfer_weights
from semidet.semisup import box_voting
from semidet.semisup.labeled_targets import build_labeled_targets
from tests.modeling.support import SIZES, build_family_detector, compute_adapter_losses, make_family_spec
from tests.support import CLASSES, compute_named_gradients, make_image_targets, make_random_batch

CPU = torch.device("cpu")
LEFT, RIGHT = [6, 10, 38, 44], [56, 16, 90, 50]


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def compute_losses(family):
    """A function from one image's targets to the summed classification and regression losses."""
    detector, image = build_family_detector(family), torch.rand(3, 64, 96)

    def compute_sums(targets):
        (terms,) = build_adapter(detector).compute_losses([image], targets, [1])
        return [
            sum(term for name, term in terms.items() if ("box" in name) == is_regression)
            for is_regression in (False, True)
        ]

    compute_sums.detector = detector
    return compute_sums


@pytest.mark.parametrize("norm", ["frozen", "live"])
@pytest.mark.parametrize("counts", [(3, 0, 12), (0, 0)])
def test_losses_gradients_and_detections_equal_torchvisions(family, norm, counts):
    detector, (images, targets) = (
        build_family_detector(family, norm=norm, max_detections=10),
        make_random_batch(counts, SIZES),
    )
    reference = copy.deepcopy(detector).to(
        memory_format=torch.channels_last
    )  # so that BatchNorm rounds the same way
    actual, expected = compute_adapter_losses(detector, images, targets), reference(images, targets)
    assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    expected_grads = compute_named_gradients(sum(expected.values()), reference)
    for name, gradient in compute_named_gradients(sum(actual.values()), detector).items():
        assert (gradient - expected_grads[name]).norm() <= 1e-5 + 0.02 * expected_grads[name].norm(), name
    assert_close(detector.state_dict(), reference.state_dict())
    with torch.no_grad():
        expected = detector.eval()(images)
    assert all(len(result["labels"]) and result["labels"].min() >= 1 for result in expected)
    assert_close(build_adapter(detector).detect(images), expected, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("loss_type", ["l1", "smooth_l1", "diou", "ciou"])
def test_retinanets_other_box_losses_equal_torchvisions(loss_type):
    detector, batch = build_family_detector("retinanet"), make_random_batch()
    detector.head.regression_head._loss_type = loss_type
    assert_close(compute_adapter_losses(detector, *batch), detector(*batch), atol=1e-4, rtol=1e-3)


def test_sub_batch_losses_equal_those_of_separate_batches(family):
    detector, (images, targets) = build_family_detector(family), make_random_batch([2, 1, 4])
    together = build_adapter(detector).compute_losses(
        images, build_labeled_targets(images, targets, CLASSES, CPU), [2, 1]
    )
    alone = [
        compute_adapter_losses(detector, images[image_slice], targets[image_slice])
        for image_slice in (slice(2), slice(2, 3))
    ]
    assert_close(together, alone, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("weight", [0.0, 0.25])
def test_reg_weight_scales_only_the_regression_losses(compute_losses, weight):
    (cls_loss, reg_loss), scaled = (
        compute_losses(make_image_targets([LEFT], reg_weight=value)) for value in (1.0, weight)
    )
    assert reg_loss > 0
    assert_close(scaled, [cls_loss, weight * reg_loss])


def test_cls_weight_scales_only_the_classification_losses(compute_losses):
    (cls_loss, reg_loss), scaled = (
        compute_losses(make_image_targets([LEFT], value, has_background=False)) for value in (1.0, 0.5)
    )
    assert cls_loss > 0
    assert_close(scaled, [0.5 * cls_loss, reg_loss])


def test_soft_labels_replace_hard_labels(compute_losses):
    first = make_image_targets([LEFT])
    second = replace(first, labels=2 * first.labels)
    soft = replace(first, soft_labels=second.get_class_probabilities(CLASSES))
    assert not torch.isclose(compute_losses(first)[0], compute_losses(second)[0], rtol=1e-5)
    assert_close(compute_losses(soft), [compute_losses(second)[0], compute_losses(first)[1]])
    joined = first.concatenate(soft)
    assert joined.soft_labels.argmax(2).tolist() == [[0], [1]]
    assert_close(compute_losses(joined[1:]), compute_losses(soft))


def test_image_without_background_or_accepted_boxes_has_zero_loss(compute_losses):
    loss = sum(compute_losses(make_image_targets([RIGHT], cls_weight=0.0, has_background=False)))
    assert loss == 0
    assert not any(
        gradient.any() for gradient in compute_named_gradients(loss, compute_losses.detector).values()
    )


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"faster_rcnn"}))  # see test_target_weights.py
def test_ignore_region_is_not_trained_as_background(compute_losses, monkeypatch):
    head_outputs, outputs = [], dense.DenseAdapter._run_head
    monkeypatch.setattr(
        dense.DenseAdapter, "_run_head", lambda *args: head_outputs.append(outputs(*args)) or head_outputs[-1]
    )
    compute_losses.detector.neg_to_pos_ratio = 1000  # SSD then mines every negative
    for targets, has_gradient in (
        (make_image_targets([LEFT, RIGHT], [1.0, 0.0]), False),
        (make_image_targets([LEFT]), True),
    ):
        (gradient,) = torch.autograd.grad(compute_losses(targets)[0], head_outputs[-1].tensors["cls_logits"])
        anchors, class_gradient = head_outputs[-1].anchors[0], gradient[0, :, 1]
        left, right = box_iou(torch.tensor([LEFT, RIGHT]).float(), anchors)
        inside = (anchors[:, :2] >= torch.tensor(RIGHT[:2])).all(1) & (
            anchors[:, 2:] <= torch.tensor(RIGHT[2:])
        ).all(1)
        assert inside.any()
        assert (class_gradient[inside | (right > 0.5)] != 0).any() == has_gradient
        assert (class_gradient[(left == 0) & (right == 0)] > 0).all()
        assert (class_gradient[left > 0] < 0).any()


def test_classification_losses_come_from_semidet_losses(compute_losses, monkeypatch):
    before = compute_losses(make_image_targets([LEFT]))[0]
    for name in ("cross_entropy", "binary_cross_entropy", "sigmoid_focal_loss"):
        original = getattr(losses, name)
        monkeypatch.setattr(losses, name, lambda *args, fn=original, **kwargs: 3 * fn(*args, **kwargs))
    assert_close(compute_losses(make_image_targets([LEFT]))[0], 3 * before)


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize(("counts", "threshold"), [((2, 1), 0.0), ((0,), 1.0)])
def test_wrapper_trains_every_weight_and_its_teacher_is_a_torchvision_model(
    family, counts, threshold, is_bf16
):
    model = TeacherStudent(
        build_detector(make_family_spec(family, norm="live")), burn_in=0, threshold=threshold
    )
    images, targets = make_random_batch(counts)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
        terms = model(images, targets, unlabeled=[torch.rand(3, 80, 120), torch.rand(3, 90, 50)])
        detections = model.eval()(images)[0]
    sum(terms.values()).backward()
    model.update_teacher()
    assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
    assert any(term > 0 for name, term in terms.items() if name.startswith("unlabeled_")) == (threshold == 0)
    assert all(weight.grad.isfinite().all() for weight in model.student.parameters())
    assert not torch.equal(detections["boxes"], detections["boxes"].bfloat16().float())
    plain_detector = build_detector(make_family_spec(family, norm="live"))
    plain_detector.load_state_dict(model.teacher.state_dict(), strict=True)
    assert type(plain_detector).__module__.startswith("torchvision.")


def test_candidates_have_probabilities_and_boxes_in_original_pixels(family):
    candidates = build_adapter(build_family_detector(family).eval()).predict_candidates(
        [torch.rand(3, 300, 200)], score_threshold=0.0
    )
    assert (candidates.labels > 0).sum() > 20
    assert_close(candidates.probabilities.sum(2), torch.ones_like(candidates.scores))
    assert_close(candidates.probabilities.amax(2) * candidates.objectness, candidates.scores)
    assert (candidates.boxes.amax(1)[0, 2:] / torch.tensor([200, 300]) - 0.8).abs().max() < 0.201


@pytest.mark.parametrize("probability", [0.05, 0.3, 0.6, 0.97])
def test_focal_calibration_recovers_the_probability(probability):
    logits = torch.linspace(-5, 5, 10_001)
    positive, negative = (
        losses.sigmoid_focal_loss(logits, torch.full_like(logits, value)) for value in (1, 0)
    )
    learned = logits[(probability * positive + (1 - probability) * negative).argmin()]
    assert dense._calibrate_focal_logits(learned[None]).item() == pytest.approx(probability, abs=0.005)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"faster_rcnn"}))
def test_custom_losses_are_used_and_named_in_a_warning(family):
    detector, batch = build_family_detector(family), make_random_batch([2, 0])
    assert not build_adapter(detector).compatibility_warnings
    base_class = type(detector)

    def doubled(*args):
        return {name: 2 * term for name, term in base_class.compute_loss(*args).items()}

    detector.__class__ = type("Custom", (base_class,), {"compute_loss": doubled})
    assert_close(compute_adapter_losses(detector, *batch), detector(*batch), atol=1e-4, rtol=1e-3)
    assert "compute_loss" in build_adapter(detector).compatibility_warnings[0]


def test_unsupported_models_are_rejected_with_the_supported_list():
    backbone, with_masks = build_family_detector("faster_rcnn").backbone, build_family_detector("faster_rcnn")
    with_masks.roi_heads.mask_head = nn.Identity()
    for model in (
        detection.MaskRCNN(backbone, 2),
        detection.KeypointRCNN(backbone, 2),
        with_masks,
        nn.ReLU(),
    ):
        with pytest.raises(UserError, match=f"a {type(model).__name__}.*FasterRCNN, FCOS, RetinaNet, SSD"):
            TeacherStudent(model)


def test_transferred_weights_follow_the_label_map(family):
    old, new, images = (
        build_family_detector(family).eval(),
        build_family_detector(family, num_classes=4).eval(),
        make_random_batch()[0],
    )
    transfer_weights(new, old.state_dict(), {1: 4, 2: 1, 3: 3}, "a run")
    for layer, outputs in build_adapter(new).class_layers.items():
        if outputs == 1:
            layer.bias.data[2::5] = -50  # the new class, which would take softmax probability
    before, after = (build_adapter(model).predict_candidates(images, 0.0) for model in (old, new))
    assert_close(after.probabilities[..., [3, 0, 2]], before.probabilities)
    assert_close(after.boxes, before.boxes, atol=1e-3, rtol=0)
    with pytest.raises(UserError, match=r"a run do not fit.*label 4"):
        transfer_weights(new, old.state_dict(), {4: 1}, "a run")


@pytest.mark.parametrize("noise", [(0.5, 0.0), (0.0, 0.9)])
def test_noise_applies_only_in_training_and_preserves_the_state_dict(family, noise):
    clean, batch = build_family_detector(family), make_random_batch()
    noisy = copy.deepcopy(clean)
    add_model_noise(noisy, *noise)
    assert not torch.isclose(
        *(sum(compute_adapter_losses(model, *batch).values()) for model in (clean, noisy)), rtol=1e-5
    )
    assert_close(noisy.state_dict(), clean.state_dict())
    assert_close(noisy.eval()(batch[0]), clean.eval()(batch[0]))


@pytest.mark.parametrize("backbone", ["tiny", "test_resnet"])
def test_builder_source_rebuilds_the_detector_without_semidet(family, backbone, monkeypatch):
    spec, images = make_family_spec(family, backbone=backbone), make_random_batch()[0]
    detector, source, namespace = build_detector(spec).eval(), generate_builder_source(spec), {}
    for module in [name for name in sys.modules if name.startswith("semidet")]:
        monkeypatch.setitem(sys.modules, module, None)
    exec(source, namespace)
    rebuilt = namespace["build"](namespace["SPEC"]).eval()
    rebuilt.load_state_dict(detector.state_dict())
    assert_close(rebuilt(images), detector(images))
    assert ("timm" in source) == spec.uses_timm


def test_pseudo_box_regression_is_disabled_only_with_regression_drift(family, monkeypatch):
    monkeypatch.setattr(box_voting, "REG_WEIGHT_IOU_RANGE", (0.0, 0.1))
    model = TeacherStudent(build_family_detector(family), burn_in=0, threshold=0.0)
    terms = model(*make_random_batch(), unlabeled=[torch.rand(3, 64, 96)])
    reg_loss = sum(term for name, term in terms.items() if name.startswith("unlabeled_") and "box" in name)
    assert model.pseudo_boxes_per_image > 0 and (reg_loss == 0) == (family == "fcos")
