"""Tiny datasets in the layouts of COCO and Pascal VOC."""

import json

import numpy as np
from PIL import Image

IDS = range(1010, 0, -10)  # Image 10 has only a crowd annotation, which leaves 100 eligible images.
VOC_OBJECT_XML = "<name>cat</name><bndbox><xmin>4</xmin><ymin>4</ymin><xmax>20</xmax><ymax>24</ymax></bndbox>"


def write_image(path, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((32, 32)).save(path)


def write_protocols(root):
    coco = root / "coco"
    voc = root / "VOCdevkit"
    rng = np.random.default_rng(0)
    (coco / "annotations").mkdir(parents=True)
    for split, ids in (("train2017", IDS), ("val2017", (1, 2, 3))):
        images = [{"id": n, "file_name": f"{n:012}.jpg", "width": 32, "height": 32} for n in ids]
        boxes = [
            {"id": n, "image_id": n, "category_id": 7, "bbox": [4, 4, 16, 20], "iscrowd": int(n == 10)}
            for n in ids
        ]
        labels = {"images": images, "annotations": boxes, "categories": [{"id": 7, "name": "cat"}]}
        (coco / f"annotations/instances_{split}.json").write_text(json.dumps(labels))
        for image in images:
            write_image(coco / split / image["file_name"], rng)
    for year, split, names in (
        ("2007", "trainval", "abc"),
        ("2007", "test", "de"),
        ("2012", "trainval", "fg"),
        ("2012", "other", "h"),
    ):
        for subdirectory in ("ImageSets/Main", "Annotations"):
            (voc / f"VOC{year}" / subdirectory).mkdir(parents=True, exist_ok=True)
        (voc / f"VOC{year}/ImageSets/Main/{split}.txt").write_text("\n".join(names))
        for name in names:
            write_image(voc / f"VOC{year}/JPEGImages/{name}.jpg", rng)
            (voc / f"VOC{year}/Annotations/{name}.xml").write_text(
                f"<annotation><object>{VOC_OBJECT_XML}</object></annotation>"
            )
