"""`TeacherStudent` as a LightningModule.

loaders = {
    "labeled": DataLoader(labeled, 4, shuffle=True, collate_fn=list),  # of (image, target)
    "frames": DataLoader(unlabeled, 4, shuffle=True, collate_fn=list),  # of unlabeled images
}
module = SemiSupervisedDetector(detector, steps=2000)
Trainer(max_steps=2000).fit(module, loaders)  # module.model.teacher is the trained detector
"""

from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

import semidet


class SemiSupervisedDetector(LightningModule):
    def __init__(self, detector: nn.Module, steps: int) -> None:
        super().__init__()
        self.model = semidet.TeacherStudent(detector, total_steps=steps)

    def training_step(self, batch: dict[str, list]) -> Tensor:
        images, targets = zip(*batch["labeled"], strict=True)
        losses = self.model(images, targets, unlabeled=batch["frames"])
        self.log_dict(losses, batch_size=len(images))
        return sum(losses.values())

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.model.update_teacher()  # Once per optimizer step, also with gradient accumulation.

    def transfer_batch_to_device(self, batch: Any, *_: Any) -> Any:
        return batch  # TeacherStudent augments on the CPU, and then moves the views to the device.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([w for w in self.model.student.parameters() if w.requires_grad], lr=1e-4)
