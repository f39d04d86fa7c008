import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from semidet import UserError
from semidet.config.train_config import load_config
from semidet.data import prepare_training_data
from semidet.data.synthetic import write_labeled_scenes
from semidet.experiments.reserved_splits import reserve_splits
from tests.data.samples import make_scene, write_labeled_images, write_video


def load_and_reserve(sources, **settings):
    config = load_config(None, sources | settings)
    data = prepare_training_data(config.labeled, config.unlabeled, config.val, config.images, config)
    return data, *reserve_splits(config, data)


def get_paths(records):
    return {record.path for record in records}


def test_nothing_is_withheld_by_default(scenes):
    data, remaining, reserved = load_and_reserve(scenes)
    assert remaining is data
    assert len(reserved.val_groups) == len(data.val)


def test_adjacent_video_frames_share_a_group_even_if_dissimilar(tmp_path):
    video = write_video(tmp_path / "clip.avi", [make_scene(seed) for seed in range(400)])

    def write_frame_pairs(directory, starts):
        """Write pairs of nearby frames under names that do not reveal their order."""
        frames = [start + gap for start in starts for gap in (0, 3)]
        return write_labeled_images(tmp_path / directory, {f"{n}-{n}-0.png": make_scene(n) for n in frames})

    sources = {
        "labeled": write_frame_pairs("labeled", range(10, 290, 30)),
        "val": write_frame_pairs("val", (310, 340, 370)),
    }
    _, _, reserved = load_and_reserve(sources, unlabeled=video, target_precision=0.9)
    assert np.bincount(reserved.val_groups).tolist() == [2, 2, 2]
    starts = [int(Path(path).name.split("-")[0]) // 10 for path in get_paths(reserved.calibration)]
    assert all(starts.count(start) == 2 for start in starts)


def test_calibration_split_excludes_model_generated_labels(scenes, tmp_path):
    config = load_config(None, scenes | {"target_precision": 0.9})
    data = prepare_training_data(
        write_labeled_scenes(tmp_path / "more", 30, np.random.default_rng(1)),
        scenes["unlabeled"],
        scenes["val"],
    )
    data = replace(data, labeled=data.labeled.with_provenance(["m", ""] * 15, {}))
    assert not reserve_splits(config, data)[1].calibration.is_model_labeled.any()
    with pytest.raises(UserError, match="Model-labelled images are not eligible"):
        reserve_splits(config, replace(data, labeled=data.labeled.with_provenance(["m"] * 30, {})))


def test_calibration_split_is_removed_from_the_training_labels(scenes, tmp_path):
    labeled = write_labeled_scenes(tmp_path / "more", 30, np.random.default_rng(1))
    data, remaining, reserved = load_and_reserve(
        scenes, labeled=labeled, images=tmp_path, target_precision=0.9
    )
    assert len(reserved.calibration) >= 5
    assert get_paths(reserved.calibration) == get_paths(data.labeled) - get_paths(remaining.labeled)
    assert remaining.val is data.val


def test_pool_sample_is_removed_from_the_unlabeled_images(scenes, tmp_path):
    all_labels_path = write_labeled_scenes(tmp_path / "pool", 8, np.random.default_rng(1))
    coco = json.loads(all_labels_path.read_text())
    coco["images"] = coco["images"][:3]
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] < 3]
    (tmp_path / "sample.json").write_text(json.dumps(coco))
    sources = scenes | {"unlabeled": tmp_path / "pool", "images": None}
    data, remaining, reserved = load_and_reserve(sources, pool_sample=tmp_path / "sample.json")
    assert len(reserved.pool_sample) == 3
    assert get_paths(reserved.pool_sample) == get_paths(data.unlabeled) - get_paths(remaining.unlabeled)
    for sample, message in (
        (all_labels_path, "covers every unlabeled"),
        (scenes["labeled"], "also a training image"),
    ):
        with pytest.raises(UserError, match=message):
            load_and_reserve(sources, pool_sample=sample)


def test_infeasible_target_precision_is_rejected(scenes):
    with pytest.raises(UserError, match="cannot provide them"):
        load_and_reserve(scenes, target_precision=0.9)
    with pytest.raises(UserError, match="Keep one"):
        load_and_reserve(scenes, target_precision=0.9, threshold=0.5)
