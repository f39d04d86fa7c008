import pytest

from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    format_voc_object,
    get_file_names,
    get_labels_by_file_name,
    prepare_data,
    write_file,
    write_scenes,
    write_voc,
)


def load_annotation_body(tmp_path, body):
    write_scenes(tmp_path / "JPEGImages", ["a.jpg"])
    write_file(tmp_path / "Annotations" / "a.xml", f"<annotation>{body}</annotation>")
    return prepare_data(tmp_path)


@pytest.mark.parametrize("size", ["<width>0</width><height>0</height>", "<width/><height></height>", ""])
def test_stale_filename_and_missing_size_fall_back_to_the_image(tmp_path, size):
    write_scenes(tmp_path / "JPEGImages", ["wrong.jpg"], first_seed=9)
    part_element = format_voc_object("hand", (1, 2, 3, 4)).replace("object>", "part>")
    extra = (
        f"{part_element}<attributes><attribute><name>age</name></attribute></attributes><difficult/><pose/>"
    )
    object_element = format_voc_object("cat", (10.5, 20, 40.25, 50), extra)
    body = f"<filename>wrong.jpg</filename><size>{size}</size>{object_element}"
    records = load_annotation_body(tmp_path, body + "<object/>").source_records
    assert get_labels_by_file_name(records) == {"a.jpg": [("cat", (10.5, 20, 40.25, 50))]}
    assert (records.classes.names, records.sizes.tolist()) == (("cat",), [[96, 64]])


def test_difficult_boxes_are_kept_and_flagged(tmp_path):
    records = load_annotation_body(
        tmp_path, format_voc_object("cat", BOX) + format_voc_object("cat", BOX, "<difficult>1</difficult>")
    ).labeled
    assert records.difficult.tolist() == [False, True]
    assert records.not_ignored.tolist() == [True, False]


def test_non_numeric_corner_error_names_the_tag(tmp_path):
    with pytest.raises(UserError, match=r"a\.xml, object 1: <xmin> is 'ten'"):
        load_annotation_body(tmp_path, format_voc_object("cat", ("ten", 20, 40, 50)))


def test_size_mismatch_raises(tmp_path):
    with pytest.raises(UserError, match=r"as 192 x 128, but upright it is 96 x 64"):
        load_annotation_body(
            tmp_path, "<size><width>192</width><height>128</height></size>" + format_voc_object("cat", BOX)
        )


def test_declared_encoding_is_used(tmp_path):
    write_scenes(tmp_path, ["a.jpg"])
    declaration = '<?xml version="1.0" encoding="ISO-8859-1"?>'
    text = f"{declaration}<annotation>{format_voc_object('café', BOX)}</annotation>"
    assert prepare_data(write_file(tmp_path / "a.xml", text, "latin-1")).source_records.classes.names == (
        "café",
    )


def test_image_sets_define_splits_and_one_list_is_a_valid_source(tmp_path):
    labels = {f"{letter}.jpg": [("cat", BOX)] for letter in "abcd"}
    write_scenes(tmp_path / "JPEGImages", labels)
    write_voc(tmp_path, labels)
    for split, stems in {"train": "a\nb", "val": "c", "trainval": "a\nb\nc", "test": "d"}.items():
        write_file(tmp_path / "ImageSets" / "Main" / f"{split}.txt", stems)
    data = prepare_data(tmp_path)
    assert (get_file_names(data.labeled), get_file_names(data.val), len(data.source_records)) == (
        ["a.jpg", "b.jpg"],
        ["c.jpg"],
        4,
    )
    assert get_file_names(prepare_data(tmp_path / "ImageSets" / "Main" / "test.txt").labeled) == ["d.jpg"]
