import itertools
import shutil

import pytest

from semidet.data.annotations.merging import RETAINED_BOX_REPAIR, SHARED_IMAGE_REPAIR
from semidet.data.annotations.provenance import ModelProvenance
from semidet.errors import UserError
from semidet.structures.records import Classes
from tests.data.annotations.test_writers import parametrize_formats, write_random_detections
from tests.data.samples import (
    BOX,
    WRITERS,
    get_file_names,
    get_labels_by_file_name,
    make_scene,
    prepare_data,
    save_image,
    write_coco,
    write_cvat,
    write_voc,
    write_yolo,
)

OTHER_BOX = (50, 5, 90, 30)


def write_source(directory, labels, write_labels=write_coco, image_directory=None):
    """Write `labels` and their images. The number in an image's name is the seed of its content."""
    for name in labels:
        seed = int("".join(filter(str.isdigit, name)))
        save_image((image_directory or directory / "images") / name, make_scene(seed))
    return write_labels(directory, labels)


@pytest.mark.parametrize(("first", "second"), list(itertools.pairwise([*WRITERS, WRITERS[0]])))
def test_classes_of_two_formats_are_matched_by_name(tmp_path, first, second):
    first_labels = {"1.png": [("cat", BOX), ("dog", OTHER_BOX)]}
    second_labels = {"2.png": [("bird", BOX)], "3.png": [("cat", OTHER_BOX)]}
    sources = [
        write_source(tmp_path / "a", first_labels, first),
        write_source(tmp_path / "b", second_labels, second),
    ]
    data = prepare_data(sources)
    assert get_labels_by_file_name(data.labeled) == first_labels | second_labels
    assert data.labeled.classes.names == ("cat", "dog", "bird")
    assert data.labeled.classes.ids[:2] == prepare_data(sources[0]).labeled.classes.ids
    assert len(set(data.labeled.classes.ids)) == len(set(data.labeled.ids)) == 3
    assert data.resolve_outcomes().group_skipped_paths() == {}
    missing_class_notes = [note for note in data.split_notes if "lacks classes" in note]
    for note, source, name in zip(missing_class_notes, sources, ("bird", "dog"), strict=True):
        assert note.startswith(f"{source} lacks classes that another source has: '{name}'.")


def test_later_source_replaces_the_labels_of_a_renamed_copy(tmp_path):
    first = write_source(tmp_path / "a", {"1.png": [("cat", BOX)], "2.png": [("cat", BOX)]})
    second = write_source(tmp_path / "b", {"copy1.png": [("cat", OTHER_BOX)]}, write_voc)
    data = prepare_data([first, second])
    assert get_labels_by_file_name(data.labeled) == {
        "2.png": [("cat", BOX)],
        "copy1.png": [("cat", OTHER_BOX)],
    }
    assert data.repairs == {SHARED_IMAGE_REPAIR: 1}
    assert data.resolve_outcomes().group_skipped_paths() == {
        "another source labels the same image": [str(tmp_path / "a/images/1.png")]
    }
    assert get_labels_by_file_name(prepare_data([second, first]).labeled)["1.png"] == [("cat", BOX)]


def test_boxes_of_a_class_that_the_later_source_lacks_are_kept_unless_relabeled(tmp_path):
    first = write_source(tmp_path / "a", {name: [("cat", BOX)] for name in ("1.png", "2.png")})
    second = write_source(tmp_path / "b", {"1.png": [("dog", OTHER_BOX)], "2.png": [("dog", BOX)]})
    data = prepare_data([first, second])
    assert get_labels_by_file_name(data.labeled) == {
        "1.png": [("cat", BOX), ("dog", OTHER_BOX)],
        "2.png": [("dog", BOX)],
    }
    assert data.repairs[RETAINED_BOX_REPAIR] == 1


@pytest.mark.parametrize("step", [1, -1])
def test_own_labels_replace_model_labels_which_replace_empty_entries(tmp_path, step):
    own = write_source(tmp_path / "own", {"0.png": [("cat", BOX)], "1.png": [], "2.png": []})
    write_random_detections(tmp_path / "model", "cvat", [3, 2, 0], Classes(("dog", "cat"), (1, 2)))
    data = prepare_data([own, tmp_path / "model"][::step])
    rows = zip(
        get_file_names(data.labeled), data.labeled.box_counts, data.labeled.is_model_labeled, strict=True
    )
    assert sorted(rows) == [("0.png", 1, False), ("1.png", 2, True)]
    assert get_file_names(data.unlabeled) == ["2.png"]
    assert len(data.labeled.lineages) == 1


def test_each_source_keeps_its_splits_and_a_shared_image_is_never_trained_on(tmp_path):
    seeds_by_split = {
        "a/train": [1, 2],
        "a/valid": [3, 4],
        "a/test": [5],
        "b/train": [3, 5, 6],
        "b/val": [2, 7],
    }
    for split, seeds in seeds_by_split.items():
        box = BOX if split.startswith("a") else OTHER_BOX
        write_source(tmp_path / split, {f"{seed}.png": [("cat", box)] for seed in seeds})
    data = prepare_data([tmp_path / "a", tmp_path / "b"])
    assert get_file_names(data.labeled) == ["1.png", "6.png"]
    assert get_labels_by_file_name(data.val) == {
        f"{seed}.png": [("cat", BOX if seed == 4 else OTHER_BOX)] for seed in (2, 3, 4, 7)
    }


def test_source_may_hold_only_negatives_and_keeps_its_own_rule_for_them(tmp_path):
    coco = write_source(tmp_path / "a", {"1.png": [("cat", BOX)], "2.png": []})
    yolo = write_source(tmp_path / "b", {"3.png": [("cat", BOX)], "4.png": []}, write_yolo)
    empty = write_source(tmp_path / "c", {"5.png": []}, write_cvat)
    data = prepare_data([coco, yolo, empty])
    assert get_file_names(data.labeled) == ["1.png", "3.png", "4.png"]
    assert get_file_names(data.unlabeled) == ["2.png", "5.png"]


def test_image_without_a_label_file_is_not_unlabeled_if_another_source_labels_it(tmp_path):
    voc = write_source(tmp_path, {"1.png": [("cat", BOX)]}, write_voc)
    coco = write_source(tmp_path, {"2.png": [("cat", BOX)]})
    data = prepare_data([voc, coco])
    assert (get_file_names(data.labeled), len(data.unlabeled)) == (["1.png", "2.png"], 0)


def test_image_directories_are_shared_or_paired_in_order(tmp_path):
    directories = [tmp_path / "first photos", tmp_path / "second photos"]
    first = write_source(tmp_path / "x/a", {"1.png": [("cat", BOX)]}, image_directory=directories[0])
    second = write_coco(tmp_path / "x/b", {"1.png": [("cat", OTHER_BOX)]})
    save_image(directories[1] / "1.png", make_scene(2))
    expected_paths = [str(directory / "1.png") for directory in directories]
    assert prepare_data([first, second], images=directories).labeled.paths == expected_paths
    with pytest.raises(UserError, match="`images` has 2 directories, and `labeled` has 1 source"):
        prepare_data(first, images=directories)

    own_images = shutil.copytree(directories[1], tmp_path / "x/b/images")
    paths = prepare_data([first, second.parent], images=directories[0]).labeled.paths
    assert paths == [expected_paths[0], str(own_images / "1.png")]


def test_classes_that_differ_by_case_need_class_map(tmp_path):
    sources = [
        write_source(tmp_path / "a", {"1.png": [("Cat", BOX)]}),
        write_source(tmp_path / "b", {"2.png": [("cat", BOX)]}),
    ]
    with pytest.raises(UserError, match=r"has the class 'cat', and .* has 'Cat'\. .* class_map"):
        prepare_data(sources)
    assert prepare_data(sources, class_map={"Cat": "cat"}).labeled.classes.names == ("cat",)
    assert prepare_data(sources, class_map={"Cat": "Cat", "cat": "cat"}).labeled.classes.names == (
        "Cat",
        "cat",
    )


def test_list_of_samples_is_one_source(tmp_path):
    samples = [(make_scene(seed), {"boxes": [BOX], "labels": [1]}) for seed in (2, 3)]
    coco = write_source(tmp_path, {"1.png": [("cat", BOX)]})
    assert len(prepare_data(samples).labeled) == 2
    records = prepare_data([coco, samples], class_map={"1": "cat"}).labeled
    assert records.count_boxes_by_class() == {"cat": 3}
    assert (records[2].load_pixels() == make_scene(3)).all()


@parametrize_formats
def test_output_without_a_model_is_unlabeled_until_it_is_labeled(tmp_path, format_name):
    own = write_source(tmp_path / "own", {"5.png": [("cat", BOX)]})
    write_random_detections(tmp_path / "new", format_name, [0, 0], Classes((), ()), ModelProvenance("", None))
    data = prepare_data([own, tmp_path / "new"])
    assert (get_file_names(data.labeled), get_file_names(data.unlabeled)) == (["5.png"], ["0.png", "1.png"])


def test_yolo_output_without_a_model_takes_the_classes_that_the_user_adds(tmp_path):
    write_random_detections(tmp_path, "yolo", [0, 0], Classes((), ()), ModelProvenance("", None))
    data = prepare_data(write_yolo(tmp_path, {"0.png": [("cat", BOX)]}).parent)
    assert get_labels_by_file_name(data.labeled) == {"0.png": [("cat", BOX)]}
    assert get_file_names(data.unlabeled) == ["1.png"]
