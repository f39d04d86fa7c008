"""Properties that hold for every annotation format."""

import contextlib
import random

import pytest

from semidet.data import load_validation_records
from semidet.data.annotations import formats
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    HEIGHT,
    WIDTH,
    WRITERS,
    get_labels_by_file_name,
    prepare_data,
    write_coco,
    write_file,
    write_scenes,
    write_voc,
)

CLASS_NAMES = ["cat", "no", "007", "traffic light", "café", "猫", "<b>&amp;", 'say "x"', "=1+1"]
parametrize_formats = pytest.mark.parametrize("writer", WRITERS)


def sample_labels(rng):
    def sample_box():
        xs, ys = (sorted(rng.sample(range(4 * side + 1), 2)) for side in (WIDTH, HEIGHT))
        return xs[0] / 4, ys[0] / 4, xs[1] / 4, ys[1] / 4

    image_names = rng.sample(["a.jpg", "b 1.png", "v1.2.JPG", "straße.jpg", "10.jpeg", "50%.png"], 4)
    return {
        name: [(rng.choice(CLASS_NAMES), sample_box()) for _ in range(rng.randint(1, 4))]
        for name in image_names
    }


def list_label_files(directory):
    return sorted(path for path in directory.rglob("*.*") if path.parent.name != "images")


@parametrize_formats
@pytest.mark.parametrize("seed", range(6))
def test_random_labels_round_trip_from_label_path_or_export_directory(tmp_path, writer, seed):
    labels = sample_labels(random.Random(seed))
    write_scenes(tmp_path / "images", labels)
    source = writer(tmp_path, labels)
    for path in (source, tmp_path):
        data = prepare_data(path)
        assert get_labels_by_file_name(data.source_records) == labels
        assert data.repairs == {}


@parametrize_formats
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_crlf_and_extra_whitespace_are_accepted(tmp_path, writer, encoding):
    labels = sample_labels(random.Random(0))
    write_scenes(tmp_path / "images", labels)
    source = writer(tmp_path, labels)
    for path in list_label_files(tmp_path):
        write_file(path, "\r\n" + path.read_text("utf-8").replace("\n", " \t\r\n") + "\r\n\r\n", encoding)
    assert get_labels_by_file_name(load_validation_records(source)) == labels


@parametrize_formats
def test_corrupt_file_is_read_or_rejected_and_never_modified(tmp_path, writer):
    rng = random.Random(0)
    labels = sample_labels(rng)
    write_scenes(tmp_path / "images", labels)
    source = writer(tmp_path, labels)
    rejected_count = 0
    fragments = [
        b"",
        b"null",
        b"[]",
        b"{}",
        b"-1",
        b"1e999",
        b"nan",
        b'""',
        b"\xff",
        b"\0",
        b"<",
        b" ",
        b"\n",
    ]
    for _ in range(150):
        path = rng.choice(list_label_files(tmp_path))
        original_bytes = path.read_bytes()
        start = rng.randrange(len(original_bytes))
        corrupt_bytes = (
            original_bytes[:start]
            + rng.choice(fragments)
            + original_bytes[start + rng.choice([0, 1, 2, 5, 9999]) :]
        )
        path.write_bytes(corrupt_bytes)
        rejected_count += 1
        with contextlib.suppress(UserError):
            records = load_validation_records(source)
            rejected_count -= 1
            assert (records.boxes[:, 2:] > records.boxes[:, :2]).all()
            assert (records.boxes >= 0).all() and (records.boxes <= (WIDTH, HEIGHT) * 2).all()
        assert path.read_bytes() == corrupt_bytes
        path.write_bytes(original_bytes)
    assert rejected_count > 30


@parametrize_formats
def test_missing_images_error_has_count_and_first_names(tmp_path, writer):
    labels = {f"{letter}.jpg": [("cat", BOX)] for letter in "abcdefghij"}
    write_scenes(tmp_path / "images", ["a.jpg", "b.jpg"])
    with pytest.raises(
        UserError, match=r"8 of 10 labeled images can't be found.*\bc\..* and 3 more.*`images`"
    ):
        prepare_data(writer(tmp_path, labels))


@parametrize_formats
def test_images_argument_locates_images_in_another_directory(tmp_path, writer):
    labels = {"a.jpg": [("cat", BOX)]}
    write_scenes(tmp_path / "disk" / "monday", labels)
    source = writer(tmp_path / "project" / "export", labels)
    assert get_labels_by_file_name(prepare_data(source, images=tmp_path / "disk").source_records) == labels


def test_directory_with_two_formats_raises(tmp_path):
    for writer in (write_coco, write_voc):
        writer(tmp_path, {"a.jpg": [("cat", BOX)]})
    with pytest.raises(UserError, match="several formats: COCO, Pascal VOC"):
        prepare_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labels.json", '{"ima', "not valid JSON"),
        ("labels.csv", "a,b", "no labels in a known format"),
        ("export.zip", "PK", "Unpack it"),
    ],
)
def test_unsupported_file_error_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        prepare_data(write_file(tmp_path / name, text))


def test_nonexistent_path_error_names_the_argument(tmp_path):
    with pytest.raises(UserError, match=r"`labeled` is .*nowhere.*does not exist"):
        prepare_data(tmp_path / "nowhere")


def test_new_format_requires_only_one_module(tmp_path, monkeypatch):
    write_file(tmp_path / "plugins" / "table.py", TABLE_FORMAT)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path / "plugins")])
    write_scenes(tmp_path / "set", {"a.png": []})
    write_file(tmp_path / "set" / "boxes.csv", "a.png,cat,10,20,40,5000\n")
    data = prepare_data(tmp_path / "set")
    assert data.source_records.count_boxes_by_class() == {"cat": 1}
    assert data.repairs == {"boxes clipped to their image": 1}


TABLE_FORMAT = """
from semidet.data.io.documents import read_lines
from semidet.data.annotations.builder import ImageEntry

NAME = "CSV"

def matches_format(files):
    return any(path.endswith(".csv") for path in files)

def read_annotations(files, builder):
    for path in (path for path in files if path.endswith(".csv")):
        for image, name, *corners in (line.split(",") for _, line in read_lines(path)):
            entry_index = builder.add_image(ImageEntry(path, (image,)))
            builder.add_box(entry_index, builder.add_class(name, path), list(map(float, corners)))
"""
