import numpy as np
import pytest

from semidet import UserError
from semidet.data import DataSettings, prepare_training_data
from semidet.data.lineage.lineage import Lineage
from semidet.data.splits.folds import split_folds
from tests.data.samples import (
    BOX,
    get_file_names,
    make_scene,
    make_scenes,
    save_image,
    write_coco,
    write_labeled_images,
    write_scenes,
    write_video,
)

SETTINGS = DataSettings(holdout=0)


def make_folds(labeled, unlabeled=(), folds=3, **options):
    return split_folds(
        prepare_training_data(labeled, unlabeled, settings=SETTINGS), folds, SETTINGS, **options
    )


def write_class_annotations(directory, classes, order=None):
    """Write one image for each string of `classes`, with one box per character."""
    labels = {
        f"{index}.png": [(name, BOX) for name in class_names] for index, class_names in enumerate(classes)
    }
    write_scenes(directory / "images", labels)
    return write_coco(directory, dict(list(labels.items())[::order]))


@pytest.mark.parametrize("seed", range(3))
def test_folds_partition_the_images_and_stratify_classes(tmp_path, seed):
    folds = make_folds(write_class_annotations(tmp_path, ["a"] * 15 + ["b"] * 6 + ["ac"] * 3), seed=seed)
    assert len({name for fold in folds for name in get_file_names(fold.val)}) == 24
    for fold in folds:
        assert fold.val.count_boxes_by_class() == {"a": 6, "b": 2, "c": 1}
        assert len(fold.labeled) == 16 and not set(get_file_names(fold.labeled)) & set(
            get_file_names(fold.val)
        )


def test_folds_depend_on_seed_but_not_on_file_order(tmp_path):
    def get_val_names(order, seed):
        return [
            set(get_file_names(fold.val))
            for fold in make_folds(write_class_annotations(tmp_path, "aabb" * 3, order), seed=seed)
        ]

    assert get_val_names(1, 0) == get_val_names(-1, 0) != get_val_names(1, 1)


def test_duplicates_share_a_fold_and_are_dropped_only_from_its_unlabeled_images(tmp_path):
    copies = {f"copy{seed}.jpg": make_scene(seed) for seed in range(9)}
    for seed in range(12):
        save_image(tmp_path / "unlabeled" / f"frame{seed}.jpg", make_scene(seed, (192, 128)))
    for fold in make_folds(
        write_labeled_images(tmp_path / "labels", make_scenes(range(9)) | copies), tmp_path / "unlabeled"
    ):
        val_indices = [int(name[-5]) for name in get_file_names(fold.val)]
        assert sorted(val_indices) == sorted([*set(val_indices)] * 2) and len(val_indices) == 6
        assert set(get_file_names(fold.unlabeled)) == {
            f"frame{seed}.jpg" for seed in set(range(12)) - set(val_indices)
        }
        assert (len(fold.labeled), len(fold.leaks)) == (12, 3)


def test_neighboring_frames_share_a_fold_and_are_dropped_from_its_unlabeled_images(tmp_path):
    video = write_video(tmp_path / "clip.avi", [make_scene(seed) for seed in range(120)])
    frame_indices = [10, 14, 50, 53, 90, 95]
    folds = make_folds(write_labeled_images(tmp_path / "labels", make_scenes(frame_indices)), video)
    val_indices = [[int(name[5:7]) for name in get_file_names(fold.val)] for fold in folds]
    assert sorted(val_indices) == [[10, 14], [50, 53], [90, 95]]
    for fold, frames in zip(folds, val_indices, strict=True):
        assert np.abs(fold.unlabeled.times[:, None] - np.array(frames) / 10).min() > 1
        assert len(fold.unlabeled) >= 17


def test_model_labeled_and_lineage_images_are_never_validation_images(tmp_path):
    data = prepare_training_data(write_labeled_images(tmp_path, make_scenes(range(9))), settings=SETTINGS)
    labeler_lineage, teacher = (
        Lineage.from_records(data.labeled[1:2]),
        Lineage.from_records(data.labeled[2:3]),
    )
    model_labeled = data.labeled.with_provenance(["m"] + [""] * 8, {"m": labeler_lineage.to_json()})
    folds = split_folds(type(data)(model_labeled, None, data.unlabeled), 2, SETTINGS, avoid=teacher)
    assert sorted(name for fold in folds for name in get_file_names(fold.val)) == list(
        make_scenes(range(3, 9))
    )
    assert all(len(fold.labeled) == 6 and "No fold scores 3 images" in fold.split_notes[1] for fold in folds)


@pytest.mark.parametrize(("folds", "message"), [(1, "at least 2"), (3, "only 2 groups")])
def test_invalid_fold_count_is_rejected(tmp_path, folds, message):
    with pytest.raises(UserError, match=message):
        make_folds(
            write_labeled_images(tmp_path, make_scenes([0, 1]) | {"copy.jpg": make_scene(0)}), folds=folds
        )
