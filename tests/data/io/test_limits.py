import os
import struct
import subprocess
import sys

import pytest

from semidet.data import load_image
from semidet.data.io.limits import MAX_DIRECTORY_DEPTH, MAX_IMAGE_BYTES, MAX_LABEL_BYTES
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    format_voc_object,
    format_yolo_row,
    get_file_names,
    make_scene,
    make_scenes,
    prepare_data,
    save_image,
    write_file,
    write_labeled_images,
    write_scenes,
)


@pytest.mark.parametrize("side", [17_000, 60_000])
def test_pixel_limit_is_enforced_from_the_header(tmp_path, side):
    path = save_image(tmp_path / "a.bmp", make_scene(0))
    data = path.read_bytes()
    path.write_bytes(data[:18] + struct.pack("<ii", side, side) + data[26:])
    with pytest.raises(UserError, match=r"limit is 256,000,000\. Cut it into tiles"):
        load_image(path)


@pytest.mark.parametrize(
    ("name", "limit", "read_file"),
    [("a.jpg", MAX_IMAGE_BYTES, load_image), ("a.json", MAX_LABEL_BYTES, prepare_data)],
)
def test_file_size_limit_is_enforced_before_reading(tmp_path, name, limit, read_file):
    os.truncate(write_file(tmp_path / name, ""), limit + 1)
    with pytest.raises(UserError, match=f"the limit is {limit:,}"):
        read_file(tmp_path / name)


def test_directory_depth_is_limited_and_symlink_cycle_is_visited_once(tmp_path):
    label_path = write_labeled_images(tmp_path, make_scenes([0]))
    (tmp_path / "images" / "again").symlink_to(tmp_path / "images")
    assert get_file_names(prepare_data(label_path, tmp_path / "images").unlabeled) == ["scene0.png"]
    (tmp_path / "deep").joinpath(*"d" * (MAX_DIRECTORY_DEPTH + 1)).mkdir(parents=True)
    with pytest.raises(UserError, match="directories deep"):
        prepare_data(label_path, tmp_path / "deep")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"images": ' + "[" * 100_000),
        ("a.yaml", "names: " + "[" * 5000),
        ("a.xml", "<annotation>" + "<a>" * 100_000),
    ],
    ids=["json", "yaml", "xml"],
)
def test_deep_nesting_raises(tmp_path, name, text):
    with pytest.raises(UserError, match="nested"):
        prepare_data(write_file(tmp_path / name, text))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("entity", ['SYSTEM "other.txt"', '"many"'])
def test_xml_entities_are_rejected(tmp_path, entity, encoding):
    write_scenes(tmp_path, ["a.jpg"])
    write_file(tmp_path / "other.txt", "private")
    body = format_voc_object("NAME", BOX).replace("NAME", "&e;")
    path = write_file(
        tmp_path / "a.xml", f"<!DOCTYPE a [<!ENTITY e {entity}>]><annotation>{body}</annotation>", encoding
    )
    with pytest.raises(UserError, match="declares an XML entity"):
        prepare_data(path)


def test_yaml_runs_no_code_and_does_not_expand(tmp_path):
    write_scenes(tmp_path, ["a.jpg"])
    write_file(tmp_path / "a.txt", format_yolo_row(0, BOX))
    write_file(tmp_path / "data.yaml", f"x: !!python/object/apply:os.mkdir ['{tmp_path}/made']\nnames: [cat]")
    assert prepare_data(tmp_path).labeled.classes.names == ("cat",)
    assert not (tmp_path / "made").exists()
    levels = "".join(
        f"l{depth + 1}: &l{depth + 1} [{', '.join([f'*l{depth}'] * 9)}]\n" for depth in range(30)
    )
    write_file(tmp_path / "data.yaml", f"l0: &l0 x\n{levels}names: *l30")
    with pytest.raises(UserError, match="names is") as error_info:
        prepare_data(tmp_path)
    assert len(str(error_info.value)) < 1000


def test_reading_data_does_not_import_torch():
    code = "import sys, semidet.data.training_data, semidet.data.summary; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
