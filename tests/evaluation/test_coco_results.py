"""Results files of other tools and in other conventions."""

import json

import pytest

import semidet

BOXES = ([130, 30, 40, 40], [20, 10, 30, 20])
STEMS = ("002", "003", "001")  # as integers, each is the id of another image


@pytest.fixture
def evaluate(tmp_path):
    """Scores perfect results, after `change(stem, class_id, x, y, width, height)` has updated each entry."""
    images = [
        {"id": image_id, "file_name": f"{stem}.jpg", "width": 200, "height": 100}
        for image_id, stem in enumerate(STEMS, 1)
    ]
    annotations = [
        {
            "image_id": image_id,
            "category_id": class_id,
            "bbox": [x + 9 * image_id, y + 9 * image_id, width, height],
        }
        for image_id in (1, 2, 3)
        for class_id, (x, y, width, height) in enumerate(BOXES)
    ]
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(("cat", "dog", "bird"))]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "labels.json").write_text(json.dumps(labels))

    def compute_ap(change, **sections):
        entries = [
            entry
            | {"score": 0.9}
            | change(STEMS[entry["image_id"] - 1], entry["category_id"], *entry["bbox"])
            for entry in annotations
        ]
        (tmp_path / "results.json").write_text(json.dumps({"annotations": entries, **sections}))
        return semidet.evaluate(tmp_path / "labels.json", detections=tmp_path / "results.json")["AP"]

    return compute_ap


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "x1, y1, x2, y2] in pixels"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "center y, width, height] in pixels"),
        (lambda x, y, w, h: [x / 200, y / 100, w / 200, h / 100], r"\[x, y, width, height] in fractions"),
        (lambda x, y, w, h: [y / 100, x / 200, (y + h) / 100, (x + w) / 200], "y2, x2] in fractions"),
        (lambda *box: [6.4 * value for value in box], "stick out of their image"),
    ],
)
def test_other_box_convention_is_rejected_by_name(evaluate, convert, message):
    with pytest.raises(semidet.UserError, match=message):
        evaluate(lambda stem, class_id, *box: {"bbox": convert(*box)})


@pytest.mark.parametrize(
    "change",
    [
        lambda stem, *_: {"image_id": stem},
        lambda stem, *_: {"image_id": int(stem)},
        lambda stem, *_: {"image_id": f"val/{stem}.jpg"},
        lambda stem, class_id, *_: {"category_id": ("cat", "dog")[class_id]},
        lambda stem, class_id, *_: {
            "image_id": int(stem),
            "file_name": f"{stem}.jpg",
            "category_id": class_id + 1,
        },
    ],
    ids=["stem", "numeric_stem", "path", "class_name", "ultralytics"],
)
def test_other_tools_ids_are_matched(evaluate, change):
    assert evaluate(change) == pytest.approx(1)


def test_class_offset_is_reported(evaluate, caplog):
    assert evaluate(lambda stem, class_id, *_: {"category_id": class_id + 1}) == pytest.approx(1)
    assert "position from 1" in caplog.text


def test_wrong_detections_keep_their_low_score(evaluate):
    assert evaluate(lambda stem, class_id, *_: {"category_id": 1 - class_id}) == 0
    assert evaluate(lambda *_: {"bbox": [90, 0, 9, 9]}) == 0


def test_results_on_resized_images_are_rejected(evaluate):
    images = [
        {"id": image_id, "file_name": f"{stem}.jpg", "width": 100, "height": 50}
        for image_id, stem in enumerate(STEMS, 1)
    ]
    with pytest.raises(semidet.UserError, match="is 100 x 50, but 200 x 100"):
        evaluate(lambda *_: {}, images=images)
