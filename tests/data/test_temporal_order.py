import pytest

from semidet.data import DataSettings
from semidet.data.io.video import VideoReader
from semidet.data.temporal_order import assign_timestamps
from tests.data.samples import (
    add_square,
    get_file_names,
    make_scene,
    prepare_data,
    save_image,
    write_labeled_images,
    write_video,
)


def load_sequenced(labels, unlabeled, **settings):
    data = prepare_data(labels, unlabeled, holdout=0)
    return assign_timestamps(data.labeled, data.unlabeled, DataSettings(**settings))


def test_labeled_and_unlabeled_images_of_a_directory_are_ordered_by_name(tmp_path):
    labels = write_labeled_images(tmp_path, {"f9.png": make_scene(0), "g/f1.png": make_scene(1)})
    files = [tmp_path / name for name in ("images/f10.png", "images/f2.png", "other/f3.png")]
    for seed, file in enumerate(files, 2):
        save_image(file, make_scene(seed))
    sequenced = load_sequenced(labels, files)
    (labeled_record,), frames = (
        sequenced.labeled,
        dict(zip(get_file_names(sequenced.unlabeled), sequenced.unlabeled, strict=True)),
    )
    assert [frames[name].time - labeled_record.time for name in ("f2.png", "f10.png")] == [-1, 1]
    assert labeled_record.sequence == frames["f2.png"].sequence == frames["f10.png"].sequence
    assert frames["f3.png"].sequence not in (None, labeled_record.sequence)

    unordered = load_sequenced(labels, files, ordered=False)
    assert not unordered.labeled
    assert {frame.sequence for frame in unordered.unlabeled} == {None}


@pytest.mark.parametrize("ordered", [True, False])
def test_image_extracted_from_video_gets_its_timestamp(tmp_path, ordered):
    images = [
        add_square(make_scene(0, (360, 240)), 4 * index, 30 + 23 * (index % 8), 24) for index in range(40)
    ]
    video = write_video(tmp_path / "clip.avi", images)
    decoded_frames = [frame.image[..., ::-1] for frame in VideoReader(str(video)).read_frames()]
    sequenced = load_sequenced(
        write_labeled_images(tmp_path / "set", {"a.jpg": decoded_frames[23], "b.jpg": make_scene(1)}),
        video,
        ordered=ordered,
    )
    assert [(labeled_record.sequence, labeled_record.time) for labeled_record in sequenced.labeled] == [
        (str(video), pytest.approx(2.3))
    ]
    assert get_file_names(sequenced.labeled) == ["a.jpg"]
    assert {frame.sequence for frame in sequenced.unlabeled} == {str(video)}
    assert sequenced.unlabeled.times.tolist() == pytest.approx([index / 2 for index in range(8)])
