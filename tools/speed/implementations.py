"""One semi-supervised step and one prediction, by semidet and by stock torchvision.

Both make their views inside the step, with the same code, and use the peer's SGD and EMA settings.
"""

import copy

import torch
from torch import Tensor, nn

from semidet import TeacherStudent
from semidet.augment import ViewPair, Views, transform_boxes
from semidet.modeling import build_adapter

EMA_DECAY = 0.999

Target = dict[str, Tensor]


def build_sgd(detector: nn.Module, **options: bool) -> torch.optim.SGD:
    # This learning rate leaves the scores, and therefore the work per step, constant.
    parameters = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    return torch.optim.SGD(parameters, lr=1e-6, momentum=0.9, weight_decay=1e-4, **options)


class Implementation:
    views: Views

    def make_views(self, images: list[Tensor], targets: list[Target], unlabeled: list[Tensor]) -> tuple:
        """Return the arguments of `train_step`, which returns the number of pseudo-boxes per image."""
        images, targets = zip(*map(self.views.labeled, images, targets, strict=True), strict=True)
        return images, targets, [self.views.pair(image) for image in unlabeled]


class SemidetImplementation(Implementation):
    """`TeacherStudent` in a custom training loop."""

    def __init__(self, detector: nn.Module, threshold: float, autocast: torch.autocast) -> None:
        detector.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model = TeacherStudent(detector, burn_in=0, threshold=threshold, ema_decay=EMA_DECAY)
        self.optimizer = build_sgd(detector, fused=True)
        self.autocast = autocast
        self.views = self.model.views

    def train_step(self, images: list[Tensor], targets: list[Target], pairs: list[ViewPair]) -> Tensor:
        with self.autocast:
            losses = self.model.train()(images, targets, unlabeled=pairs)
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self.optimizer.step()
        self.model.update_teacher()
        return self.model.pseudo_boxes_per_image

    def predict(self, images: list[Tensor]) -> list[Target]:
        with self.autocast:
            return self.model.eval()(images)


class TorchvisionImplementation(Implementation):
    """A straightforward teacher-student step on unmodified torchvision."""

    def __init__(self, detector: nn.Module, threshold: float, autocast: torch.autocast) -> None:
        self.student = detector.train()
        self.teacher = copy.deepcopy(detector).eval().requires_grad_(False)
        self.optimizer = build_sgd(detector)
        self.autocast = autocast
        self.threshold = threshold
        self.views = Views(*build_adapter(detector).image_size)
        self.device = build_adapter(detector).device

    def train_step(self, images: list[Tensor], targets: list[Target], pairs: list[ViewPair]) -> Tensor:
        targets = [{key: value.to(self.device) for key, value in target.items()} for target in targets]
        pseudo_targets = []
        for pair, detections in zip(pairs, self.predict([pair.weak.image for pair in pairs]), strict=True):
            input_size = torch.tensor(pair.strong.image.shape[:0:-1], device=self.device)
            boxes, keep_mask = transform_boxes(
                detections["boxes"].float(), pair.weak_to_strong.to(self.device), input_size
            )
            keep_mask &= detections["scores"] >= self.threshold
            pseudo_targets.append({"boxes": boxes[keep_mask], "labels": detections["labels"][keep_mask]})
        with self.autocast:
            losses = self.student(
                self._to_float_images([*images, *(p.strong.image for p in pairs)]), targets + pseudo_targets
            )
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self.optimizer.step()
        with torch.no_grad():
            for teacher_parameter, student_parameter in zip(
                self.teacher.parameters(), self.student.parameters(), strict=True
            ):
                teacher_parameter.lerp_(student_parameter, 1 - EMA_DECAY)
        return torch.tensor(sum(len(target["labels"]) for target in pseudo_targets) / len(pseudo_targets))

    @torch.no_grad()
    def predict(self, images: list[Tensor]) -> list[Target]:
        with self.autocast:
            return self.teacher(self._to_float_images(images))

    def _to_float_images(self, images: list[Tensor]) -> list[Tensor]:
        return [image.to(self.device) / 255 for image in images]


IMPLEMENTATIONS = {"semidet": SemidetImplementation, "plain": TorchvisionImplementation}
