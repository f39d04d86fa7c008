import json
import shutil

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from semidet.data import load_validation_records, prepare_training_data
from semidet.data.annotations.provenance import ModelProvenance
from semidet.data.annotations.writers import WRITERS
from semidet.data.io.output_names import OutputNamer
from semidet.data.lineage.lineage import Lineage
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.structures.records import Classes
from tests.data.samples import (
    BOX,
    HEIGHT,
    WIDTH,
    get_file_names,
    get_labels_by_file_name,
    make_scene,
    make_scenes,
    prepare_data,
    save_image,
    write_file,
    write_labeled_images,
)

CLASSES = Classes(("shapes", "no", "<é & 猫>: '#1", "007", "never found"), (7, 0, 12, "x", 3))
PROVENANCE = ModelProvenance.from_lineage(Lineage(external_sources=("a.pth",)).to_json())
parametrize_formats = pytest.mark.parametrize(
    "format_name", [name for name in WRITERS if name != "coco-results"]
)


def write_random_detections(
    output_directory, format_name, box_counts, classes=CLASSES, provenance=PROVENANCE, first_index=0
):
    """Write one synthetic image for each of `box_counts`, and return their random detections."""
    writer = WRITERS[format_name](output_directory, classes, provenance)
    rng = np.random.default_rng(0)
    all_detections = []
    for index, box_count in enumerate(box_counts, first_index):
        corners = np.sort(rng.uniform(-0.1, 1.1, (box_count, 2, 2)) * 0.5 + [[0], [0.5]], 1).clip(0, 1)
        boxes = (corners * (WIDTH, HEIGHT)).reshape(-1, 4).astype(np.float32)
        labels = rng.integers(1, len(classes), box_count)
        all_detections.append(Detections(boxes, rng.random(box_count), labels, classes, size=(WIDTH, HEIGHT)))
        save_image(output_directory / writer.IMAGE_DIRECTORY / f"{index}.png", make_scene(index))
        writer.add(f"{index}.png", all_detections[-1])
    writer.close()
    return all_detections


@parametrize_formats
def test_written_labels_round_trip(tmp_path, format_name):
    all_detections = write_random_detections(tmp_path / "out", format_name, [3, 0, 9, 1, 20])
    records = load_validation_records(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert records.classes == CLASSES
    assert get_file_names(records) == [f"{index}.png" for index in range(5)]
    for record, detections in zip(records, all_detections, strict=True):
        assert record.boxes == pytest.approx(detections.boxes, abs=1e-3)
        assert record.labels.tolist() == detections.labels.tolist()
    assert records.is_model_labeled.all()
    assert records.lineages == {PROVENANCE.model_id: PROVENANCE.lineage}


@parametrize_formats
@pytest.mark.parametrize("classes", [CLASSES, Classes(("cat", "dog"), (1, 2))])
def test_no_written_file_is_reported_as_skipped(tmp_path, format_name, classes):
    write_random_detections(tmp_path, format_name, [2, 1], classes)
    assert prepare_data(tmp_path).resolve_outcomes().group_skipped_paths() == {}
    unrelated_path = write_file(tmp_path / "other" / "labelmap.txt", "bird:::")
    skipped_paths = prepare_data(tmp_path).resolve_outcomes().group_skipped_paths()
    assert list(skipped_paths.values()) == [[str(unrelated_path)]]


def test_yolo_preserves_consecutive_zero_based_class_ids(tmp_path):
    classes = Classes(("b", "a", "c"), (1, 0, 2))
    (detections,) = write_random_detections(tmp_path, "yolo", [6], classes)
    rows = (tmp_path / "labels/0.txt").read_text().splitlines()
    assert [int(row.split()[0]) for row in rows] == detections.class_ids
    assert (tmp_path / "classes.txt").read_text() == "a\nb\nc\n"


@pytest.mark.parametrize("format_name", ["voc", "cvat", "label-studio"])
def test_xml_formats_reject_class_name_with_control_character(tmp_path, format_name):
    with pytest.raises(UserError, match="Set `format`"):
        WRITERS[format_name](tmp_path, Classes(("a\x01",), (1,)), PROVENANCE)


@parametrize_formats
def test_image_without_detections_is_unlabeled_not_negative(tmp_path, format_name):
    write_random_detections(tmp_path, format_name, [2, 0, 2])
    data = prepare_data(tmp_path)
    assert (get_file_names(data.labeled), get_file_names(data.unlabeled)) == (["0.png", "2.png"], ["1.png"])


def test_only_corrected_images_are_held_out(tmp_path):
    write_random_detections(tmp_path, "yolo", [2] * 40)
    assert prepare_data(tmp_path).val is None
    for index in range(40):
        path = tmp_path / f"labels/{index}.txt"
        write_file(path, path.read_text().replace("\n", "\r\n") + ("0 0.5 0.5 0.2 0.2" if index < 20 else ""))
    data = prepare_data(tmp_path)
    assert data.source_records.is_model_labeled.tolist() == [False] * 20 + [True] * 20
    assert len(data.val) >= 5 and not data.val.is_model_labeled.any()
    assert (data.val.lineages, list(data.labeled.lineages)) == ({}, [PROVENANCE.model_id])
    assert "Model-labelled, and so never held out: 20 training images." in "\n".join(data.format_notes())


@pytest.mark.parametrize("format_name", ["yolo", "voc", "labelme"])
def test_outputs_of_two_models_can_be_merged(tmp_path, format_name):
    other_provenance = ModelProvenance.from_lineage(Lineage(external_sources=("b.pth",)).to_json())
    write_random_detections(tmp_path / "a", format_name, [1, 1])
    write_random_detections(tmp_path / "b", format_name, [1], provenance=other_provenance, first_index=2)
    records = load_validation_records(shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True))
    assert records.lineages == dict([PROVENANCE, other_provenance])
    assert records[2:].lineages == dict([other_provenance])


def test_provenance_survives_merging_two_outputs_of_one_directory(tmp_path):
    for first_index in (0, 1):
        write_random_detections(tmp_path / "new", "yolo", [1], first_index=first_index)
        shutil.copytree(tmp_path / "new", tmp_path / "all", dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "new")
    assert load_validation_records(tmp_path / "all").is_model_labeled.tolist() == [True, True]


def test_yolo_label_files_named_like_lists_are_read_as_labels(tmp_path):
    boxes = {"a.png": 1, "labels.png": 1, "test.png": 1, "train_01.png": 2, "train_02.png": 0}
    writer = WRITERS["yolo"](tmp_path / "out", CLASSES, PROVENANCE)
    for seed, (name, box_count) in enumerate(boxes.items()):
        save_image(tmp_path / "photos" / name, make_scene(seed))
        columns = np.tile(BOX, (box_count, 1)), np.ones(box_count), np.ones(box_count, int)
        writer.add(name, Detections(*columns, CLASSES, size=(WIDTH, HEIGHT)))
    writer.close()
    records = load_validation_records(tmp_path / "out", tmp_path / "photos")
    assert dict(zip(get_file_names(records), records.box_counts.tolist(), strict=True)) == boxes


def test_model_id_is_kept_when_lineage_is_missing(tmp_path):
    write_random_detections(tmp_path / "voc", "voc", [1])
    next((tmp_path / "voc").glob("*.jsonl")).unlink()
    write_random_detections(tmp_path / "coco", "coco", [1])
    path = tmp_path / "coco/annotations.json"
    write_file(path, json.loads(path.read_text()) | {"model_labelled": None})
    for directory in ("voc", "coco"):
        assert load_validation_records(tmp_path / directory).lineages == {PROVENANCE.model_id: None}


def test_corrupt_sidecar_error_names_the_file(tmp_path):
    write_random_detections(tmp_path, "yolo", [1])
    write_file(next(tmp_path.glob("*.jsonl")), "{")
    with pytest.raises(UserError, match=r"jsonl, which marks .* is corrupt"):
        load_validation_records(tmp_path)


def test_model_labeled_validation_is_reported_as_agreement(tmp_path):
    write_random_detections(
        tmp_path / "val", "coco", [1] * 3, Classes(("cat", "dog"), (1, 2)), first_index=50
    )
    data = prepare_data(write_labeled_images(tmp_path / "own", make_scenes(range(3))), val=tmp_path / "val")
    assert any("agreement with that model" in note for note in data.format_notes())


def test_holdout_excludes_avoided_images_and_their_duplicates(tmp_path):
    images = make_scenes(range(40)) | {f"copy{seed}.jpg": make_scene(seed) for seed in range(20)}
    labels = write_labeled_images(tmp_path, images, dict.fromkeys(images, BOX))
    trained_names = set(make_scenes(range(20)))
    assert trained_names & set(get_file_names(prepare_training_data(labels).val))
    data = prepare_training_data(
        labels,
        avoid=lambda candidates: np.array(["copy" in name for name in get_file_names(candidates.records)]),
    )
    assert len(data.val) >= 5
    assert set(get_file_names(data.val)) <= set(make_scenes(range(20, 40)))


def test_output_names_are_unique_and_flat():
    image_paths = ["/d/a/x.jpg", "/d/b/x.jpg", "/d/a/x.png", "/d/a/X.jpg", "/d/a_x.jpg", "/d/clip_000001.jpg"]
    image_paths += [
        "/d/..\\..\\y.jpg",
        "/d/...jpg",
        "/d/\udcff\n.jpg",
        f"/d/{'é' * 125}.jpg",
        "/d/b/only.JPG",
    ]
    video_paths = ["/d/clip.mp4", "/d/a/x.mp4"]
    namer = OutputNamer(video_paths + image_paths)
    output_names = [namer.get_file_name(path, None) for path in image_paths] + [
        namer.get_file_name(path, 1) for path in video_paths
    ]
    assert len({name.rpartition(".")[0].lower() for name in output_names}) == len(output_names)
    assert all(name.isprintable() and name[0] != "." and len(name.encode()) < 230 for name in output_names)
    assert not set("/\\") & set("".join(output_names))
    assert (output_names[1], output_names[10]) == ("b_x.jpg", "only.JPG")


def test_coco_directory_has_a_copy_with_category_ids_that_cvat_accepts(tmp_path):
    (detections,) = write_random_detections(tmp_path, "coco", [20])
    for name, expected_ids in [
        ("annotations.json", CLASSES.ids),
        ("annotations/instances_default.json", (1, 2, 3, 4, 5)),
    ]:
        data = json.loads((tmp_path / name).read_text())
        class_names = {category["id"]: category["name"] for category in data["categories"]}
        assert tuple(class_names) == expected_ids
        assert [class_names[item["category_id"]] for item in data["annotations"]] == detections.names
        assert len(load_validation_records(tmp_path / name).boxes) == 20


def test_yolo_for_cvat_has_one_split_directory(tmp_path):
    write_random_detections(tmp_path, "yolo-cvat", [1])
    config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert (config.keys(), config["train"]) == ({"train", "names"}, "images/train")
    assert (tmp_path / "labels/train/0.txt").is_file()


def test_voc_lists_its_classes_for_datumaro(tmp_path):
    write_random_detections(tmp_path / "plain", "voc", [1], Classes(("cat", "traffic light"), (1, 2)))
    assert (tmp_path / "plain/labelmap.txt").read_text() == "cat:::\ntraffic light:::\n"
    write_random_detections(tmp_path / "colon", "voc", [1])
    assert json.loads((tmp_path / "colon/dataset_meta.json").read_text()) == {"labels": list(CLASSES.names)}


@parametrize_formats
def test_special_characters_in_file_name_round_trip(tmp_path, format_name):
    file_name = "a+b &c=%20 #1 'é' {0}.png"
    writer = WRITERS[format_name](tmp_path, CLASSES, PROVENANCE)
    save_image(tmp_path / writer.IMAGE_DIRECTORY / file_name, make_scene(0))
    writer.add(
        file_name, Detections(np.array([BOX]), np.ones(1), np.array([3]), CLASSES, size=(WIDTH, HEIGHT))
    )
    writer.close()
    assert get_labels_by_file_name(load_validation_records(tmp_path)) == {
        file_name: [(CLASSES.names[2], BOX)]
    }


def test_label_studio_annotation_replaces_prediction(tmp_path):
    write_random_detections(tmp_path, "label-studio", [2, 2, 2, 2])
    tasks = json.loads((tmp_path / "tasks.json").read_text())
    tasks[0]["annotations"] = [{"result": tasks[0]["predictions"][0]["result"][:1]}]
    tasks[1]["annotations"] = [{"result": [], "was_cancelled": True}]
    tasks[2]["predictions"][0]["model_version"] = "another model"
    write_file(tmp_path / "tasks.json", tasks)
    data = prepare_data(tmp_path)
    assert data.labeled.box_counts.tolist() == [1, 2]
    assert data.labeled.is_model_labeled.tolist() == [False, True]
    assert get_file_names(data.unlabeled) == ["1.png", "2.png"]


def test_results_list_loads_in_pycocotools(tmp_path):
    classes = Classes(("cat", "dog", "bird"), (7, 0, 12))
    all_detections = write_random_detections(tmp_path, "coco-results", [3, 0, 5], classes)
    ground_truth = COCO()
    ground_truth.dataset = {"info": {}, "images": [{"id": index} for index in range(3)], "categories": []}
    ground_truth.createIndex()
    results = ground_truth.loadRes(str(tmp_path / "results.json"))
    for image_id, detections in enumerate(all_detections):
        entries = results.imgToAnns[image_id]
        assert [entry["category_id"] for entry in entries] == detections.class_ids
        assert [entry["score"] for entry in entries] == pytest.approx(detections.scores, abs=1e-5)
        boxes = np.reshape([entry["bbox"] for entry in entries], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
        assert boxes == pytest.approx(detections.boxes, abs=1e-3)


def test_results_list_gives_each_image_its_own_id(tmp_path):
    writer = WRITERS["coco-results"](tmp_path, CLASSES, PROVENANCE)
    for file_name in ("007.jpg", "7.jpg", "a/x.jpg", "a/x.png", "b/x.jpg"):
        writer.add(file_name, Detections(np.array([BOX]), np.ones(1), np.ones(1, int), CLASSES))
    writer.close()
    entries = json.loads((tmp_path / "results.json").read_text())
    assert [entry["image_id"] for entry in entries] == [7, "7.jpg", "a/x", "a/x.png", "b/x"]
