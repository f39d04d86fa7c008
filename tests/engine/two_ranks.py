"""The function that each process of test_distributed.py runs. Spawned processes must be able to import it."""

from itertools import count
from unittest import mock

import torch

from semidet import TeacherStudent
from semidet.data.loader import LabeledSample
from semidet.engine.budget import Budget
from semidet.engine.hooks import LRScheduler
from semidet.engine.optimizer import build_optimizer
from semidet.engine.trainer import HookBase, Trainer
from semidet.modeling.build import freeze_stages
from semidet.modeling.families.faster_rcnn import share_box_regression
from semidet.utils.device import select_device
from tests.support import build_tiny_detector, make_random_batch

CPU = select_device("cpu", "float32")


class TeacherRecorder(HookBase):
    """Records this rank's pseudo-box count and flattened teacher weights after each step."""

    def __init__(self):
        self.box_counts = []
        self.teacher_weights = []

    def after_step(self):
        model = self.trainer.model
        self.box_counts.append(float(model.pseudo_boxes_per_image))
        self.teacher_weights.append(
            torch.cat([tensor.flatten() for tensor in model.teacher.state_dict().values()])
        )


def build_trainer(distributed, norm):
    torch.manual_seed(0)
    detector = build_tiny_detector(norm=norm, rois=8)
    detector.rpn.fg_bg_sampler.batch_size_per_image = 16
    freeze_stages(detector, 1)
    share_box_regression(detector)
    model = TeacherStudent(detector, 10, burn_in=0)
    return Trainer(model, build_optimizer(detector, 1e-3, 1e-3, 0.05, CPU), CPU, distributed)


def make_labeled_samples(box_counts):
    return [LabeledSample(*pair, "a.jpg") for pair in zip(*make_random_batch(box_counts), strict=True)]


def compute_gradients(distributed):
    """Return the gradients of one step on this rank's shard of four images."""
    trainer = build_trainer(distributed, "frozen")
    shard = make_labeled_samples([2, 1, 3, 2])[distributed.rank :: distributed.world_size]

    def sample_same_keys_for_every_image(shape, device):
        keys = torch.empty(shape[-1]).uniform_(generator=torch.Generator().manual_seed(0))
        return keys.expand(shape).clone()

    with mock.patch("torch.rand", sample_same_keys_for_every_image):
        trainer.fit(lambda: (shard, []), Budget(1), [LRScheduler()])
    parameters = trainer.model.student.named_parameters()
    return {name: parameter.grad for name, parameter in parameters if parameter.requires_grad}


def train_with_asymmetric_ranks(distributed):
    """Train while rank 1 has no pseudo-boxes, a non-finite second loss and a faster clock."""
    trainer = build_trainer(distributed, "live")
    model = trainer.model
    batches = []
    torch.manual_seed(distributed.rank)

    def next_batch():
        samples = make_labeled_samples([2 + distributed.rank])
        batches.append(samples)
        if distributed.rank == 1 and len(batches) == 2:
            samples[0].image.fill_(torch.nan)
        model.labeler.threshold = float(distributed.rank)
        return samples, [model.views.pair(torch.rand(3, 64, 96))]

    recorder = TeacherRecorder()
    trainer.fit(next_batch, Budget(4), [LRScheduler(), recorder])
    model.labeler.threshold = None
    results = {
        "batch_count": len(batches),
        "box_counts": recorder.box_counts,
        "teacher_weights": torch.stack(recorder.teacher_weights),
        "thresholds": model.pseudo_label_stats().thresholds,
        "regression_weight": model.teacher.roi_heads.box_predictor.bbox_pred.weight.detach(),
    }

    time_budget = Budget(seconds=4.5)
    clock = mock.Mock(monotonic=count(step=1 + 2 * distributed.rank).__next__)
    with mock.patch("semidet.engine.trainer.time", clock):
        trainer.reset_clock()
        trainer.fit(next_batch, time_budget, [LRScheduler()])
    return results | {"timed_steps": time_budget.completed_steps}


def run_scenarios(distributed):
    gradients = compute_gradients(distributed)
    return distributed.all_gather({"gradients": gradients, **train_with_asymmetric_ranks(distributed)})
