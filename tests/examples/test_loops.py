"""The two examples of `TeacherStudent` in a custom training loop."""

import copy

import pytest
import torch
from pytorch_lightning import Trainer
from torch.testing import assert_close
from torch.utils.data import DataLoader

from examples.finetune import finetune
from examples.lightning_module import SemiSupervisedDetector
from tests.support import build_tiny_detector, make_random_batch


@pytest.fixture
def labeled():
    return list(zip(*make_random_batch([2, 1, 0, 3]), strict=True))


@pytest.fixture
def unlabeled():
    return [torch.rand(3, 70, 90) for _ in range(4)]


def test_finetune_reduces_loss_and_returns_torchvision_weights(labeled, unlabeled):
    detector = build_tiny_detector()
    images, targets = zip(*labeled, strict=True)
    initial_loss = sum(detector(images, targets).values())
    finetuned = build_tiny_detector()
    finetuned.load_state_dict(finetune(detector, labeled, unlabeled, steps=20).state_dict())
    assert sum(finetuned(images, targets).values()) < 0.95 * initial_loss


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")  # its advice on workers, devices and eval mode
def test_lightning_module_accumulates_updates_teacher_and_resumes(labeled, unlabeled, tmp_path):
    detector = build_tiny_detector()
    module, fresh = (
        SemiSupervisedDetector(instance, steps=4) for instance in (detector, copy.deepcopy(detector))
    )
    trainer = Trainer(
        max_steps=4,
        accumulate_grad_batches=2,
        accelerator="cpu",
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    datasets = {"labeled": labeled, "frames": unlabeled}
    trainer.fit(module, {name: DataLoader(data, 2, collate_fn=list) for name, data in datasets.items()})
    assert module.model.schedule.step == 4
    assert "unlabeled_loss_classifier" in trainer.callback_metrics
    assert not torch.equal(*(instance.model.teacher.rpn.head.cls_logits.bias for instance in (module, fresh)))
    fresh.load_state_dict(
        torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)["state_dict"]
    )
    assert fresh.model.schedule.step == 4
    assert_close(fresh.model.teacher.state_dict(), module.model.teacher.state_dict())
