"""Mean Teacher for detection: a torchvision detector and its EMA copy, called like the detector itself."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from semidet.augment import Paster, ViewPair, Views
from semidet.augment.object_bank import ObjectBank
from semidet.augment.views import build_identity_view
from semidet.ema import ema_update
from semidet.errors import UserError
from semidet.modeling import build_adapter
from semidet.semisup.box_voting import OfflineTeacher, PseudoBoxes, apply_nms_and_box_voting
from semidet.semisup.labeled_targets import build_labeled_targets, get_unpasted_mask
from semidet.semisup.online_crop_classifier import OnlineCropClassifier
from semidet.semisup.pseudo_label_cache import PseudoLabelCache
from semidet.semisup.pseudo_labeler import PseudoLabeler, PseudoLabelStats
from semidet.semisup.schedule import DEFAULT_TOTAL_STEPS, TeacherSchedule
from semidet.semisup.stored_label_fusion import StoredLabels, fuse_with_stored_labels
from semidet.semisup.temporal_smoother import TemporalSmoother
from semidet.structures.targets import Targets
from semidet.utils.tensors import to_device
from semidet.utils.text import format_value

# Gradient accumulation cannot explain this many forward passes without `update_teacher`.
MAX_PASSES_WITHOUT_UPDATE = 200
# A run of this many times `total_steps` has a burn-in and an EMA window that are much too short.
MAX_TOTAL_STEPS_FACTOR = 2


class TeacherStudent(nn.Module):
    """Trains `detector` (`.student`) on pseudo-labels from its exponential moving average (`.teacher`).

    Args:
        detector: A torchvision detector.
        total_steps: The number of optimizer steps, which scales the burn-in and the EMA window.
        burn_in: The number of initial steps in which `unlabeled` is ignored. Use 0 for a trained detector.
        threshold: A fixed score threshold for pseudo-boxes, instead of the adaptive per-class thresholds.
        min_score: The lower bound of the adaptive thresholds.
        unlabeled_weight: The factor on the unlabeled losses.
        ema_decay: A fixed EMA decay, instead of the one derived from `total_steps`.
        soft_targets: Whether to train on class probabilities instead of the top class. The default is True
            if `second_opinion` is set or stored labels are attached.
        views: Builds the weak and strong views of unlabeled images that are passed as tensors.
        second_opinion: A crop classifier that refines the classes of the pseudo-boxes.
        fixed_teacher: Labels the unlabeled images instead of the EMA teacher.

    Raises:
        UserError: If an argument is out of range, or has the wrong type.
    """

    def __init__(
        self,
        detector: nn.Module,
        total_steps: int | None = None,
        *,
        burn_in: int | None = None,
        threshold: float | None = None,
        min_score: float | None = None,
        unlabeled_weight: float = 1.0,
        ema_decay: float | None = None,
        soft_targets: bool | None = None,
        views: Views | None = None,
        second_opinion: OnlineCropClassifier | None = None,
        fixed_teacher: OfflineTeacher | None = None,
    ) -> None:
        super().__init__()
        _validate_range(1, math.inf, total_steps=total_steps)
        _validate_range(0, math.inf, burn_in=burn_in, unlabeled_weight=unlabeled_weight)
        _validate_range(0, 1, threshold=threshold, min_score=min_score, ema_decay=ema_decay)
        if burn_in is not None and burn_in != int(burn_in):
            raise UserError(f"burn_in is {burn_in}. It must be an integer number of steps.")
        adapter = build_adapter(detector)
        for message in adapter.compatibility_warnings:
            warnings.warn(message, stacklevel=2)
        num_classes = adapter.num_classes or 1
        _validate_components(num_classes, views, second_opinion, fixed_teacher)
        _match_gradient_strides(detector)
        self.student = detector
        teacher = copy.deepcopy(detector).float()
        self._modules["teacher"] = teacher
        # Detects direct changes to the teacher. It is None once the teacher no longer mirrors the student.
        self._mirrored_weight_norms: Tensor | None = _compute_weight_norms(teacher)
        has_crop_classifier = second_opinion is not None
        # Soft labels from the EMA teacher alone add no information to the student's own predictions.
        use_soft_labels = has_crop_classifier if soft_targets is None else soft_targets
        self.labeler = PseudoLabeler(num_classes, threshold, min_score, has_crop_classifier, use_soft_labels)
        self.labeler.to(adapter.device)
        self._soft_targets = soft_targets
        self.crop_classifier = second_opinion
        self.fixed_teacher = fixed_teacher
        self.stored_labels: StoredLabels | None = None
        self.temporal_smoother = TemporalSmoother(num_classes)
        self.schedule = TeacherSchedule(total_steps or DEFAULT_TOTAL_STEPS, burn_in)
        self.views = views or Views(*adapter.image_size, fixed_size=adapter.fixed_size)
        self.unlabeled_weight = unlabeled_weight
        self.ema_decay = ema_decay
        # This applies to the EMA teacher only. The boxes of `fixed_teacher` are always regression targets.
        self.use_pseudo_box_regression = not adapter.has_regression_drift
        self.pseudo_boxes_per_image = torch.zeros(())  # The mean accepted count in the last forward pass.
        self._copy_paste = Paster.from_settings(self.views.settings)
        self._pseudo_label_cache = PseudoLabelCache()
        self._passes_since_update = 0
        self.train()

    @property
    def teacher(self) -> nn.Module:
        """The EMA of the student: an ordinary detector, with the same trainable parameters."""
        self._mirror_student()
        return self._registered_teacher

    @property
    def _registered_teacher(self) -> nn.Module:
        return cast("nn.Module", self._modules["teacher"])

    @property
    def is_teaching(self) -> bool:
        """Whether burn-in is over. Until then, a training loop need not load unlabeled images."""
        return self.schedule.is_burn_in_over

    def forward(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Mapping[str, Any]] | None = None,
        unlabeled: Sequence[Tensor | ViewPair] | None = None,
    ) -> dict[str, Tensor] | list[dict[str, Tensor]]:
        """Compute the losses in training mode, or the teacher's detections in evaluation mode.

        Args:
            images: Labeled images of shape (3, H, W).
            targets: One dict per image, with `boxes` (N, 4) in xyxy pixels and `labels` (N,) in 1..K.
            unlabeled: Unlabeled images of shape (3, H, W), or their weak and strong views.

        Returns:
            In training mode, the detector's scalar losses. After burn-in, each has a counterpart for
            `unlabeled` with the prefix `unlabeled_`. In evaluation mode, one dict of detections per image.
        """
        if not self.training:
            return build_adapter(self.teacher).detect(images)
        if targets is None:
            raise UserError("targets is required in training mode. For detections, call model.eval() first.")
        self._count_forward_pass()
        self._mirror_student()
        self._mirrored_weight_norms = None
        student = build_adapter(self.student)
        ground_truth = build_labeled_targets(images, targets, student.num_classes, student.device)
        self.labeler.update_labeled_counts(ground_truth.labels, get_unpasted_mask(targets, ground_truth))
        self.pseudo_boxes_per_image = torch.zeros((), device=student.device)
        if unlabeled is None or len(unlabeled) == 0 or not self.is_teaching:
            return student.compute_losses(images, ground_truth, [len(images)])[0]

        pairs = [image if isinstance(image, ViewPair) else self.views.pair(image) for image in unlabeled]
        pseudo_targets = self._pseudo_label_cache.get_targets(
            pairs, self.schedule.step, self._compute_pseudo_targets
        )
        self.pseudo_boxes_per_image = pseudo_targets.accepted_mask.sum() / len(pairs)
        strong_images, pseudo_targets = self._copy_paste.paste_into_batch(
            [pair.strong.image for pair in pairs], pseudo_targets
        )
        labeled_losses, unlabeled_losses = student.compute_losses(
            [*images, *strong_images], ground_truth.concatenate(pseudo_targets), [len(images), len(pairs)]
        )
        return labeled_losses | {
            f"unlabeled_{name}": self.unlabeled_weight * loss for name, loss in unlabeled_losses.items()
        }

    @torch.no_grad()
    def pseudo_label(self, images: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        """Return the teacher's pseudo-boxes for unaugmented `images`, without changing any state.

        This is for inspection. Training gets its pseudo-labels from `_compute_pseudo_targets`.

        Returns:
            One dict per image, with `boxes` (N, 4), `labels`, `scores`, `trusted` (whether the box is
            accepted) and `position_trust` (its regression weight), each of shape (N,).
        """
        pairs = [ViewPair(view, view) for view in map(build_identity_view, images)]
        pseudo_boxes = self._predict_pseudo_boxes(pairs)
        accepted_mask = self.labeler.build_targets(pseudo_boxes).accepted_mask
        fields = {
            "boxes": pseudo_boxes.boxes,
            "labels": pseudo_boxes.labels,
            "scores": pseudo_boxes.scores,
            "trusted": accepted_mask,
            "position_trust": pseudo_boxes.reg_weight * accepted_mask,
        }
        return [
            {name: tensor[index][valid_mask] for name, tensor in fields.items()}
            for index, valid_mask in enumerate(pseudo_boxes.valid_mask)
        ]

    def attach_stored_labels(
        self, stored_labels: StoredLabels, object_bank: ObjectBank | None = None
    ) -> None:
        """Fuse the offline labeler's boxes with the EMA teacher's from now on, and paste `object_bank`."""
        self._copy_paste.object_bank = object_bank
        self.stored_labels = stored_labels
        self.labeler.relax_thresholds()
        self.labeler.use_soft_labels = self._soft_targets is not False

    def pseudo_label_stats(self) -> PseudoLabelStats:
        """Return the pseudo-label counts since the start of training, and the current thresholds."""
        return self.labeler.get_stats()

    @torch.no_grad()
    def update_teacher(self) -> None:
        """Apply one EMA update to the teacher. Call it after every optimizer step, including in burn-in.

        Raises:
            FloatingPointError: If a weight of the student is not finite.
        """
        self._mirrored_weight_norms = None
        # torch selects its foreach kernels only for plain tensors, hence `detach`.
        weights = [weight.detach() for weight in self.student.parameters() if weight.requires_grad]
        if weights and not torch.nn.utils.get_total_norm(weights).isfinite():
            raise FloatingPointError(
                "The student's weights are no longer finite, so the teacher was not updated. "
                "Skip the optimizer step when the loss is not finite, or lower the learning rate."
            )
        ema_update(self.teacher, self.student, self.schedule.get_ema_decay(self.ema_decay))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.labeler.synchronize()
        self.schedule.step += 1
        self._passes_since_update = 0
        self._warn_if_past_total_steps()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Omit the teacher, so that `parameters()`, optimizers and DDP see only the student's weights.

        Unlike freezing, this leaves the teacher trainable afterwards. `to` and `state_dict` still include it.
        """
        teacher_modules = set(self._registered_teacher.modules())
        return (pair for pair in super().named_modules(*args, **kwargs) if pair[1] not in teacher_modules)

    def train(self, mode: bool = True) -> Self:
        """Set the student's mode. The teacher always stays in evaluation mode."""
        super().train(mode)
        self.teacher.eval()
        return self

    def get_extra_state(self) -> dict[str, Any]:
        self._mirror_student()  # `state_dict` reads the teacher's weights next
        return {
            "step": self.schedule.step,
            "total_steps": self.schedule.total_steps,
            "threshold": self.labeler.threshold,
            "recent": self._pseudo_label_cache.state_dict(),
            "patches": self._copy_paste.state_dict(),
            "timeline": self.temporal_smoother.state_dict(),
            "opinions": self.crop_classifier and self.crop_classifier.state_dict(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        crop_classifier_state = state["opinions"]
        if bool(crop_classifier_state) != bool(self.crop_classifier):
            raise UserError(
                f"The state was saved {'with' if crop_classifier_state else 'without'} a crop classifier. "
                "Resume with the original value of second_opinion, or start a new run."
            )
        self._mirrored_weight_norms = None
        self.schedule.step = state["step"]
        self.schedule.total_steps = state["total_steps"]
        self.labeler.threshold = state["threshold"]
        self._pseudo_label_cache.load_state_dict(state["recent"], build_adapter(self.student).device)
        self._copy_paste.load_state_dict(state["patches"])
        self.temporal_smoother.load_state_dict(state["timeline"])
        if self.crop_classifier:
            self.crop_classifier.load_state_dict(crop_classifier_state)

    def _compute_pseudo_targets(self, pairs: Sequence[ViewPair]) -> Targets:
        """Return thresholded pseudo-labels in the pixels of the weak views of `pairs`."""
        targets = self.labeler(self._predict_pseudo_boxes(pairs))
        if self.fixed_teacher and not self.fixed_teacher.covers_all_classes:
            targets = replace(targets, has_background=torch.zeros_like(targets.has_background))
        return targets

    def _predict_pseudo_boxes(self, pairs: Sequence[ViewPair]) -> PseudoBoxes:
        """Run the teacher on the weak views, then NMS, box voting, class refinement and label fusion."""
        min_score = self.labeler.min_candidate_score
        if self.fixed_teacher:
            pseudo_boxes = self.fixed_teacher.predict_pseudo_boxes(pairs, min_score)
        else:
            weak_images = [pair.weak.image for pair in pairs]
            candidates = build_adapter(self.teacher).predict_candidates(weak_images, min_score)
            pseudo_boxes = apply_nms_and_box_voting(candidates, min_score)
            if not self.use_pseudo_box_regression:
                pseudo_boxes = pseudo_boxes._replace(reg_weight=torch.zeros_like(pseudo_boxes.reg_weight))
        stored, is_covered = (
            self.stored_labels.load_pseudo_boxes(pairs) if self.stored_labels else (None, [False])
        )
        # The offline labeler has already applied the crop classifier to the images that it covers.
        if self.crop_classifier and not all(is_covered):
            pseudo_boxes = self.crop_classifier.refine_labels(pseudo_boxes, pairs)
        if stored and any(is_covered):
            device = pseudo_boxes.boxes.device  # The model may have moved since the labels were attached.
            stored = PseudoBoxes(*(values.to(device) for values in stored))
            covered_mask = to_device(torch.tensor(is_covered), device)
            pseudo_boxes = fuse_with_stored_labels(pseudo_boxes, stored, covered_mask)
        return self.temporal_smoother.refine_labels(pseudo_boxes, pairs)

    def _mirror_student(self) -> None:
        """Until training starts, copy the student's weights, which may be loaded after wrapping.

        Weights that were loaded into the teacher itself are kept.
        """
        if (expected_norms := self._mirrored_weight_norms) is None:
            return
        teacher = self._registered_teacher
        if torch.allclose(_compute_weight_norms(teacher), expected_norms):
            ema_update(teacher, self.student, decay=0)
            self._mirrored_weight_norms = _compute_weight_norms(teacher)
        else:
            self._mirrored_weight_norms = None

    def _warn_if_past_total_steps(self) -> None:
        schedule = self.schedule
        uses_total_steps = schedule.burn_in is None or self.ema_decay is None
        if uses_total_steps and schedule.step == MAX_TOTAL_STEPS_FACTOR * schedule.total_steps + 1:
            warnings.warn(
                f"update_teacher() was called {schedule.step:,} times, but total_steps is "
                f"{schedule.total_steps:,}, so the burn-in and the EMA window are too short for this run. "
                "Pass the number of optimizer steps in all epochs as total_steps.",
                stacklevel=4,  # past torch.no_grad
            )

    def _count_forward_pass(self) -> None:
        self._passes_since_update += 1
        if self._passes_since_update == MAX_PASSES_WITHOUT_UPDATE:
            warnings.warn(
                f"update_teacher() was not called in the last {MAX_PASSES_WITHOUT_UPDATE} training passes, "
                "so the teacher is not learning. Call it after each optimizer.step().",
                stacklevel=2,
            )


def _match_gradient_strides(detector: nn.Module) -> None:
    """Give depthwise and 1x1 convolutions the channels-last strides of their gradients, as DDP expects.

    Their weights stay contiguous, since both memory formats order them alike.
    """
    for module in detector.modules():
        if isinstance(module, nn.Conv2d) and (module.weight.shape[1] == 1 or module.kernel_size == (1, 1)):
            module.to(memory_format=torch.channels_last)


def _compute_weight_norms(detector: nn.Module) -> Tensor:
    """Return the (P,) norms on the CPU, in float64 so that they do not depend on the device."""
    return torch.stack([weight.detach().cpu().double().norm() for weight in detector.parameters()])


def _validate_components(num_classes: int, views: Any, crop_classifier: Any, fixed_teacher: Any) -> None:
    if views is not None and not isinstance(views, Views):
        raise UserError(f"views is {format_value(views)}. Pass a semidet.augment.Views, or omit it.")
    if fixed_teacher is not None and not all(
        hasattr(fixed_teacher, name) for name in ("predict_pseudo_boxes", "covers_all_classes")
    ):
        raise UserError(
            f"fixed_teacher is {format_value(fixed_teacher)}, not the object that `semidet.train` builds. "
            "To learn from a saved model, pass it as `teacher` to `semidet.train`."
        )
    if crop_classifier is None:
        return
    if not isinstance(crop_classifier, OnlineCropClassifier):
        raise UserError(
            f"second_opinion is {format_value(crop_classifier)}, not the OnlineCropClassifier that "
            "`semidet.train` builds from the setting of that name. Omit it."
        )
    if crop_classifier.classifier.num_classes != num_classes:
        raise UserError(
            f"second_opinion has {crop_classifier.classifier.num_classes} classes, and the detector has "
            f"{num_classes} without background. Fit both to the same labels."
        )


def _validate_range(min_value: float, max_value: float, **arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not min_value <= value <= max_value:
            expected = (
                f"at least {min_value}" if max_value == math.inf else f"from {min_value} to {max_value}"
            )
            raise UserError(f"{name} is {value}. It must be {expected}.")
