import pytest

from semidet.errors import UserError
from tests.data.samples import (
    get_file_names,
    make_scene,
    make_scenes,
    prepare_data,
    write_file,
    write_labeled_images,
    write_scenes,
    write_video,
)


@pytest.fixture
def annotation_path(tmp_path):
    return write_labeled_images(tmp_path / "set", make_scenes([100]))


def test_mixed_sources_yield_each_image_once(tmp_path, annotation_path):
    write_scenes(tmp_path, ["a/1.jpg", "b [old]/x/2.jpg", "b [old]/3.png", "c/4.jpg", "c/5.jpg", "c/6.jpg"])
    write_video(tmp_path / "a" / "clip.avi", [make_scene(7)] * 3)
    list_path = write_file(tmp_path / "list.txt", f'c\\4.jpg\r\n\r\n"{tmp_path}/a/1.jpg"\r\n', "utf-8-sig")
    sources = [
        tmp_path / "a",
        f"{tmp_path}/b [old]/**/*.jpg",
        list_path,
        [tmp_path / "c" / "5.jpg"],
        make_scene(8),
    ]
    frames = prepare_data(annotation_path, sources).unlabeled
    assert get_file_names(frames) == ["1.jpg", "2.jpg", "4.jpg", "5.jpg", "0000000.jpg", "unlabeled[0]"]
    assert [frame.sequence for frame in frames] == [None] * 4 + [str(tmp_path / "a" / "clip.avi"), None]
    assert frames.sizes.tolist() == [[96, 64]] * 6


def test_a_generator_of_paths_is_a_source(tmp_path, annotation_path):
    write_scenes(tmp_path, ["1.jpg", "2.jpg"])
    assert sorted(get_file_names(prepare_data(annotation_path, tmp_path.glob("*.jpg")).unlabeled)) == [
        "1.jpg",
        "2.jpg",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere", "does not exist"),
        ("*.tif", "matches no file"),
        ("empty", "contains no images or videos"),
        ("set/labels.json", "contains no images or videos"),
        ("list.txt", r"1 path that can't be found: gone\.jpg \(line 1\)"),
        ("phone", r"Nothing in .* can be read.*Convert it"),
        ("cut.mp4", "can't be read as a video"),
    ],
)
def test_source_without_readable_images_is_rejected(tmp_path, annotation_path, source, message):
    (tmp_path / "empty").mkdir()
    for name in ("list.txt", "phone/a.HEIC", "cut.mp4"):
        write_file(tmp_path / name, "gone.jpg")
    with pytest.raises(UserError, match=message):
        prepare_data(annotation_path, tmp_path / source)


def test_unreadable_files_among_others_are_counted(tmp_path, annotation_path, capfd):
    write_scenes(tmp_path / "frames", ["1.jpg"])
    for name in ("2.heic", "3.mp4"):
        write_file(tmp_path / "frames" / name, "x")
    data = prepare_data(annotation_path, tmp_path / "frames")
    assert data.repairs == {"unreadable unlabelled images skipped": 1, "unreadable videos skipped": 1}
    assert capfd.readouterr().err == ""
