"""The CIFAR-10 example, on synthetic images."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from examples import fixmatch_cifar10 as example


def make_images(count):
    """Return noisy images (N, 3, 32, 32) that are red in class 0 and green in class 1."""
    classes = torch.arange(count) % 2
    images = torch.randint(60, (count, 3, 32, 32), dtype=torch.uint8)
    images[torch.arange(count), classes] += 150
    return images, classes


def build_small_model():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(3), nn.Linear(3, 10))


def test_parameter_count_matches_wide_resnet_28_2():
    model = example.build_wide_resnet_28_2()
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(1.47e6, rel=0.01)
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


def test_training_fits_synthetic_images_and_updates_ema():
    torch.manual_seed(0)
    images, classes = make_images(40)
    model = build_small_model()
    initial_weight = model[-1].weight.detach().clone()
    ema_model = example.train(model, images[:4], classes[:4], images, steps=25)
    assert torch.equal(model.eval()(images / 127.5 - 1).argmax(1), classes)
    assert (
        0 < (ema_model[-1].weight - initial_weight).norm() < 0.1 * (model[-1].weight - initial_weight).norm()
    )


def test_main_prints_loss_and_test_accuracy(monkeypatch, capsys):
    images, classes = make_images(20)
    dataset = SimpleNamespace(data=images.permute(0, 2, 3, 1).numpy(), targets=classes.tolist())
    monkeypatch.setattr(example, "CIFAR10", lambda root, train, download: dataset)
    monkeypatch.setattr(example, "build_wide_resnet_28_2", build_small_model)
    example.main(labels_per_class=2, steps=2)
    assert re.fullmatch(
        r"step 0: loss [\d.]+, accepted \d+%\ntest accuracy [\d.]+%\n", capsys.readouterr().out
    )
