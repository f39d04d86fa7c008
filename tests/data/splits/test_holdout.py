import numpy as np
import pytest
from PIL import Image

from semidet.data import compute_fingerprints, load_validation_records
from semidet.data.dedup.groups import find_similarity_groups
from semidet.data.io.video import VideoReader
from tests.data.samples import (
    BOX,
    add_square,
    get_file_names,
    make_scene,
    make_scenes,
    prepare_data,
    write_coco,
    write_labeled_images,
    write_video,
)


def get_split_groups(data, get_group):
    """Return the sets of `get_group(file name)` in training and in validation."""
    assert data.val and not any(leak.labeled for leak in data.leaks)
    return ({get_group(name) for name in get_file_names(records)} for records in (data.labeled, data.val))


def test_holdout_depends_on_content_not_on_names_order_or_directory(tmp_path):
    first = prepare_data(write_labeled_images(tmp_path / "a", make_scenes(range(60))))
    renamed = {f"{1000 - seed}.png": make_scene(seed) for seed in reversed(range(60))}
    second = prepare_data(write_labeled_images(tmp_path / "b", renamed))
    assert {f"scene{1000 - int(name[:-4])}.png" for name in get_file_names(second.val)} == set(
        get_file_names(first.val)
    )
    assert 6 <= len(first.val) <= 20
    assert sorted(get_file_names(first.val) + get_file_names(first.labeled)) == sorted(make_scenes(range(60)))


def test_holdout_is_stable_when_images_are_added(tmp_path):
    before = prepare_data(write_labeled_images(tmp_path, make_scenes(range(60))))
    after = prepare_data(write_labeled_images(tmp_path, make_scenes(range(120))))
    assert set(get_file_names(after.val)) & set(make_scenes(range(60))) == set(get_file_names(before.val))


def test_holdout_images_are_removed_from_unlabeled_images(tmp_path):
    data = prepare_data(write_labeled_images(tmp_path, make_scenes(range(30))), tmp_path / "images")
    assert get_file_names(data.unlabeled) == get_file_names(data.labeled)
    assert len(data.leaks) == len(data.val)


def test_near_duplicates_share_a_split(tmp_path):
    images = {}
    for seed in range(20):
        image = Image.fromarray(make_scene(seed))
        variants = [
            image,
            image.resize((144, 96)),
            image.transpose(0),
            image.crop((3, 2, 96, 64)).resize((96, 64)),
        ]
        images |= {f"{seed}-{'abcd'[index]}.jpg": variant for index, variant in enumerate(variants)}
    training, val = get_split_groups(
        prepare_data(write_labeled_images(tmp_path, images)), lambda name: name.split("-")[0]
    )
    assert not training & val


@pytest.mark.parametrize("pattern", ["{}_jpg.rf.{}0f.jpg", "{}_aug{}.jpg"])
def test_augmented_copies_share_a_group_and_unrelated_same_name_images_do_not(tmp_path, pattern):
    references = [Image.fromarray(make_scene(seed, (96, 96))) for seed in range(4)]
    images = {
        pattern.format(index, copy_index): image.rotate(25 * copy_index, Image.Resampling.BILINEAR)
        for index, image in enumerate(references[:2])
        for copy_index in range(3)
    }
    images |= {pattern.format(index, 3): image for index, image in enumerate(references[2:])}
    groups = find_similarity_groups(
        compute_fingerprints(load_validation_records(write_labeled_images(tmp_path, images)))[0]
    )
    assert [np.flatnonzero(groups == group).tolist() for group in dict.fromkeys(groups)] == [
        [0, 1, 2],
        [3, 4, 5],
        [6],
        [7],
    ]


@pytest.mark.parametrize("camera", ["fixed", "panning", "one for all runs"])
def test_consecutive_frames_share_a_split(tmp_path, camera):
    images, boxes = {}, {}
    for run in range(8):
        panorama = make_scene(0 if camera == "one for all runs" else run, (160, 64))
        for step in range(6):
            left = 8 * step if camera == "panning" else 0
            name, x, y = f"{6 * run + step}.png", 48 * (run % 2) + 5 * step, 16 * (run // 2)
            images[name] = add_square(panorama[:, left : left + 96], x, y, 12)
            boxes[name] = (x, y, x + 12, y + 12)
    training, val = get_split_groups(
        prepare_data(write_labeled_images(tmp_path, images, boxes)), lambda name: int(name[:-4]) // 6
    )
    assert not training & val


def test_fixed_camera_with_moving_objects_gets_a_holdout(tmp_path):
    positions = np.random.default_rng(0).permutation(
        [(x, y) for x in range(0, 88, 11) for y in range(0, 55, 11)]
    )
    images = {f"{index}.png": add_square(make_scene(0), x, y) for index, (x, y) in enumerate(positions)}
    boxes = {f"{index}.png": (x, y, x + 8, y + 8) for index, (x, y) in enumerate(positions.tolist())}
    data = prepare_data(write_labeled_images(tmp_path, images, boxes))
    assert len(data.val) >= 5
    assert len(data.val) + len(data.labeled) == 40


def test_neighbors_in_unlabeled_video_share_a_split(tmp_path):
    video = write_video(tmp_path / "clip.avi", [make_scene(seed) for seed in range(120)], rate=4)
    frames = enumerate(VideoReader(str(video)).read_frames())
    images = {f"{index}.jpg": frame.image[..., ::-1] for index, frame in frames if index % 10 < 3}
    training, val = get_split_groups(
        prepare_data(write_labeled_images(tmp_path, images), video), lambda name: int(name[:-4]) // 10
    )
    assert not training & val


def test_fully_labeled_video_is_split_in_time_with_a_gap(tmp_path):
    frames = [make_scene(seed) for seed in range(60)]
    video = write_video(tmp_path / "clip.avi", frames, rate=1)
    data = prepare_data(
        write_labeled_images(tmp_path, {f"{index}.png": frame for index, frame in enumerate(frames)}), video
    )
    training, val = (
        np.array([int(name[:-4]) for name in get_file_names(split)]) for split in (data.labeled, data.val)
    )
    assert len(training) >= 30
    assert np.abs(training[:, None] - val).min() == np.abs(data.unlabeled.times[:, None] - val).min() == 2

    gap_image_path = next(leak.image for leak in data.leaks if leak.labeled)
    labels = {
        f"{index}.png": [("dog" if gap_image_path.endswith(f"/{index}.png") else "cat", BOX)]
        for index in range(60)
    }
    assert prepare_data(write_coco(tmp_path, labels), video).labeled.count_boxes_by_class()["dog"] == 1


def test_every_class_stays_in_training(tmp_path):
    images = make_scenes(range(60))
    write_labeled_images(tmp_path, images)
    labels = {name: [(f"class {min(index, 15 + index // 2)}", BOX)] for index, name in enumerate(images)}
    data = prepare_data(write_coco(tmp_path, labels), holdout=0.5)
    assert len(data.val) >= 5
    assert min(data.labeled.count_boxes_by_class().values()) == 1


@pytest.mark.parametrize(
    "images",
    [make_scenes(range(8)), {f"{index}.png": add_square(make_scene(0), index, 20) for index in range(40)}],
    ids=["few", "run"],
)
def test_insufficient_holdout_is_reported_and_all_labels_are_trained_on(tmp_path, images):
    data = prepare_data(write_labeled_images(tmp_path, images))
    assert (data.val, len(data.labeled)) == (None, len(images))
    assert "Too few images to score on" in "\n".join(data.format_notes())


def test_holdout_0_trains_on_everything(tmp_path):
    data = prepare_data(write_labeled_images(tmp_path, make_scenes(range(30))), holdout=0)
    assert (data.val, len(data.labeled)) == (None, 30)
