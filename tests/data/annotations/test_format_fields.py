"""Annotation fields that determine which boxes exist, where they are, and whether they are ignored."""

import math

import pytest

from semidet.data import load_validation_records
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    format_voc_object,
    get_labels_by_file_name,
    make_coco_document,
    prepare_data,
    write_file,
    write_scenes,
)

LEFT = [[10, 20], [20, 20], [20, 50]]
RIGHT = [[30, 20], [40, 20], [40, 50]]
SEPARATE_BOXES = [(10, 20, 20, 50), (30, 20, 40, 50)]


@pytest.fixture(autouse=True)
def _draw_image(tmp_path):
    write_scenes(tmp_path, ["a.jpg"])


def write_labelme(directory, *shapes):
    box = {"label": "cat", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}
    return write_file(directory / "a.json", {"shapes": [box | shape for shape in shapes]})


def write_cvat(directory, shapes):
    text = f'<annotations><image id="0" name="a.jpg">{shapes}</image></annotations>'
    return write_file(directory / "annotations.xml", text)


def write_voc(directory, objects):
    return write_file(directory / "a.xml", f"<annotation>{objects}</annotation>")


def write_coco(directory, *overrides, name="labels.json"):
    data = make_coco_document({"a.jpg": [("cat", BOX)] * len(overrides)})
    for annotation, override in zip(data["annotations"], overrides, strict=True):
        annotation |= override
    return write_file(directory / name, data)


def make_cvat_box(attributes=""):
    return f'<box label="cat" xtl="10" ytl="20" xbr="40" ybr="50">{attributes}</box>'


def read_boxes(path):
    return [box for _, box in get_labels_by_file_name(load_validation_records(path))["a.jpg"]]


@pytest.mark.parametrize(
    ("group_ids", "second_label", "expected"),
    [
        ((1, 1), "cat", [BOX]),
        ((1, 2), "cat", SEPARATE_BOXES),
        ((None, None), "cat", SEPARATE_BOXES),
        ((1, 1), "dog", SEPARATE_BOXES),
    ],
)
def test_polygons_of_one_label_and_group_are_one_object(tmp_path, group_ids, second_label, expected):
    polygons = list(zip(("cat", second_label), (LEFT, RIGHT), group_ids, strict=True))
    shapes = [
        {"label": label, "points": points, "group_id": group_id, "shape_type": "polygon"}
        for label, points, group_id in polygons
    ]
    assert read_boxes(write_labelme(tmp_path, *shapes)) == expected
    elements = "".join(
        f'<polygon label="{label}" points="{";".join(f"{x},{y}" for x, y in points)}" '
        f'group_id="{group_id or 0}"/>'
        for label, points, group_id in polygons
    )
    assert read_boxes(write_cvat(tmp_path, elements)) == expected


def test_grouped_boxes_merge_only_with_a_segment(tmp_path):
    box = {"group_id": 0}
    assert read_boxes(write_labelme(tmp_path, box, box)) == [BOX, BOX]
    assert read_boxes(write_labelme(tmp_path, box, box | {"shape_type": "polygon", "points": LEFT})) == [BOX]


FLAG_WRITERS = {
    "coco": lambda path, key: write_coco(path, {key: 0}, {key: 1}),
    "coco attributes": lambda path, key: write_coco(path, {}, {"attributes": {key: True}}),
    "labelme": lambda path, key: write_labelme(path, {key: False}, {key: True}),
    "labelme flags": lambda path, key: write_labelme(path, {}, {"flags": {key: True}}),
    "cvat": lambda path, key: write_cvat(
        path,
        "".join(make_cvat_box(f'<attribute name="{key}">{value}</attribute>') for value in ("false", "true")),
    ),
    "voc": lambda path, key: write_voc(
        path, "".join(format_voc_object("cat", BOX, f"<{key}>{value}</{key}>") for value in (0, 1))
    ),
    "voc attributes": lambda path, key: write_voc(
        path,
        format_voc_object("cat", BOX)
        + format_voc_object(
            "cat",
            BOX,
            f"<attributes><attribute><name>{key}</name><value>True</value></attribute></attributes>",
        ),
    ),
}


@pytest.mark.parametrize("writer", FLAG_WRITERS)
@pytest.mark.parametrize(
    ("key", "column"),
    [("iscrowd", "crowd"), ("is_crowd", "crowd"), ("difficult", "difficult"), ("ignore", "difficult")],
)
def test_crowd_and_difficult_flags_are_read_in_every_format(tmp_path, writer, key, column):
    records = load_validation_records(FLAG_WRITERS[writer](tmp_path, key))
    assert getattr(records, column).tolist() == [False, True]
    assert records.not_ignored.tolist() == [True, False]


@pytest.mark.parametrize("writer", ["coco attributes", "voc attributes"])
def test_end_markers_of_converted_tracks_are_skipped(tmp_path, writer):
    assert read_boxes(FLAG_WRITERS[writer](tmp_path, "outside")) == [BOX]


def test_labelme_ignore_and_background_labels_are_not_classes(tmp_path):
    labels = ("__ignore__", "cat", "dog", "_background_")
    records = load_validation_records(write_labelme(tmp_path, *({"label": label} for label in labels)))
    assert records.classes.names == ("cat", "dog")
    assert records.labels[records.crowd].tolist() == records.labels[records.not_ignored].tolist() == [1, 2]


def test_labelme_mask_includes_its_last_pixel(tmp_path):
    shape = {"shape_type": "mask", "points": [[10, 20], [39, 49]]}
    assert read_boxes(write_labelme(tmp_path, shape)) == [BOX]


@pytest.mark.parametrize(
    "geometry",
    [
        f"<robndbox><cx>25</cx><cy>35</cy><w>10</w><h>30</h><angle>{math.pi / 2}</angle></robndbox>",
        "<rotation>90</rotation><bndbox><xmin>20</xmin><ymin>20</ymin><xmax>30</xmax><ymax>50</ymax></bndbox>",
        "<polygon><x1>10</x1><y1>30</y1><x2>40</x2><y2>35</y2><x3>20</x3><y3>40</y3></polygon>",
        "<polygon><pt><x>10</x><y>30</y></pt><pt><x>40</x><y>40</y></pt></polygon>",
    ],
)
def test_voc_extensions_become_bounding_boxes(tmp_path, geometry):
    deleted = format_voc_object("cat", BOX, "<deleted>1</deleted>")
    path = write_voc(tmp_path, f"<object><name>cat</name>{geometry}</object>{deleted}")
    assert read_boxes(path) == [(10, 30, 40, 40)]


@pytest.mark.parametrize(
    "override", [{"bbox": [20, 20, 10, 30], "rotation": 90}, {"bbox": [10, 30, 40, 40], "bbox_mode": 0}]
)
def test_coco_rotation_and_bbox_mode_are_applied(tmp_path, override):
    assert read_boxes(write_coco(tmp_path, override)) == [(10, 30, 40, 40)]


def test_iscrowd_on_a_cvat_mask_is_not_a_crowd(tmp_path):
    mask = {"iscrowd": 1, "segmentation": {"counts": [0, 64 * 96], "size": [64, 96]}}
    path = write_coco(tmp_path, mask, mask | {"attributes": {"occluded": False}})
    assert load_validation_records(path).crowd.tolist() == [True, False]


def test_other_coco_tasks_are_skipped_beside_instances_and_rejected_alone(tmp_path):
    write_coco(tmp_path, {}, name="annotations/instances_train.json")
    for task in ("stuff", "labels", "image_info"):
        write_coco(tmp_path, {}, name=f"annotations/{task}_train.json")
    panoptic = make_coco_document({"a.jpg": []}) | {"annotations": [{"image_id": 1, "segments_info": []}]}
    path = write_file(tmp_path / "annotations/panoptic_train.json", panoptic)
    assert read_boxes(tmp_path) == [BOX]
    with pytest.raises(UserError, match=r"COCO panoptic file.*instances_"):
        prepare_data(path)


def test_unsupported_field_error_names_the_field(tmp_path):
    lvis = make_coco_document({"a.jpg": [("cat", BOX)]})
    lvis["images"][0]["not_exhaustive_category_ids"] = [1]
    voc_with_angle = format_voc_object("cat", BOX).replace("</bndbox>", "<angle>1</angle></bndbox>")
    for path, field in [
        (write_labelme(tmp_path, {"shape_type": "spline"}), "shape_type 'spline'"),
        (write_cvat(tmp_path, '<spline label="cat"/>'), "<spline>"),
        (write_voc(tmp_path, voc_with_angle), "<angle>"),
        (write_coco(tmp_path, {"bbox_mode": 4}), "bbox_mode 4"),
        (write_file(tmp_path / "lvis.json", lvis), "not_exhaustive_category_ids"),
    ]:
        with pytest.raises(UserError, match=field):
            prepare_data(path)
