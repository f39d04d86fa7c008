import os
import struct
from pathlib import Path

import numpy as np
import pytest

from semidet.data import load_image
from semidet.data.io.video import VideoReader
from semidet.errors import UserError
from semidet.inference.video_writer import open_video_writer
from tests.data.samples import make_scene, make_scenes, prepare_data, write_labeled_images, write_video

FRAMES = [make_scene(seed) for seed in range(30)]


@pytest.fixture
def load_video_data(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIDET_CACHE", str(tmp_path / "cache"))
    label_path = write_labeled_images(tmp_path / "set", make_scenes([100]))
    return lambda video, **settings: prepare_data(label_path, video, **settings)


def identify_frames(records, frames=FRAMES):
    """Return the index in `frames` of each record's image."""
    errors = [
        [np.abs(load_image(record)[0] - frame.astype(int)).mean() for frame in frames] for record in records
    ]
    assert np.min(errors, 1).max() < 10
    return np.argmin(errors, 1).tolist()


def get_cache_size(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "cache" / "videos").glob("*/*"))


def test_frames_are_ordered_and_have_source_and_timestamp(tmp_path, load_video_data):
    video = write_video(tmp_path / "videos" / "vidéo 100%d.mp4", FRAMES, codec="mp4v")
    frames = load_video_data(video).unlabeled
    assert identify_frames(frames) == [0, 5, 10, 15, 20, 25]
    assert [frame.time for frame in frames] == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5])
    assert {frame.sequence for frame in frames} == {str(video)}
    assert identify_frames(load_video_data(video, video_fps=100).unlabeled) == list(range(30))
    assert list(video.parent.iterdir()) == [video]


def test_variable_frame_rate_timestamps_are_exact(tmp_path, load_video_data):
    video = write_video(tmp_path / "a.mp4", FRAMES, codec="mp4v")
    data = bytearray(video.read_bytes())
    # Add a second row to the time-to-sample table: 10 frames of 5 times the duration, then 20 unchanged.
    offset = data.rindex(b"stts")
    (frame_duration,) = struct.unpack_from(">I", data, offset + 16)
    data[offset + 8 : offset + 20] = struct.pack(">5I", 2, 10, 5 * frame_duration, 20, frame_duration)
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stts"):
        start = data.rindex(box) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + 8)
    video.write_bytes(data.replace(b"edts", b"free"))
    prepared_data = load_video_data(video, video_fps=1)
    assert identify_frames(prepared_data.unlabeled) == [0, 2, 4, 6, 8, 10, 20]
    assert prepared_data.unlabeled.times.tolist() == pytest.approx(range(7))
    assert prepared_data.repairs == {}


def test_display_matrix_rotation_is_applied(tmp_path, load_video_data):
    video = write_video(tmp_path / "a.mp4", FRAMES, codec="mp4v")
    data = bytearray(video.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, 0, 2**16, 0, -(2**16), 0)
    video.write_bytes(data)
    assert identify_frames(load_video_data(video).unlabeled, [np.rot90(frame, -1) for frame in FRAMES]) == [
        0,
        5,
        10,
        15,
        20,
        25,
    ]


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda frame: frame[::-1, ::-1].swapaxes(0, 1)),
        ((-1, 0, 0, -1), lambda frame: frame[::-1, ::-1]),
    ],
)
def test_display_matrix_with_reflection_is_applied(tmp_path, matrix, transform):
    video = write_video(tmp_path / "a.mp4", FRAMES[:2], codec="mp4v")
    data = bytearray(video.read_bytes())
    struct.pack_into(">2i4x2i", data, data.rindex(b"tkhd") + 44, *(value << 16 for value in matrix))
    video.write_bytes(data)
    image = next(VideoReader(str(video)).read_frames()).image[..., ::-1]
    assert np.abs(image.astype(int) - transform(FRAMES[0])).mean() < 10


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.mp4"), "take:1.mp4", "-%03d\n*.mp4"])
def test_any_file_name_is_written_and_read(tmp_path, load_video_data, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with open_video_writer(Path(name), (96, 64), 2) as add_frame:
        for frame in FRAMES[:3]:
            add_frame(np.ascontiguousarray(frame[..., ::-1]))
    assert b"vp09" in Path(name).read_bytes()
    assert len(list(VideoReader(name).read_frames())) == 3
    assert identify_frames(load_video_data(tmp_path / name).unlabeled) == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_truncated_video_is_read_up_to_the_truncation(tmp_path, load_video_data, suffix, capfd):
    video = write_video(tmp_path / f"a.{suffix}", FRAMES)
    os.truncate(video, int(0.62 * video.stat().st_size))
    data = load_video_data(video)
    assert identify_frames(data.unlabeled) == [0, 5, 10, 15]
    assert data.repairs == {"videos that end early read as far as they go": 1}
    assert capfd.readouterr().err == ""


def test_second_run_reuses_cached_frames(tmp_path, load_video_data, monkeypatch):
    video = write_video(tmp_path / "a.avi", FRAMES)
    first = load_video_data(video).unlabeled
    monkeypatch.delattr(VideoReader, "read_frames")
    assert load_video_data(video).unlabeled.packed_paths.tolist() == first.packed_paths.tolist()


def test_modified_video_invalidates_its_cache_entry(tmp_path, load_video_data):
    video = write_video(tmp_path / "a.avi", FRAMES)
    old_frames = load_video_data(video).unlabeled
    status = video.stat()
    write_video(video, FRAMES[::-1])
    os.utime(video, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert identify_frames(load_video_data(video).unlabeled)[:2] == [29, 24]
    assert not Path(old_frames[0].path).exists()


def test_frames_deleted_from_the_cache_are_decoded_again(tmp_path, load_video_data):
    video = write_video(tmp_path / "a.avi", FRAMES)
    Path(load_video_data(video).unlabeled[2].path).unlink()
    assert identify_frames(load_video_data(video).unlabeled) == [0, 5, 10, 15, 20, 25]


def test_cache_is_bounded_and_evicts_least_recently_used(tmp_path, load_video_data):
    videos = [write_video(tmp_path / f"{name}.avi", FRAMES) for name in "abc"]
    first = Path(load_video_data(videos[0]).unlabeled[0].path)
    capacity = 2.5 * get_cache_size(tmp_path)
    second, third = (
        Path(load_video_data(video, video_cache_gb=capacity / 2**30).unlabeled[0].path)
        for video in videos[1:]
    )
    assert [path.exists() for path in (first, second, third)] == [False, True, True]
    with pytest.raises(UserError, match=r"don't fit into video_cache_gb=.* at video_fps=2"):
        load_video_data(videos, video_cache_gb=capacity / 2**30)
    assert get_cache_size(tmp_path) <= capacity


def test_unwritable_cache_error_names_the_variable(tmp_path, load_video_data):
    (tmp_path / "cache").touch()
    assert len(load_video_data(tmp_path / "set").unlabeled) == 1
    with pytest.raises(UserError, match="SEMIDET_CACHE"):
        load_video_data(write_video(tmp_path / "a.avi", FRAMES))
