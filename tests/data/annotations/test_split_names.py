"""Exports with train, validation and test splits."""

import pytest

from semidet.data import load_validation_records
from tests.data.samples import (
    BOX,
    WRITERS,
    get_file_names,
    make_coco_document,
    make_scene,
    make_scenes,
    prepare_data,
    save_image,
    write_coco,
    write_file,
    write_labeled_images,
    write_scenes,
)

SPLITS = {"train": ["a.jpg", "b.jpg"], "valid": ["c.jpg"], "test": ["d.jpg"]}


def write_split_export(directory, writer):
    for index, (split, image_names) in enumerate(SPLITS.items()):
        write_scenes(directory / split / "images", image_names, first_seed=10 * index)
        writer(directory / split, {name: [("cat", BOX)] for name in image_names})
    return directory


@pytest.mark.parametrize("writer", WRITERS)
def test_test_split_is_excluded_from_unlabeled_images(tmp_path, writer):
    directory = write_split_export(tmp_path / "export", writer)
    save_image(tmp_path / "frames" / "renamed test image.png", make_scene(20))
    data = prepare_data(directory, [directory, tmp_path / "frames"])
    assert (get_file_names(data.labeled), get_file_names(data.val), len(data.source_records)) == (
        SPLITS["train"],
        SPLITS["valid"],
        4,
    )
    assert get_file_names(data.unlabeled) == SPLITS["train"]
    assert len(data.leaks) == 1
    assert data.repairs == {"pictures of the export's test part kept out of the pool": 2}
    assert get_file_names(load_validation_records(directory)) == SPLITS["valid"]


@pytest.mark.parametrize("writer", WRITERS)
def test_split_passed_directly_is_read(tmp_path, writer):
    directory = write_split_export(tmp_path, writer) / "test"
    assert (
        get_file_names(prepare_data(directory).labeled)
        == get_file_names(load_validation_records(directory))
        == SPLITS["test"]
    )


def test_export_validation_split_is_not_trained_on_when_val_is_overridden(tmp_path):
    directory = write_split_export(tmp_path / "export", write_coco)
    data = prepare_data(directory, directory, write_labeled_images(tmp_path / "other", make_scenes([99])))
    assert get_file_names(data.labeled) == get_file_names(data.unlabeled) == SPLITS["train"]
    assert get_file_names(data.val) == ["scene99.png"]


def test_validation_class_ids_do_not_change_training_class_ids(tmp_path):
    write_scenes(tmp_path, ["train2017/a.jpg", "val2017/b.jpg"])
    write_file(
        tmp_path / "annotations" / "instances_train2017.json", make_coco_document({"a.jpg": [("dog", BOX)]})
    )
    write_file(
        tmp_path / "annotations" / "instances_val2017.json",
        make_coco_document({"b.jpg": [("cat", BOX), ("dog", BOX)]}),
    )
    data = prepare_data(tmp_path)
    assert (data.labeled.classes.names, data.labeled.classes.ids) == (("dog", "cat"), (1, 2))
    assert data.val.labels.tolist() == [2, 1]
