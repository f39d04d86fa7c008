"""torchvision's fine-tuning loop, with the four marked lines that add unlabeled images.

    detector = fasterrcnn_resnet50_fpn(weights="DEFAULT")
    detector.roi_heads.box_predictor = FastRCNNPredictor(1024, num_classes=3)
    teacher = finetune(detector, labeled, unlabeled)
    semidet.save(teacher, "my-model", class_names=["cat", "dog"])  # for predict, suggest and export

`labeled` is a Dataset of (image, target) as in torchvision's tutorial, and `unlabeled` is one of images.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import semidet


def finetune(detector: nn.Module, labeled: Dataset, unlabeled: Dataset, steps: int = 2000) -> nn.Module:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = semidet.TeacherStudent(detector, total_steps=steps).to(device)  # 1
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.005, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, steps, pct_start=0.1)

    def build_loader(dataset: Dataset) -> DataLoader:
        return DataLoader(dataset, 2, sampler=RandomSampler(dataset, num_samples=2 * steps), collate_fn=list)

    for batch, unlabeled_images in zip(build_loader(labeled), build_loader(unlabeled), strict=True):  # 2
        images, targets = zip(*batch, strict=True)
        losses = model(images, targets, unlabeled=unlabeled_images)  # 3
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        scheduler.step()
        model.update_teacher()  # 4
    return model.teacher
