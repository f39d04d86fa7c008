"""CVAT for video: which frames exist, which split they are in, and which boxes they have."""

import pytest

from semidet.data import load_validation_records
from semidet.errors import UserError
from tests.data.samples import (
    BOX,
    get_file_names,
    get_labels_by_file_name,
    prepare_data,
    write_file,
    write_scenes,
)


def make_box(frame, outside=0, x_offset=0):
    corners = f'xtl="{10 + x_offset}" ytl="20" xbr="{40 + x_offset}" ybr="50"'
    return f'<box frame="{frame}" outside="{outside}" keyframe="1" {corners}/>'


def make_track(*boxes, attributes=""):
    return f'<track id="0" label="cat" {attributes}>{"".join(boxes)}</track>'


def make_task(start, stop, extra="", tag="task"):
    return f"<{tag}><start_frame>{start}</start_frame><stop_frame>{stop}</stop_frame>{extra}</{tag}>"


def get_frame_names(frames):
    return [f"frame_{frame:06d}.PNG" for frame in frames]


def write_annotations(directory, meta, tracks):
    return write_file(
        directory / "annotations.xml", f"<annotations><meta>{meta}</meta>{tracks}</annotations>"
    )


@pytest.mark.parametrize(
    ("meta", "exported_frames", "expected_frames"),
    [
        ("", [2, 3, 4], [2, 3, 4]),
        ("<task><size>4</size></task>", range(6), range(4)),
        (make_task(1, 4, tag="job"), range(6), range(1, 5)),
        (make_task(2, 8, "<frame_filter>step=3</frame_filter>"), range(10), [2, 5, 8]),
        (make_task(0, 4), [0, 2, 4], [0, 2, 4]),  # frames 1 and 3 were deleted
    ],
)
def test_frames_without_a_track_are_scored_as_negatives(tmp_path, meta, exported_frames, expected_frames):
    write_scenes(tmp_path / "images", get_frame_names(exported_frames))
    path = write_annotations(tmp_path, meta, make_track(make_box(2), make_box(3, outside=1)))
    expected = {name: [] for name in get_frame_names(expected_frames)} | {"frame_000002.PNG": [("cat", BOX)]}
    assert get_labels_by_file_name(load_validation_records(path)) == expected


def test_frame_range_applies_to_images_in_another_directory(tmp_path):
    write_scenes(tmp_path / "disk", get_frame_names(range(3)))
    path = write_annotations(tmp_path / "a/export", make_task(0, 2), make_track(make_box(0)))
    assert load_validation_records(path, tmp_path / "disk").box_counts.tolist() == [1, 0, 0]


def test_boxes_between_keyframes_are_interpolated(tmp_path):
    write_scenes(tmp_path / "images", get_frame_names(range(6)))
    boxes = make_box(0), make_box(2, x_offset=20), make_box(3, outside=1), make_box(5)
    records = load_validation_records(write_annotations(tmp_path, make_task(0, 5), make_track(*boxes)))
    assert records.box_counts.tolist() == [1, 1, 1, 0, 0, 1]
    assert records.boxes[:, 0].tolist() == [10, 20, 30, 10]


def test_project_subsets_number_their_frames_separately(tmp_path):
    write_scenes(tmp_path / "images/Train", get_frame_names(range(4)))
    write_scenes(tmp_path / "images/Validation", get_frame_names(range(2)), first_seed=10)
    tasks = "".join(make_task(0, 1, f"<subset>{name}</subset>") for name in ("Train", "Train", "Validation"))
    tracks = make_track(make_box(0), attributes='subset="Train"')
    tracks += make_track(make_box(0, x_offset=5), attributes='subset="Validation"')
    write_annotations(tmp_path, f"<project><tasks>{tasks}</tasks></project>", tracks)
    data = prepare_data(tmp_path, empty_images="negative")
    assert data.labeled.box_counts.tolist() == [1, 0, 0, 0]
    assert get_labels_by_file_name(data.val) == {
        "frame_000000.PNG": [("cat", (15, 20, 45, 50))],
        "frame_000001.PNG": [],
    }


def test_task_subset_assigns_the_split(tmp_path):
    for frame, subset in enumerate(("Train", "Validation", "Test")):
        write_scenes(tmp_path / f"task{frame}/images", get_frame_names([frame]), first_seed=frame)
        meta = make_task(frame, frame, f"<subset>{subset}</subset>")
        write_annotations(tmp_path / f"task{frame}", meta, make_track(make_box(frame)))
    data = prepare_data(tmp_path)
    assert (get_file_names(data.labeled), get_file_names(data.val)) == (
        ["frame_000000.PNG"],
        ["frame_000001.PNG"],
    )


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        (make_task(0, 0, "<flipped>True</flipped>"), "<flipped> is set"),
        (make_task(0, 0, "<mode>annotation</mode>"), 'Export it as "CVAT for images"'),
        (make_task(0, "end"), "<stop_frame> is 'end'"),
        (make_task(0, 10**12), "the limit is"),
    ],
)
def test_invalid_meta_error_names_the_field(tmp_path, meta, message):
    write_scenes(tmp_path / "images", ["a.jpg"])
    with pytest.raises(UserError, match=message):
        prepare_data(write_annotations(tmp_path, meta, make_track(make_box(0))))
