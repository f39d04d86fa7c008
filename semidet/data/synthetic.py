"""Synthetic scenes for the demo: shapes of random color and size on a cluttered background."""

import json
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

IMAGE_SIZE = 128
MAX_ROTATION = 0.3  # radians
SHAPES = ("disc", "square", "triangle", "star")


def write_unlabeled_scenes(
    directory: Path, image_count: int, rng: np.random.Generator
) -> list[list[tuple[int, list[int]]]]:
    """Write `image_count` scenes, and return each one's objects as (category id, xywh box)."""
    directory.mkdir(parents=True)
    # Sampling without replacement balances the classes even in a few images.
    shape_indices = (int(shape) for _ in repeat(None) for shape in rng.permutation(len(SHAPES)))
    objects = []
    for index in range(image_count):
        image, scene_objects = _render_scene(rng, shape_indices)
        (directory / f"{index}.png").write_bytes(cv2.imencode(".png", image)[1].tobytes())
        objects.append(scene_objects)
    return objects


def write_labeled_scenes(directory: Path, image_count: int, rng: np.random.Generator) -> Path:
    """Write `image_count` scenes into `directory`, and return the path of their COCO file next to it."""
    scenes = write_unlabeled_scenes(directory, image_count, rng)
    objects = [
        (image_id, *annotation)
        for image_id, scene_objects in enumerate(scenes)
        for annotation in scene_objects
    ]
    coco = {
        "images": [
            {
                "id": image_id,
                "file_name": f"{directory.name}/{image_id}.png",
                "width": IMAGE_SIZE,
                "height": IMAGE_SIZE,
            }
            for image_id in range(image_count)
        ],
        "annotations": [
            {"id": index, "image_id": image_id, "category_id": category_id, "bbox": box}
            for index, (image_id, category_id, box) in enumerate(objects, 1)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(SHAPES, 1)],
    }
    path = directory.with_suffix(".json")
    path.write_text(json.dumps(coco))
    return path


def _render_scene(
    rng: np.random.Generator, shape_indices: Iterator[int]
) -> tuple[NDArray[np.uint8], list[tuple[int, list[int]]]]:
    background_color = rng.uniform(40, 215, 3)
    patches = np.clip(background_color + rng.normal(0, 20, (4, 4, 3)), 0, 255).astype(np.uint8)
    image = np.asarray(cv2.resize(patches, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC), np.uint8)
    for _ in range(rng.integers(2, 6)):
        start, end = rng.integers(0, IMAGE_SIZE, (2, 2)).tolist()
        cv2.line(image, start, end, rng.uniform(0, 255, 3).tolist(), int(rng.integers(1, 3)), cv2.LINE_AA)
    circles: list[tuple[NDArray[np.float64], float]] = []
    objects = []
    for _ in range(4):
        radius = rng.uniform(11, 24)
        center = rng.uniform(radius, IMAGE_SIZE - radius - 1, 2)
        if any(
            np.linalg.norm(center - other_center) < radius + other_radius
            for other_center, other_radius in circles
        ):
            continue
        shape = next(shape_indices)
        polygon = (
            (center + radius * _get_polygon(SHAPES[shape], rng.uniform(-MAX_ROTATION, MAX_ROTATION)))
            .round()
            .astype(np.int32)
        )
        while np.linalg.norm((color := rng.uniform(0, 255, 3)) - background_color) < 110:
            pass
        cv2.fillPoly(image, [polygon], color.tolist(), cv2.LINE_AA)
        circles.append((center, radius))
        objects.append((shape + 1, list(cv2.boundingRect(polygon))))
    return image, objects


def _get_polygon(shape: str, rotation: float) -> NDArray[np.float64]:
    """Return the (k, 2) vertices of `shape` within the unit circle."""
    vertex_count = {"disc": 32, "square": 4, "triangle": 3, "star": 10}[shape]
    start_angle = np.pi / 4 if shape == "square" else -np.pi / 2
    angles = start_angle + rotation + np.arange(vertex_count) * 2 * np.pi / vertex_count
    radii = np.where(np.arange(vertex_count) % 2, 0.45, 1) if shape == "star" else np.ones(vertex_count)
    return np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
