"""Label Studio's JSON and JSON-MIN exports."""

import base64
import math
import random
from collections import Counter

import pytest

from semidet.data import load_validation_records
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    HEIGHT,
    WIDTH,
    get_file_names,
    get_labels_by_file_name,
    make_label_studio_rectangle,
    prepare_data,
    write_file,
    write_scenes,
)

SIZE = {"original_width": WIDTH, "original_height": HEIGHT}
CAT = make_label_studio_rectangle("cat", BOX)
DOG = make_label_studio_rectangle("dog", BOX)
# Label Studio's encoding of a mask with the pixels [20:22, 10:15] and [49, 39].
BRUSH_RLE = list(bytes.fromhex("00006000391bff1e2700c27ffc05ac0309fff2a5f008fff8aef800"))


@pytest.fixture(autouse=True)
def _draw_images(tmp_path):
    write_scenes(tmp_path / "images", ["a.jpg", "b.jpg", "c.jpg"])


def make_task(*results, image="a.jpg", **fields):
    return {"data": {"image": image}, "annotations": [{"result": list(results)}]} | fields


def read_objects(tmp_path, export):
    return get_labels_by_file_name(load_validation_records(write_file(tmp_path / "export.json", export)))


def to_percent(x, y):
    return [100 * x / WIDTH, 100 * y / HEIGHT]


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/7/0a1b2c3d-a.jpg",
        "/data/local-files/?d=home/me/images/a.jpg",
        "/data/local-files/?d=images%5Ca.jpg",
        "/storage-data/uploaded/?filepath=upload/7/0a1b2c3d-a.jpg",
        "s3://bucket/images/a.jpg",
        "https://example.com/a.jpg?signature=x.png",
        "/tasks/1/presign/?fileuri=" + base64.urlsafe_b64encode(b"gs://bucket/a.jpg").decode(),
    ],
)
def test_image_urls_resolve_to_local_files(tmp_path, url):
    assert read_objects(tmp_path, [make_task(CAT, image=url)]) == {"a.jpg": [("cat", BOX)]}


@pytest.mark.parametrize("seed", range(5))
def test_rectangle_rotates_about_its_first_corner_in_pixels(tmp_path, seed):
    degrees = random.Random(seed).uniform(0, 360)
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = [48 + 32j + offset * rotation for offset in (0, 20, 10j, 20 + 10j)]
    xs = [corner.real for corner in corners]
    ys = [corner.imag for corner in corners]
    result = make_label_studio_rectangle("cat", (48, 32, 68, 42))
    result["value"]["rotation"] = degrees
    ((_, box),) = read_objects(tmp_path, [make_task(result)])["a.jpg"]
    assert box == pytest.approx((min(xs), min(ys), max(xs), max(ys)), abs=0.01)


@pytest.mark.parametrize(
    "value",
    [
        {"points": [to_percent(10, 30), to_percent(25, 20), to_percent(40, 50)], "polygonlabels": ["cat"]},
        dict(zip(("x", "y", "radiusX", "radiusY"), to_percent(25, 35) + to_percent(15, 15), strict=True))
        | {"rotation": 30, "ellipselabels": ["cat"]},
        {"format": "rle", "rle": BRUSH_RLE, "brushlabels": ["cat"]},
    ],
)
def test_non_rectangular_regions_become_bounding_boxes(tmp_path, value):
    keypoint = SIZE | {"value": {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["eye"]}}
    non_box_results = [keypoint, {"type": "relation"}, {"value": {"choices": ["indoor"]}}]
    assert read_objects(tmp_path, [make_task(SIZE | {"value": value}, *non_box_results)]) == {
        "a.jpg": [("cat", BOX)]
    }


def test_results_of_one_region_merge_into_one_box(tmp_path):
    geometry = {key: value for key, value in CAT["value"].items() if key != "rectanglelabels"}
    controls = {"rectangle": {}, "labels": {"labels": ["cat"]}, "choices": {"choices": ["difficult"]}}
    results = [
        SIZE | {"id": "first", "from_name": name, "value": geometry | fields}
        for name, fields in controls.items()
    ]
    records = load_validation_records(
        write_file(tmp_path / "export.json", [make_task(*results, CAT | {"id": "second"})])
    )
    assert get_labels_by_file_name(records) == {"a.jpg": [("cat", BOX)] * 2}
    assert records.difficult.tolist() == [True, False]


@pytest.mark.parametrize(
    "annotations",
    [
        [{"result": [CAT], "updated_at": "2024-02-01"}, {"result": [DOG], "updated_at": "2024-01-01"}],
        [{"result": [CAT], "ground_truth": True}, {"result": [DOG], "updated_at": "2024-01-01"}],
        [{"result": [CAT]}, {"result": [DOG], "was_cancelled": True}],
        [{"result": [CAT]}, {"result": [DOG], "last_action": "rejected"}],
    ],
)
def test_ground_truth_or_newest_submitted_annotation_is_used(tmp_path, annotations):
    task = make_task(annotations=annotations, predictions=[{"result": [DOG]}], drafts=[{"result": [DOG]}])
    assert read_objects(tmp_path, [task]) == {"a.jpg": [("cat", BOX)]}


def test_only_a_submitted_empty_annotation_is_a_negative(tmp_path):
    tasks = [make_task(CAT), make_task(image="b.jpg"), make_task(image="c.jpg", annotations=[])]
    assert read_objects(tmp_path, tasks) == {"a.jpg": [("cat", BOX)], "b.jpg": []}


@pytest.mark.parametrize("empty_images", ["unlabeled", "negative"])
def test_tasks_without_an_annotation_are_unlabeled(tmp_path, empty_images):
    skipped_task = make_task(image="b.jpg", annotations=[{"result": [], "was_cancelled": True}])
    tasks = [make_task(CAT), skipped_task, make_task(image="c.jpg", annotations=[])]
    data = prepare_data(write_file(tmp_path / "export.json", tasks), empty_images=empty_images)
    assert (get_file_names(data.labeled), get_file_names(data.unlabeled)) == (["a.jpg"], ["b.jpg", "c.jpg"])


@pytest.mark.parametrize("seed", range(5))
def test_every_image_has_one_outcome_whatever_its_task_state(tmp_path, seed):
    rng = random.Random(seed)
    annotations_by_state = {
        "submitted": [{"result": [CAT]}],
        "empty": [{"result": []}],
        "cancelled": [{"result": [], "was_cancelled": True}],
        "unannotated": [],
    }
    outcomes_by_split = {"train": "train", "val": "validation", "test": "test"}
    tasks = []
    expected = Counter()
    for split, outcome in outcomes_by_split.items():
        for state in ["submitted", *rng.choices([*annotations_by_state, "no task"], k=6)]:
            name = f"{expected.total()}.jpg"
            write_scenes(tmp_path / "export" / "images", [name], first_seed=expected.total())
            if state != "no task":
                tasks.append(
                    {"data": {"image": name, "split": split}, "annotations": annotations_by_state[state]}
                )
            if state == "no task" or (split == "val" and state in ("cancelled", "unannotated")):
                expected["skipped"] += 1
            elif split == "train" and state != "submitted":
                expected["unlabeled"] += 1
            else:
                expected[outcome] += 1
    write_file(tmp_path / "export" / "project.json", tasks)

    counts = prepare_data(tmp_path / "export").resolve_outcomes().count_outcomes()

    image_counts = counts["images"] | {"skipped": sum(counts["images"]["skipped"].values())}
    assert image_counts.pop("total") == expected.total()
    assert Counter(image_counts) == expected
    assert counts["other_files"] == {"total": 1, "read": 1, "skipped": {}}


def test_json_min_equals_the_full_format(tmp_path):
    records = [
        {
            "id": 1,
            "photo": "a.jpg",
            "annotation_id": 2,
            "updated_at": "2",
            "label": [CAT["value"] | SIZE] * 2,
        },
        {"id": 1, "photo": "a.jpg", "annotation_id": 1, "updated_at": "1", "label": [DOG["value"] | SIZE]},
        {"id": 2, "photo": "b.jpg", "annotation_id": 3},
        {"id": 3, "photo": "c.jpg", "annotation_id": None},
    ]
    assert read_objects(tmp_path, records) == {"a.jpg": [("cat", BOX)] * 2, "b.jpg": []}


def test_target_storage_files_are_read(tmp_path):
    annotation = {"result": [CAT], "task": {"id": 1, "data": {"image": "a.jpg"}}}
    assert read_objects(tmp_path, annotation) == {"a.jpg": [("cat", BOX)]}


def test_item_index_selects_the_image(tmp_path):
    task = make_task(CAT | {"item_index": 1}, image=["a.jpg", "b.jpg"])
    assert read_objects(tmp_path, [task]) == {"a.jpg": [], "b.jpg": [("cat", BOX)]}


def test_split_field_assigns_the_split(tmp_path):
    splits = {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}
    tasks = [make_task(CAT, data={"image": name, "split": split}) for name, split in splits.items()]
    data = prepare_data(write_file(tmp_path / "export.json", tasks))
    assert (get_file_names(data.labeled), get_file_names(data.val)) == (["a.jpg"], ["b.jpg"])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (make_task(CAT, data={"video": "a.mp4"}), "task 1: its data names no image file"),
        (make_task(CAT, data={"left": "a.jpg", "right": "b.jpg"}), "several images, 'left', 'right'"),
        (make_task(CAT, {"value": {"imageDataURL": "data:"}}), "bitmask region"),
        (make_task({"value": CAT["value"] | {"rotation": 10}}), "without original_width"),
        (make_task({"value": CAT["value"] | {"rectanglelabels": []}}), "has no list of labels"),
        (make_task({"value": CAT["value"] | {"x": "ten"}}), "task 1: x is 'ten'"),
    ],
)
def test_invalid_task_error_names_the_cause(tmp_path, task, message):
    with pytest.raises(UserError, match=message):
        read_objects(tmp_path, [task])
