import json
import shutil

import pytest

import semidet
from tests.data.annotations.test_writers import parametrize_formats, write_random_detections
from tests.data.samples import BOX, get_file_names, prepare_data, write_coco, write_file, write_scenes


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@parametrize_formats
def test_reviewed_labels_are_not_model_labeled_and_their_files_are_unchanged(tmp_path, format_name):
    write_random_detections(tmp_path / "out", format_name, [2, 0, 2])
    original_files = read_files(tmp_path / "out")
    assert semidet.mark_reviewed(tmp_path / "out", "2.png").images == 1
    assert prepare_data(tmp_path / "out").labeled.is_model_labeled.tolist() == [True, False]

    summary = semidet.mark_reviewed(tmp_path / "out")
    assert (summary.images, summary.negatives) == (2, 1)
    assert semidet.mark_reviewed(tmp_path / "out").files == []
    assert original_files.items() < read_files(tmp_path / "out").items()
    data = prepare_data(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert data.labeled.box_counts.tolist() == [2, 0, 2]
    assert (data.labeled.is_model_labeled.any(), data.labeled.lineages) == (False, {})
    assert data.resolve_outcomes().group_skipped_paths() == {}


def test_mark_does_not_apply_to_changed_labels_or_another_file(tmp_path):
    write_random_detections(tmp_path, "coco", [1, 1])
    path = tmp_path / "annotations.json"
    semidet.mark_reviewed(path)
    document = json.loads(path.read_text())
    assert prepare_data(write_file(tmp_path / "other.json", document)).labeled.is_model_labeled.all()
    document["annotations"][0]["bbox"] = [1, 1, 20, 20]
    assert prepare_data(write_file(path, document)).labeled.is_model_labeled.tolist() == [True, False]


def test_names_select_among_equal_stems_by_directory(tmp_path):
    labels = {"a/0.png": [], "b/0.png": [], "b/1.png": [("cat", BOX)]}
    write_scenes(tmp_path, labels)
    path = write_coco(tmp_path, labels)
    for name, message in [("0.png", "has 2 images named"), ("9.png", "has 0 images named")]:
        with pytest.raises(semidet.UserError, match=message):
            semidet.mark_reviewed(path, ["1.png", name])
    assert not list(tmp_path.glob("*.reviewed"))
    semidet.mark_reviewed(path, "b/0.png")
    data = prepare_data(path)
    assert get_file_names(data.labeled) == ["0.png", "1.png"]
    assert data.unlabeled.paths == [str(tmp_path / "a/0.png")]


@pytest.mark.parametrize("text", ["[", "7", "[[]]"])
def test_corrupt_sidecar_error_gives_the_remedy(tmp_path, text):
    write_random_detections(tmp_path, "cvat", [1])
    (path,) = semidet.mark_reviewed(tmp_path).files
    write_file(path, text)
    with pytest.raises(semidet.UserError, match=r"\.reviewed, which marks .* Delete it"):
        prepare_data(tmp_path)
