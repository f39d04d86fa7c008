import math

import pytest

from semidet.data import load_validation_records
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    get_file_names,
    get_labels_by_file_name,
    make_coco_document,
    prepare_data,
    write_file,
    write_scenes,
)

LABELS = {"a.jpg": [("cat", BOX), ("dog", (50, 5, 90, 30))], "b.jpg": [("dog", BOX)]}


@pytest.fixture
def document(tmp_path):
    write_scenes(tmp_path / "images", LABELS)
    return make_coco_document(LABELS)


@pytest.fixture
def load_document(tmp_path):
    return lambda content, **options: prepare_data(write_file(tmp_path / "labels.json", content), **options)


def remap_category_ids(document, ids):
    for category in document["categories"]:
        category["id"] = ids[category["id"]]
    for annotation in document["annotations"]:
        annotation["category_id"] = ids[annotation["category_id"]]
    return document


def make_validation_document(tmp_path, objects):
    write_scenes(tmp_path / "images", ["v.jpg"], first_seed=50)
    return make_coco_document({"v.jpg": objects})


def test_category_0_is_kept_as_a_real_class(document, load_document):
    records = load_document(remap_category_ids(document, {1: 0, 2: 1})).labeled
    assert records.classes.ids == (0, 1)
    assert records.labels.tolist() == [1, 2, 2]


@pytest.mark.parametrize("name", ["animals", "_background_", "cat"])
def test_unused_parent_or_background_category_is_dropped(document, load_document, name):
    for category in document["categories"]:
        category["supercategory"] = None if name == "_background_" else name
    document["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})
    classes = load_document(document).labeled.classes
    assert (classes.names, classes.ids) == (("cat", "dog"), (1, 2))


def test_validation_classes_match_by_name_and_keep_training_ids(tmp_path, document, load_document):
    val = remap_category_ids(
        make_validation_document(tmp_path, [("cat", BOX), ("dog", (1, 2, 9, 9))]), {1: 90, 2: 3}
    )
    val["categories"].reverse()
    data = load_document(
        remap_category_ids(document, {1: 3, 2: 17}), val=write_file(tmp_path / "val.json", val)
    )
    assert data.val.classes.ids == (3, 17)
    assert get_labels_by_file_name(data.val) == {"v.jpg": [("cat", BOX), ("dog", (1, 2, 9, 9))]}


@pytest.mark.parametrize(
    ("name", "message"), [("bird", "lacks: 'bird'"), ("Cat ", r"'Cat ' \(spelled 'cat'")]
)
def test_unknown_validation_class_error_names_the_class(tmp_path, document, load_document, name, message):
    with pytest.raises(UserError, match=message):
        load_document(
            document, val=write_file(tmp_path / "val.json", make_validation_document(tmp_path, [(name, BOX)]))
        )


def test_messages_keep_joiners_in_names(tmp_path, document, load_document):
    name = "a\u200cb"
    val_path = write_file(tmp_path / "val.json", make_validation_document(tmp_path, [(name, BOX)]))
    with pytest.raises(UserError, match=f"lacks: '{name}'"):
        load_document(document, val=val_path)
    with pytest.raises(UserError, match=f"`images` is '{name}'"):
        load_document(document, images=name)
    with pytest.raises(UserError, match=f"`unlabeled` is '{name}'"):
        load_document(document, unlabeled=name)
    document["categories"][0]["name"] = name
    assert f"'{name}' (1)" in "\n".join(load_document(document).format_notes())
    document["annotations"][0]["bbox"] = [name]
    with pytest.raises(UserError, match=rf"has the bbox \['{name}'\]"):
        load_document(document)


def test_class_without_training_boxes_is_reported(tmp_path, document, load_document):
    document["categories"].append({"id": 3, "name": "Cat"})
    notes = "\n".join(
        load_document(
            document,
            val=write_file(tmp_path / "val.json", make_validation_document(tmp_path, [("Cat", BOX)])),
        ).format_notes()
    )
    assert "No training box shows 'Cat'" in notes
    assert "'cat' and 'Cat' differ only by case" in notes


def test_annotation_ids_are_ignored_and_image_ids_are_preserved(document, load_document):
    document["annotations"][0]["id"] = document["annotations"][1]["id"] = 0
    del document["annotations"][2]["id"]
    document["images"][1]["id"] = document["annotations"][2]["image_id"] = "007"
    records = load_document(document).source_records
    assert get_labels_by_file_name(records) == LABELS
    assert [record.id for record in records] == [1, "007"]


def test_area_and_crowd_are_optional(document, load_document):
    document["annotations"][1] |= {"area": 77, "iscrowd": 1}
    records = load_document(document).source_records
    assert records.areas.tolist() == [900, 77, 900]
    assert records.crowd.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("images", "id", 2, r"both a\.jpg and b\.jpg have this id"),
        ("annotations", "image_id", 9, r"annotations\[0\] has the image_id 9"),
        ("annotations", "category_id", 9, r"annotations\[0\] has the category_id 9"),
        ("annotations", "bbox", [1, 2, 3], r"annotation 1 of image 1 has the bbox \[1, 2, 3\]"),
        ("categories", "id", 2, "two categories have the id 2"),
    ],
)
def test_ambiguous_record_error_names_file_and_record(document, load_document, section, key, value, message):
    document[section][0][key] = value
    with pytest.raises(UserError, match=r"labels\.json.*" + message):
        load_document(document)


def test_only_crowd_boxes_raises(document, load_document):
    for annotation in document["annotations"]:
        annotation["iscrowd"] = 1
    with pytest.raises(UserError, match="every box is a crowd"):
        load_document(document)


@pytest.mark.parametrize(
    "name", ["images\\a.jpg", "C:\\Users\\me\\set\\a.jpg", "/mnt/other/a.jpg", "old/export/a.jpg", "A.JPG"]
)
def test_stale_path_resolves_if_unique(document, load_document, name):
    document["images"][0]["file_name"] = name
    assert get_labels_by_file_name(load_document(document).source_records) == LABELS


def test_stale_path_with_two_candidates_raises(tmp_path, document, load_document):
    write_scenes(tmp_path / "images", ["monday/c.jpg", "tuesday/c.jpg"])
    document["images"][0]["file_name"] = "/mnt/other/c.jpg"
    with pytest.raises(UserError, match=r"could be any of .*monday.*tuesday"):
        load_document(document)
    document["images"][0]["file_name"] = "/mnt/other/tuesday/c.jpg"
    assert load_document(document).source_records[0].path.endswith("tuesday/c.jpg")


def test_missing_image_is_not_replaced_by_file_of_the_same_name(tmp_path, document, load_document):
    write_scenes(tmp_path / "images", ["monday/c.jpg", "tuesday/d.jpg"])
    document["images"][0]["file_name"] = "tuesday/c.jpg"
    with pytest.raises(UserError, match="can't be found"):
        load_document(document)


@pytest.mark.parametrize(
    ("override", "box"),
    [
        ({"bbox": [], "segmentation": [[10, 20, 30, 5, 25, 40], [50, 30, 51, 31, 52, 30]]}, (10, 5, 52, 40)),
        ({"bbox": [], "segmentation": {"size": [64, 96], "counts": [130, 5, 6009]}}, (2, 2, 3, 7)),
        ({"bbox": [20, 25, 40, 10], "attributes": {"rotation": 90.0}}, (35, 10, 45, 50)),
    ],
)
def test_segmentations_and_rotated_boxes_become_bounding_boxes(document, load_document, override, box):
    document["annotations"][0] |= override
    assert get_labels_by_file_name(load_document(document).source_records)["a.jpg"][0] == ("cat", box)


def test_invalid_boxes_are_clipped_or_dropped_and_counted(document, load_document):
    for box in [[5, 5, 0, 9], [math.nan, 1, 2, 3], [200, 5, 9, 9], [90, -3, 10, 10], *[[1, 1, 5, 5]] * 3]:
        document["annotations"].append({"image_id": 2, "category_id": 1, "bbox": box})
    data = load_document(document)
    assert get_labels_by_file_name(data.source_records)["b.jpg"][1:3] == [
        ("cat", (90, 0, 96, 7)),
        ("cat", (1, 1, 6, 6)),
    ]
    assert data.repairs == {
        "boxes with missing or non-finite corners dropped": 1,
        "boxes with no area inside their image dropped": 2,
        "boxes clipped to their image": 1,
    }


@pytest.mark.parametrize("box", [[60, 40, 80, 60], [0.5, 0.5, 0.2, 0.2]])
def test_mostly_invalid_boxes_raise_convention_error(document, load_document, box):
    for annotation in document["annotations"]:
        annotation["bbox"] = box
    with pytest.raises(UserError, match=r"convention is probably wrong: write \[x, y, width, height\]"):
        load_document(document)


def test_image_without_boxes_is_unlabeled_unless_configured_as_negative(tmp_path, document, load_document):
    del document["annotations"][2]
    data = load_document(document)
    assert (get_file_names(data.labeled), get_file_names(data.unlabeled), len(data.source_records)) == (
        ["a.jpg"],
        ["b.jpg"],
        2,
    )
    assert [count for reason, count in data.repairs.items() if "empty_images=negative" in reason] == [1]
    data = load_document(document, empty_images="negative")
    assert (data.labeled.box_counts.tolist(), len(data.unlabeled), data.repairs) == ([2, 0], 0, {})
    assert load_validation_records(tmp_path / "labels.json").box_counts.tolist() == [2, 0]


def test_image_whose_boxes_were_all_dropped_is_never_a_negative(document, load_document):
    document["annotations"][2]["bbox"] = [5, 5, 0, 0]
    assert get_file_names(load_document(document, empty_images="negative").unlabeled) == ["b.jpg"]


def test_ground_truth_with_recorded_sizes_needs_no_images(tmp_path):
    document = make_coco_document(LABELS)
    for image in document["images"]:
        image |= {"width": 96, "height": 64}
    assert (
        get_labels_by_file_name(
            load_validation_records(write_file(tmp_path / "truth.json", document), need_images=False)
        )
        == LABELS
    )
