import pytest

from semidet.data import load_validation_records
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    format_yolo_row,
    get_file_names,
    get_labels_by_file_name,
    prepare_data,
    write_file,
    write_scenes,
)

EXPECTED = {"a.jpg": [("no", BOX)]}


def load_rows(tmp_path, rows):
    write_scenes(tmp_path, ["a.jpg"])
    write_file(tmp_path / "classes.txt", "cat\nno\n")
    write_file(tmp_path / "a.txt", rows)
    return prepare_data(tmp_path)


@pytest.mark.parametrize("classes", ["names: [cat, no]", "names:\n  1: no\n  0: cat"])
@pytest.mark.parametrize(
    ("config", "paths"),
    [
        ("data.yaml", "train: train/images"),
        ("data.yaml", "train: ../train/images"),
        ("data.yaml", "path: /on/another/machine\ntrain: train/images"),
        ("configs/pets.yaml", "train: train/images"),
    ],
)
def test_data_yaml_paths_and_names_are_resolved(tmp_path, classes, config, paths):
    write_scenes(tmp_path / "train" / "images", ["a.jpg"])
    write_file(tmp_path / "train" / "labels" / "a.txt", format_yolo_row(1, BOX))
    write_file(tmp_path / config, f"{paths}\n{classes}\n")
    for source in (tmp_path, tmp_path / config):
        records = prepare_data(source).source_records
        assert (get_labels_by_file_name(records), records.classes.ids) == (EXPECTED, (0, 1))


@pytest.mark.parametrize("classes", ["classes.txt", "obj.names"])
@pytest.mark.parametrize(("images", "labels"), [(".", "."), ("images", "labels"), ("obj_train_data",) * 2])
def test_class_lists_work_with_flat_and_parallel_layouts(tmp_path, classes, images, labels):
    write_scenes(tmp_path / images, ["a.jpg"])
    write_file(tmp_path / labels / "a.txt", format_yolo_row(1, BOX))
    write_file(tmp_path / classes, "cat\nno\n")
    assert get_labels_by_file_name(prepare_data(tmp_path).source_records) == EXPECTED


def test_polygons_mix_with_boxes_and_overflow_is_clipped(tmp_path):
    data = load_rows(tmp_path, "0 0.25 0.25 0.5 0.25 0.375 0.75\n1 0.5 0.5 1.02 1.001\n")
    assert get_labels_by_file_name(data.source_records) == {
        "a.jpg": [("cat", (24, 16, 48, 48)), ("no", (0, 0, 96, 64))]
    }
    assert data.repairs["boxes clipped to their image"] == 1


@pytest.mark.parametrize("config", ["", "train: .\nnames: [cat, no]"])
def test_empty_label_file_is_negative_and_missing_one_is_unlabeled(tmp_path, config):
    write_scenes(tmp_path, ["empty.jpg", "new.jpg"], first_seed=5)
    write_file(tmp_path / "empty.txt", "")
    write_file(tmp_path / "data.yaml", config)
    data = load_rows(tmp_path, format_yolo_row(1, BOX))
    assert get_labels_by_file_name(data.labeled) == EXPECTED | {"empty.jpg": []}
    assert get_file_names(data.unlabeled) == ["new.jpg"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 25 35 30 30", "looks like pixels"),
        ("2 0.5 0.5 0.1 0.1", "the class is 2"),
        ("0 0.5 0.5", "Write class"),
    ],
)
def test_invalid_row_error_names_the_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.txt, line 2.*{message}"):
        load_rows(tmp_path, format_yolo_row(0, BOX) + row)


def test_label_file_does_not_match_image_of_another_split(tmp_path):
    write_scenes(tmp_path / "images", ["train/1.jpg", "val/2.jpg"])
    for name in ("train/1", "train/2", "val/2"):
        write_file(tmp_path / "labels" / f"{name}.txt", format_yolo_row(0, BOX))
    with pytest.raises(UserError, match=r"1 of 3 labeled images can't be found"):
        prepare_data(tmp_path)


def test_validation_images_without_a_label_file_are_negatives(tmp_path, caplog):
    write_scenes(tmp_path, ["new.jpg", "b.jpg"], first_seed=5)
    write_file(tmp_path / "b.txt", "")
    load_rows(tmp_path, format_yolo_row(1, BOX))
    with caplog.at_level("INFO", "semidet"):
        assert get_file_names(load_validation_records(tmp_path)) == ["a.jpg", "b.jpg", "new.jpg"]
    assert "without a label file scored as negatives: 1" in caplog.text


@pytest.mark.parametrize("second_directory", ["new", "old/new"])
@pytest.mark.parametrize("has_yaml", [True, False])
def test_exports_in_one_directory_use_their_own_class_names(tmp_path, second_directory, has_yaml):
    for seed, (directory, name) in enumerate((("old", "a"), (second_directory, "b"))):
        write_scenes(tmp_path / directory / "images", [f"{name}.jpg"], seed)
        write_file(tmp_path / directory / "labels" / f"{name}.txt", format_yolo_row(1, BOX))
    write_file(tmp_path / "old" / "data.yaml", "train: images\nnames: [cat, dog]")
    write_file(tmp_path / second_directory / "classes.txt", "dog\nhen")
    if has_yaml:
        write_file(tmp_path / second_directory / "data.yaml", "train: images\nnames: [dog, hen]")
    elif second_directory == "old/new":  # within an export, only what its data.yaml names is read
        assert get_file_names(prepare_data(tmp_path).source_records) == ["a.jpg"]
        return
    assert get_labels_by_file_name(prepare_data(tmp_path).source_records) == {
        "a.jpg": [("dog", BOX)],
        "b.jpg": [("hen", BOX)],
    }


CENTER_BOX = "0.5 0.5 0.25 0.5"
CENTER_POLYGON = "0.375 0.25 0.625 0.25 0.625 0.75 0.375 0.75"


@pytest.mark.parametrize(
    ("values", "is_model_labeled"),
    [
        (f"{CENTER_BOX} 0.87", True),
        (f"{CENTER_BOX} 1.000000", False),
        (f"{CENTER_BOX} 7", False),
        (f"{CENTER_BOX} 0.87 7", True),
        (f"{CENTER_BOX} 0.45 0.4 2 0 0 0", False),
        (f"{CENTER_POLYGON} 0.87", True),
        (f"{CENTER_POLYGON} 1", False),
        (f"{CENTER_POLYGON} 0.87 7", True),
    ],
)
def test_scores_track_ids_and_keypoints_do_not_move_the_box(tmp_path, values, is_model_labeled):
    records = load_rows(tmp_path, f"0 {values}").source_records
    assert get_labels_by_file_name(records) == {"a.jpg": [("cat", (36, 16, 60, 48))]}
    assert records.is_model_labeled.tolist() == [is_model_labeled]


@pytest.mark.parametrize(
    "rows",
    [
        [f"{CENTER_BOX} 0.87 1", f"{CENTER_BOX} 0.87 2", f"{CENTER_BOX} 0.87"],
        [f"{CENTER_BOX} 0.45 0.4 0.55 0.6"] * 5,
        [f"{CENTER_BOX} 0.45 0.4 0.9 0.55 0.6 0.8 0.87 3"] * 5,
        [CENTER_POLYGON] * 5,
    ],
)
def test_the_layout_is_inferred_from_all_rows(tmp_path, rows):
    records = load_rows(tmp_path, "".join(f"0 {row}\n" for row in rows)).source_records
    assert get_labels_by_file_name(records) == {"a.jpg": [("cat", (36, 16, 60, 48))] * len(rows)}


@pytest.mark.parametrize(("extra", "message"), [("0.87 1", "track id 1"), ("-0.6", "an angle")])
def test_ambiguous_extra_value_error_names_the_cause(tmp_path, extra, message):
    with pytest.raises(UserError, match=message):
        load_rows(tmp_path, f"0 {CENTER_BOX} {extra}")


def test_every_line_of_a_class_list_has_an_index(tmp_path):
    load_rows(tmp_path, format_yolo_row(1, BOX))
    write_file(tmp_path / "classes.txt", "# 2 screw\nnut\nwasher\n")
    assert prepare_data(tmp_path).source_records.count_boxes_by_class() == {
        "# 2 screw": 0,
        "nut": 1,
        "washer": 0,
    }
    write_file(tmp_path / "classes.txt", "screw\n\nnut\n")
    with pytest.raises(UserError, match="blank line after 'screw'"):
        prepare_data(tmp_path)


def test_label_studio_notes_define_class_indices(tmp_path):
    write_file(tmp_path / "notes.json", {"categories": [{"id": 1, "name": "cat"}, {"id": 5, "name": "no"}]})
    assert get_labels_by_file_name(load_rows(tmp_path, format_yolo_row(1, BOX)).source_records) == {
        "a.jpg": [("cat", BOX)]
    }


def test_unrelated_yaml_files_are_skipped(tmp_path):
    write_file(tmp_path / "job.yaml", "metadata:\n  namespace: ml\n---\nkind: Service\n")
    assert get_labels_by_file_name(load_rows(tmp_path, format_yolo_row(1, BOX)).source_records) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("obj.names", "no\ncat", "different classes"),
        ("other.yaml", "train: .\nval: more\nnames: [cat, no]", "different splits"),
        ("labels/a.txt", format_yolo_row(0, BOX), "two label files"),
    ],
)
def test_conflicting_metadata_or_label_files_raise(tmp_path, name, text, message):
    write_file(tmp_path / "data.yaml", "train: .\nnames: [cat, no]")
    write_file(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        load_rows(tmp_path, format_yolo_row(1, BOX))


@pytest.mark.parametrize("source", [".", "labels"])
@pytest.mark.parametrize(
    ("config_name", "config"),
    [
        ("obj.data", "train = data/first.txt\nvalid = data/test.txt\nnames = data/classes.txt"),
        ("data.yaml", "Train: first.txt\nValidation: test.txt\nnc: 1"),
    ],
)
def test_config_assigns_image_lists_to_splits(tmp_path, source, config_name, config):
    write_scenes(tmp_path / "images", ["a.jpg", "b.jpg", "background.jpg"])
    for name in ("a", "b"):
        write_file(tmp_path / "labels" / f"{name}.txt", format_yolo_row(0, BOX))
    write_file(tmp_path / "classes.txt", "cat")
    write_file(tmp_path / "first.txt", "data/images/a.jpg")
    write_file(tmp_path / "test.txt", "data/images/b.jpg\ndata/images/background.jpg")
    write_file(tmp_path / config_name, config)
    data = prepare_data(tmp_path / source)
    assert get_labels_by_file_name(data.labeled) == {"a.jpg": [("cat", BOX)]}
    assert get_file_names(data.val) == ["b.jpg", "background.jpg"]
