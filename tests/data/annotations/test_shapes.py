"""Conversion of labelme and CVAT shapes to bounding boxes."""

import pytest

from tests.data.samples import BOX, get_labels_by_file_name, prepare_data, write_file, write_scenes


@pytest.mark.parametrize(
    ("shape_type", "points"),
    [
        ("rectangle", [[40, 20], [10, 50]]),
        ("rectangle", [[40, 50], [10, 50], [10, 20], [40, 20]]),
        ("polygon", [[10, 30], [25, 20], [40, 50]]),
        ("circle", [[25, 35], [25, 50]]),
    ],
)
def test_labelme_shapes_become_bounding_boxes(tmp_path, shape_type, points):
    write_scenes(tmp_path, ["a.jpg"])
    shapes = [
        {"label": "cat", "shape_type": shape_type, "points": points},
        {"label": "eye", "shape_type": "point"},
    ]
    data = prepare_data(
        write_file(tmp_path / "a.json", {"shapes": shapes, "imagePath": "before renaming.jpg"})
    )
    assert get_labels_by_file_name(data.source_records) == {"a.jpg": [("cat", BOX)]}
    assert data.repairs["points and lines skipped"] == 1


@pytest.mark.parametrize(
    "shape",
    [
        'box xtl="40" ytl="50" xbr="10" ybr="20"',
        'box xtl="10" ytl="20" xbr="40" ybr="50" rotation="270"',
        'polygon points="10,30;25,20;40,50"',
        'ellipse cx="25" cy="35" rx="15" ry="15"',
        'mask left="10" top="20" width="30" height="30"',
    ],
)
def test_cvat_shapes_become_bounding_boxes(tmp_path, shape):
    write_scenes(tmp_path, ["a.jpg"])
    text = f'<annotations><image id="0" name="a.jpg"><{shape} label="cat"/><tag/></image></annotations>'
    assert get_labels_by_file_name(
        prepare_data(write_file(tmp_path / "annotations.xml", text)).source_records
    ) == {"a.jpg": [("cat", BOX)]}
