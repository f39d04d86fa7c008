import numpy as np
import pytest

from semidet.data import compute_fingerprints, load_validation_records
from semidet.data.dedup.sequences import find_training_neighbors, merge_consecutive_groups
from tests.data.samples import (
    BOX,
    add_square,
    make_scene,
    prepare_data,
    save_image,
    write_coco,
    write_labeled_images,
)


def merge_groups(directory, classes, gray_levels, groups=None):
    """Merge the groups of numbered, mutually dissimilar images with the background `gray_levels`."""
    for index, gray in enumerate(gray_levels):
        save_image(directory / "images" / f"{index}.png", make_scene(index) // 16 + np.uint8(gray))
    labels = write_coco(directory, {f"{index}.png": [(name, BOX)] for index, name in enumerate(classes)})
    images = compute_fingerprints(load_validation_records(labels, None))[0]
    merged = merge_consecutive_groups(images, np.arange(len(classes)) if groups is None else np.array(groups))
    return [np.flatnonzero(merged == group).tolist() for group in dict.fromkeys(merged)]


def test_block_ends_where_classes_or_background_change(tmp_path):
    blocks = merge_groups(tmp_path, "aabbbbbab", [50] * 4 + [150] * 5)
    assert blocks == [[0, 1], [2, 3], [4, 5, 6], [7], [8]]


def test_long_clip_is_split_into_blocks_of_whole_groups(tmp_path):
    blocks = merge_groups(tmp_path, "a" * 16, [50] * 16, np.arange(16) // 2)
    assert blocks == np.arange(16).reshape(4, 4).tolist()


@pytest.mark.parametrize(
    ("val_indices", "expected"),
    [([2, 7, 20], [True, True, False]), ([7, 8, 9, 10, 11], [True, False, False, False, False])],
    ids=["random split", "split in time"],
)
def test_validation_frames_next_to_training_frames_are_counted(tmp_path, val_indices, expected):
    def write_frames(directory, indices):
        positions = {f"frame_{index}.png": (index // 12, 6 * (index % 12)) for index in indices}
        frames = {name: add_square(make_scene(clip), x, 20, 12) for name, (clip, x) in positions.items()}
        boxes = {name: (x, 20, x + 12, 32) for name, (_, x) in positions.items()}
        return write_labeled_images(tmp_path / directory, frames, boxes)

    train_indices = [index for index in range(12) if index not in val_indices]
    data = prepare_data(write_frames("train", train_indices), val=write_frames("val", val_indices))
    assert find_training_neighbors(data.labeled, data.val).tolist() == expected
    assert f"make up {sum(expected)} of the {len(expected)} validation images" in "\n".join(
        data.format_notes()
    )
