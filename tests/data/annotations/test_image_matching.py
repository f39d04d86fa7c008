"""Precedence and ambiguity errors when several files match a name."""

import shutil

import numpy as np
import pytest

from semidet.data.annotations.provenance import ModelProvenance
from semidet.data.annotations.writers import WRITERS as OUTPUT_WRITERS
from semidet.data.io.sources import find_sources
from semidet.errors import UserError
from semidet.structures.detections import Detections
from semidet.structures.records import Classes
from tests.data.samples import (
    BOX,
    HEIGHT,
    WIDTH,
    WRITERS,
    get_file_names,
    get_labels_by_file_name,
    make_coco_document,
    prepare_data,
    write_coco,
    write_file,
    write_scenes,
    write_yolo,
)

LABELS = {f"{index}.jpg": [("cat", BOX)] for index in range(3)}


def test_validation_labels_never_match_training_images_of_the_same_name(tmp_path):
    for seed, split in ((0, "train"), (10, "val")):
        write_scenes(tmp_path / split / "images", LABELS, seed)
        write_coco(tmp_path / split, LABELS)
    options = {"labeled": tmp_path / "train" / "labels.json", "images": tmp_path / "train" / "images"}
    with pytest.raises(UserError, match=r"train/images/0\.jpg \(under `images`\) or .*val/images/0\.jpg"):
        prepare_data(**options, val=tmp_path / "val" / "labels.json")
    assert prepare_data(**options, val=tmp_path / "val").val.get_path(0) == str(tmp_path / "val/images/0.jpg")


@pytest.mark.parametrize("writer", WRITERS)
def test_two_image_directories_are_an_error_unless_identical(tmp_path, writer):
    write_scenes(tmp_path / "frames", LABELS)
    write_scenes(tmp_path / "photos", LABELS)
    writer(tmp_path, LABELS)
    assert len(prepare_data(tmp_path).source_records) == 3
    write_scenes(tmp_path / "photos", LABELS, 10)
    with pytest.raises(UserError, match=r"could be any of .*frames.*photos"):
        prepare_data(tmp_path)


def test_images_inside_source_take_precedence_even_if_some_are_missing(tmp_path):
    write_scenes(tmp_path / "images", LABELS)
    write_scenes(tmp_path / "set" / "monday", LABELS, 10)
    write_coco(tmp_path / "set", LABELS)
    assert prepare_data(tmp_path / "set").source_records.get_path(0) == str(tmp_path / "set/monday/0.jpg")
    (tmp_path / "set/monday/0.jpg").unlink()
    with pytest.raises(UserError, match="1 of 3 labeled images can't be found"):
        prepare_data(tmp_path / "set")


@pytest.mark.parametrize("config", [None, "path: {}\ntrain: images", "train: {}/images"])
def test_copied_export_does_not_read_the_original(tmp_path, config):
    original = tmp_path / "original"
    write_scenes(original / "images", LABELS)
    if config:
        write_yolo(original, LABELS)
        write_file(original / "data.yaml", config.format(original) + "\nnames: [cat]")
    else:
        write_file(
            original / "labels.json",
            make_coco_document({f"{original}/images/{name}": LABELS[name] for name in LABELS}),
        )
    copy = shutil.copytree(original, tmp_path / "copy")
    assert prepare_data(copy).source_records.paths == [str(copy / "images" / name) for name in LABELS]


@pytest.mark.parametrize("unlabeled", [".", "**/*.jpg"])
def test_run_directory_inside_dataset_is_ignored(tmp_path, unlabeled):
    write_scenes(tmp_path / "images", LABELS)
    write_coco(tmp_path, LABELS)
    run_directory = tmp_path / "runs" / "a"
    write_scenes(run_directory / "evidence", ["sample.jpg"], 10)
    write_file(run_directory / "evidence" / "validation.json", {"images": [{"file_name": "sample.jpg"}]})
    for name in ("config.yaml", "checkpoint.pt"):
        write_file(run_directory / name, "")
    data = prepare_data(tmp_path, tmp_path / unlabeled)
    assert get_file_names(data.source_records) == get_file_names(data.unlabeled) == list(LABELS)


@pytest.mark.parametrize("format_name", OUTPUT_WRITERS)
def test_predictions_inside_the_dataset_do_not_replace_its_labels(tmp_path, format_name):
    write_scenes(tmp_path / "images", LABELS)
    write_coco(tmp_path, LABELS)
    classes = Classes(("cat",), (1,))
    writer = OUTPUT_WRITERS[format_name](tmp_path / "predictions", classes, ModelProvenance.from_lineage({}))
    for name in LABELS:
        columns = np.array([[1.0, 1, 9, 9]]), np.ones(1), np.ones(1, int)
        writer.add(name, Detections(*columns, classes, size=(WIDTH, HEIGHT)))
    writer.close()
    shutil.copytree(
        tmp_path / "images", tmp_path / "predictions" / writer.IMAGE_DIRECTORY, dirs_exist_ok=True
    )
    records = prepare_data(tmp_path).source_records
    assert (len(records), get_labels_by_file_name(records)) == (3, LABELS)


def test_ambiguous_path_in_list_file_raises(tmp_path, monkeypatch):
    write_scenes(tmp_path, ["a.jpg", "lists/a.jpg"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="line 1 could be"):
        find_sources(write_file(tmp_path / "lists" / "pool.txt", "a.jpg"))


def test_exact_validation_path_takes_precedence_over_image_root(tmp_path):
    write_scenes(tmp_path / "photos", LABELS)
    write_scenes(tmp_path / "scored" / "val", LABELS, 10)
    val = write_coco(tmp_path / "scored", {f"val/{name}": LABELS[name] for name in LABELS})
    data = prepare_data(write_coco(tmp_path, LABELS), val=val, images=tmp_path / "photos")
    assert data.val.get_path(0) == str(tmp_path / "scored/val/0.jpg")
