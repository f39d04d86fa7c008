import copy

import pytest
import torch
from torch.testing import assert_close

from semidet import TeacherStudent, UserError, losses
from semidet.losses.count_threshold import CountMatchedThreshold
from semidet.modeling import build_adapter
from semidet.semisup.pseudo_label_cache import MAX_AGE_STEPS
from semidet.semisup.teacher_student import MAX_PASSES_WITHOUT_UPDATE
from tests.support import build_tiny_detector, make_random_batch

LABELED_LOSS_KEYS = {"loss_classifier", "loss_box_reg", "loss_objectness", "loss_rpn_box_reg"}
ALL_LOSS_KEYS = LABELED_LOSS_KEYS | {f"unlabeled_{key}" for key in LABELED_LOSS_KEYS}


def build_model(threshold=0.0, **kwargs):
    return TeacherStudent(build_tiny_detector(), burn_in=0, threshold=threshold, **kwargs)


def make_unlabeled_images():
    return [torch.rand(3, 80, 120), torch.randint(256, (3, 90, 50), dtype=torch.uint8)]


@pytest.mark.parametrize("is_bf16", [False, True])
@pytest.mark.parametrize(
    ("box_counts", "threshold"), [((2, 1), 0.0), ((0, 0), 0.0), ((2, 1), 1.0), ((0,), 1.0)]
)
def test_losses_are_finite_with_constant_keys_for_any_batch(box_counts, threshold, is_bf16):
    model = build_model(threshold)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16):
        loss_dict = model(*make_random_batch(box_counts), unlabeled=make_unlabeled_images())
    sum(loss_dict.values()).backward()
    assert loss_dict.keys() == ALL_LOSS_KEYS
    assert all(loss.shape == () and loss.isfinite() for loss in loss_dict.values())
    assert (
        (loss_dict["unlabeled_loss_classifier"] > 0) == (model.pseudo_boxes_per_image > 0) == (threshold == 0)
    )
    assert all(weight.grad.isfinite().all() for weight in model.student.parameters() if weight.requires_grad)
    assert all(weight.grad is None for weight in model.teacher.parameters())


def test_inputs_are_not_mutated():
    inputs = (*make_random_batch(), make_unlabeled_images())
    before = copy.deepcopy(inputs)
    build_model()(*inputs)
    assert_close(inputs, before, atol=0, rtol=0)


def test_labeled_and_unlabeled_images_share_one_student_pass_with_hooks():
    model, batch_sizes = build_model(), []
    for submodule in (model.student.backbone.body, model.student.backbone):
        submodule.register_forward_hook(lambda _, args, __: batch_sizes.append(len(args[0])))
    model(
        *make_random_batch([1, 1, 1]),
        unlabeled=[model.views.pair(image) for image in make_unlabeled_images()],
    )
    assert batch_sizes == [5, 5]


@pytest.mark.parametrize(
    ("function", "key"), [("cross_entropy", "loss_classifier"), ("binary_cross_entropy", "loss_objectness")]
)
def test_unlabeled_classification_losses_call_the_losses_package(monkeypatch, function, key):
    model, inputs, original = (
        build_model(),
        (*make_random_batch(), make_unlabeled_images()),
        getattr(losses, function),
    )
    torch.manual_seed(1)
    before = copy.deepcopy(model)(*inputs)[f"unlabeled_{key}"]
    monkeypatch.setattr(losses, function, lambda *args: 3 * original(*args))
    torch.manual_seed(1)
    assert before > 0
    assert_close(model(*inputs)[f"unlabeled_{key}"], 3 * before)


def test_acceptance_calls_the_losses_package(monkeypatch):
    monkeypatch.setattr(losses, "reaches_threshold", lambda scores, *_: scores < 0)
    assert (
        build_model()(*make_random_batch(), unlabeled=make_unlabeled_images())["unlabeled_loss_classifier"]
        == 0
    )


def test_unlabeled_weight_scales_only_unlabeled_losses():
    inputs, results = (*make_random_batch(), make_unlabeled_images()), []
    for weight in (1.0, 2.5):
        torch.manual_seed(1)
        results.append(build_model(unlabeled_weight=weight)(*inputs))
    assert_close(
        results[1], {key: loss * (1 if key in LABELED_LOSS_KEYS else 2.5) for key, loss in results[0].items()}
    )


@pytest.mark.parametrize(
    ("kwargs", "burn_in_steps"), [({"total_steps": 12}, 3), ({"total_steps": 24}, 6), ({"burn_in": 2}, 2)]
)
def test_unlabeled_images_are_ignored_during_burn_in(kwargs, burn_in_steps):
    model, keys = TeacherStudent(build_tiny_detector(), **kwargs), []
    for _ in range(burn_in_steps + 1):
        keys.append(set(model(*make_random_batch(), unlabeled=make_unlabeled_images())))
        model.update_teacher()
    assert keys == [LABELED_LOSS_KEYS] * burn_in_steps + [ALL_LOSS_KEYS]


@pytest.mark.parametrize("steps", [10, 300])
@pytest.mark.parametrize("decay", [None, 0.9999])
def test_teacher_matches_a_constant_student_after_burn_in(steps, decay):
    model = TeacherStudent(build_tiny_detector(norm="live"), steps, ema_decay=decay)
    model.student.load_state_dict(build_tiny_detector(norm="live").state_dict())
    while not model.is_teaching:
        model.update_teacher()
    assert_close(model.teacher.state_dict(), model.student.state_dict())


def test_ema_window_scales_with_total_steps():
    def get_first_update_size(steps):
        model = build_model(total_steps=steps)
        bias = model.teacher.rpn.head.cls_logits.bias.data.zero_()
        model.student.rpn.head.cls_logits.bias.data.fill_(1)
        model.update_teacher()
        return float(bias[0])

    assert 0 < get_first_update_size(1000) == pytest.approx(100 * get_first_update_size(100_000), rel=1e-3)


def test_teacher_stays_in_eval_mode_and_loads_into_torchvision():
    model, (images, targets) = build_model(), make_random_batch()
    torch.nn.ModuleList([model]).train()
    assert model.student.training
    assert not any(module.training for module in model.teacher.modules())
    model(images, targets, make_unlabeled_images())
    reference = build_tiny_detector().eval()
    reference.load_state_dict(model.teacher.state_dict(), strict=True)
    assert_close(model.eval()(images), reference(images), atol=1e-3, rtol=1e-4)


def test_non_finite_student_weights_do_not_update_the_teacher():
    model = build_model()
    model.student.rpn.head.cls_logits.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError):
        model.update_teacher()
    assert all(weight.isfinite().all() for weight in model.teacher.parameters())


def test_state_dict_restores_step_and_thresholds():
    model, restored = build_model(None, min_score=0.0), build_model(None, min_score=0.0)
    model(*make_random_batch(), unlabeled=make_unlabeled_images())
    model.update_teacher()
    restored.load_state_dict(model.state_dict())
    assert restored.schedule.step == 1
    assert restored.labeler.thresholds().any()
    assert torch.equal(restored.labeler.thresholds(), model.labeler.thresholds())


def test_pasted_boxes_do_not_increase_the_labeled_rate():
    model, (images, targets) = build_model(), make_random_batch([3, 1])
    targets[0]["pasted"] = torch.tensor([False, True, True])
    model(images, targets)
    assert model.labeler.counts.labeled.sum() == 2


def test_fixed_threshold_overrides_detector_score_thresholds():
    detector = build_tiny_detector(score_floor=0.99)
    detector.rpn.score_thresh = 0.99
    model = TeacherStudent(detector, burn_in=0, threshold=0.0)
    model(*make_random_batch(), unlabeled=make_unlabeled_images())
    assert model.pseudo_boxes_per_image > 0
    assert not len(build_adapter(model.teacher).detect(make_unlabeled_images())[0]["boxes"])


def test_missing_update_teacher_call_warns():
    model = build_model()
    model._passes_since_update = MAX_PASSES_WITHOUT_UPDATE - 1
    with pytest.warns(UserWarning, match="update_teacher"):
        model(*make_random_batch())


@pytest.mark.parametrize("kwargs", [{"threshold": 70}, {"burn_in": 0.3}, {"total_steps": 0}])
def test_out_of_range_argument_error_names_the_argument(kwargs):
    with pytest.raises(UserError, match=next(iter(kwargs))):
        TeacherStudent(build_tiny_detector(), **kwargs)


def test_cached_image_skips_the_teacher_until_its_entry_expires():
    model = build_model()
    batch_sizes = []
    first, second = make_unlabeled_images()
    model.teacher.backbone.register_forward_hook(lambda _, args, __: batch_sizes.append(len(args[0])))
    for _ in range(MAX_AGE_STEPS + 1):
        model(*make_random_batch([1]), unlabeled=[second, model.views.pair(first)._replace(id="a")])
        model.update_teacher()
    assert batch_sizes == [2, *[1] * (MAX_AGE_STEPS - 1), 2]
    assert model.pseudo_label_stats().frames == sum(batch_sizes)


def test_soft_targets_change_only_the_unlabeled_classification_loss():
    inputs, results = (*make_random_batch(), make_unlabeled_images()), []
    for soft_targets in (False, True):
        torch.manual_seed(1)
        results.append(build_model(soft_targets=soft_targets)(*inputs))
    changed = {key for key in ALL_LOSS_KEYS if not torch.isclose(results[0][key], results[1][key])}
    assert changed == {"unlabeled_loss_classifier"}


def test_loaded_state_reproduces_losses_and_stats(tmp_path):
    model = build_model(None, min_score=0)
    restored = build_model(None, min_score=0)
    inputs = (*make_random_batch(), make_unlabeled_images())
    inputs[2].append(model.views.pair(inputs[2][0])._replace(id="a"))
    for _ in range(3):
        model(*inputs)
        model.update_teacher()
    torch.save(model.state_dict(), tmp_path / "state.pt")
    restored.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    results = []
    for instance in (model, restored):
        torch.manual_seed(1)
        results.append(instance(*inputs))
    assert_close(*results, atol=0, rtol=0)
    assert restored.pseudo_label_stats() == model.pseudo_label_stats()


def test_pseudo_label_has_no_side_effects():
    model, images = build_model(), make_unlabeled_images()
    before, rng_state = model.pseudo_label_stats(), torch.get_rng_state()
    predictions = model.pseudo_label(images)
    assert all(len(prediction["boxes"]) and prediction["trusted"].all() for prediction in predictions)
    assert model.pseudo_label_stats() == before
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_pseudo_label_clamps_and_validates_float_images():
    model, image = build_model(), 1.1 * torch.rand(3, 64, 96)
    assert_close(model.pseudo_label([image]), model.pseudo_label([image.clamp(max=1)]))
    with pytest.raises(UserError, match="Use floats from 0 to 1"):
        model.pseudo_label([255 * image])


def test_non_tensor_labeled_image_error_names_index_and_type():
    with pytest.raises(UserError, match="Image 0 is a str"):
        build_model()(["photo.jpg"], make_random_batch([1])[1])


def test_added_threshold_rule_is_applied():
    model = build_model(threshold=None, min_score=0)
    model.labeler.reject_all = CountMatchedThreshold(1, 0)
    model(*make_random_batch(), unlabeled=make_unlabeled_images())
    assert model.labeler.reject_all.histogram.any()
    assert model.pseudo_boxes_per_image == 0
