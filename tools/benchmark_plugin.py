"""Measure what the offline labeler's store adds to `TeacherStudent`, in a user's own training loop.

    python -m tools.benchmark_plugin DATA --out DIR [--steps 800] [--stride 4] [KEY=VALUE...]

DATA has the layout of `tools.benchmark_accuracy`. The detector is a torchvision `FasterRCNN` on
`resnet_fpn_backbone`, trained with AdamW. The settings are those of `AugmentSettings`. The store is reused.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

import semidet
from semidet.augment import AugmentSettings, Paster, Views
from semidet.config.parsing import parse_overrides
from semidet.modeling.weights import download_weights

IMAGE_SIZE = 192
IMAGES_PER_STREAM = 2
LEARNING_RATE = 4e-4
BURN_IN_DETECTOR_STEPS = 300


def build_detector(class_count: int) -> FasterRCNN:
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, returned_layers=[2, 3])
    backbone.body.load_state_dict(download_weights("resnet18.tv_in1k"), strict=False)
    return FasterRCNN(
        backbone,
        min_size=IMAGE_SIZE,
        max_size=IMAGE_SIZE,
        rpn_anchor_generator=AnchorGenerator(((12, 20), (32, 50), (80, 128)), ((0.5, 1.0, 2.0),) * 3),
        rpn_post_nms_top_n_train=128,
        rpn_post_nms_top_n_test=64,
        box_head=TwoMLPHead(256 * 7 * 7, 256),
        box_predictor=FastRCNNPredictor(256, class_count + 1),
        box_batch_size_per_image=48,
        box_score_thresh=0.001,
    )


def train_arm(options: argparse.Namespace, labels: Path, paths: list[Path], store: Path | None) -> float:
    """Return the teacher's AP in points. Without a `store`, the EMA teacher labels alone."""
    torch.manual_seed(options.seed)
    labeled = wrap_dataset_for_transforms_v2(CocoDetection(options.data / "images", labels))
    class_names = [category["name"] for category in labeled.coco.cats.values()]
    views = Views(IMAGE_SIZE, IMAGE_SIZE, AugmentSettings(**parse_overrides(options.settings)))
    model = semidet.TeacherStudent(build_detector(len(class_names)), options.steps, views=views)
    if store:
        unlabeled, augment = semidet.attach_pseudo_labels(model, store, paths, class_names)
    else:
        copy_paste = Paster()
        unlabeled = [Image.open(path).convert("RGB") for path in paths]

        def augment(*sample: object) -> tuple:
            return copy_paste.into_view(*views.labeled(*sample))

    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, options.steps, pct_start=0.1)
    loaders = [
        DataLoader(
            dataset,
            IMAGES_PER_STREAM,
            sampler=RandomSampler(dataset, num_samples=IMAGES_PER_STREAM * options.steps),
            collate_fn=list,
        )
        for dataset in (labeled, unlabeled)
    ]
    for batch, unlabeled_batch in zip(*loaders, strict=True):
        images, targets = zip(*(augment(*sample) for sample in batch), strict=True)
        optimizer.zero_grad()
        sum(model(images, targets, unlabeled=unlabeled_batch).values()).backward()
        optimizer.step()
        scheduler.step()
        model.update_teacher()
    output_directory = options.out / f"{'store' if store else 'ema'}-seed{options.seed}"
    semidet.save(model, output_directory, class_names, overwrite=True)
    return 100 * semidet.eval(options.data / "val.json", options.data / "images", output_directory)["AP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", choices=["ema", "store"], default=["ema", "store"])
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--stride", type=int, default=4, help="use every so many unlabeled images")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    labels, store = options.data / "labeled-0.json", options.out / "store"
    paths = sorted((options.data / "images/train").iterdir())[:: options.stride]
    if "store" in options.arms and not store.exists():
        semidet.autolabel(
            labels,
            paths,
            images=options.data / "images",
            out=options.out / "boxes.json",
            store=store,
            steps=BURN_IN_DETECTOR_STEPS,
        )
    for arm in options.arms:
        print(f"{arm}: {train_arm(options, labels, paths, store if arm == 'store' else None):.1f} mAP")


if __name__ == "__main__":
    main()
