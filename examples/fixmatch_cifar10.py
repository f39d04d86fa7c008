"""FixMatch on CIFAR-10 with the paper's settings: python examples/fixmatch_cifar10.py"""

import copy
import math

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torchvision.datasets import CIFAR10

from semidet.augment import strong_augment, weak_augment
from semidet.ema import ema_update
from semidet.losses import fixmatch_loss


class Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.skip = (
            nn.Identity()
            if in_channels == out_channels
            else nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
        )
        self.body = nn.Sequential()
        for width, step in (in_channels, stride), (out_channels, 1):
            convolution = nn.Conv2d(width, out_channels, 3, step, 1, bias=False)
            self.body.extend([nn.BatchNorm2d(width), nn.LeakyReLU(0.1), convolution])

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


def build_wide_resnet_28_2() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1, bias=False)]
    for in_channels, width, stride in (16, 32, 1), (32, 64, 2), (64, 128, 2):
        layers += [Block(in_channels, width, stride), *(Block(width, width, 1) for _ in range(3))]
    layers += [nn.BatchNorm2d(128), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(128, 10))


def train(
    model: nn.Module, images: Tensor, labels: Tensor, unlabeled: Tensor, steps: int = 2**20
) -> nn.Module:
    """Train and return the EMA of `model`. Images are uint8 (N, 3, 32, 32), on the model's device."""
    ema_model = copy.deepcopy(model).eval()
    groups: list[dict] = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 5e-4},
        {"params": [p for p in model.parameters() if p.ndim <= 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.03, momentum=0.9, nesterov=True)
    scheduler = LambdaLR(optimizer, lambda step: math.cos(7 * math.pi * step / (16 * steps)))
    for step in range(steps):
        indices = torch.randint(len(images), (64,))
        batch = unlabeled[torch.randint(len(unlabeled), (7 * 64,))]
        views = [weak_augment(images[indices]), weak_augment(batch), strong_augment(batch)]
        logits, weak, strong = model(torch.cat(views) / 127.5 - 1).split([len(view) for view in views])
        loss = fixmatch_loss(logits, labels[indices], weak, strong, threshold=0.95, unlabeled_weight=1.0)
        optimizer.zero_grad()
        loss.total.backward()
        optimizer.step()
        scheduler.step()
        ema_update(ema_model, model, decay=0.999)
        if step % 1024 == 0:
            print(f"step {step}: loss {loss.total.item():.3f}, accepted {loss.accepted.item():.0%}")
    return ema_model


def main(labels_per_class: int = 25, steps: int = 2**20) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    splits = [CIFAR10("runs/cifar10", train=is_train, download=True) for is_train in (True, False)]
    train_images, test_images = (
        torch.tensor(split.data, device=device).permute(0, 3, 1, 2) for split in splits
    )
    train_labels, test_labels = (torch.tensor(split.targets, device=device) for split in splits)
    labeled = torch.cat([(train_labels == k).nonzero()[:labels_per_class, 0] for k in range(10)])
    model = train(
        build_wide_resnet_28_2().to(device), train_images[labeled], train_labels[labeled], train_images, steps
    )
    with torch.no_grad():
        predicted = torch.cat([model(batch / 127.5 - 1).argmax(1) for batch in test_images.split(500)])
    print(f"test accuracy {(predicted == test_labels).float().mean():.2%}")


if __name__ == "__main__":
    main()
