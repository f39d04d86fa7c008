import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from semidet.data import load_validation_records
from semidet.evaluation import evaluate_detections
from semidet.evaluation.error_analysis import ErrorAnalysis
from semidet.experiments.monitoring.error_examples import EXAMPLES_PER_TYPE, render_error_examples
from semidet.structures.detections import Detections, Thresholds
from tests.evaluation.test_coco import make_ground_truth

IMAGE_SIZE = (2400, 1600)
OBJECT_BOX = (2000, 700, 2040, 740)


@pytest.fixture
def ground_truth(tmp_path):
    """Six large images, each with one small white object."""
    image = Image.new("L", IMAGE_SIZE)
    image.paste(255, OBJECT_BOX)
    content = make_ground_truth([(index, 1, [2000, 700, 40, 40]) for index in range(6)], range(6), (1, 2))
    for entry in content["images"]:
        entry["width"], entry["height"] = IMAGE_SIZE
        image.save(tmp_path / entry["file_name"])
    (tmp_path / "val.json").write_text(json.dumps(content))
    return load_validation_records(tmp_path / "val.json")


def render(ground_truth, label, scores, groups=None):
    detections = [
        Detections(np.array([OBJECT_BOX], float), np.array([score]), np.array([label]), ground_truth.classes)
        for score in scores
    ]
    analysis = ErrorAnalysis(evaluate_detections(ground_truth, detections), Thresholds(0.5))
    return render_error_examples(analysis, groups)


def test_small_object_fills_half_of_its_crop_at_full_resolution(ground_truth):
    examples = render(ground_truth, 2, [0.6, 0.9, 0.7, 0.8, 0.95, 0.55])
    assert [key for key, entries in examples.items() if entries] == ["class"]
    assert [example["image_id"] for example in examples["class"]] == [4, 1, 3, 2]
    crop = examples["class"][0]["crop"]
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(crop["jpeg"])))) > 127
    assert pixels.shape[:2] == (80, 80) and pixels[20:60, 20:60].all() and pixels.mean() == 0.25
    assert [(box["kind"], box["box"]) for box in crop["boxes"]] == [
        ("missed", [25, 25, 75, 75]),
        ("wrong", [25, 25, 75, 75]),
    ]


def test_groups_repeat_last_and_deleted_images_are_skipped(ground_truth, tmp_path):
    (tmp_path / "1.jpg").unlink()
    examples = render(ground_truth, 1, [0.01, 0.1, 0.2, 0.3, 0.4, 0.45], np.array([0, 0, 0, 0, 1, 2]))
    assert [example["image_id"] for example in examples["missed"]] == [0, 4, 5]
    assert len(examples["missed"]) == EXAMPLES_PER_TYPE - 1
