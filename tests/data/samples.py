"""Synthetic images and videos, and writers of the same labels in each annotation format."""

import json
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import escape, quoteattr

import cv2
import numpy as np
from PIL import Image

from semidet.data import DataSettings, prepare_training_data

WIDTH = 96
HEIGHT = 64
BOX = (10, 20, 40, 50)


def make_scene(seed, size=(WIDTH, HEIGHT)):
    """Return a smooth random RGB image. Images of different seeds are not near-duplicates."""
    patches = np.random.default_rng(seed).integers(30, 220, (8, 12, 3), dtype=np.uint8)
    return cv2.resize(patches, size, interpolation=cv2.INTER_LINEAR)


def add_square(image, x, y, side=8, color=255):
    image = image.copy()
    image[y : y + side, x : x + side] = color
    return image


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_file(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    path.write_bytes(text.encode(encoding))
    return path


def write_scenes(directory, file_names, first_seed=0):
    for seed, name in enumerate(file_names, first_seed):
        save_image(directory / name, make_scene(seed))


def write_video(path, frames, rate=10, codec="MJPG"):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path


# `labels` maps each image's name to its objects: a class name and (x1, y1, x2, y2).


def list_class_names(labels):
    return sorted({name for objects in labels.values() for name, _ in objects})


def make_coco_document(labels):
    class_names = list_class_names(labels)
    objects = [
        (image_id, *item)
        for image_id, image_objects in enumerate(labels.values(), 1)
        for item in image_objects
    ]
    return {
        "images": [{"id": image_id, "file_name": name} for image_id, name in enumerate(labels, 1)],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": class_names.index(name) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            for annotation_id, (image_id, name, (x1, y1, x2, y2)) in enumerate(objects, 1)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(class_names, 1)],
    }


def format_voc_object(name, box, extra=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object>{extra}<name>{escape(name)}</name>\n<bndbox>{corners}</bndbox></object>\n"


def write_coco(directory, labels):
    return write_file(directory / "labels.json", make_coco_document(labels))


def write_voc(directory, labels):
    for image, objects in labels.items():
        text = "".join(format_voc_object(*item) for item in objects)
        write_file(
            directory / "Annotations" / f"{Path(image).stem}.xml", f"<annotation>\n{text}</annotation>\n"
        )
    return directory / "Annotations"


def format_yolo_row(index, box):
    x1, y1, x2, y2 = np.divide(box, (WIDTH, HEIGHT) * 2)
    return f"{index} {(x1 + x2) / 2:.7f} {(y1 + y2) / 2:.7f} {x2 - x1:.7f} {y2 - y1:.7f}\n"


def write_yolo(directory, labels):
    class_names = list_class_names(labels)
    write_file(directory / "classes.txt", "\n".join(class_names))
    for image, objects in labels.items():
        rows = "".join(format_yolo_row(class_names.index(name), box) for name, box in objects)
        write_file(directory / "labels" / f"{Path(image).stem}.txt", rows)
    return directory / "labels"


def write_labelme(directory, labels):
    for image, objects in labels.items():
        shapes = [
            {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, box in objects
        ]
        content = {"shapes": shapes, "imagePath": f"..\\images\\{image}"}
        write_file(directory / "labelme" / f"{Path(image).stem}.json", content)
    return directory / "labelme"


def write_cvat(directory, labels):
    lines = ['<?xml version="1.0" encoding="utf-8"?>', "<annotations>"]
    for image_id, (image, objects) in enumerate(labels.items()):
        lines.append(f'<image id="{image_id}" name={quoteattr(image)} width="{WIDTH}" height="{HEIGHT}">')
        for name, (x1, y1, x2, y2) in objects:
            lines.append(f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>')
        lines.append("</image>")
    return write_file(directory / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def make_label_studio_rectangle(name, box):
    x1, y1, x2, y2 = np.divide(box, (WIDTH, HEIGHT) * 2) * 100
    value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rectanglelabels": [name]}
    return {"original_width": WIDTH, "original_height": HEIGHT, "value": value}


def write_label_studio(directory, labels):
    tasks = [
        {
            "id": task_id,
            "data": {"image": f"/data/upload/1/0a1b2c3d-{quote(image)}"},
            "annotations": [{"result": [make_label_studio_rectangle(*item) for item in objects]}],
        }
        for task_id, (image, objects) in enumerate(labels.items(), 1)
    ]
    return write_file(directory / "project.json", tasks)


WRITERS = [write_coco, write_voc, write_yolo, write_labelme, write_cvat, write_label_studio]


def write_labeled_images(directory, images, boxes=None):
    """Save `images` (by file name) with one "cat" box each, and return the path of their COCO file."""
    for name, image in images.items():
        save_image(directory / "images" / name, image)
    return write_coco(directory, {name: [("cat", (boxes or {}).get(name, BOX))] for name in images})


def make_scenes(seeds):
    return {f"scene{seed}.png": make_scene(seed) for seed in seeds}


def prepare_data(labeled, unlabeled=(), val=None, images=None, **settings):
    return prepare_training_data(labeled, unlabeled, val, images, DataSettings(**settings))


def get_file_names(records):
    return [Path(record.path).name for record in records or ()]


def get_labels_by_file_name(records):
    """Return `records` in the structure of `labels`."""
    return {
        Path(record.path).name: [
            (records.classes.names[label - 1], tuple(round(value, 2) for value in box))
            for label, box in zip(record.labels, record.boxes.tolist(), strict=True)
        ]
        for record in records
    }
