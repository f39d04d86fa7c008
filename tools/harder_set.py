"""Make a harder variant of a benchmark dataset: fewer labels, or uninformative unlabeled images.

    python -m tools.harder_set DATA OUT [--labeled N] [--foreign OTHER | --empty]

DATA, OTHER and OUT have the layout of `tools.benchmark_accuracy`, except that with --foreign or --empty, OUT
has no hidden labels. Images are symlinked.
"""

import argparse
import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

NUM_UNLABELED_IMAGES = 2000
OUT_OF_DISTRIBUTION_FRACTION = 0.8
MIN_BACKGROUND_FRACTION = 0.2  # of an image's shorter side


def subsample_labels(labels: dict, count: int) -> dict:
    """Keep `count` images, selected round-robin over the classes so that none is lost."""
    classes = {box["image_id"]: box["category_id"] for box in labels["annotations"]}
    class_counts = Counter()
    ranks = {}
    for image in np.random.default_rng(0).permutation(list(classes)).tolist():
        class_counts[classes[image]] += 1
        ranks[image] = class_counts[classes[image]]
    keep_ids = set(sorted(ranks, key=ranks.get)[:count])
    return labels | {
        "images": [image for image in labels["images"] if image["id"] in keep_ids],
        "annotations": [box for box in labels["annotations"] if box["image_id"] in keep_ids],
    }


def link_images(data: Path, count: int, unlabeled_directory: Path, prefix: str) -> None:
    paths = sorted((data / "images/train").iterdir())
    for index in np.random.default_rng(0).permutation(len(paths))[:count]:
        (unlabeled_directory / f"{prefix}-{paths[index].name}").symlink_to(paths[index].resolve())


def write_background_crops(data: Path, unlabeled_directory: Path) -> None:
    """Crop each image's largest corner square that is outside all boxes, and resize it to the image."""
    hidden_labels = json.loads((data / "train.json").read_text("utf-8"))
    boxes = defaultdict(list)
    for box in hidden_labels["annotations"]:
        x, y, width, height = box["bbox"]
        boxes[box["image_id"]].append((x, y, x + width, y + height))
    for image in (image for image in hidden_labels["images"] if image["id"] in boxes):
        image_boxes = np.array(boxes[image["id"]])
        size = np.array([image["width"], image["height"]])
        leading_margin = image_boxes[:, :2].min(0).max()
        trailing_margin = (size - image_boxes[:, 2:].max(0)).max()
        side = int(min(max(leading_margin, trailing_margin), size.min()))
        if side >= MIN_BACKGROUND_FRACTION * size.min():
            corner = np.zeros(2, int) if leading_margin >= trailing_margin else size - side
            with Image.open(data / "images" / image["file_name"]) as source_image:
                crop = source_image.crop(np.r_[corner, corner + side].tolist()).resize(source_image.size)
            crop.save(unlabeled_directory / f"empty-{image['id']}.jpg", quality=90)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--labeled", type=int, help="images to keep in each fold")
    replacement = parser.add_mutually_exclusive_group()
    replacement.add_argument(
        "--foreign", type=Path, metavar="OTHER", help="source of 80%% of unlabeled images"
    )
    replacement.add_argument("--empty", action="store_true", help="unlabeled images contain only background")
    options = parser.parse_args(arguments)
    data = options.data.resolve()
    output_directory = options.out
    unlabeled_directory = output_directory / "images/train"
    unlabeled_directory.parent.mkdir(parents=True)
    for name in ("images/val", "val.json"):
        (output_directory / name).symlink_to(data / name)
    replaces_unlabeled = options.foreign or options.empty
    for path in data.glob("labeled-*.json"):
        labels = json.loads(path.read_text("utf-8"))
        labels = subsample_labels(labels, options.labeled) if options.labeled else labels
        if replaces_unlabeled:  # The labeled images move out of the unlabeled directory.
            (output_directory / "images/labeled").mkdir(exist_ok=True)
            for image in labels["images"]:
                source = data / "images" / image["file_name"]
                name = f"labeled/{Path(image['file_name']).name}"
                image["file_name"] = name
                shutil.copyfile(source, output_directory / "images" / name)
        (output_directory / path.name).write_text(json.dumps(labels))
    if not replaces_unlabeled:
        for name in ("images/train", "train.json"):
            (output_directory / name).symlink_to(data / name)
        return
    unlabeled_directory.mkdir()
    if options.empty:
        write_background_crops(data, unlabeled_directory)
    else:
        out_of_distribution_count = round(OUT_OF_DISTRIBUTION_FRACTION * NUM_UNLABELED_IMAGES)
        link_images(options.foreign, out_of_distribution_count, unlabeled_directory, "foreign")
        link_images(data, NUM_UNLABELED_IMAGES - out_of_distribution_count, unlabeled_directory, "own")


if __name__ == "__main__":
    main()
