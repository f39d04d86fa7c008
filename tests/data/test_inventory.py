"""Every input has exactly one outcome."""

import random
from collections import Counter

import pytest
from PIL import Image

from semidet.data import load_validation_records
from semidet.data.io.sources import find_files
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    WRITERS,
    format_yolo_row,
    get_file_names,
    make_scene,
    make_scenes,
    prepare_data,
    save_image,
    write_file,
    write_labeled_images,
    write_labelme,
    write_scenes,
    write_video,
    write_voc,
    write_yolo,
)

PER_IMAGE_WRITERS = [write_voc, write_yolo, write_labelme]


def count_outcomes(data):
    return data.resolve_outcomes().count_outcomes()


def write_export(directory, writer, image_names, first_seed=0):
    write_scenes(directory / "images", image_names, first_seed)
    return writer(directory, {name: [("cat", BOX)] for name in image_names})


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(3))
def test_outcomes_sum_to_the_files_and_frames_on_disk(tmp_path, writer, seed):
    rng = random.Random(seed)
    export = tmp_path / "export"
    unlabeled_directory = tmp_path / "pool"
    has_file_per_image = writer in PER_IMAGE_WRITERS
    expected = Counter()
    for index, (split, outcome) in enumerate(
        {"train": "train", "valid": "validation", "test": "test"}.items()
    ):
        labeled_names = [f"{image_index}.jpg" for image_index in range(rng.randint(4, 6))]
        write_export(export / split, writer, labeled_names, 100 * index)
        extra_names = [f"extra{image_index}.jpg" for image_index in range(rng.randint(0, 3))]
        write_scenes(export / split / "images", extra_names, 100 * index + 50)
        expected[outcome] += len(labeled_names)
        if has_file_per_image or split == "test":
            expected["unlabeled" if split == "train" else outcome] += len(extra_names)
        if has_file_per_image and rng.random() < 0.5:
            (export / split / "images" / labeled_names[-1]).unlink()
            expected[outcome] -= 1
    write_scenes(export / "screenshots", ["plot.jpg"], 400)
    write_file(export / "README.md", "text")
    unlabeled_count = rng.randint(1, 4)
    write_scenes(unlabeled_directory, [f"{image_index}.jpg" for image_index in range(unlabeled_count)], 500)
    save_image(unlabeled_directory / "validation copy.jpg", make_scene(100))
    save_image(unlabeled_directory / "test copy.jpg", make_scene(200))
    for name in ("corrupt.jpg", "photo.heic", "corrupt.mp4", "log.csv"):
        write_file(unlabeled_directory / name, "x")
    frame_count = rng.randint(1, 5)
    write_video(unlabeled_directory / "clip.avi", [make_scene(600)] * frame_count)
    expected["unlabeled"] += unlabeled_count + 1

    counts = count_outcomes(prepare_data(export, unlabeled_directory))

    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    image_count = sum(path.suffix in (".jpg", ".heic") for path in paths)
    images = counts["images"]
    other_files = counts["other_files"]
    assert {outcome: images[outcome] for outcome in expected} == expected
    assert images["total"] == expected.total() + sum(images["skipped"].values()) == image_count + frame_count
    assert images["skipped"]["unreadable"] == 2
    assert other_files["total"] == other_files["read"] + sum(other_files["skipped"].values())
    assert other_files["total"] == len(paths) - image_count


@pytest.mark.parametrize("writer", PER_IMAGE_WRITERS)
def test_validation_images_without_a_label_file_are_negatives_on_every_path(tmp_path, writer):
    write_export(tmp_path / "train", writer, ["a.jpg", "b.jpg"])
    write_export(tmp_path / "val", writer, ["c.jpg", "d.jpg"], 10)
    write_scenes(tmp_path / "val" / "images", ["a.jpg"], 20)
    write_scenes(tmp_path / "train" / "images", ["new.jpg"], 30)
    for records in (
        prepare_data(tmp_path).val,
        prepare_data(tmp_path / "train", val=tmp_path / "val").val,
        load_validation_records(tmp_path),
        load_validation_records(tmp_path / "val", need_images=False),
    ):
        assert (get_file_names(records), records.box_counts.tolist()) == (
            ["c.jpg", "d.jpg", "a.jpg"],
            [1, 1, 0],
        )


def test_images_of_a_shared_directory_are_not_negatives(tmp_path):
    write_scenes(tmp_path / "images", ["a.jpg", "b.jpg", "c.jpg"])
    for name in ("a", "b"):
        write_file(tmp_path / "scored" / f"{name}.txt", format_yolo_row(0, BOX))
    assert get_file_names(load_validation_records(tmp_path / "scored")) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("writer", PER_IMAGE_WRITERS)
def test_a_few_label_files_without_an_image_are_skipped(tmp_path, writer):
    write_export(tmp_path, writer, [f"{image_index}.jpg" for image_index in range(10)])
    for image_index in range(3):
        (tmp_path / "images" / f"{image_index}.jpg").unlink()
    data = prepare_data(tmp_path, holdout=0)
    assert len(data.source_records) == 7
    assert count_outcomes(data)["other_files"]["skipped"] == {"its image was not found": 3}
    (tmp_path / "images" / "3.jpg").unlink()
    with pytest.raises(UserError, match="4 of 10 labeled images can't be found"):
        prepare_data(tmp_path)


def test_a_named_annotations_directory_keeps_the_splits_beside_it(tmp_path):
    source = write_export(tmp_path, write_voc, ["a.jpg", "b.jpg", "c.jpg"])
    write_scenes(tmp_path / "images", ["background.jpg"], 9)
    for split, stems in {"train": "a", "val": "b\nbackground", "test": "c"}.items():
        write_file(tmp_path / "ImageSets" / "Main" / f"{split}.txt", stems)
    data = prepare_data(source)
    assert (get_file_names(data.labeled), get_file_names(data.val)) == (
        ["a.jpg"],
        ["b.jpg", "background.jpg"],
    )
    assert any(
        note.startswith("Read from outside `labeled`") and "val.txt" in note for note in data.format_notes()
    )


def test_extra_pages_and_unknown_suffixes_are_named(tmp_path, caplog):
    unlabeled_directory = tmp_path / "pool"
    save_image(
        unlabeled_directory / "stack.tif",
        make_scene(1),
        save_all=True,
        append_images=[Image.fromarray(make_scene(2))] * 3,
    )
    write_file(unlabeled_directory / "scan.xyz", "x")
    notes = "\n".join(
        prepare_data(
            write_labeled_images(tmp_path / "set", make_scenes([0])), unlabeled_directory
        ).format_notes()
    )
    assert "Skipped 3 images (after the first page" in notes
    with caplog.at_level("INFO", "semidet"):
        assert find_files(str(unlabeled_directory), "The source") == [str(unlabeled_directory / "stack.tif")]
    assert all(name in text for name in ("stack.tif", "scan.xyz") for text in (notes, caplog.text))
