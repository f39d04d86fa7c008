import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import semidet
from semidet import UserError
from tests.support import build_tiny_detector

CLASS_NAMES = ["ant", "bee", "a,b"]
IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


def predict_with(**options):
    torch.manual_seed(0)
    predictor = semidet.load(build_tiny_detector(), class_names=CLASS_NAMES, **options)
    return predictor.predict(IMAGE, threshold=0)


@pytest.mark.parametrize("iou", [0.2, 0.6])
def test_iou_is_the_most_overlap_within_a_class(iou):
    detections = predict_with(iou=iou, classes="ant")
    boxes = torch.from_numpy(detections.boxes)
    assert iou - 0.1 < box_iou(boxes, boxes).fill_diagonal_(0).max() <= iou


@pytest.mark.parametrize(
    ("classes", "expected"),
    [("ant", {"ant"}), ("ant, 2", {"ant", "bee"}), (["a,b"], {"a,b"}), ([2, "ant"], {"ant", "bee"})],
)
def test_classes_are_selected_by_name_or_id(classes, expected):
    assert set(predict_with(classes=classes).names) == expected


def test_max_detections_keeps_the_top_scores_of_the_selected_classes():
    all_scores = predict_with(classes="bee").scores
    assert len(all_scores) > 2
    assert predict_with(classes="bee", max_detections=2).scores.tolist() == all_scores[:2].tolist()
    assert len(predict_with(max_detections=110)) == 110


@pytest.mark.parametrize("options", [{"iou": 50}, {"max_detections": 0}, {"classes": "cow"}, {"classes": []}])
def test_invalid_option_is_rejected_by_name(options):
    with pytest.raises(UserError, match=f"`{next(iter(options))}`"):
        predict_with(**options)


def test_draw_needs_no_output_path(tmp_path):
    detector = build_tiny_detector()
    summary = semidet.predict(detector, IMAGE, draw=tmp_path / "drawn")
    assert sorted(tmp_path.rglob("*")) == [summary.path, tmp_path / "drawn/image-0.jpg"]
    with pytest.raises(UserError, match="Pass `out`, `draw` or both"):
        semidet.predict(detector, IMAGE)
